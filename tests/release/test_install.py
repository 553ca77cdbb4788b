"""The programs work outside the checkout, and the manual names what they take."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import BIN, REAL_MODEL, ROOT, Server, completion, run, serving
from support.needs import tool
from support.wheels import Environment, build


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The `lastword` of an archive, which has no path to this machine's libtorch."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([ROOT / ".ci/dist", BIN, folder], check=True)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    return next(folder.glob("*/lastword"))


@pytest.mark.packaging
@pytest.mark.libtorch
def test_an_archive_serves_the_real_model_with_pythons_torch(unpacked: Path) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}/usr/bin"
    with Server(program=str(unpacked), model=REAL_MODEL, devices="cpu", env={"PATH": path}) as server:
        server.wait_ready()
        body = {"prompt": "One, two, three,", "max_tokens": 1, "temperature": 0}
        assert server.request("POST", "/generate", body).json() == {"result": " four"}
    assert (unpacked.parent / "LICENSE").exists()


@pytest.mark.packaging
@pytest.mark.libtorch
@pytest.mark.parametrize("env", [{"PATH": "/nowhere"}, {"LIBTORCH": "/nowhere"}], ids=str)
def test_with_no_libtorch_one_line_says_how_to_get_it(unpacked: Path, env: dict[str, str]) -> None:
    with Server(program=str(unpacked), model=REAL_MODEL, devices="cpu", env=env) as server:
        assert server.wait_exit() == 1
        (error,) = (line["message"] for line in server.logs() if line["level"] == "ERROR")
    assert "pip install torch==2.11.0" in error


def test_the_version_is_the_same_everywhere(sim: Server) -> None:
    version = sim.request("GET", "/version").json()["version"]
    assert run("lastword", "--version").stdout == f"lastword {version}\n"
    assert f"appVersion: {version}\n" in (ROOT / "helm/Chart.yaml").read_text()


def test_bash_completes_a_flag() -> None:
    ask = 'COMP_WORDS=(lastword serve --grace); COMP_CWORD=2; _lastword lastword --grace serve; echo "${COMPREPLY[@]}"'
    script = run("lastword", "completions", "bash").stdout + ask
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == "--grace-period\n"


@pytest.mark.packaging
def test_the_portable_program_runs_with_no_library_at_all(tmp_path: Path) -> None:
    if not (program := ROOT / "target/portable/lastword").exists():
        pytest.skip("it has not been built: run `./dev portable`")
    wheel = build(program.parent, tmp_path / "wheel")
    # This tag is given only when lastword-sim is static too.
    assert "-py3-none-manylinux_2_17_" in wheel.name
    environment = Environment(tmp_path / "fresh")
    environment.install(wheel)
    with serving(program=environment.lastword) as server:
        assert server.request("POST", "/v1/completions", completion(3, stream=False)).status == 200

    shutil.copy(program, tmp_path)
    in_an_empty_root = [tool("unshare"), "--map-root-user", f"--root={tmp_path}"]
    if subprocess.run([*in_an_empty_root[:2], "true"]).returncode:
        pytest.skip("this user cannot change the root")
    assert subprocess.check_output([*in_an_empty_root, "/lastword", "--version"]).startswith(b"lastword ")


def test_the_manual_lists_every_flag_with_its_default() -> None:
    manual = (ROOT / "docs/configuration.md").read_text()
    listed = set(re.findall(r"^\| `(--[a-z-]+)[^`]*` \| (?:`([^`]+)`)?", manual, re.MULTILINE))
    actual = set()
    for command in ("serve", "wrap", "gateway", "status", "drain", "undrain", "shutdown"):
        for entry in re.split(r"\n +(?:-[^h], )?(?=--[a-z])", run("lastword", command, "--help").stdout)[1:]:
            # A default that follows the variable is a value. One before it is a description.
            default = "".join(re.findall(r"\[env: \S+\] \[default: (\S+)\]", " ".join(entry.split())))
            actual.add((entry.split()[0], default))
    assert listed == actual


def test_every_link_in_the_docs_leads_somewhere() -> None:
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(\S+?)\)", page.read_text())):
            target = page.parent / (path or page.name)
            headings = [] if target.is_dir() else re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings)], page
