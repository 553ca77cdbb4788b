"""No key can take all of a queue, and no client can pass the others in it or hide its loss."""

import signal
from pathlib import Path

import pytest

from keys.holders import ANN, BOB, COMPLETIONS, bearer
from support import Call, Front, Json, Serve, Server, completion, last_error, wait_until
from support.cuts import cuts, events

AS_A_GATEWAY = {"Lastword-Gateway": "1", "Lastword-Move": "begun", "Lastword-Proof": "0"}


def queue_up(server: Server, pod: Server, name: str, headers: dict[str, str], **fields: object) -> Call:
    """Returns once it waits on the pod."""
    queued = pod.status()["queued"]
    call = server.send(COMPLETIONS, completion(3) | fields, headers | {"X-Request-Id": name})
    pod.wait_for_status(queued=queued + 1)
    return call


def order_served(pod: Server, blocker: Call, count: int) -> list[str]:
    def lines() -> list[Json]:
        return [it for it in pod.logs("Request ended") if it["outcome"] == "completed" and len(it["request_id"]) < 9]

    blocker.close()
    wait_until(lambda: len(lines()) == count, "every request to end")
    return [it["request_id"] for it in lines()]


def block(server: Server, key: str = ANN) -> Call:
    call = server.send(COMPLETIONS, completion(8000), bearer(key))
    next(call.events())
    return call


@pytest.mark.parametrize("checker", ["pod", "gateway", "both"])
def test_names_take_turns_and_each_has_a_limit_of_its_own(serve: Serve, front: Front, keys: Path, checker: str) -> None:
    pod = serve(devices="sim:10ms", max_num_seqs=1, max_queue=3, api_key_file=None if checker == "gateway" else keys)
    server = pod if checker == "pod" else front(pod, api_key_file=keys)
    blocker = block(server)
    for name in ("a1", "a2", "a3"):
        queue_up(server, pod, name, bearer(ANN))
    assert server.request("POST", COMPLETIONS, completion(1), bearer(ANN)).status == 429
    for name in ("b1", "b2"):
        queue_up(server, pod, name, bearer(BOB))
    assert order_served(pod, blocker, 5) == ["b1", "a1", "b2", "a2", "a3"]


def test_they_take_turns_for_the_kv_cache_too(serve: Serve, keys: Path) -> None:
    pod = serve(devices="sim:20ms", max_model_len=2048, kv_cache_tokens=2048, no_prefix_cache=True, api_key_file=keys)
    blocker = pod.send(COMPLETIONS, completion(900) | {"prompt": [100] * 1100}, bearer(ANN))
    next(blocker.events())
    for count, name in enumerate(["a1", "a2", "a3", "b1", "b2", "a4"], 1):
        headers = bearer(ANN if name[0] == "a" else BOB) | {"X-Request-Id": name}
        pod.send(COMPLETIONS, completion(3) | {"prompt": [100] * 1100}, headers)
        pod.wait_for_metric("vllm:num_requests_waiting", count)
    assert order_served(pod, blocker, 6) == ["a1", "b1", "a2", "b2", "a3", "a4"]


def test_so_they_have_among_the_requests_that_a_gateway_holds(
    serve: Serve, front: Front, keys: Path, vacant: int
) -> None:
    gateway = front(f"127.0.0.1:{vacant}", api_key_file=keys, max_held=2)
    calls = [gateway.send(COMPLETIONS, completion(1), bearer(ANN)) for _ in range(2)]
    gateway.wait_for_status(held=2)
    assert gateway.request("POST", COMPLETIONS, completion(1), bearer(ANN)).status == 429
    calls.append(gateway.send(COMPLETIONS, completion(1), bearer(BOB)))
    gateway.wait_for_status(held=3)
    serve(port=vacant)
    assert [list(call.events())[-1] for call in calls] == ["[DONE]"] * 3


@pytest.mark.slow
def test_one_name_cannot_take_all_the_memory_for_bodies(front: Front, keys: Path, vacant: int) -> None:
    gateway, body = front(f"127.0.0.1:{vacant}", api_key_file=keys), b'{"prompt": "%s"}' % (b"a" * (15 << 20))
    for count in range(1, 18):
        gateway.send(COMPLETIONS, body, bearer(ANN))
        gateway.wait_for_status(held=count)
    assert gateway.request("POST", COMPLETIONS, body[: 4 << 20], bearer(ANN)).status == 429
    gateway.send(COMPLETIONS, body, bearer(BOB))
    gateway.wait_for_status(held=18)


@pytest.mark.parametrize("way", ["two keys", "a gateway token", "through a gateway"])
def test_a_client_that_says_it_is_a_gateway_waits_its_turn(serve: Serve, front: Front, keys: Path, way: str) -> None:
    flags = {"two keys": {"api_key_file": keys}, "a gateway token": {"gateway_token": "token"}}.get(way, {})
    pod = serve(devices="sim:10ms", max_num_seqs=1, **flags)
    server = pod if flags else front(pod)
    blocker = block(server)
    queue_up(server, pod, "first", bearer(ANN))
    queue_up(server, pod, "pushy", bearer(ANN) | AS_A_GATEWAY)
    assert order_served(pod, blocker, 2) == ["first", "pushy"]


@pytest.mark.parametrize("through_a_gateway", [False, True])
@pytest.mark.parametrize("has_strangers", [False, True])
def test_a_clients_resume_string_passes_no_stranger(
    serve: Serve, front: Front, sim: Server, keys: Path, has_strangers: bool, through_a_gateway: bool
) -> None:
    flags = {"api_key_file": keys} if has_strangers else {}
    pod = serve(devices="sim:10ms", max_num_seqs=1, **({} if through_a_gateway else flags))
    server = front(pod, **flags) if through_a_gateway else pod
    string = next(it for it, _ in cuts(events(sim, COMPLETIONS, completion(3))) if it.count(".") > 1)
    blocker = block(server, BOB)
    queue_up(server, pod, "first", bearer(ANN))
    queue_up(server, pod, "no token", bearer(BOB), resume=".".join(string.split(".")[:2]))
    queue_up(server, pod, "begun", bearer(BOB), resume=string)
    expected = ["first", "no token", "begun"] if has_strangers else ["begun", "first", "no token"]
    assert order_served(pod, blocker, 3) == expected


def test_a_gateway_counts_the_loss_of_a_client_that_says_it_is_one(serve: Serve, front: Front) -> None:
    pod = serve(devices="sim:10ms")
    gateway = front(pod, hold_timeout="200ms")
    call = gateway.send(COMPLETIONS, completion(2000), AS_A_GATEWAY)
    next(call.events())
    pod.process.kill()
    assert (last_error(call)["code"], gateway.metric("lastword_requests_lost_total")) == ("no_pod", 1)


def test_so_does_a_pod(serve: Serve, keys: Path) -> None:
    pod = serve(devices="sim:10ms", grace_period=3, api_key_file=keys)
    next(pod.send(COMPLETIONS, completion(8000), bearer(BOB) | AS_A_GATEWAY).events())
    pod.process.terminate()
    assert pod.wait_for_log("Request ended", key_name="bob")["lost"] is True


def test_a_prefill_that_a_client_calls_a_warm_up_counts_for_its_name(serve: Serve, keys: Path) -> None:
    pod = serve(api_key_file=keys)
    body, headers = completion(1) | {"prompt": [100] * 40}, bearer(BOB) | {"Lastword-Move": "warm-up"}
    assert pod.request("POST", COMPLETIONS, body, headers).status == 200
    wait_until(lambda: pod.metric("lastword_key_tokens_total", key_name="bob", kind="input") == 40, "its tokens")


@pytest.mark.parametrize("secret", ["api_key_file", "gateway_token"])
def test_a_pod_believes_its_real_gateway(serve: Serve, front: Front, keys: Path, vacant: int, secret: str) -> None:
    flags = {secret: keys if secret == "api_key_file" else "token"}
    first = serve(devices="sim:10ms", **flags)
    gateway = front(first, f"127.0.0.1:{vacant}", **flags)
    next(gateway.send(COMPLETIONS, completion(300), bearer(ANN) | {"X-Request-Id": "moved"}).events())
    first.process.send_signal(signal.SIGSTOP)
    second = serve(devices="sim:1ms", max_num_seqs=1, port=vacant, **flags)
    blocker = block(second)
    queue_up(second, second, "new", bearer(BOB))
    first.process.kill()
    second.wait_for_status(queued=2)
    assert order_served(second, blocker, 2) == ["moved", "new"]
