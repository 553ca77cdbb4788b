"""A worker that dies or hangs costs its clients only a pause."""

import json
import os
import shutil
import signal
from itertools import islice
from pathlib import Path

import pytest

from support import BIN, REAL_MODEL, Serve, Server, completion, text_of, undisturbed, wait_until


def busy_worker(server: Server) -> int:
    return wait_until(lambda: next((it["pid"] for it in server.status()["workers"] if it["running"]), 0), "a placement")


@pytest.fixture
def programs(tmp_path: Path) -> Path:
    """A copy of the programs, whose worker a test may break."""
    for name in ("lastword", "lastword-sim"):
        shutil.copy(BIN / name, tmp_path)
    return tmp_path


def break_worker(programs: Path) -> None:
    (programs / "lastword-sim").rename(programs / "spare")
    (programs / "lastword-sim").symlink_to("/bin/false")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGABRT, signal.SIGSTOP])
def test_a_stream_goes_on_and_its_worker_comes_back(serve: Serve, sim: Server, fault: signal.Signals) -> None:
    server = serve(devices="sim:5ms,sim:5ms", stall_timeout="1s")
    server.wait_for_workers("ready", "ready")
    request = completion(200, frequency_penalty=0.5, min_tokens=150, stop=" the last river")
    chunks = server.send("/v1/completions", request).chunks()
    begun = list(islice(chunks, 5))
    os.kill(busy_worker(server), fault)
    assert text_of([*begun, *chunks]) == undisturbed(sim, request)
    assert sum(worker["restarts"] for worker in server.wait_for_workers("ready", "ready")) == 1
    assert server.metric("lastword_moves_total", cause="worker_lost") == 1


def test_readiness_follows_the_workers_and_liveness_fails_only_when_none_can_start(
    serve: Serve, sim: Server, programs: Path
) -> None:
    server = serve(devices="sim:5ms,sim:5ms", program=str(programs / "lastword"))
    workers = server.wait_for_workers("ready", "ready")

    def probes() -> list[int]:
        return [server.request("GET", f"/health/{probe}").status for probe in ("ready", "live")]

    break_worker(programs)
    chunks = server.send("/v1/completions", completion(100)).chunks()
    first = next(chunks)
    os.kill(workers[0]["pid"], signal.SIGKILL)
    assert text_of([first, *chunks]) == undisturbed(sim, completion(100))
    assert probes() == [200, 200]

    call = server.send("/v1/completions", completion(8000))
    next(call.chunks())
    os.kill(workers[1]["pid"], signal.SIGKILL)
    assert json.loads(list(call.events())[-1])["error"]["code"] == "no_worker"
    # The error is sent a moment before the probes hear of its cause.
    wait_until(lambda: probes() == [503, 503], "both probes to fail")
    # With no back-off there would be hundreds by now.
    assert len(server.logs("Worker starting")) < 20

    (programs / "spare").rename(programs / "lastword-sim")
    server.wait_ready()
    assert probes() == [200, 200]


def test_one_worker_dies_and_then_the_other(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:5ms,sim:5ms")
    workers = server.wait_for_workers("ready", "ready")
    chunks = server.send("/v1/completions", completion(200)).chunks()
    begun = list(islice(chunks, 5))
    for worker in workers:
        os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: server.request("GET", "/health/ready").status == 503, "readiness to fail")
    assert server.request("GET", "/health/live").status == 200
    assert text_of([*begun, *chunks]) == undisturbed(sim, completion(200))


def test_a_shutdown_does_not_wait_for_workers_that_cannot_return(serve: Serve, programs: Path) -> None:
    server = serve(devices="sim:5ms", program=str(programs / "lastword"), grace_period="1h")
    call = server.send("/v1/completions", completion(8000))
    worker = busy_worker(server)
    break_worker(programs)
    server.process.terminate()
    os.kill(worker, signal.SIGKILL)
    assert json.loads(list(call.events())[-1])["error"]["code"] == "shutdown"
    assert server.wait_exit() == 3


@pytest.mark.libtorch
def test_kill_9_leaves_a_seeded_float32_answer_of_the_real_model_unchanged(serve: Serve) -> None:
    server = serve(model=REAL_MODEL, devices="cpu", dtype="float32")
    request = completion(48, prompt="Once upon a time", temperature=0.9, presence_penalty=0.5, ignore_eos=True)
    expected = undisturbed(server, request)
    chunks = server.send("/v1/completions", request).chunks()
    begun = list(islice(chunks, 10))
    os.kill(busy_worker(server), signal.SIGKILL)
    assert text_of([*begun, *chunks]) == expected
    assert server.metric("lastword_moves_total") == 1
