"""A pod gets work as fast as it takes it in, and begun answers get there first."""

import pytest

from conftest import Start, Wrap
from lastword_check import chat, gather
from support import Front, Server
from support.engines import CHAT, Answer, assert_follows, assert_reply_follows
from support.fakes.fake_vllm.oracle import fault_of
from support.steering import frozen, healths, runs, steered, wait_for_pod

pytestmark = pytest.mark.busy

SHORT = chat("Hi", max_tokens=2)


def test_the_streams_of_a_killed_pod_each_land_once_on_a_slow_one(start: Start, front: Front, vacant: int) -> None:
    first = start(steered("--plugin=on", step=0.5))
    gateway = front(first, f"127.0.0.1:{vacant}", silence_timeout="1s")
    body = chat("Hi", max_tokens=60, stream=True, stream_options={"include_usage": True})
    streams = [gateway.send(CHAT, body).chunks() for _ in range(200)]
    had = [[next(stream), next(stream)] for stream in streams]
    second = start(steered("--plugin=on", step=0, intake=0.015), vacant)
    wait_for_pod(gateway, second.api, health="ready", promise="continue")
    first.close()
    for chunks, stream in zip(had, streams, strict=True):
        assert fault_of(body, gather([*chunks, *stream])) is None
    assert len(runs(second)) == gateway.metric("lastword_moves_total") == len(streams)
    assert gateway.metric("lastword_moves_total", cause="pod_silent") == 0


def assert_serves_a_burst(server: Server, count: int) -> None:
    for call in [server.send(CHAT, SHORT) for _ in range(count)]:
        assert_reply_follows(call.reply(), SHORT)
    assert (server.metric("lastword_moves_total"), set(healths(server))) == (0, {"Ready"})


def test_a_burst_that_waits_for_a_slow_pod_is_not_held(start: Start, front: Front) -> None:
    engine = start(steered(intake=0.015))
    assert_serves_a_burst(front(engine, max_held=4, hold_timeout="500ms", silence_timeout="1s"), 200)
    assert len(runs(engine)) == 200


def test_a_burst_that_waits_for_a_slow_wrapped_engine_is_not_held(wrap: Wrap) -> None:
    server = wrap(steered(intake=0.015), max_queue=4, hold_timeout="500ms")
    assert_serves_a_burst(server, 200)
    assert (len(runs(server)), server.metric("lastword_worker_restarts_total")) == (200, 0)


@pytest.mark.parametrize(("count", "padding", "sent"), [(240, 0, 64), (40, 512 << 10, 8)], ids=["many", "large"])
def test_begun_answers_pass_new_requests_that_wait(
    start: Start, front: Front, vacant: int, count: int, padding: int, sent: int
) -> None:
    first = start(steered("--plugin=on", step=0.05))
    gateway = front(first, f"127.0.0.1:{vacant}", silence_timeout="1m", hold_timeout="30s")
    begun = [Answer(gateway, chat("Hi", max_tokens=600, user="begun")) for _ in range(4)]
    # The new requests are for an adapter that only this pod has.
    second = start(steered("--plugin=on", "--lora=adapter=path", step=0, reuses_connections=False), vacant)
    wait_for_pod(gateway, second.api, health="ready", promise="continue")
    body = SHORT | {"model": "adapter", "user": "new", "metadata": {"padding": "x" * padding}}
    with frozen(second):
        new = [gateway.send(CHAT, body) for _ in range(count)]
        gateway.wait_for_status(in_flight=count + len(begun), held=count - sent)
        first.close()
        gateway.wait_for_status(held=count - sent + len(begun))
    for answer in begun:
        assert_follows(answer)
    assert {call.reply().status for call in new} == {200}
    assert {run["user"] for run in runs(second)[-count // 3 :]} == {"new"}
