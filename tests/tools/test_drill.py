"""The drill, behind a real nginx: it passes a good rollout, and tells each kind of loss apart."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import Json, run

pytestmark = [pytest.mark.nginx, pytest.mark.slow]


def drill(folder: Path, *words: str) -> tuple[int, Json]:
    files = [f"--json={folder / 'drill.json'}", f"--svg={folder / 'drill.svg'}"]
    result = run("lastword-perf", "drill", "--local=2", "--rate=40", "--lead=1s", "--tail=0s", *files, *words)
    print(result.stdout, result.stderr)
    return result.returncode, json.loads((folder / "drill.json").read_text())


def losses(report: Json) -> set[str]:
    return {verdict for verdict, count in report["verdicts"].items() if count and verdict != "whole"}


@pytest.mark.parametrize("connections", ["fresh", "pooled"])
def test_a_rollout_with_the_default_withdraw_delay_loses_nothing(tmp_path: Path, connections: str) -> None:
    status, report = drill(tmp_path, f"--connections={connections}", "--max-tokens=50")
    assert (status, losses(report), report["text_checked"]) == (0, set(), True)
    assert report["verdicts"]["whole"] == report["requests"] > 200
    assert [pod["exit_status"] for pod in report["pods"]] == [0, 0, None, None]
    labels = [it.text for it in ElementTree.parse(tmp_path / "drill.svg").findall("{*}text")]
    assert {"old-0", "new-1", "exit 0", "0 cut"} <= set(labels)


def test_no_withdraw_delay_and_a_short_grace_lose_requests_both_ways(tmp_path: Path) -> None:
    status, report = drill(tmp_path, "--grace-period=3s", "--max-tokens=120", "--", "--withdraw-delay=0")
    assert (status, losses(report)) == (1, {"cut", "5xx"})


def test_another_models_words_are_corrupt_and_a_full_queue_is_refused(tmp_path: Path) -> None:
    flags = ["--max-queue=0", "--max-num-seqs=2", "--withdraw-delay=1"]
    status, report = drill(tmp_path, "--sim-model=other", "--lag=0s", "--max-tokens=20", "--", *flags)
    assert (status, losses(report), report["verdicts"]["whole"]) == (1, {"corrupt", "refused"}, 0)
