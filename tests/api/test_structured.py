"""Structured output and tool calls, with the OpenAI SDK on the real model."""

import json
import re
from collections.abc import Iterator
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from support import REAL_MODEL, Json, Server, serving

pytestmark = pytest.mark.libtorch


class Place(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


class Trip(BaseModel):
    to: Place
    days: int = Field(ge=1, le=9)
    alone: bool | None


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Tokyo"]


WEATHER = openai.pydantic_function_tool(Weather, name="get_weather")
CLOCK: Json = {"type": "function", "function": {"name": "get_time"}}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
USUAL: Json = {"model": REAL_MODEL, "temperature": 0, "max_tokens": 80}


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serving(model=REAL_MODEL, devices="cpu") as server:
        yield server


def ask(server: Server, text: str, **fields: object) -> str:
    messages = [{"role": "user", "content": text}]
    (choice,) = server.client.chat.completions.create(messages=messages, **USUAL | fields).choices
    assert choice.finish_reason == "stop"
    return choice.message.content


def test_parse_gives_a_pydantic_object(server: Server) -> None:
    messages = [{"role": "user", "content": "Plan three days in the capital of France, as JSON."}]
    trip = (
        server.client.chat.completions.parse(messages=messages, response_format=Trip, **USUAL).choices[0].message.parsed
    )
    assert trip.to.city == "Paris"


def test_json_object(server: Server) -> None:
    assert ask(server, "Well?", response_format={"type": "json_object", "schema": {"oneOf": [{"const": 1}]}}) == "1"
    answer = ask(server, 'Reply with {"ok": true}', response_format={"type": "json_object"})
    assert isinstance(json.loads(answer), dict)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("kind", "form", "pattern"),
    [
        ("regex", r"^\d{3}/\d{2} é🌊$", r"\d{3}/\d{2} é🌊"),
        ("choice", ['say "no"', "yes\\no", "peut-être"], r'say "no"|yes\\no|peut-être'),
        ("json", {"type": "array", "items": {"type": "boolean"}, "maxItems": 1}, r"\[(true|false)?\]"),
        ("json", '{"enum": [1, 2]}', r"[12]"),
    ],
)
def test_vllms_forms(server: Server, legacy: bool, kind: str, form: object, pattern: str) -> None:
    extra = {f"guided_{kind}": form} if legacy else {"structured_outputs": {kind: form}}
    assert re.fullmatch(pattern, ask(server, "Say something.", temperature=1, seed=1, extra_body=extra))


def test_a_grammar_that_is_complete_ends_the_answer_before_min_tokens(server: Server) -> None:
    assert ask(server, "Well?", extra_body={"guided_choice": ["yes"], "min_tokens": 20}) == "yes"


def test_a_whole_tool_calling_round(server: Server) -> None:
    create, offer = server.client.chat.completions.create, {"tools": [WEATHER], "parallel_tool_calls": False}
    (asked,) = create(messages=QUESTION, tool_choice="required", **offer, **USUAL).choices
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, asked.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees and foggy in Paris."}
    (told,) = create(messages=[*QUESTION, asked.message, result], tool_choice="none", **offer, **USUAL).choices
    assert told.message.tool_calls is None
    assert "17" in told.message.content


@pytest.mark.parametrize(
    "choice",
    [CLOCK, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}],
    ids=["named", "allowed"],
)
def test_a_chosen_tool_is_called_streamed_or_not(server: Server, choice: Json) -> None:
    request = USUAL | {
        "messages": QUESTION,
        "tools": [WEATHER, CLOCK],
        "tool_choice": choice,
        "parallel_tool_calls": False,
    }
    with server.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for completion in (streamed, server.client.chat.completions.create(**request)):
        (call,) = completion.choices[0].message.tool_calls
        assert (call.type, call.function.name, call.function.arguments) == ("function", "get_time", "{}")


def test_auto_shows_the_model_its_tools_and_lets_it_answer_in_words(server: Server) -> None:
    (choice,) = server.client.chat.completions.create(messages=QUESTION, tools=[WEATHER], **USUAL).choices
    assert choice.message.content or choice.message.tool_calls
    tokens = server.request("POST", "/tokenize", {"messages": QUESTION, "tools": [WEATHER]}).json()["tokens"]
    assert "Get the weather in a city." in server.request("POST", "/detokenize", {"tokens": tokens}).json()["prompt"]


def test_choices_logprobs_and_token_ids(server: Server) -> None:
    completion = server.client.chat.completions.create(
        messages=QUESTION,
        **USUAL | {"temperature": 1, "max_tokens": 8},
        n=3,
        seed=1,
        logprobs=True,
        top_logprobs=4,
        extra_body={"return_token_ids": True, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 8},
    )
    assert len({choice.message.content for choice in completion.choices}) == 3
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (
        len(completion.prompt_token_ids),
        24,
    )
    for choice in completion.choices:
        assert bytes(byte for it in choice.logprobs.content for byte in it.bytes).decode() == choice.message.content
        assert len(choice.token_ids) == 8
        for token in choice.logprobs.content:
            top = [it.logprob for it in token.top_logprobs]
            assert (len(top), top) == (4, sorted(top, reverse=True))
            assert token.logprob <= top[0] <= 0


def test_batches_token_prompts_bias_and_stop_tokens(server: Server) -> None:
    def tokens(text: str) -> list[int]:
        return server.request("POST", "/tokenize", {"prompt": text}).json()["tokens"]

    def complete(prompt: object, **fields: object) -> list[str]:
        return [
            it.text
            for it in server.client.completions.create(prompt=prompt, **USUAL | {"max_tokens": 3} | fields).choices
        ]

    prompts = ["One, two, three,", "Monday, Tuesday,"]
    assert complete(prompts) == complete([tokens(it) for it in prompts]) == [" four, five", " Wednesday, Thursday"]
    assert complete(prompts[0], logit_bias={tokens(" cat")[0]: 100}) == [" cat cat cat"]
    assert complete(prompts[0], extra_body={"stop_token_ids": tokens(",")}) == [" four"]
