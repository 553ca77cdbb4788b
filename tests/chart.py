"""Renders the Helm chart."""

import json
import subprocess

import yaml

from harness import ROOT, Json, tool


def helm(command: str, values: Json, *words: str) -> subprocess.CompletedProcess[str]:
    line = [tool("helm"), command, *words, str(ROOT / "helm"), "--values=-"]
    return subprocess.run(line, input=json.dumps(values), capture_output=True, text=True)


def render(**values: object) -> dict[str, Json]:
    """Each object, as `Kind/name`."""
    result = helm("template", values, "lastword", "--namespace=default")
    assert result.returncode == 0, result.stderr
    return {f"{it['kind']}/{it['metadata']['name']}": it for it in yaml.safe_load_all(result.stdout) if it}
