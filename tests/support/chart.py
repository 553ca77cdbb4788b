"""Renders the Helm chart."""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from support import ROOT, Json
from support.needs import tool

ON = {"enabled": True}
NO_VALKEY = {"valkey": {"enabled": False}}
VLLM: Json = {"image": "vllm/vllm-openai:v0.35.0", "command": ["vllm", "serve", "Qwen/Qwen3-8B"]}
ROUTE: Json = ON | {"parentRefs": [{"name": "public", "namespace": "gateways"}]}
ZERO: Json = ON | {"prometheus": {"url": "http://prometheus:9090"}}
SCALES_TO_ZERO: Json = {"gateway": ON, "podMonitor": ON, "scaleToZero": ZERO}


def helm(command: str, values: Json, *words: str) -> subprocess.CompletedProcess[str]:
    line = [tool("helm"), command, *words, str(ROOT / "helm"), "--values=-"]
    return subprocess.run(line, input=json.dumps(values), capture_output=True, text=True)


def steady(rendered: str) -> str:
    """Without the passwords that each render draws."""
    return re.sub(r'(?m)^(  (?:gateway-token|store-password)): ".*"$', r"\1: drawn", rendered)


def objects_in(rendered: str) -> dict[str, Json]:
    """Each as `Kind/name`."""
    return {f"{it['kind']}/{it['metadata']['name']}": it for it in yaml.safe_load_all(rendered) if it}


def render(**values: object) -> dict[str, Json]:
    result = helm("template", values, "lastword", "--namespace=default")
    assert result.returncode == 0, result.stderr
    return objects_in(steady(result.stdout))


def refusal(**values: object) -> str:
    """Why the chart does not take these values."""
    result = helm("template", values, "lastword")
    assert result.returncode != 0, "the values were accepted"
    return result.stderr


def pod_of(objects: dict[str, Json], name: str = "lastword") -> Json:
    """The spec of a Deployment's pods."""
    return objects[f"Deployment/{name}"]["spec"]["template"]["spec"]


def render_notes(values: Json) -> str:
    """What an install in the namespace `llm` prints."""
    # `helm template` leaves the notes out, and `helm install` may call a cluster.
    with tempfile.TemporaryDirectory() as folder:
        chart = shutil.copytree(ROOT / "helm", Path(folder) / "chart")
        (chart / "templates/notes.yaml").write_text('notes: {{ include "lastword/templates/NOTES.txt" . | toJson }}')
        line = [tool("helm"), "template", "lastword", str(chart), "-n=llm", "--values=-", "-s=templates/notes.yaml"]
        return yaml.safe_load(subprocess.check_output(line, input=json.dumps(values), text=True))["notes"]
