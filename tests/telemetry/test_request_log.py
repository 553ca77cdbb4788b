"""Each request leaves one line, and one id finds it in every process that it passed."""

import json
import os
import re
import signal
import socket
import time

import pytest

from conftest import Start, Wrap
from support import Front, Json, Serve, Server, completion, fake_vllm, holder, last_error, wait_until
from support.engines import CHAT
from support.readers import RESPONSES, asking, wait_for_end
from support.redis import running_redis

COMPLETIONS, ENDED, LOST = "/v1/completions", "Request ended", "lastword_requests_lost_total"
ID = {"X-Request-Id": "from the client"}
HELLO = {"model": "sim", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}
BODIES = {CHAT: HELLO, "/v1/messages": HELLO, "/v1/responses": {"model": "sim", "input": "Hi", "max_output_tokens": 16}}


def line_of(server: Server, **fields: object) -> Json:
    return server.wait_for_log(ENDED, request_id=ID["X-Request-Id"], **fields)


def moves(line: Json) -> list[tuple[str, str, int]]:
    found = re.findall(r"([^;]+?) \((\w+) at [\d.]+ s, after (\d+) tokens\)(?:; |$)", line["moved_from"])
    assert len(found) == line["moves"]
    return [(place, cause, int(tokens)) for place, cause, tokens in found]


def test_one_id_tells_a_moved_requests_whole_way(serve: Serve, front: Front) -> None:
    pods = [serve(devices="sim:10ms") for _ in range(3)]
    gateway = front(*pods)
    call = gateway.send(COMPLETIONS, completion(600, model="sim"), ID)
    first_chunk = next(call.chunks())
    drained = holder(pods)
    drained.process.terminate()
    assert drained.wait_exit() == 0
    killed = holder(pods)
    for _ in range(line_of(drained)["output_tokens"] + 20):
        next(call.chunks())
    killed.process.kill()
    assert list(call.chunks())
    [last] = (pod for pod in pods if pod not in (drained, killed))

    line = line_of(gateway)
    assert call.response.headers.get_all("X-Request-Id") == [ID["X-Request-Id"]]
    expected = {"method": "POST", "route": COMPLETIONS, "status": 200, "model": "sim", "outcome": "completed"}
    expected |= {"response_id": first_chunk["id"], "output_tokens": 600, "pod": f"http://{last.api}"}
    assert expected.items() <= line.items()
    assert 0 < line["first_token_seconds"] < line["seconds"]
    assert "lost" not in line
    (*first, before), (*second, later) = moves(line)
    assert [first, second] == [[f"http://{drained.api}", "pod_draining"], [f"http://{killed.api}", "pod_lost"]]
    assert 0 < before < later < 600
    assert line_of(drained)["outcome"] == "handed_off"
    assert line_of(killed, warm_up=True)["outcome"] == "cancelled"
    assert line_of(last, outcome="completed", worker=0)["input_tokens"] == line["input_tokens"] > 0
    assert len(gateway.logs(ENDED)) == 1
    assert [server.metric(LOST) for server in (gateway, last)] == [0, 0]


def test_a_move_between_workers_names_the_worker(serve: Serve) -> None:
    server = serve(devices="sim:10ms")
    call = server.send(COMPLETIONS, completion(100), ID)
    next(call.chunks())
    os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
    assert list(call.chunks())
    line = line_of(server, outcome="completed", output_tokens=100)
    assert [move[:2] for move in moves(line)] == [("worker 0", "worker_lost")]
    assert 0 < line["waited_seconds"] < line["seconds"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_every_api_leaves_one_line_with_its_tokens(serve: Serve, front: Front, route: str, streamed: bool) -> None:
    pod = serve()
    gateway = front(pod)
    body = BODIES[route] | {"stream": streamed}
    assert gateway.request("POST", route, body, ID).status == 200
    outer, inner = line_of(gateway, route=route, status=200, outcome="completed"), line_of(pod, route=CHAT)
    assert [outer[name] for name in ("input_tokens", "output_tokens")] == [
        inner["input_tokens"],
        body.get("max_tokens", 16),
    ]
    assert outer["response_id"].startswith("resp_" if route == "/v1/responses" else "chatcmpl-")
    assert [len(server.logs(ENDED)) for server in (gateway, pod)] == [1, 1]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_line_has_vllms_own_counts(wrap: Wrap, streamed: bool) -> None:
    server = wrap(fake_vllm())
    body = {"messages": HELLO["messages"], "max_tokens": 9, "seed": 1}
    usage = server.request("POST", CHAT, body).json()["usage"]
    assert server.request("POST", CHAT, body | {"stream": streamed}, ID).status == 200
    line_of(server, input_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"])


def test_a_background_response_is_logged_when_it_ends(serve: Serve) -> None:
    server = serve(devices="sim:10ms")
    body = {"input": "Hi", "max_output_tokens": 50, "background": True}
    made = server.request("POST", "/v1/responses", body, ID).json()
    line_of(server, response_id=made["id"], status=200, outcome="completed", output_tokens=50)


def test_refusals_are_logged_and_counted_and_probes_are_not(serve: Serve, front: Front) -> None:
    gateway, key = front(serve(api_key="key"), api_key="key"), {"Authorization": "Bearer key"}
    for path in ("/health", "/metrics", "/v2/health/ready"):
        assert gateway.request("GET", path, headers=key).status == 200
    replies = {
        "invalid_api_key": gateway.request("POST", CHAT, HELLO),
        "no_such_route": gateway.request("GET", "/nothing", headers=key),
        "model_not_found": gateway.request("POST", CHAT, HELLO | {"model": "other"}, key),
        "invalid_value": gateway.request("POST", "/v1/messages", HELLO | {"max_tokens": "many"}, key),
    }
    for code, reply in replies.items():
        gateway.wait_for_log(ENDED, request_id=reply.headers["X-Request-Id"], status=reply.status, error=code)
    assert replies["invalid_value"].json()["request_id"] == replies["invalid_value"].headers["X-Request-Id"]
    assert len({line["request_id"] for line in gateway.logs(ENDED)}) == len(gateway.logs(ENDED)) == 4
    counts = {
        status: gateway.metric("lastword_http_responses_total", status=status) for status in ("200", "401", "404")
    }
    assert counts == {"200": 0, "401": 1, "404": 2}
    assert gateway.metric(LOST) == 0


def test_a_client_that_leaves_before_its_response_is_a_499(serve: Serve) -> None:
    server = serve(devices="sim:20ms")
    call = server.send(COMPLETIONS, completion(5000, stream=False), ID)
    server.wait_for_status(in_flight=1)
    call.close()
    line_of(server, status=499, outcome="cancelled")
    assert server.metric("lastword_http_responses_total", status="499") == 1


@pytest.mark.parametrize("given", ["", "a" * 201, "caf\xe9"])
def test_an_id_that_cannot_be_used_is_replaced(sim: Server, given: str) -> None:
    reply = sim.request("GET", "/v1/models", headers={"X-Request-Id": given})
    assert re.fullmatch("[0-9a-f]{32}", reply.headers["X-Request-Id"])
    sim.wait_for_log(ENDED, request_id=reply.headers["X-Request-Id"], outcome="completed")


def test_a_clients_text_stays_text_in_the_line(serve: Serve) -> None:
    pod = serve()
    with Server("gateway", backends=pod.api, log_format="text") as gateway:
        listening = wait_until(lambda: re.search(r"api=(\S+)", "".join(gateway.lines)), "its address")
        wait_until(lambda: any("Ready" in line for line in gateway.lines), "its pod")
        body = HELLO | {"model": "a\nforged \x1b[31m" + "x" * 5000}
        assert gateway.send(CHAT, body, {"X-Request-Id": '" lost=true'}, via=listening[1]).reply().status == 404
        line = wait_until(lambda: next((line for line in gateway.lines if ENDED in line), None), "its line")
    assert r'request_id="\" lost=true"' in line
    assert r"a\nforged" in line
    assert "\x1b" not in line
    assert len(line) < 1000


def test_a_loss_is_counted_once_by_the_process_that_the_client_called(wrap: Wrap, front: Front) -> None:
    pod = wrap(fake_vllm())
    gateway = front(pod)
    body = {"messages": [{"role": "user", "content": "!poison!"}]}
    assert gateway.request("POST", CHAT, body, ID).status == 500
    line_of(gateway, level="WARN", lost=True, outcome="failed", error="too_many_moves")
    assert "lost" not in line_of(pod, outcome="failed")
    assert [server.metric(LOST) for server in (gateway, pod)] == [1, 0]


@pytest.mark.parametrize("resumes", [False, True])
def test_an_answer_that_no_pod_takes_is_lost_unless_its_client_resumes(
    serve: Serve, front: Front, resumes: bool
) -> None:
    pod = serve(devices="sim:10ms")
    gateway = front(pod, hold_timeout="500ms")
    call = gateway.send(COMPLETIONS, completion(5000), ID | {"lastword-resume": str(int(resumes))})
    next(call.events())
    pod.process.kill()
    assert last_error(call)["code"] == "no_pod"
    assert line_of(gateway, outcome="failed", error="no_pod", status=200)["waited_seconds"] >= 0.5
    assert gateway.metric(LOST) == (not resumes)


def test_a_caller_that_resumes_cannot_resume_an_embedding(front: Front, vacant: int) -> None:
    gateway = front(f"127.0.0.1:{vacant}", hold_timeout=0)
    assert gateway.request("POST", "/v1/embeddings", {"input": "Hi"}, {"Lastword-Resume": "1"}).status == 503
    gateway.wait_for_metric(LOST, 1)


@pytest.mark.redis
def test_a_response_that_fails_before_it_is_stored_is_lost(front: Front, vacant: int) -> None:
    with running_redis() as redis:
        gateway = front(f"127.0.0.1:{vacant}", hold_timeout=0, store=redis.url)
        gateway.wait_for_metric("lastword_store_up", 1)
        assert gateway.request("POST", RESPONSES, asking(20, background=True), ID).status == 503
        line_of(gateway, lost=True, error="no_pod")
        assert gateway.metric(LOST) == 1


def test_a_stored_response_that_only_waits_for_a_pod_is_no_loss(serve: Serve, front: Front) -> None:
    pod = serve(devices="sim:10ms")
    gateway = front(pod, hold_timeout="200ms")
    made = gateway.request("POST", RESPONSES, asking(5000, background=True), ID).json()
    pod.process.kill()
    line_of(gateway, error="no_pod")
    serve(devices="sim:0ms", port=pod.api.rpartition(":")[2])
    assert wait_for_end(gateway, made)["usage"]["output_tokens"] == 5000
    assert gateway.metric(LOST) == 0


@pytest.mark.redis
def test_the_line_does_not_wait_for_a_store_that_is_down(serve: Serve) -> None:
    with running_redis() as redis:
        server = serve(devices="sim:10ms", store=redis.url)
        server.wait_for_metric("lastword_store_up", 1)
        events = server.send(RESPONSES, asking(5000, stream=True), ID).events()
        next(events)
        redis.kill()
        assert list(events)
        line_of(server, status=200)


def test_an_engines_refusal_is_no_loss(start: Start, front: Front) -> None:
    gateway = front(start(fake_vllm()))
    assert gateway.request("POST", CHAT, HELLO | {"model": "other"}, ID).status == 404
    assert "lost" not in line_of(gateway, status=404, model="other", outcome="refused")


def test_a_request_that_is_dropped_while_its_client_reads_nothing_still_has_its_line(serve: Serve) -> None:
    server = serve(devices="sim:0ms", grace_period=3)
    body = json.dumps(completion(8000, n=16, logprobs=20))
    with socket.create_connection(("127.0.0.1", int(server.api.rpartition(":")[2]))) as connection:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nX-Request-Id: stuck\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        server.wait_for_status(in_flight=1)
        server.process.terminate()
        assert server.wait_exit() == 3
    server.wait_for_log(ENDED, request_id="stuck", outcome="dropped", lost=True, error="shutdown")


@pytest.mark.slow
def test_an_exit_waits_for_a_slow_scraper_to_see_a_loss_and_not_for_one_that_has_gone(
    front: Front, vacant: int
) -> None:
    # With an hour of grace, a wait for the scraper that has gone would outlast the test's patience.
    gateway = front(f"127.0.0.1:{vacant}", hold_timeout=0, grace_period=3600)

    def scrape() -> str:
        return gateway.request("GET", "/metrics", headers={"User-Agent": "slow"}).text

    scrape()
    time.sleep(6)
    scrape()
    assert gateway.request("POST", COMPLETIONS, completion(2)).status == 503
    gateway.process.terminate()
    time.sleep(5)
    assert f"{LOST} 1" in scrape()
    assert gateway.wait_exit() == 0
