"""What becomes of the words that a model writes, on models that write a given script."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from lastword_check import gather
from support import Json, Serve, Server, completion
from support.chats import ASK, TOOLS
from support.cuts import assert_resumes_at_every_token
from support.fakes import scripted
from support.fakes.scripted import say
from support.readers import message_of

pytestmark = pytest.mark.libtorch

CHAT = "/v1/chat/completions"
THINKS = scripted.PLAIN + "{# <think></think> #}"
Writing = Callable[..., Server]


@pytest.fixture
def writing(serve: Serve, tmp_path: Path) -> Writing:
    def start(
        script: Sequence[str], template: str = scripted.PLAIN, special: Sequence[str] = (), **flags: Any
    ) -> Server:
        folder = scripted.write(tmp_path, scripted.files(template, script, special))
        return serve(model=folder, devices="cpu", trial="lenient", threads=1, **flags)

    return start


def answer(server: Server, **fields: object) -> tuple[str, str, list[tuple[str, str]], str]:
    """Its reasoning, content, calls and finish, which must be the same whole, streamed and resumed anywhere."""
    body: Json = {"messages": [ASK], "temperature": 0, "max_tokens": 40} | fields
    (whole,) = server.request("POST", CHAT, body).json()["choices"]
    chunks = assert_resumes_at_every_token(server, server, CHAT, body | {"stream": True})
    streamed = gather(chunks)["choices"][0]

    def outline(message: Json, calls: list[Json], finish: str) -> tuple[str, str, list[tuple[str, str]], str]:
        made = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        return message.get("reasoning") or "", message.get("content") or "", made, finish

    found = outline(whole["message"], whole["message"].get("tool_calls", []), whole["finish_reason"])
    calls = list(streamed["delta"].get("tool_calls", {}).values())
    assert outline(streamed["delta"], calls, streamed["finish_reason"]) == found
    return found


ARGUMENTS = '{"city": "42", "days": 2}'
FORMATS = {
    "hermes": [
        "<tool_call>",
        '\n{"name": "wea',
        'ther", "arguments": {"city": "4',
        '2", "days": 2}}\n',
        "</tool_call>",
    ],
    "llama3_json": ['{"name": "w', "ea", 'ther", "parameters": {"city": "4', '2", "days": ', "2}}"],
    "functionary": ["<function=", "wea", 'ther>{"city": "4', '2", "days": 2}', "</function>"],
    "qwen3_coder": [
        "<tool_call>",
        "\n<function=wea",
        "ther>\n<parameter=city>\n4",
        "2\n</parameter>\n<parameter=days>\n2\n</parameter>\n",
        "</function>\n</tool_call>",
    ],
}


@pytest.mark.parametrize("parser", FORMATS)
def test_a_call_is_read_in_its_format_and_one_cut_short_leaves_no_markup(writing: Writing, parser: str) -> None:
    server = writing(FORMATS[parser], tool_call_parser=parser)
    assert answer(server, tools=TOOLS) == ("", "", [("weather", ARGUMENTS)], "tool_calls")
    assert answer(server, tools=TOOLS, max_tokens=2) == ("", "", [], "length")
    assert answer(server, tools=TOOLS, max_tokens=3) == ("", "", [("weather", '{"city": "4')], "length")
    assert answer(server, tools=TOOLS, stop="2") == ("", "", [("weather", '{"city": "4')], "stop")


def test_newer_mistrals_special_tokens_mark_its_reasoning_and_its_calls(writing: Writing) -> None:
    special = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
    script = ["[THINK]", "So.", "[/THINK]", "[TOOL_CALLS]", "weather", "[CALL_ID]", "abcdefghi", "[ARGS]", ARGUMENTS]
    server = writing(script, scripted.PLAIN + "{# [THINK][/THINK][TOOL_CALLS][ARGS] #}", special)
    assert server.wait_for_log("The chat template writes tool calls in no known format. See --tool-call-parser")
    for choice in ("auto", "required"):
        assert answer(server, tools=TOOLS, tool_choice=choice) == ("So.", "", [("weather", ARGUMENTS)], "tool_calls")


@pytest.mark.parametrize("opening", ["<think>", "\n<think>"])
def test_a_thought_that_mentions_a_call_is_not_held_to_a_strict_tool(writing: Writing, opening: str) -> None:
    server = writing([opening, "I need no ", "<tool_call>", " here.", "</think>", "\n\n", "Paris."], THINKS)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert answer(server, tools=strict) == ("I need no <tool_call> here.", "Paris.", [], "stop")


def test_a_stop_string_bounds_the_answer_and_not_the_reasoning(writing: Writing) -> None:
    server = writing(
        ["<think>", "\nOne.", "\n\nTwo.\n", "</think>", "\n\n", "Paris.", " Two."], reasoning_parser="qwen3"
    )
    assert answer(server, stop="\n\n") == ("One.\n\nTwo.", "Paris. Two.", [], "stop")
    assert answer(server, stop=" Two") == answer(server, stop=[" T", "One"]) == ("One.\n\nTwo.", "Paris.", [], "stop")
    assert answer(server, stop="</think>") == ("One.\n\nTwo.", "", [], "stop")


def test_a_final_message_is_continued_in_its_text_or_its_reasoning(writing: Writing) -> None:
    server = writing([" on.", "</think>", "Done."], THINKS)

    def continued(text: str) -> Json:
        return {"messages": [ASK, say("assistant", text)], "continue_final_message": True}

    assert scripted.prompt_of(server, **continued("I go ")) == "user: ASK1\nassistant: I go "
    assert answer(server, **continued("I go"), max_tokens=1) == ("", " on.", [], "length")
    assert answer(server, **continued("<think>I go")) == (" on.", "Done.", [], "stop")
    message = message_of(server, {"messages": continued("I go")["messages"], "max_tokens": 1, "temperature": 0})
    assert [block["text"] for block in message["content"]] == [" on."]
    reply = server.request("POST", CHAT, continued("I go") | {"add_generation_prompt": True})
    assert (reply.status, reply.json()["error"]["param"]) == (400, "continue_final_message")


def test_offsets_and_echo_describe_the_true_text(writing: Writing) -> None:
    server = writing(["één", "<|mark|>", " two", " three"], special=["<|mark|>"])
    body = {"prompt": "a<|mark|>", "temperature": 0, "max_tokens": 9}

    def offsets(**fields: object) -> list[int]:
        chunks = server.send("/v1/completions", body | {"prompt": "a", "logprobs": 0, "stream": True} | fields).chunks()
        return [offset for chunk in chunks for offset in chunk["choices"][0]["logprobs"]["text_offset"]]

    assert offsets() == offsets(stop="één two threx") == [0, 3, 3, 7, 13]
    assert offsets(skip_special_tokens=False) == [0, 3, 11, 15, 21]
    for prompt in ("a<|mark|>", [97, 257]):
        reply = server.request("POST", "/v1/completions", body | {"prompt": prompt, "echo": True}).json()
        assert reply["choices"][0]["text"] == "a<|mark|> two three"


def test_a_whole_message_and_its_logprobs_have_a_refusal(sim: Server) -> None:
    body = {"messages": [ASK], "max_tokens": 1, "logprobs": True}
    (choice,) = sim.request("POST", CHAT, body).json()["choices"]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None
    assert "refusal" not in json.dumps(sim.request("POST", "/v1/completions", completion(1, stream=False)).json())
