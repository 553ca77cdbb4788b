"""With a real Redis, a response outlives its gateway, its pod and its connection."""

import signal
from collections.abc import Iterator
from itertools import islice

import pytest

from conftest import Start
from support import Front, Json, Serve, Server, fake_vllm, holder, wait_until
from support.engines import wait_for_trials
from support.readers import CALLING, RESPONSES, asking, assert_whole, essence, events_of, rest_of, uncut, wait_for_end
from support.redis import Redis, running_redis

TAKEN_OVER = "lastword_responses_taken_over_total"


@pytest.fixture
def redis() -> Iterator[Redis]:
    with running_redis() as redis:
        yield redis


def wait_until_all_end(redis: Redis) -> None:
    """With no request that could wake one."""
    wait_until(lambda: redis.command("zcard", "lastword:background") == "0", "the background responses to end")


@pytest.mark.parametrize("fields", [{}, CALLING], ids=["text", "call"])
def test_a_response_is_continued_from_the_store_after_every_event(serve: Serve, redis: Redis, fields: Json) -> None:
    servers, body = [serve(devices="sim:15ms", store=redis.url) for _ in range(2)], asking(40, stream=True) | fields
    count = len(list(events_of(servers[0].send(RESPONSES, body))))
    calls = {cut: servers[0].send(RESPONSES, body) for cut in range(1, count)}
    streams, had = {cut: events_of(call) for cut, call in calls.items()}, {cut: [] for cut in calls}
    for at in range(1, count):
        for cut in range(at, count):
            had[cut].append(next(streams[cut]))
        calls[at].close()
    for events in had.values():
        servers[1].request("GET", f"{RESPONSES}/{events[0]['response']['id']}")
    expected = uncut(servers[0], body)
    for events in had.values():
        assert essence(assert_whole(events + list(rest_of(servers[1], events)))) == expected
    assert servers[1].metric(TAKEN_OVER) > 0


@pytest.mark.parametrize("engine", ["sim", "--plugin=on", "--plugin=off"])
def test_the_gateway_and_the_pod_are_killed_at_once(
    serve: Serve, start: Start, front: Front, redis: Redis, engine: str
) -> None:
    fake = fake_vllm(engine, "--repeatable", "--release=0.35", "--step=0.02")
    pods = [serve(devices="sim:20ms") if engine == "sim" else start(fake) for _ in range(2)]
    first, second = (front(pod, store=redis.url) for pod in pods)
    # Only then does stock vLLM get the very ids, and so give the uncut answer.
    wait_for_trials(second)
    body = asking(60, input="word " * 500, ignore_eos=True)
    unasked = first.request("POST", RESPONSES, body | {"background": True}).json()
    had = list(islice(events_of(first.send(RESPONSES, body | {"stream": True})), 10))
    first.process.kill()
    pods[0].process.kill()
    assert essence(assert_whole(had + list(rest_of(second, had)))) == uncut(second, body)
    wait_until_all_end(redis)
    assert second.metric(TAKEN_OVER) == 2
    assert essence(wait_for_end(second, unasked)) == uncut(second, body)


def test_a_background_response_waits_for_a_gateway_and_a_pod_that_start_late(
    serve: Serve, front: Front, redis: Redis, vacant: int, sim: Server
) -> None:
    pod, key = serve(devices="sim:20ms", api_key="secret"), {"Authorization": "Bearer secret"}
    first, body = front(pod, store=redis.url, api_key="secret"), asking(200, background=True)
    response = first.request("POST", RESPONSES, body, key).json()
    wait_until(lambda: pod.metric("vllm:generation_tokens_total") > 10, "some tokens")
    first.process.kill()
    pod.process.kill()
    second = front(f"127.0.0.1:{vacant}", store=redis.url, api_key="secret", hold_timeout="200ms")
    assert second.wait_for_log("Response taken over and put back")["code"] == "no_pod"
    later = serve(port=vacant, api_key="secret")
    wait_until_all_end(redis)
    assert essence(wait_for_end(second, response, key)) == uncut(sim, body)
    assert later.metric("vllm:generation_tokens_total") < 200
    assert "secret" not in redis.command("--no-raw", "eval", DUMP_ALL, 0)


DUMP_ALL = """
local all = {}
for _, key in ipairs(redis.call('keys', '*')) do
  local is_hash = redis.call('type', key).ok == 'hash'
  all[#all + 1] = {key, is_hash and redis.call('hgetall', key) or redis.call('lrange', key, 0, -1)}
end
return all
"""


def test_a_replica_with_another_model_or_key_leaves_a_response_to_one_that_fits(
    serve: Serve, front: Front, redis: Redis, sim: Server
) -> None:
    first, body = serve(devices="sim:20ms", store=redis.url), asking(200, background=True, stream=True)
    had = list(islice(events_of(first.send(RESPONSES, body)), 10))
    first.process.kill()
    other_model = serve(model="other", store=redis.url)
    assert other_model.wait_for_log("Response taken over and put back")["code"] == "model_mismatch"
    locked = serve(api_key="secret")
    other_key = front(locked, store=redis.url, api_key="secret", hold_timeout="200ms")
    wait_until(lambda: other_key.metric("lastword_requests_total"), "the gateway to try")
    assert locked.metric("vllm:generation_tokens_total") == 0, "its own key is not lent to a stranger's response"
    fitting = serve(store=redis.url)
    wait_until_all_end(redis)
    assert essence(assert_whole(had + list(rest_of(fitting, had)))) == uncut(sim, body)


def test_a_frozen_holder_that_wakes_after_a_takeover_cannot_write(serve: Serve, front: Front, redis: Redis) -> None:
    pod, body = serve(devices="sim:20ms"), asking(300, background=True, stream=True)
    frozen, other = (front(pod, store=redis.url) for _ in range(2))
    stream = events_of(frozen.send(RESPONSES, body))
    had = list(islice(stream, 10))
    frozen.process.send_signal(signal.SIGSTOP)
    other.wait_for_metric(TAKEN_OVER, 1)
    # Its pod has gone on meanwhile, so it wakes with tokens to write.
    frozen.process.send_signal(signal.SIGCONT)
    frozen.wait_for_metric("lastword_responses_held", 0)
    events = had + list(stream)
    assert events == had + list(rest_of(other, had)), "its client goes on from the store"
    assert_whole(events)
    assert events[-1]["response"]["usage"]["output_tokens"] == len(events) - 8 == 300
    assert frozen.status()["outcomes"]["cancelled"] == 1


def test_a_shutdown_hands_over_at_once_what_has_no_client_and_the_rest_at_its_deadline(
    serve: Serve, redis: Redis, sim: Server
) -> None:
    leaving, body = serve(devices="sim:20ms", store=redis.url, grace_period=3), asking(400)
    unasked = leaving.request("POST", RESPONSES, body | {"background": True}).json()
    stream = events_of(leaving.send(RESPONSES, body | {"stream": True}))
    had = [next(stream)]
    leaving.process.terminate()
    leaving.wait_for_metric("lastword_responses_held", 1)
    *had, error = had + list(stream)
    assert (error["code"], error["sequence_number"]) == ("shutdown", had[-1]["sequence_number"])
    assert (leaving.wait_exit(), leaving.wait_for_log("Shutdown complete")["handed_off"]) == (0, 2)
    (_, lease_ends), now = (
        redis.command("zrange", "lastword:background", 0, -1, "withscores").split(),
        redis.command("time"),
    )
    assert int(lease_ends) < 1000 * int(now.split()[0]), "the lease was given up, and not left to lapse"

    other = serve(store=redis.url)
    assert essence(assert_whole(had + list(rest_of(other, had)))) == uncut(sim, body)
    assert essence(wait_for_end(other, unasked)) == uncut(sim, body)


def test_any_replica_cancels_a_response_and_frees_its_pod(serve: Serve, front: Front, redis: Redis) -> None:
    pods = [serve(devices="sim:20ms")]
    first, second = (front(*pods, store=redis.url) for _ in range(2))
    response = first.request("POST", RESPONSES, asking(5000, background=True)).json()
    holder(pods)
    cancelled = second.request("POST", f"{RESPONSES}/{response['id']}/cancel").json()
    pods[0].wait_for_status(in_flight=0)
    assert (cancelled["status"], cancelled) == ("cancelled", wait_for_end(first, response))
    assert redis.command("zcard", "lastword:background") == "0"
