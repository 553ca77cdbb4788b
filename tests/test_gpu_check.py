"""A GPU is seldom at hand, so the script that checks one is kept working without it."""

import shutil
import subprocess
import sys
from pathlib import Path

from harness import BIN, PATIENCE, ROOT, clean_environment


def test_the_bundled_gpu_check_passes_its_rehearsal_on_the_cpu(tmp_path: Path) -> None:
    # Copied out, so that the test fails if the script comes to need a file that the bundle lacks.
    for script in ("gpu_check.py", "checkpoints.py", "server.py"):
        shutil.copy(ROOT / "perf" / script, tmp_path)
    (tmp_path / "bin").mkdir()
    for program in ("lastword", "lastword-worker"):
        shutil.copy(BIN / program, tmp_path / "bin")

    line = [sys.executable, "gpu_check.py", "--bin", "bin", "--device", "cpu"]
    offline = clean_environment() | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(line, cwd=tmp_path, env=offline, capture_output=True, text=True, timeout=3 * PATIENCE)

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("9 of 9 checks passed\n")
