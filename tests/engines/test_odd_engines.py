"""Servers that answer in ways that the fakes never do. Each test scripts its own."""

import threading
from collections.abc import Callable

import pytest

from support import Front, Json, wait_until
from support.engines import Answer
from support.fakes.scripted_server import Scripted

TEXT = "/v1/completions"


def chunk(text: str, finish_reason: str | None = None, **fields: object) -> Json:
    return {"id": "a", "created": 1, "choices": [{"index": 0, "text": text, "finish_reason": finish_reason, **fields}]}


def test_after_a_merged_chunk_that_ends_inside_a_character_stock_vllm_gets_a_whole_one(
    scripted: Callable[..., Scripted], front: Front
) -> None:
    spelled = {(5,): "small", (5, 6): "small\ufffd"}

    def script(path: str, body: Json) -> tuple[int, object]:
        if path == "/detokenize":
            return 200, {"prompt": spelled[tuple(body["tokens"])]}
        if path == "/tokenize":
            return 200, {"tokens": [1]}
        if body["prompt"] == "Hi":
            return 200, [chunk("small", token_ids=[5, 6], prompt_token_ids=[1])]
        assert (body["prompt"], '"token":6' in body["structured_outputs"]["structural_tag"]) == ([1, 5], True)
        return 200, [chunk("", token_ids=[6], prompt_token_ids=[1, 5]), chunk("é", "stop", token_ids=[7]), "[DONE]"]

    assert Answer(front(scripted(script, "vllm")), {"prompt": "Hi"}, 0).finish()["choices"][0]["text"] == "smallé"


def test_a_finished_stream_needs_no_done(scripted: Callable[..., Scripted], front: Front) -> None:
    engine = scripted(lambda *_: (200, [chunk("a"), chunk("b", "stop")]))
    assert Answer(front(engine), {"prompt": "Hi"}, 0).finish()["choices"][0]["text"] == "ab"
    assert len(engine.posts) == 1


@pytest.mark.parametrize("events", [[chunk("a"), "[DONE]"], ["<html>"], [chunk("", "abort"), "[DONE]"]])
def test_a_stream_that_is_never_whole_soon_ends_in_an_error(
    scripted: Callable[..., Scripted], front: Front, events: list[object]
) -> None:
    engine = scripted(lambda *_: (200, events))
    assert Answer(front(engine), {"prompt": "Hi"}, 0).finish()["error"]["code"] in ("engine_error", "aborted")
    assert len(engine.posts) <= 4


@pytest.mark.parametrize("status", [404, 409, 429, 500, 503])
def test_a_post_to_the_operators_own_route_reaches_one_server_once(
    scripted: Callable[..., Scripted], front: Front, status: int
) -> None:
    engines = [scripted(lambda *_: (status, {"theirs": 1})) for _ in range(2)]
    reply = front(*engines, pass_route="/charge").request("POST", "/charge", {})
    assert (reply.status, reply.json(), sum(len(engine.posts) for engine in engines)) == (status, {"theirs": 1}, 1)


@pytest.mark.parametrize("first", [(500, {}), (200, {"choices": [{"finish_reason": "abort"}]})])
def test_a_passed_call_that_fails_or_is_aborted_is_sent_again(
    scripted: Callable[..., Scripted], front: Front, first: tuple[int, object]
) -> None:
    engine = scripted(lambda *_: first if len(engine.posts) == 1 else (200, {"whole": True}))
    assert front(engine).request("POST", "/invocations", {}).json() == {"whole": True}


def test_one_503_does_not_keep_an_engine_from_others_while_a_long_call_runs(
    scripted: Callable[..., Scripted], front: Front
) -> None:
    def script(_: str, body: Json) -> tuple[int, object]:
        if body["prompt"] == "long":
            may_end.wait()
        return (503 if len(engine.posts) == 2 else 200), {"choices": []}

    may_end, engine = threading.Event(), scripted(script)
    gateway = front(engine, hold_timeout="5s")
    long = gateway.send(TEXT, {"prompt": "long"})
    wait_until(lambda: engine.posts, "the long call")
    status = gateway.request("POST", TEXT, {"prompt": "short"}).status
    may_end.set()
    assert (status, long.reply().status) == (200, 200)


def test_generate_is_passed_on_to_another_engine(scripted: Callable[..., Scripted], front: Front) -> None:
    engine = scripted(lambda *_: (200, [{"text": "a"}, "[DONE]"]))
    reply = front(engine).request("POST", "/generate", {"text": "Hi", "stream": True})
    assert (reply.text, len(engine.posts)) == ('data: {"text": "a"}\n\ndata: [DONE]\n\n', 1)
