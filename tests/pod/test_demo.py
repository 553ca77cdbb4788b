"""`lastword demo` really moves an answer, and leaves nothing running."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from support import PATIENCE, REAL_MODEL, clean_environment, command_line, descendants, run, wait_gone


@pytest.mark.slow
@pytest.mark.parametrize("model", [[], pytest.param([REAL_MODEL], marks=pytest.mark.libtorch)], ids=["sim", "real"])
def test_each_fault_is_marked_and_the_answer_is_the_same(model: list[str]) -> None:
    # A real server's settings must not reach the demo's.
    env = clean_environment() | {"LASTWORD_API_KEY": "key", "LASTWORD_STORE": "nonsense"}
    line = command_line("lastword", "demo", *model)
    done = subprocess.run(line, env=env, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    marks = re.findall(r"\[(SIGTERM|kill -9 of \w+|moved to)[^\]]*\]", done.stdout)
    assert marks == ["SIGTERM", "moved to", "kill -9 of server", "moved to", "kill -9 of both", "moved to"]
    assert "(pod_draining at" in done.stdout
    assert done.stdout.count("(pod_lost at") >= 2
    assert "All 200 tokens" in done.stdout.splitlines()[-1]


def test_a_signal_ends_its_servers_too() -> None:
    with subprocess.Popen(command_line("lastword", "demo"), stdout=subprocess.PIPE, text=True) as demo:
        assert demo.stdout is not None
        assert any("Asking once" in line for line in demo.stdout)
        started = descendants(demo.pid)
        demo.send_signal(signal.SIGTERM)
        assert (demo.wait(PATIENCE), len(started)) == (1, 5)
    wait_gone(started)


@pytest.mark.libtorch
def test_a_model_that_cannot_be_served_is_named(tmp_path: Path) -> None:
    done = run("lastword", "demo", str(tmp_path))
    assert done.returncode == 1
    assert "config.json" in done.stderr
