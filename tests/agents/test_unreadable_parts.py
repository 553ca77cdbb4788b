"""A part that the model cannot take stays in an agent's history, so it must never end the conversation."""

import json
from collections.abc import Callable

import pytest

from agents.clients import (
    ask,
    assistant,
    both_apis,
    count_tokens,
    error_of,
    image,
    pdf,
    request,
    text_part,
    tool_round,
    user,
    whole_and_streamed,
)
from agents.engines import Pair, chats_only, refusal
from support import Json, Server
from support.readers import MESSAGES

Part = Callable[[str], Json]
NOTE = "left out here"
PARTS = {"image": image, "pdf": pdf, "unknown": lambda _: {"type": "hologram", "data": "AAAA"}}
each_part = pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
# How each engine refuses an image on a text model.
NO_IMAGES = {
    "vllm": refusal("smol is not a multimodal model"),
    "llama": (
        500,
        {"error": {"code": 500, "message": "image input is not supported - hint: mmproj", "type": "server_error"}},
    ),
}


def images_in(chat: Json) -> list[str]:
    parts = [
        part for message in chat["messages"] if isinstance(message["content"], list) for part in message["content"]
    ]
    return [part["image_url"]["url"].rpartition(",")[2] for part in parts if part["type"] == "image_url"]


@both_apis
@each_part
def test_every_turn_after_such_a_result_is_served_and_counted(any_command: Server, path: str, part: Part) -> None:
    history = [user("Look."), *tool_round(path, [text_part(path, "Here:"), part(path)])]
    for turns in (history, [*history, assistant("Done."), user("Never mind that.")]):
        answer = ask(any_command, path, request(path, *turns, stream=True))
        assert answer.output_tokens == 4
        assert count_tokens(any_command, path, request(path, *turns)) == answer.prompt_tokens


@both_apis
@pytest.mark.parametrize("kind", ["text", "input_text", "image", "input_image", "document", "search_result", None])
def test_so_is_one_after_a_part_that_a_tool_wrote_badly(sim: Server, path: str, kind: str | None) -> None:
    parts = [{"type": kind, "text": 1, "source": {"type": source}} for source in ("text", "url", "content")]
    assert ask(sim, path, request(path, user("Look."), *tool_round(path, [*parts, 1]))).output_tokens == 4


@both_apis
def test_the_model_reads_a_short_note_in_place_of_a_pdf(pair: Pair, path: str) -> None:
    earlier = [user([pdf(path)]), assistant("So.")]
    ask(pair.gateway, path, request(path, *earlier, user("Look."), *tool_round(path, [pdf(path)])))
    (chat,) = pair.chats
    assert [NOTE in message["content"] for message in chat["messages"]] == [True, False, False, False, True]
    assert "AAAA" not in json.dumps(chat)


def test_a_pdf_that_claude_code_puts_beside_its_result_is_a_note_too(sim: Server) -> None:
    call, result = tool_round(MESSAGES, "PDF file read")
    result["content"].append(pdf(MESSAGES))
    assert ask(sim, MESSAGES, request(MESSAGES, user("Look."), call, result)).output_tokens == 4


@both_apis
@each_part
def test_in_the_question_itself_it_is_an_error(sim: Server, path: str, part: Part) -> None:
    earlier = [user("Look."), *tool_round(path, [image(path)]), assistant("Done.")]
    for turns in ([], earlier):
        status, error = error_of(sim.send(path, request(path, *turns, user([text_part(path, "This?"), part(path)]))))
        assert status == 400, error


@both_apis
def test_a_model_that_sees_gets_the_images_after_all_of_the_results(pair: Pair, path: str) -> None:
    (one, first), (two, second) = (tool_round(path, [image(path, data)], data) for data in ("AAAA", "BBBB"))
    ask(pair.gateway, path, request(path, user("Look."), one, two, first, second))
    (chat,) = pair.chats
    assert [message["role"] for message in chat["messages"]] == ["user", "assistant", "tool", "tool", "user"]
    assert images_in(chat) == ["AAAA", "BBBB"]


@both_apis
@whole_and_streamed
@pytest.mark.parametrize("engine", NO_IMAGES)
def test_a_text_model_gets_a_note_in_the_result(pair: Pair, path: str, stream: bool, engine: str) -> None:
    gateway = pair.answers(chats_only(refuses=lambda chat: NO_IMAGES[engine] if images_in(chat) else None))
    body = request(path, user("Look."), *tool_round(path, [image(path)]), stream=stream)
    assert ask(gateway, path, body).text == "fine"
    last = pair.chats[-1]["messages"][-1]
    assert (len(pair.chats), last["role"], NOTE in last["content"]) == (2, "tool", True)


@both_apis
def test_an_engine_that_takes_one_image_gets_the_latest(pair: Pair, path: str) -> None:
    too_many = refusal("At most 1 image(s) may be provided in one prompt.", "image")
    gateway = pair.answers(chats_only(refuses=lambda chat: too_many if len(images_in(chat)) > 1 else None))
    rounds = [turn for data in ("AAAA", "BBBB", "CCCC") for turn in tool_round(path, [image(path, data)], data)]
    ask(gateway, path, request(path, user("Look."), *rounds))
    ask(gateway, path, request(path, user("Look."), *rounds, assistant("So."), user([image(path, "DDDD")])))
    assert [images_in(chat) for chat in pair.chats[1::2]] == [["CCCC"], ["DDDD"]]


def test_a_result_with_text_in_other_blocks_is_read(pair: Pair) -> None:
    blocks = [
        {"type": "tool_reference", "tool_name": "send_mail"},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A letter."}},
        {"type": "search_result", "source": "a.txt", "title": "A title", "content": [text_part(MESSAGES, "A find.")]},
    ]
    ask(pair.gateway, MESSAGES, request(MESSAGES, user("Look."), *tool_round(MESSAGES, blocks)))
    told = pair.chats[0]["messages"][-1]["content"]
    assert [words for words in ("send_mail", "A letter.", "A title", "A find.") if words not in told] == []
