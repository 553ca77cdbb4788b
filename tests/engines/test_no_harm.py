"""Neither a field that we add to a request nor a probe fails what the bare engine would serve."""

import pytest

from conftest import Start, Wrap
from support import Front, Json, Server
from support.engines import CHAT, Answer, assert_follows, assert_reply_follows, wait_for_trials
from support.readers import message_of
from support.steering import refused, runs, steer, steered

UNSEEDED: Json = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0.7}
# Only a whole answer that may be long is asked for as a stream.
STREAMED, WHOLE = {"stream": True}, {"max_tokens": 32}
# A seed is added only where an answer could not go on but by a replay.
PLUGIN, GENERIC = "--plugin=on", "--dialect=other"


def assert_served(server: Server, body: Json) -> None:
    if body.get("stream"):
        assert_follows(Answer(server, body, 0))
    else:
        assert_reply_follows(server.request("POST", CHAT, body), body)


@pytest.mark.parametrize(
    ("kind", "fields", "status", "asked"),
    [
        (GENERIC, ["seed"], 400, STREAMED),
        (GENERIC, ["seed"], 422, STREAMED),
        (GENERIC, ["seed"], 200, STREAMED),
        (PLUGIN, ["return_token_ids"], 400, STREAMED),
        (PLUGIN, ["return_token_ids"], 422, STREAMED),
        (PLUGIN, ["include_reasoning"], 400, STREAMED | {"include_reasoning": False}),
        (PLUGIN, ["stream"], 400, WHOLE),
        (PLUGIN, ["stream_options"], 400, WHOLE),
        (PLUGIN, ["return_token_ids", "stream"], 400, WHOLE),
    ],
    ids=str,
)
def test_an_added_field_that_is_refused_is_dropped_and_not_sent_again(
    start: Start, front: Front, kind: str, fields: list[str], status: int, asked: Json
) -> None:
    engine = start(steered(kind, step=0))
    gateway = front(engine)
    wait_for_trials(gateway)
    steer(engine, refuses=fields, refusal_status=status)
    assert_served(gateway, UNSEEDED | asked)
    at_first = refused(engine)
    assert fields[0] in at_first
    assert_served(gateway, UNSEEDED | asked)
    assert (refused(engine), len(runs(engine))) == (at_first, 2)


def test_a_wrapped_engine_that_never_takes_a_seed_serves_every_api(wrap: Wrap) -> None:
    server = wrap(steered(GENERIC, step=0, refuses=["seed"]))
    assert message_of(server, UNSEEDED | {"model": "fake", "stream": True})["stop_reason"] == "max_tokens"
    assert_served(server, UNSEEDED | STREAMED)
    assert_served(server, UNSEEDED)
    assert len(refused(server)) == 1


@pytest.mark.parametrize("field", ["seed", "top_k"])
def test_the_refusal_of_a_clients_own_field_is_the_clients_and_teaches_nothing(
    start: Start, front: Front, field: str
) -> None:
    engine = start(steered(GENERIC, step=0))
    gateway = front(engine)
    wait_for_trials(gateway)
    steer(engine, refuses=[field])
    reply = gateway.request("POST", CHAT, UNSEEDED | {"stream": True, field: 5})
    assert (reply.status, reply.json()["error"]["message"]) == (400, f"This backend does not support `{field}`.")
    steer(engine, refuses=[])
    assert_served(gateway, UNSEEDED | STREAMED)
    assert "seed" in runs(engine)[-1]["fields"]


@pytest.mark.slow
@pytest.mark.parametrize("through", ["gateway", "wrap"])
def test_no_probe_ends_a_stream_on_an_engine_with_one_lock(
    start: Start, front: Front, wrap: Wrap, through: str
) -> None:
    command = steered(GENERIC, has_one_lock=True)
    server = wrap(command) if through == "wrap" else front(start(command))
    # It lasts for more than two probes' intervals.
    assert_served(server, UNSEEDED | {"stream": True, "max_tokens": 250})
    assert server.metric("lastword_moves_total") == 0
