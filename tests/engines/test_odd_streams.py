"""Another engine's stream is read as its own clients read it."""

import json
import threading
from collections.abc import Callable, Iterator

import pytest

from lastword_check import chat
from support import PATIENCE, Front, Json, Server, fronting
from support.engines import CHAT, Answer
from support.fakes.scripted_server import Scripted, chat_chunk, scripting
from support.readers import RESPONSES, assert_whole, events_of, message_of

WORDS = [f"word{at} " for at in range(10)]
READ, LIST = '{"path":"a"}', '{"dir":"b"}'


def saying(words: list[str], finish_reason: str | None = None, index: int = 0) -> list[Json]:
    return [chat_chunk({"content": word}, finish_reason, index) for word in words]


def whole_choice(index: int) -> list[Json]:
    return [*saying(WORDS, index=index), chat_chunk({}, "stop", index)]


def test_a_stream_cut_after_empty_finish_reasons_is_continued(scripted: Callable[..., Scripted], front: Front) -> None:
    cut, whole = saying(WORDS[:4], ""), [*saying(WORDS, ""), chat_chunk({}, "stop"), "[DONE]"]
    engine = scripted(lambda *_: (200, cut if len(engine.posts) % 2 else whole))
    gateway, body = front(engine), chat("Hi", model="odd", stream=True)
    message = message_of(gateway, body)
    assert (message["content"][0]["text"], message["stop_reason"]) == ("".join(WORDS), "end_turn")
    choices = [chunk["choices"][0] for chunk in gateway.send(CHAT, body).chunks()]
    assert [it["delta"].get("content") for it in choices] == [*WORDS, None]
    assert [it["finish_reason"] for it in choices] == [*[None] * len(WORDS), "stop"]


def test_a_stream_with_only_empty_finish_reasons_is_whole_at_its_done(
    scripted: Callable[..., Scripted], front: Front
) -> None:
    engine = scripted(lambda *_: (200, [*saying(WORDS, ""), "[DONE]"]))
    choice = Answer(front(engine), chat("Hi"), 0).finish()["choices"][0]
    assert (choice["delta"]["content"], choice["finish_reason"], len(engine.posts)) == ("".join(WORDS), "stop", 1)


def test_chunks_with_an_empty_finish_reason_are_not_held_back(scripted: Callable[..., Scripted], front: Front) -> None:
    def events() -> Iterator[object]:
        yield from saying(WORDS, "")
        yield chat_chunk({}, "stop" if has_arrived.wait(PATIENCE / 2) else "length")
        yield "[DONE]"

    has_arrived = threading.Event()
    answer = Answer(front(scripted(lambda *_: (200, events()))), chat("Hi"), len(WORDS) - 1)
    has_arrived.set()
    assert answer.finish()["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("body", [chat("Hi", n=2), {"prompt": ["one", "two"]}], ids=["n", "two prompts"])
def test_a_stream_that_ends_before_a_choice_has_begun_is_continued(
    scripted: Callable[..., Scripted], front: Front, body: Json
) -> None:
    def choice(index: int) -> list[Json]:
        text = {"id": "a", "created": 1, "choices": [{"index": index, "text": "".join(WORDS), "finish_reason": "stop"}]}
        return whole_choice(index) if "messages" in body else [text]

    engine = scripted(lambda *_: (200, choice(0) if len(engine.posts) == 1 else [*choice(0), *choice(1), "[DONE]"]))
    choices = Answer(front(engine), body, 0).finish()["choices"]
    assert {at: it.get("text") or it["delta"]["content"] for at, it in choices.items()} == dict.fromkeys(
        (0, 1), "".join(WORDS)
    )


def test_an_engine_that_ignores_n_is_passed_as_it_is(scripted: Callable[..., Scripted], front: Front) -> None:
    engine = scripted(lambda *_: (200, [*whole_choice(0), "[DONE]"]))
    answer = Answer(front(engine), chat("Hi", n=2), 0).finish()
    assert (list(answer["choices"]), answer.get("error"), len(engine.posts)) == ([0], None, 1)


def part(index: int | None, arguments: str, name: str | None = None, call_id: str | None = None) -> Json:
    head = ({} if index is None else {"index": index}) | ({"id": call_id, "type": "function"} if call_id else {})
    return {"tool_calls": [head | {"function": ({"name": name} if name else {}) | {"arguments": arguments}}]}


# Each is a call of `read` and then one of `list`.
SHAPES: dict[str, list[Json]] = {
    "in turn": [part(0, "", "read", "a"), part(0, READ), part(1, "", "list", "b"), part(1, LIST)],
    "alternating": [
        *(part(0, "", "read", "a"), part(1, "", "list", "b")),
        *(part(0, READ[:5]), part(1, LIST[:5]), part(0, READ[5:]), part(1, LIST[5:])),
    ],
    "a late closing brace": [part(0, READ[:-1], "read", "a"), part(1, LIST, "list", "b"), part(0, "}")],
    "text inside a call": [
        *(part(0, READ[:8], "read", "a"), {"content": "."}, part(0, READ[8:])),
        part(1, LIST, "list", "b"),
    ],
    "one index, with ids": [part(0, "", "read", "a"), part(0, READ), part(0, "", "list", "b"), part(0, LIST)],
    "one index, with no ids": [part(0, READ, "read"), part(0, LIST, "list")],
    "no index": [part(None, READ[:5], "read", "a"), part(None, READ[5:]), part(None, LIST, "list", "b")],
    "the name and the id in each part": [
        *(part(0, READ[:5], "read", "a"), part(0, READ[5:], "read", "a")),
        part(1, LIST, "list", "b"),
    ],
}


@pytest.fixture(scope="module")
def calling() -> Iterator[Server]:
    """A gateway whose engine answers in the shape that the prompt names."""

    def script(_: str, body: Json) -> tuple[int, object]:
        (deltas,) = (deltas for shape, deltas in SHAPES.items() if json.dumps(shape) in json.dumps(body["messages"]))
        return 200, [*map(chat_chunk, deltas), chat_chunk({}, "tool_calls"), "[DONE]"]

    with scripting(script) as engine, fronting([engine.api]) as gateway:
        yield gateway


@pytest.mark.parametrize("shape", SHAPES)
def test_messages_has_the_calls_that_the_engine_made(calling: Server, shape: str) -> None:
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("read", "list")]
    message = message_of(calling, chat(shape, model="odd", tools=tools, stream=True))
    calls = [block for block in message["content"] if block["type"] == "tool_use"]
    assert [(it["name"], it["input"]) for it in calls] == [("read", json.loads(READ)), ("list", json.loads(LIST))]
    assert (len({it["id"] for it in calls}), message["stop_reason"]) == (2, "tool_use")
    assert [it["text"] for it in message["content"] if it["type"] == "text"] == ["."] * ("text" in shape)


@pytest.mark.parametrize("shape", SHAPES)
def test_responses_has_the_calls_that_the_engine_made(calling: Server, shape: str) -> None:
    tools = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("read", "list")]
    call = calling.send(RESPONSES, {"model": "odd", "input": shape, "tools": tools, "stream": True})
    response = assert_whole(list(events_of(call)))
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    assert [(it["name"], it["arguments"]) for it in calls] == [("read", READ), ("list", LIST)]
    assert (len({it["call_id"] for it in calls}), response["status"]) == (2, "completed")
    assert [it["content"][0]["text"] for it in response["output"] if "content" in it] == ["."] * ("text" in shape)
