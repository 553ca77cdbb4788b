"""The steps of the release workflow that can run here."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from support import ROOT
from support.needs import tool

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]


def test_the_workflows_pass_actionlint() -> None:
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    result = subprocess.run([tool("actionlint"), *workflows], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_tag_of_this_version_is_taken() -> None:
    assert subprocess.check_output([ROOT / ".ci/version", f"v{VERSION}"], text=True) == f"{VERSION}\n"


@pytest.mark.parametrize(
    ("file", "start"),
    [("Cargo.toml", 'version = "'), ("helm/Chart.yaml", "version: "), ("helm/Chart.yaml", "appVersion: ")],
)
def test_a_tag_is_refused_with_the_file_that_differs(tmp_path: Path, file: str, start: str) -> None:
    for name in (".ci/version", "Cargo.toml", "helm/Chart.yaml", "client/pyproject.toml", "plugin/pyproject.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / file).write_text((ROOT / file).read_text().replace(f"\n{start}{VERSION}", f"\n{start}99.0.0"))
    result = subprocess.run([tmp_path / ".ci/version", f"v{VERSION}"], capture_output=True, text=True)
    (error,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert f"{file} asks for v99.0.0" in error


@pytest.mark.helm
def test_the_released_chart_uses_the_released_image(tmp_path: Path) -> None:
    helm = tool("helm")
    subprocess.run([ROOT / ".ci/chart", "registry.example/owner/lastword", tmp_path], check=True)
    manifests = subprocess.check_output([helm, "template", tmp_path / f"lastword-{VERSION}.tgz"], text=True)
    assert f"registry.example/owner/lastword:{VERSION}" in manifests
