"""Slow is not dead: a late probe, a deaf engine, a closed port and our own freeze cost no request and no restart.

Each sleep is the fault itself, which must outlast a timeout.
"""

import time

import pytest

from conftest import Start, Wrap
from lastword_check import chat
from support import Engine, Front, Server
from support.engines import CHAT, Answer, assert_follows, assert_reply_follows
from support.steering import frozen, healths, runs, steer, steered, wait_for_pod

pytestmark = pytest.mark.slow

PLUGIN = "--plugin=on"
# At this step it outlasts any fault here. A test ends it by setting the step to 0.
LASTING, UNHURRIED = chat("Hi", max_tokens=600), 0.05
# Of a whole answer on the last kind, not one byte comes until its end.
KINDS = [(PLUGIN, True), (PLUGIN, False), ("--dialect=other", False)]


def finish(answer: Answer, engine: Engine | Server) -> None:
    steer(engine, step=0)
    assert_follows(answer)


def add_spare(start: Start, gateway: Server, port: int) -> Engine:
    """A second pod, which comes once the first has the requests."""
    spare = start(steered(PLUGIN, step=0), port)
    wait_for_pod(gateway, spare.api, health="ready", promise="continue")
    return spare


def test_a_pod_with_late_probes_and_flowing_tokens_keeps_its_requests(start: Start, front: Front, vacant: int) -> None:
    engine = start(steered("--dialect=other", step=UNHURRIED))
    gateway = front(engine, f"127.0.0.1:{vacant}", silence_timeout="1s")
    whole, answer = gateway.send(CHAT, LASTING), Answer(gateway, LASTING)
    spare = start(steered("--dialect=other"), vacant)
    wait_for_pod(gateway, spare.api, health="ready")
    steer(engine, probe_delay=2)
    time.sleep(3)
    assert healths(gateway, engine.api) == ["Ready"]
    finish(answer, engine)
    assert_reply_follows(whole.reply(), LASTING)
    assert (len(runs(engine)), runs(spare), gateway.metric("lastword_moves_total")) == (2, [], 0)


@pytest.mark.parametrize(("pods", "stream"), [(1, False), (2, False), (2, True)])
def test_an_engine_that_is_deaf_while_it_prefills_answers(start: Start, front: Front, pods: int, stream: bool) -> None:
    engines, body = [start(steered("--dialect=other", intake=2.5)) for _ in range(pods)], chat("Hi")
    gateway = front(*engines, silence_timeout="500ms", max_moves=1)
    if stream:
        assert_follows(Answer(gateway, body))
    else:
        assert_reply_follows(gateway.request("POST", CHAT, body), body)
    assert gateway.metric("lastword_moves_total") == 0
    assert all(len(runs(engine)) <= 1 for engine in engines)


def test_with_no_other_pod_answers_wait_for_a_frozen_one_and_go_on(start: Start, front: Front) -> None:
    engine = start(steered(PLUGIN, step=UNHURRIED))
    gateway = front(engine, silence_timeout="500ms")
    whole, answer = gateway.send(CHAT, LASTING), Answer(gateway, LASTING)
    with frozen(engine):
        wait_for_pod(gateway, health="silent")
        new = gateway.send(CHAT, chat("Hi"))
        time.sleep(0.5)
    finish(answer, engine)
    assert_reply_follows(whole.reply(), LASTING)
    assert_reply_follows(new.reply(), chat("Hi"))
    assert (len(runs(engine)), gateway.metric("lastword_moves_total")) == (3, 0)


def test_with_another_pod_answers_leave_a_frozen_one(start: Start, front: Front, vacant: int) -> None:
    engine = start(steered(PLUGIN, step=UNHURRIED))
    gateway = front(engine, f"127.0.0.1:{vacant}", silence_timeout="500ms")
    whole, answer = gateway.send(CHAT, LASTING), Answer(gateway, LASTING)
    add_spare(start, gateway, vacant)
    with frozen(engine):
        assert_follows(answer)
        assert_reply_follows(whole.reply(), LASTING)
        wait_for_pod(gateway, engine.api, health="silent", running=0)
    assert gateway.metric("lastword_moves_total", cause="pod_silent") == gateway.metric("lastword_moves_total") == 2
    wait_for_pod(gateway, engine.api, health="ready", load=0)


def test_a_race_is_called_off_when_the_silent_pod_comes_back(start: Start, front: Front, vacant: int) -> None:
    engine = start(steered(PLUGIN, step=UNHURRIED))
    gateway = front(engine, f"127.0.0.1:{vacant}", silence_timeout="1s")
    answer, spare = Answer(gateway, LASTING), start(steered(PLUGIN, "--prefill=3000"), vacant)
    wait_for_pod(gateway, spare.api, health="ready")
    with frozen(engine):
        spare.wait_for(lambda: runs(spare), "the race")
    wait_for_pod(gateway, spare.api, running=0)
    finish(answer, engine)
    assert (len(runs(engine)), gateway.metric("lastword_moves_total")) == (1, 0)


def test_an_engine_that_came_back_from_a_silence_is_allowed_a_longer_one(
    start: Start, front: Front, vacant: int
) -> None:
    engine = start(steered(PLUGIN, step=UNHURRIED))
    gateway = front(engine, f"127.0.0.1:{vacant}", silence_timeout="500ms")
    answer = Answer(gateway, LASTING)
    with frozen(engine):
        time.sleep(2.5)
    wait_for_pod(gateway, engine.api, health="ready")
    spare = add_spare(start, gateway, vacant)
    with frozen(engine):
        time.sleep(2)
    finish(answer, engine)
    assert (runs(spare), gateway.metric("lastword_moves_total")) == ([], 0)


def test_a_gateway_that_was_frozen_blames_no_pod(start: Start, front: Front, vacant: int) -> None:
    engine = start(steered(PLUGIN, step=UNHURRIED))
    gateway = front(engine, f"127.0.0.1:{vacant}", silence_timeout="1s", token_timeout="1s")
    whole, answer = gateway.send(CHAT, LASTING), Answer(gateway, LASTING)
    spare = add_spare(start, gateway, vacant)
    # As when the whole node stalls: no bytes are waiting when the gateway wakes.
    with frozen(engine), frozen(gateway):
        time.sleep(2.5)
    finish(answer, engine)
    assert_reply_follows(whole.reply(), LASTING)
    assert (len(runs(engine)), runs(spare), gateway.metric("lastword_moves_total")) == (2, [], 0)
    assert healths(gateway, engine.api) == ["Ready"]


def test_a_wrap_that_was_frozen_restarts_no_engine(wrap: Wrap) -> None:
    server = wrap(steered(PLUGIN, step=UNHURRIED), stall_timeout="1s")
    whole, answer = server.send(CHAT, LASTING), Answer(server, LASTING)
    with frozen(server):
        time.sleep(3.5)
    finish(answer, server)
    assert_reply_follows(whole.reply(), LASTING)
    assert (server.metric("lastword_moves_total"), server.metric("lastword_worker_restarts_total")) == (0, 0)
    assert len(runs(server)) == 2


def assert_finishes_with_its_port_closed(server: Server, engine: Engine | Server, stream: bool, lasts: float) -> None:
    body = chat("Hi", max_tokens=100)
    answer, whole = (Answer(server, body, 1), None) if stream else (None, server.send(CHAT, body))
    engine.wait_for(lambda: runs(engine), "the request")
    steer(engine, closes_port=True, step=lasts / body["max_tokens"])
    if answer:
        assert_follows(answer)
    if whole:
        assert_reply_follows(whole.reply(), body)
    assert server.metric("lastword_moves_total") == 0


@pytest.mark.parametrize(("kind", "stream"), KINDS)
def test_a_pod_that_closes_its_port_finishes_its_answers(start: Start, front: Front, kind: str, stream: bool) -> None:
    engine = start(steered(kind, step=UNHURRIED))
    gateway = front(engine, silence_timeout="500ms", hold_timeout="10s")
    assert_finishes_with_its_port_closed(gateway, engine, stream, lasts=2)


@pytest.mark.parametrize(("kind", "stream"), [KINDS[0], KINDS[2]])
def test_a_wrapped_engine_that_closes_its_port_finishes_its_answers(wrap: Wrap, kind: str, stream: bool) -> None:
    server = wrap(steered(kind, step=UNHURRIED))
    # Longer than a probe's interval and the 3 s that an idle engine with a closed port is given.
    assert_finishes_with_its_port_closed(server, server, stream, lasts=4.5)
    assert_follows(Answer(server, chat("Hi")))
