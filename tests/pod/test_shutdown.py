"""A shutdown is bounded, and says truly what it lost."""

import http.client
import json
import os
import signal
import socket
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import openai
import pytest

from support import Serve, Server, completion, is_running, run, text_of, undisturbed


def exit_within_grace(server: Server, grace: float) -> int:
    """As the kubelet does: a process that is still there at the end of the grace has failed."""
    workers = server.children()
    server.process.terminate()
    server.process.wait(grace)
    assert [pid for pid in workers if is_running(pid)] == []
    status = server.wait_exit()
    assert server.logs("Shutdown complete")[0]["seconds"] <= 0.8 * grace
    return status


def test_a_stream_cut_at_the_deadline_makes_the_sdk_raise(serve: Serve, tmp_path: Path) -> None:
    message = tmp_path / "termination-log"
    message.touch()
    server = serve(devices="sim:10ms", grace_period=3, termination_log=message)
    stream = server.client.completions.create(model="sim", prompt="the", max_tokens=5000, stream=True)
    whole = server.send("/v1/completions", completion(5000, stream=False))
    server.wait_for_status(in_flight=2)
    server.process.terminate()

    chunks = []
    with pytest.raises(openai.APIError, match="shut down"):
        chunks.extend(stream)
    assert {chunk.choices[0].finish_reason for chunk in chunks} == {None}
    assert (whole.response.status, whole.reply().json()["error"]["code"]) == (503, "shutdown")
    assert server.wait_exit() == 3
    assert server.logs("Shutdown complete")[0]["dropped"] == 2
    assert message.read_text().startswith("Shutdown dropped requests: completed=0 cancelled=0 handed_off=0 dropped=2")


def test_queued_requests_are_told_at_the_deadline_too(serve: Serve) -> None:
    server = serve(devices="sim:10ms", grace_period=3, max_num_seqs=1)
    calls = [server.send("/v1/completions", completion(5000)) for _ in range(3)]
    server.wait_for_status(queued=2)
    assert exit_within_grace(server, 3) == 3
    assert [json.loads(list(call.events())[-1])["error"]["code"] for call in calls] == ["shutdown"] * 3


def test_four_running_and_twenty_queued_all_end_whole(serve: Serve, sim: Server, tmp_path: Path) -> None:
    message = tmp_path / "termination-log"
    message.touch()
    server = serve(devices="sim:10ms", max_num_seqs=4, termination_log=message)
    calls = [server.send("/v1/completions", completion(50)) for _ in range(24)]
    server.wait_for_status(in_flight=24, queued=20)
    server.process.terminate()
    assert [text_of(call.chunks()) for call in calls] == [undisturbed(sim, completion(50))] * 24
    assert server.wait_exit() == 0
    assert message.read_text().startswith("Shutdown dropped nothing: completed=24")


@pytest.mark.slow
def test_a_new_connection_is_served_eight_seconds_into_a_ten_second_withdrawal(serve: Serve) -> None:
    server = serve(withdraw_delay="10s")
    server.process.terminate()
    until = time.monotonic() + 8
    server.wait_for_status(phase="withdraw")
    while time.monotonic() < until:
        assert [server.request("GET", f"/health/{probe}").status for probe in ("ready", "live")] == [503, 200]
        time.sleep(0.2)
    assert undisturbed(server, completion(5))
    assert server.wait_exit() == 0


@pytest.mark.slow
def test_requests_that_keep_coming_prolong_the_withdrawal_and_probes_do_not(serve: Serve) -> None:
    busy, probed = serve(withdraw_delay="1s"), serve(withdraw_delay="1s")
    for server in (busy, probed):
        server.process.terminate()
    until = time.monotonic() + 3
    while time.monotonic() < until:
        assert undisturbed(busy, completion(2))
        if probed.process.poll() is None:
            probed.control("status")
    assert probed.process.poll() == 0
    assert busy.wait_exit() == 0


def test_kept_alive_connections_get_no_reset_and_do_not_hold_up_the_exit(serve: Serve) -> None:
    server = serve(devices="sim:10ms", grace_period="10m")
    idle, busy = (http.client.HTTPConnection(server.api) for _ in range(2))
    with closing(idle), closing(busy):
        for connection in (idle, busy):
            connection.request("GET", "/v1/models")
            assert connection.getresponse().read()
        busy.request("POST", "/v1/completions", json.dumps(completion(50, stream=False)))
        server.wait_for_status(in_flight=1)
        assert exit_within_grace(server, 30) == 0
        response = busy.getresponse()
        assert (response.status, response.headers["Connection"]) == (200, "close")
        assert json.load(response)["usage"]["completion_tokens"] == 50
        assert idle.sock.recv(1) == b""


def test_a_connection_works_after_5_and_after_91_idle_seconds(
    idle_connection: tuple[http.client.HTTPConnection, float],
) -> None:
    connection, used = idle_connection
    first = connection.sock
    for pause in (used + 91 - time.monotonic(), 5.5):
        time.sleep(max(pause, 0))
        connection.request("POST", "/generate", json.dumps({"prompt": "the", "max_tokens": 2}))
        assert json.load(connection.getresponse())["result"]
        assert connection.sock is first


def test_a_drain_that_begins_at_token_5_of_200_does_not_move_the_stream(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:5ms")
    chunks = server.send("/v1/completions", completion(200)).chunks()
    begun = list(islice(chunks, 5))
    server.request("POST", "/v1/drain", admin=True)
    # A token that was held back would come with the next.
    rest = list(chunks)
    assert (len(rest), text_of(begun + rest)) == (195, undisturbed(sim, completion(200)))
    assert server.metric("lastword_moves_total") == server.metric("vllm:num_preemptions_total") == 0


@pytest.mark.parametrize(("busy", "status"), [(False, 0), (True, 3)])
def test_a_hung_worker_is_killed_and_reported_within_the_budget(serve: Serve, busy: bool, status: int) -> None:
    server = serve(devices="sim:10ms", grace_period=3, stall_timeout="1m")
    if busy:
        next(server.send("/v1/completions", completion(5000)).chunks())
    os.kill(server.children()[0], signal.SIGSTOP)
    assert exit_within_grace(server, 3) == status
    assert server.logs("Worker killed without confirming its release")


def test_clients_that_neither_read_nor_finish_sending_do_not_hold_up_the_exit(serve: Serve) -> None:
    server = serve(devices="sim:0ms", grace_period=3)
    host, _, port = server.api.rpartition(":")
    server.send("/v1/completions", completion(8000, n=8, logprobs=20))
    with socket.create_connection((host, int(port))) as head, socket.create_connection((host, int(port))) as body:
        head.sendall(b"POST /generate HTT")
        body.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
        server.wait_for_status(in_flight=1)
        assert exit_within_grace(server, 3) == 3
        assert b" 503 " in body.recv(100)


@pytest.mark.libtorch
def test_a_fatal_error_gives_status_1_and_says_why(tmp_path: Path) -> None:
    message = tmp_path / "termination-log"
    message.touch()
    with Server(model=tmp_path, devices="cpu", termination_log=message) as server:
        assert server.wait_exit() == 1
    assert message.read_text().startswith("Fatal error")
    assert "config.json" in message.read_text()


@pytest.mark.parametrize(("flag", "value"), [("grace_period", "2s"), ("devices", "tpu"), ("withdraw_delay", "soon")])
def test_bad_usage_gives_status_2_and_names_the_flag(flag: str, value: str) -> None:
    result = run("lastword", "serve", **{flag: value})
    assert result.returncode == 2
    assert "--" + flag.replace("_", "-") in result.stderr
