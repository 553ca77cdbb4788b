"""`lastword-perf drill --new-weights` tells a clean change of weights from one that mixes answers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from conftest import Start
from support import BIN, Front, fake_vllm

# It knows one ready pod, and its watch never ends.
KUBECTL = """#!/bin/sh
case "$*" in
    *--watch*)
        echo '{"object": {"metadata": {"uid": "a", "name": "a"},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]}}}'
        exec sleep 600 ;;
    get*) echo '{"spec": {"selector": {"matchLabels": {}}, "replicas": 1}}' ;;
esac
"""


@pytest.mark.parametrize("mixes", [False, True])
def test_only_answers_from_two_models_fail_it(start: Start, front: Front, tmp_path: Path, mixes: bool) -> None:
    old, new = (start(fake_vllm("--plugin=on", f"--weights={name}")) for name in ("old", "new"))
    # With no trial, the gateway cannot tell the two apart.
    gateway = front(old, new, trial="off" if mixes else "full")
    gateway.ask("POST", f"/v1/drain?pod={new.api}", admin=True)
    (tmp_path / "kubectl").write_text(KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)
    control = f"{BIN / 'lastword'} %s --admin-port={gateway.admin.rpartition(':')[2]} --pod="
    change = f"{control % 'undrain'}{new.api} && sleep 1 && {control % 'drain --wait'}{old.api}"
    line = [BIN / "lastword-perf", "drill", "--workload=llm", f"--url={gateway.url}", "--new-weights", "--lead=1s"]
    line += ["--tail=0s", "--max-tokens=200", f"--run={change}", f"--json={tmp_path / 'report'}"]
    status = subprocess.run(line, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).returncode
    report = json.loads((tmp_path / "report").read_text())
    assert (status, report["weights_changed"]) == (int(mixes), True)
    assert list(report["faults"]) == ["its start and its end are from different weights"] * mixes
