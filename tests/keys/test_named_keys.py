"""`--api-key-file`: keys change with no restart, and their names own responses, log lines and counts."""

from pathlib import Path

import pytest

from conftest import Wrap
from keys.holders import ANN, BOB, COMPLETIONS, bearer, key_file
from support import Front, Serve, Server, completion, fake_vllm, holder, last_error, run, wait_until
from support.readers import RESPONSES, asking, wait_for_end
from support.redis import running_redis

NEW = "ann-new-secret"


def status(server: Server, key: str, path: str = "/v1/models") -> int:
    return server.request("GET", path, headers=bearer(key)).status


def test_a_name_keeps_its_responses_while_its_key_is_replaced(serve: Serve, keys: Path) -> None:
    server = serve(api_key_file=keys)
    made = server.request("POST", RESPONSES, asking(2), bearer(ANN)).json()
    path = f"{RESPONSES}/{made['id']}"
    for text, expected in [(f"ann {ANN}\nann {NEW}\n", [200, 200, 404]), (f"ann {NEW}\n", [401, 200, 404])]:
        key_file(keys.parent, f"{text}bob {BOB}\n")
        wait_until(lambda it=expected: [status(server, key, path) for key in (ANN, NEW, BOB)] == it, f"{expected}")
    following = asking(2, previous_response_id=made["id"])
    assert [server.request("POST", RESPONSES, following, bearer(key)).status for key in (NEW, BOB)] == [200, 404]


def test_a_broken_file_changes_nothing_and_an_empty_one_lets_nobody_in(serve: Serve, keys: Path) -> None:
    server = serve(api_key_file=keys)
    key_file(keys.parent, f"bob {BOB}\n{NEW}\n")
    cause = server.wait_for_log("--api-key-file cannot be used, so the keys stay as they were")["cause"]
    assert (cause.startswith("line 2 "), status(server, ANN)) == (True, 200)
    key_file(keys.parent, "")
    wait_until(lambda: status(server, ANN) == 401, "the key to be refused")
    assert server.request("GET", "/v1/models").status == 401
    assert "secret" not in "".join(server.lines)


@pytest.mark.parametrize(("text", "cause"), [("", "no key"), (ANN, "line 1"), (None, "No such file")])
def test_a_server_does_not_start_on_a_file_that_it_cannot_use(tmp_path: Path, text: str | None, cause: str) -> None:
    refused = run("lastword", "serve", api_key_file=ANN if text is None else key_file(tmp_path, text))
    assert (refused.returncode, cause in refused.stderr, ANN in refused.stderr) == (2, True, False), refused.stderr


@pytest.mark.parametrize("first", ["gateway", "pods"])
def test_a_stream_moves_while_its_key_is_being_replaced(
    serve: Serve, front: Front, tmp_path_factory: pytest.TempPathFactory, first: str
) -> None:
    """Each kubelet updates its copy of a Secret in its own time."""
    files = {reader: key_file(tmp_path_factory.mktemp(reader)) for reader in ("gateway", "pods")}
    pods = [serve(devices="sim:20ms", api_key_file=files["pods"]) for _ in range(2)]
    gateway = front(*pods, api_key_file=files["gateway"])
    events = gateway.send(COMPLETIONS, completion(200), bearer(ANN)).events()
    next(events)
    running = holder(pods)
    (other,) = (pod for pod in pods if pod is not running)
    key_file(files.pop(first).parent, f"ann {NEW}\n")
    (gateway if first == "gateway" else other).wait_for_log("API keys read")
    running.process.kill()
    other.wait_for_log("Request ended", route=COMPLETIONS, status=401)
    key_file(files.popitem()[1].parent, f"ann {NEW}\n")
    assert list(events)[-1] == "[DONE]"


@pytest.mark.redis
def test_a_response_from_before_its_key_had_a_name_is_taken_over_and_found(
    serve: Serve, front: Front, keys: Path
) -> None:
    with running_redis() as redis:
        pod = serve(devices="sim:10ms", api_key_file=keys)
        firsts = [front(pod, store=redis.url, api_key=ANN), front(pod, store=redis.url, api_key_file=keys)]
        made = [it.request("POST", RESPONSES, asking(200, background=True), bearer(ANN)).json() for it in firsts]
        for first in firsts:
            first.process.kill()
        key_file(keys.parent, f"bob {BOB}\nann {NEW}\nann {ANN}\n")
        second = front(pod, store=redis.url, api_key_file=keys)
        second.wait_for_metric("lastword_responses_taken_over_total", 2)
        for response in made:
            assert wait_for_end(second, response, bearer(NEW))["usage"]["output_tokens"] == 200
            assert status(second, BOB, f"{RESPONSES}/{response['id']}") == 404


def test_wrap_gives_its_engine_the_engines_own_key(wrap: Wrap, keys: Path) -> None:
    server = wrap(fake_vllm("--api-key=engine"), api_key_file=keys)
    assert [status(server, key) for key in (ANN, BOB, "engine")] == [200, 200, 401]


def test_lines_usage_and_losses_have_the_name(serve: Serve, front: Front, keys: Path) -> None:
    pod = serve(devices="sim:5ms")
    gateway = front(pod, api_key_file=keys, api_key="unnamed", hold_timeout="200ms")
    assert 'lastword_key_requests_lost_total{key_name="bob"} 0' in gateway.request("GET", "/metrics").text
    for key in (ANN, "unnamed"):
        usage = gateway.request("POST", COMPLETIONS, completion(5, stream=False), bearer(key)).json()["usage"]
    call = gateway.send(COMPLETIONS, completion(2000), bearer(BOB))
    next(call.events())
    pod.process.kill()
    assert last_error(call)["code"] == "no_pod"
    assert gateway.wait_for_log("Request ended", lost=True)["key_name"] == "bob"
    assert [it["key_name"] for it in gateway.logs("Request ended")] == ["ann", "api-key-1", "bob"]
    tokens = [gateway.metric("lastword_key_tokens_total", key_name="ann", kind=it) for it in ("input", "output")]
    assert tokens == [usage["prompt_tokens"], 5]
    assert [gateway.metric("lastword_key_requests_lost_total", key_name=it) for it in ("ann", "bob")] == [0, 1]
    assert gateway.metric("lastword_key_requests_total", key_name="ann", outcome="completed") == 1
