"""A stream with nothing to say gives real events, since some clients' idle timers do not count comments."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from agents.clients import gathered, read_until, request, user
from agents.engines import chats_only, said
from conftest import Wrap
from support import PATIENCE, Call, Front, Json, Server
from support.fakes.scripted_server import Scripted
from support.readers import MESSAGES, RESPONSES, named_events
from support.steering import steer, steered

pytestmark = pytest.mark.slow

# A path, what else the request has, and the event that keeps its stream alive.
STREAMS = [
    (MESSAGES, {}, "ping"),
    (RESPONSES, {"store": False}, "keepalive"),
    (RESPONSES, {"store": True}, "keepalive"),
]


def open_streams(server: Server, **fields: object) -> list[tuple[Iterator[Json], str]]:
    return [
        (named_events(server.send(path, request(path, stream=True, **more, **fields))), kind)
        for path, more, kind in STREAMS
    ]


def until_kept_alive(events: Iterator[Json], kind: str) -> list[Json]:
    had = read_until(events, kind)
    if kind == "keepalive":
        # It takes no number, so that `starting_after` stays right.
        assert had[-1]["sequence_number"] == had[-2]["sequence_number"]
    return had


def test_a_held_stream_gets_events_that_the_sdks_pass_over(
    scripted: Callable[..., Scripted], front: Front, vacant: int
) -> None:
    gateway = front(f"127.0.0.1:{vacant}", served_model_name="odd")

    def with_openai() -> str:
        with gateway.client.responses.stream(model="odd", input="Hi") as stream:
            return stream.get_final_response().output_text

    def with_anthropic() -> str:
        with (
            anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0) as client,
            client.messages.stream(model="odd", max_tokens=9, messages=[user("Hi")]) as stream,
        ):
            return stream.get_final_text()

    with ThreadPoolExecutor() as pool:
        through_sdks = [pool.submit(with_openai), pool.submit(with_anthropic)]
        gateway.wait_for_status(held=2)
        streams = open_streams(gateway, model="odd")
        had = [until_kept_alive(*stream) for stream in streams]
        scripted(chats_only(), port=vacant)
        assert [it.result() for it in through_sdks] == ["fine"] * 2
    assert [gathered([*start, *events]).text for start, (events, _) in zip(had, streams, strict=True)] == ["fine"] * 3


def test_so_does_one_whose_engine_falls_silent_and_a_client_that_follows_it(
    scripted: Callable[..., Scripted], front: Front
) -> None:
    may_go_on = threading.Event()

    def pausing(chat: Json) -> Iterator[object]:
        _, chunks = said(chat, {"content": "fine"})
        yield from chunks[:3]
        may_go_on.wait(PATIENCE)
        yield from chunks[3:]

    gateway = front(scripted(lambda _, chat: (200, pausing(chat))), token_timeout="5m")
    streams = open_streams(gateway)
    stored = gateway.ask("POST", RESPONSES, request(RESPONSES, background=True))["id"]
    streams.append((named_events(Call(gateway.api, "GET", f"{RESPONSES}/{stored}?stream=true", None, {})), "keepalive"))
    had = [until_kept_alive(*stream) for stream in streams]
    may_go_on.set()
    assert [gathered([*start, *events]).text for start, (events, _) in zip(had, streams, strict=True)] == ["fine"] * 4


def test_so_does_one_on_wrap_that_waits_for_its_first_token(wrap: Wrap) -> None:
    server = wrap(steered())
    steer(server, paused=True)
    streams = open_streams(server)
    had = [until_kept_alive(*stream) for stream in streams]
    steer(server, paused=False)
    assert [gathered([*start, *events]).output_tokens for start, (events, _) in zip(had, streams, strict=True)] == [
        4
    ] * 3
