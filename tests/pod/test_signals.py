"""Signals work in every state, repeated, sent to the whole group, and as PID 1."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from support import REAL_MODEL, Serve, Server, completion, is_running, text_of, undisturbed, wait_until
from support.needs import tool


@pytest.mark.libtorch
@pytest.mark.parametrize("which", [signal.SIGTERM, signal.SIGINT])
def test_while_downloading(tmp_path: Path, which: signal.Signals) -> None:
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        with Server(model="some/model", devices="cpu", withdraw_delay="10m", env=env) as server, hub.accept()[0]:
            assert [server.request("GET", f"/health/{probe}").status for probe in ("ready", "live")] == [503, 200]
            server.process.send_signal(which)
            assert server.wait_exit() == 0


@pytest.mark.libtorch
def test_while_loading() -> None:
    with Server(model=REAL_MODEL, devices="cpu") as server:
        worker = server.wait_for_log("Worker starting")["pid"]
        os.kill(worker, signal.SIGSTOP)
        server.process.terminate()
        assert server.wait_exit() == 0
        assert not is_running(worker)


def test_while_draining_by_hand(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:10ms")
    call = server.send("/v1/completions", completion(100))
    server.wait_for_status(in_flight=1)
    assert server.request("POST", "/v1/drain", admin=True).json()["phase"] == "finish"
    server.process.terminate()
    assert text_of(call.chunks()) == undisturbed(sim, completion(100))
    assert server.wait_exit() == 0


def test_while_the_only_worker_restarts(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:10ms")
    chunks = server.send("/v1/completions", completion(100)).chunks()
    first = next(chunks)
    os.kill(server.children()[0], signal.SIGKILL)
    server.process.terminate()
    assert text_of([first, *chunks]) == undisturbed(sim, completion(100))
    assert server.wait_exit() == 0


def test_repeated_and_sent_to_the_group_and_to_every_worker(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:10ms,sim:10ms")
    workers = [worker["pid"] for worker in server.wait_for_workers("ready", "ready")]
    chunks = []
    for chunk in server.send("/v1/completions", completion(100)).chunks():
        if len(chunks) < 10:
            os.killpg(server.process.pid, signal.SIGTERM)
            for worker in workers:
                os.kill(worker, signal.SIGTERM)
                os.kill(worker, signal.SIGINT)
        chunks.append(chunk)
    assert text_of(chunks) == undisturbed(sim, completion(100))
    assert server.wait_exit() == 0
    assert [len(server.logs(line)) for line in ("Shutdown initiated", "Worker lost", "Worker released")] == [1, 0, 2]


def test_sigint_skips_the_withdrawal_and_a_second_one_cuts(serve: Serve) -> None:
    server = serve(devices="sim:100ms", withdraw_delay="10m", grace_period="1h")
    call = server.send("/v1/completions", completion(8000))
    server.wait_for_status(in_flight=1)
    server.process.send_signal(signal.SIGINT)
    server.wait_for_status(phase="finish")
    server.process.send_signal(signal.SIGINT)
    assert json.loads(list(call.events())[-1])["error"]["code"] == "shutdown"
    assert server.wait_exit() == 3


def test_as_pid_1_it_shuts_down_and_reaps_orphans(serve: Serve, sim: Server) -> None:
    unshare = [tool("unshare"), "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user may not make a PID namespace")
    # The shell leaves a child behind, which the server inherits along with the process id.
    server = serve(devices="sim:10ms", through=[*unshare, "sh", "-c", 'sleep 0.1 & exec "$0" "$@"'])
    (init,) = server.children()
    assert Path(f"/proc/{init}/status").read_text().split("NSpid:")[1].split()[1] == "1"
    children = Path(f"/proc/{init}/task/{init}/children")
    wait_until(lambda: all(is_running(int(pid)) for pid in children.read_text().split()), "the orphan to be reaped")
    chunks = server.send("/v1/completions", completion(50)).chunks()
    first = next(chunks)
    os.kill(init, signal.SIGTERM)
    assert text_of([first, *chunks]) == undisturbed(sim, completion(50))
    assert server.wait_exit() == 0


def test_workers_do_not_outlive_a_killed_server_even_when_frozen(serve: Serve) -> None:
    server = serve(devices="sim,sim")
    workers = [worker["pid"] for worker in server.wait_for_workers("ready", "ready")]
    os.kill(workers[0], signal.SIGSTOP)
    server.process.kill()
    wait_until(lambda: not any(map(is_running, workers)), "the workers to end")


def test_the_prestop_hook_returns_when_admission_closes_and_the_exit_waits_for_sigterm(serve: Serve) -> None:
    server = serve(withdraw_delay="500ms", grace_period="10m")
    for _ in range(2):
        assert server.control("drain", terminating=True).returncode == 0
        assert server.request("POST", "/v1/completions", completion(1)).status == 503
    assert server.wait_for_status(phase="flush")["shutdown"]["elapsed_seconds"] >= 0.5
    server.process.terminate()
    assert server.wait_exit() == 0
    assert [line["cause"] for line in server.logs("Shutdown initiated")] == ["preStop"]


def test_a_hook_that_no_sigterm_follows_still_ends(serve: Serve) -> None:
    server = serve(grace_period=3)
    server.control("drain", terminating=True)
    assert server.wait_exit() == 0
