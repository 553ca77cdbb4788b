"""A GPU is seldom at hand, so the script that checks one is kept working without it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import BIN, PATIENCE, ROOT, clean_environment
from support.fakes.stub_gpu import driver


@pytest.fixture
def bundle(tmp_path: Path) -> Path:
    """Copied out, so that a test fails if the script comes to need a file that the bundle lacks."""
    for package in (ROOT / "perf/bench", ROOT / "tests/support"):
        shutil.copytree(package, tmp_path / package.name)
    shutil.copy(ROOT / "perf/bench/gpu_check.py", tmp_path)
    (tmp_path / "bin").mkdir()
    for program in ("lastword", "lastword-worker", "lastword-perf"):
        shutil.copy(BIN / program, tmp_path / "bin")
    # On another machine, libtorch is not where the worker was built to look for it.
    worker = tmp_path / "bin/lastword-worker"
    worker.write_bytes(worker.read_bytes().replace(b"site-packages/torch/", b"site-packages/moved/"))
    assert subprocess.run([worker, "--help"], env=clean_environment(), capture_output=True).returncode == 127
    return tmp_path


def gpu_check(bundle: Path, *flags: str, **env: str) -> tuple[int, str]:
    """The exit status and the report."""
    line = [sys.executable, "gpu_check.py", "--bin", "bin", *flags]
    done = subprocess.run(
        line, cwd=bundle, env=clean_environment() | {"HF_HUB_OFFLINE": "1"} | env, timeout=5 * PATIENCE
    )
    return done.returncode, (bundle / "gpu-report.md").read_text()


def test_the_bundle_passes_its_rehearsal_on_the_cpu_and_reports_each_target(bundle: Path) -> None:
    status, report = gpu_check(bundle, "--device", "cpu", "--only", "checks", "servers", "mixed", "floor", "restart")
    assert status == 0, report
    assert "17 of 17 steps passed." in report
    assert "the CPU, which says nothing about CUDA" in report
    assert "tiny, 64 × (960 + 128) and 1 × (31936 + 128): decoding tokens/s" in report
    batches = [f"{streams} × (960 + 128)" for streams in (1, 32, 128)]
    for target in (*batches, "top_p", "mixed batch", "first token of 1,024", "cached prefix"):
        assert re.search(rf"^\| tiny, {re.escape(target)} \| \d", report, re.MULTILINE), target


def test_it_goes_on_past_a_failure_and_reports_its_cause(bundle: Path) -> None:
    (bundle / "bin/lastword-worker").unlink()
    status, report = gpu_check(bundle, "--device", "cpu", "--only", "mixed", "floor")
    assert status == 1
    assert re.findall(r"^(ok|FAIL) +benchmark of tiny, (\w+)", report, re.MULTILINE) == [
        ("FAIL", "mixed"),
        ("ok", "floor"),
    ]
    assert "there is no lastword-worker beside" in report
    assert "| tiny, mixed batch | Not measured | 75% |" in report


def test_an_old_driver_gets_a_report_that_names_it(bundle: Path) -> None:
    status, report = gpu_check(bundle, **driver(bundle, None, release="535.183.01", cuda=12020))
    assert status == 1
    assert re.search("FAIL  the driver: .*535.183.01.* is too old", report)
