"""The benchmarks' instruments count what really happened."""

import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from support import PATIENCE, ROOT, Json, Serve, Server, run


def load(server: Server, report: Path, **flags: object) -> tuple[subprocess.CompletedProcess[str], Json]:
    done = run("lastword-perf", "load", url=f"http://{server.api}", prompt_tokens=32, json=report, **flags)
    assert report.exists(), done.stderr
    return done, json.loads(report.read_text())


def test_a_load_reports_its_tokens_and_their_times(serve: Serve, tmp_path: Path) -> None:
    server = serve(devices="sim:10ms")
    done, report = load(server, tmp_path / "report.json", streams=4, requests=8, max_tokens=20)

    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
    assert (report["requests"], report["failed"], report["output_tokens"]) == (8, 0, 160)
    assert report["tokens_per_second"] == pytest.approx(160 / report["seconds"], rel=0.01)
    for times in (report["first_token_ms"], report["token_gap_ms"]):
        assert 0 < times["p50"] <= times["p90"] <= times["p99"] <= times["max"] <= 1000 * report["seconds"]
    # Floors, which a slow machine cannot break: two rounds of 20 steps, and a step before any token.
    assert report["seconds"] >= 2 * 20 * 0.010
    assert report["first_token_ms"]["p50"] >= 10
    assert report["token_gap_ms"]["max"] >= 5


def test_one_long_prompt_joins_the_batch_and_only_full_steps_count_as_such(serve: Serve, tmp_path: Path) -> None:
    server = serve(devices="sim:10ms")
    _, report = load(server, tmp_path / "report.json", streams=3, max_tokens=200, first_prompt_tokens=5000)
    assert server.metric("vllm:prompt_tokens_total") == 5000 + 2 * 32
    # Three streams at 10 ms a step make 300 a second. A busy machine makes fewer, and delays the window's start.
    assert 0 < report["full_batch_events_per_second"] < 600

    _, one_by_one = load(server, tmp_path / "report.json", streams=1, requests=2, max_tokens=10)
    assert one_by_one["full_batch_events_per_second"] is None


def test_refused_requests_are_counted_and_fail_the_run(serve: Serve, tmp_path: Path) -> None:
    server = serve(devices="sim:20ms", max_num_seqs=1, max_queue=1)
    done, report = load(server, tmp_path / "report.json", model="sim", streams=4, requests=4, max_tokens=25)
    assert done.returncode == 1
    assert (report["failed"], report["output_tokens"]) == (2, 50)


def test_the_transformers_peer_reports_each_run(tmp_path: Path, checkpoints: ModuleType) -> None:
    folder = checkpoints.generate_without_weights(tmp_path, "llama")
    line = [sys.executable, str(ROOT / "perf/bench/peers/transformers_generate.py"), "--model", str(folder), "--dummy"]
    line += ["--streams", "3", "--prompt-tokens", "8", "--max-tokens", "10", "--repeats", "2"]
    runs = json.loads(subprocess.check_output(line, timeout=PATIENCE))["runs"]

    assert len(runs) == 2
    for measured in runs:
        assert 0 < measured["first_token_ms"] < 1000 * 30 / measured["tokens_per_second"]
