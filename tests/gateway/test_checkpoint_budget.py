"""A stream that outgrows any usable resume string goes on, and the gateway stops keeping it."""

import itertools
import json
import threading
from collections.abc import Callable, Iterator

import pytest

from lastword_check import chat
from support import PATIENCE, Front, Json, memory
from support.engines import CHAT
from support.fakes.scripted_server import Scripted, chat_chunk

pytestmark = pytest.mark.busy

PIECE_BYTES = 64 << 10
BODY = chat("Hi", max_tokens=100_000, stream=True)


def pieces(mebibytes: int) -> Iterator[Json]:
    return (chat_chunk({"content": str(at).ljust(PIECE_BYTES)}) for at in range((mebibytes << 20) // PIECE_BYTES))


def test_a_huge_stream_is_whole_and_takes_bounded_memory(scripted: Callable[..., Scripted], front: Front) -> None:
    def events() -> Iterator[object]:
        yield from pieces(64)
        is_measured.wait(PATIENCE)
        yield from (chat_chunk({}, "stop"), "[DONE]")

    is_measured = threading.Event()
    gateway = front(scripted(lambda *_: (200, events())))
    idle, chunks = memory(gateway.process.pid, "VmRSS"), gateway.send(CHAT, BODY).chunks()
    assert all(next(chunks)["choices"] == sent["choices"] for sent in pieces(64))
    grown = memory(gateway.process.pid, "VmRSS") - idle
    is_measured.set()
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == ["stop"]
    # A resume string is usable up to 12 MiB, and the allocator may keep what it has freed.
    assert grown < 48


def test_a_huge_stream_that_is_cut_ends_in_an_error(scripted: Callable[..., Scripted], front: Front) -> None:
    def script(*_: object) -> tuple[int, object]:
        return 200, itertools.chain(pieces(14), [chat_chunk({}, "stop"), "[DONE]"] if len(engine.posts) > 1 else [])

    engine = scripted(script)
    gateway = front(engine, hold_timeout="5s")
    *had, last = gateway.send(CHAT, BODY).events()
    assert "error" in last
    assert [json.loads(data)["choices"] for data in had] == [sent["choices"] for sent in pieces(14)]
    assert (len(engine.posts), gateway.wait_for_status(in_flight=0)["outcomes"]["failed"]) == (1, 1)
