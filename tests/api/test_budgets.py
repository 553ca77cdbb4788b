"""Memory and descriptors stay within their limits, and a request within the limits can always be moved."""

import json
import os
import resource
import signal
import socket
from collections import Counter
from contextlib import ExitStack, suppress

import pytest

from support import Front, Serve, Server, completion, holder, text_of, undisturbed, wait_until
from support.cuts import RESUMABLE
from support.needs import tool

pytestmark = pytest.mark.busy

COMPLETIONS = "/v1/completions"


def test_held_bodies_count_toward_the_limit_until_their_requests_end(front: Front, vacant: int) -> None:
    gateway = front(f"127.0.0.1:{vacant}")
    resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (640 << 20, 640 << 20))
    large, calls = completion(5, user="a" * (15 << 20)), []
    for held in range(1, 18):
        calls.append(gateway.send(COMPLETIONS, large))
        gateway.wait_for_metric("lastword_gateway_requests_held", held)
    with suppress(ConnectionError):
        gateway.send(COMPLETIONS, large)
    gateway.wait_for_metric("requests_refused_total", 1)

    gateway.send(COMPLETIONS, completion(5))
    gateway.wait_for_metric("lastword_gateway_requests_held", 18)
    calls[0].close()
    gateway.wait_for_metric("lastword_gateway_requests_held", 17)
    gateway.send(COMPLETIONS, large)
    gateway.wait_for_metric("lastword_gateway_requests_held", 18)


def test_queued_prompts_count_toward_it_and_begun_work_has_a_reserve(serve: Serve) -> None:
    server = serve(devices="sim:50ms", max_num_seqs=1)
    next(server.send(COMPLETIONS, completion(8000)).chunks())
    # 4 bytes for each of a million tokens.
    large = json.dumps(completion(1, prompt=[[1] * 8000] * 128), separators=(",", ":")).encode()
    calls = [server.send(COMPLETIONS, large)]
    while calls[-1].response.status == 200:
        assert len(calls) < 80
        calls.append(server.send(COMPLETIONS, large))
    assert len(calls) > 60
    assert "memory for bodies and prompts" in calls[-1].reply().json()["error"]["message"]
    assert server.send(COMPLETIONS, completion(1)).response.status == 200
    assert server.send(COMPLETIONS, large, {"Lastword-Move": "begun"}).response.status == 200


@pytest.mark.parametrize("command", ["serve", "gateway"])
def test_a_burst_beyond_the_file_limit_gets_429_and_leaves_room_for_the_rest(
    serve: Serve, front: Front, command: str
) -> None:
    limited = {"through": [tool("prlimit"), "--nofile=256"]}
    server = serve(devices="sim:20ms", **limited) if command == "serve" else front(serve(devices="sim:20ms"), **limited)
    host, _, port = server.api.rpartition(":")
    body = json.dumps(completion(8000)).encode()
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_connection((host, int(port)), 60)) for _ in range(300)]
        for it in sockets:
            it.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        statuses = Counter(it.recv(12)[9:] for it in sockets)
        assert set(statuses) == {b"200", b"429"}
        assert statuses[b"200"] > 50
        assert server.request("GET", "/health/ready").status == 200
        assert server.status()["in_flight"] == statuses[b"200"]
        if command == "serve":
            assert server.request("POST", COMPLETIONS, completion(1), {"Lastword-Move": "begun"}).status == 200
            os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
            wait_until(lambda: len(server.logs("Worker ready")) == 2, "a new worker")
        else:
            assert server.metric("lastword_moves_total") == 0


def test_a_resume_string_near_its_limit_passes_the_gateway(serve: Serve, front: Front) -> None:
    pod = serve(devices="sim:0ms")
    body = completion(390, n=128, logprobs=20, stream=False)
    lines = pod.request("POST", COMPLETIONS, body, RESUMABLE).text.splitlines()
    parts = [line.removeprefix("resume: ") for line in lines if line.startswith("resume: ")]
    body |= {"resume": "".join(parts[: len(parts) * 19 // 20]), "user": "a" * (15 << 20)}
    assert len(body["resume"]) > 8 << 20
    direct, through = (server.request("POST", COMPLETIONS, body) for server in (pod, front(pod)))
    assert (direct.status, through.status, direct.text == through.text) == (200, 200, True)


@pytest.mark.parametrize("limit", ["bytes", "values"])
def test_a_body_at_a_limit_is_moved(serve: Serve, front: Front, sim: Server, limit: str) -> None:
    pods = [serve(devices="sim:10ms") for _ in range(2)]
    body = completion(100, user="")
    body |= (
        {"user": "a" * ((16 << 20) - len(json.dumps(body)))}
        if limit == "bytes"
        else {"user": None, "metadata": [0] * ((1 << 20) - 6)}
    )
    gateway = front(*pods)
    chunks = gateway.send(COMPLETIONS, body).chunks()
    had = next(chunks)
    holder(pods).process.kill()
    assert text_of([had, *chunks]) == undisturbed(sim, completion(100))
    assert gateway.request("POST", COMPLETIONS, body | {"n": 1}).status in (400, 413)
