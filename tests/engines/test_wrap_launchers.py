"""Under `wrap`, every process of an engine has its time to stop, whatever script has started it."""

from pathlib import Path

import pytest

from conftest import Wrap
from support import descendants, is_running
from support.steering import steered

pytestmark = pytest.mark.slow

SCRIPTS = {
    "exec": 'exec "$@"',
    "plain": '"$@"; echo ended',
    "tee": '"$@" 2>&1 | tee /dev/null',
    "trap": 'trap "echo bye" TERM; "$@"; echo ended',
    "background": '"$@" & wait',
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_engine_behind_a_script_gets_sigterm_and_cleans_up(wrap: Wrap, tmp_path: Path, script: str) -> None:
    note = tmp_path / "cleaned up"
    server = wrap(["sh", "-c", SCRIPTS[script], "launcher", *steered(cleans_up_into=str(note))])
    processes = descendants(server.process.pid)
    server.process.terminate()
    assert (server.wait_exit(), note.exists()) == (0, True)
    assert not any(map(is_running, processes))


def test_a_process_that_cleans_up_after_the_engine_has_gone_may_finish(wrap: Wrap, tmp_path: Path) -> None:
    note = tmp_path / "cleaned up"
    script = '(trap "" TERM; while kill -0 $$; do sleep 0.1; done; sleep 1; touch "$0") & exec "$@"'
    server = wrap(["sh", "-c", script, note, *steered()])
    server.process.terminate()
    assert (server.wait_exit(), note.exists()) == (0, True)
