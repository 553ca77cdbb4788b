"""Thinking: its default, its budget and its effort, and its way back to the model in the next turn."""

import json
from collections.abc import Iterator

import anthropic
import pytest

from agents.clients import (
    ask,
    both_apis,
    budget,
    effort,
    error_of,
    gathered,
    read_until,
    request,
    user,
    whole_and_streamed,
)
from agents.engines import THINKS, Pair, chats_only
from support import Front, Json, Serve, Server, holder, serving
from support.cuts import assert_resumes_at_every_token
from support.readers import CHAT, MESSAGES, RESPONSES, named_events

THOUGHT = {"reasoning": "Hm, é🌊.", "content": "So."}
SETTINGS = ("chat_template_kwargs", "thinking_token_budget", "reasoning_effort")
ON, OFF = ({"chat_template_kwargs": {"enable_thinking": is_on}} for is_on in (True, False))


@pytest.fixture(scope="module")
def thinker() -> Iterator[Server]:
    with serving(chat_template=THINKS) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (MESSAGES, {}, {}),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, ON),
        (MESSAGES, budget(MESSAGES, 1024), ON | {"thinking_token_budget": 1024}),
        (MESSAGES, effort(MESSAGES, "low"), {"reasoning_effort": "low"}),
        (MESSAGES, {"thinking": {"type": "disabled"}} | effort(MESSAGES, "high"), OFF | {"reasoning_effort": "none"}),
        (RESPONSES, {"reasoning": None}, {}),
        (RESPONSES, {"reasoning": {"summary": "auto"}}, {}),
        (RESPONSES, effort(RESPONSES, "xhigh"), {"reasoning_effort": "xhigh"}),
    ],
)
def test_the_engine_is_told_only_what_the_client_has_said(pair: Pair, path: str, fields: Json, expected: Json) -> None:
    ask(pair.gateway, path, request(path) | fields)
    assert {name: value for name, value in pair.chats[0].items() if name in SETTINGS} == expected


@both_apis
@whole_and_streamed
def test_a_model_thinks_by_default_and_can_be_told_not_to(thinker: Server, path: str, stream: bool) -> None:
    usual = ask(thinker, path, request(path, limit=8, stream=stream))
    assert (bool(usual.reasoning), usual.text, usual.reasoning_tokens) == (True, "", 8)
    off = {"thinking": {"type": "disabled"}} if path == MESSAGES else effort(path, "none")
    brief = ask(thinker, path, request(path, limit=8, stream=stream) | off)
    assert (brief.reasoning, bool(brief.text), brief.reasoning_tokens) == ("", True, 0)


@whole_and_streamed
def test_thinking_that_comes_though_it_is_off_is_left_out(pair: Pair, stream: bool) -> None:
    body = request(MESSAGES, thinking={"type": "disabled"}, stream=stream)
    assert [block["type"] for block in ask(pair.answers(chats_only(THOUGHT)), MESSAGES, body).items] == ["text"]


@both_apis
@whole_and_streamed
@pytest.mark.parametrize("tokens", [0, 1, 10])
def test_our_engine_ends_reasoning_at_its_budget(thinker: Server, path: str, stream: bool, tokens: int) -> None:
    answer = ask(thinker, path, request(path, limit=40, seed=7, stream=stream) | budget(path, tokens))
    # On `sim` a word is a token, and so is each byte of the closing marker.
    assert (len(answer.reasoning.split()), answer.output_tokens) == (tokens, 40)
    assert len(answer.text.split()) == 40 - answer.reasoning_tokens == 40 - tokens - len("</think>")


def test_the_answer_after_a_budget_follows_from_the_closed_reasoning(thinker: Server) -> None:
    body = {"messages": [user("Hi")], "temperature": 0, "max_tokens": 30, "thinking_token_budget": 5}
    answer = thinker.ask("POST", CHAT, body | {"return_token_ids": True})
    ids, closed = answer["choices"][0]["token_ids"], 5 + len("</think>")
    prompt = answer["prompt_token_ids"] + ids[:closed]
    rest = {"prompt": prompt, "temperature": 0, "max_tokens": 30 - closed, "return_token_ids": True}
    assert thinker.ask("POST", "/v1/completions", rest)["choices"][0]["token_ids"] == ids[closed:]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"thinking_token_budget": 0},
        {"n": 2},
        {"max_tokens": 7},
        {"logprobs": True, "top_logprobs": 2},
        {"frequency_penalty": 1.5},
        {"stream": False},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [1, 2]}}}},
    ],
    ids=json.dumps,
)
def test_a_budget_holds_wherever_the_answer_is_cut(thinker: Server, fields: Json) -> None:
    body = {"messages": [user("Hi")], "seed": 7, "max_tokens": 24, "thinking_token_budget": 4, "stream": True} | fields
    usage = {"stream_options": {"include_usage": True}} if body["stream"] else {}
    last = assert_resumes_at_every_token(thinker, thinker, CHAT, body | usage)[-1]
    each = min(body["thinking_token_budget"] + len("</think>"), body["max_tokens"])
    assert last["usage"]["completion_tokens_details"]["reasoning_tokens"] == each * body.get("n", 1)


def test_a_schema_binds_the_answer_after_a_budget(thinker: Server) -> None:
    shape = {"output_config": {"format": {"type": "json_schema", "schema": {"const": [1, 2]}}}}
    answer = ask(thinker, MESSAGES, request(MESSAGES, limit=60, seed=7) | budget(MESSAGES, 4) | shape)
    assert (json.loads(answer.text), answer.json["stop_reason"]) == ([1, 2], "end_turn")


@both_apis
def test_a_budget_counts_the_reasoning_from_before_a_kill(
    serve: Serve, front: Front, thinker: Server, path: str
) -> None:
    pods = [serve(chat_template=THINKS, devices="sim:15ms") for _ in range(2)]
    body = request(path, limit=70, seed=7, stream=True) | budget(path, 50)
    events = named_events(front(*pods).send(path, body))
    had = read_until(events, "thinking_delta" if path == MESSAGES else "response.reasoning_text.delta", 3)
    holder(pods).process.kill()
    moved, expected = gathered([*had, *events]), ask(thinker, path, body)
    assert len(moved.reasoning.split()) == 50
    assert (moved.reasoning, moved.text) == (expected.reasoning, expected.text)
    assert moved.reasoning_tokens == expected.reasoning_tokens


@pytest.mark.parametrize("tokens", [-2, 1.5, "many", [1]])
def test_a_budget_that_is_no_count_is_refused_in_a_chat(thinker: Server, tokens: object) -> None:
    status, error = error_of(thinker.send(CHAT, {"messages": [user("Hi")], "thinking_token_budget": tokens}))
    assert (status, "thinking_token_budget" in error["message"]) == (400, True)


def test_a_budget_changes_nothing_on_a_model_that_does_not_think(sim: Server) -> None:
    body = request(MESSAGES, limit=20, seed=7)
    assert ask(sim, MESSAGES, body | budget(MESSAGES, 2)).items == ask(sim, MESSAGES, body).items


@whole_and_streamed
@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_any_one_form_of_reasoning_is_enough_to_send_it_back(pair: Pair, stream: bool, kept: str) -> None:
    gateway = pair.answers(chats_only(THOUGHT))
    reasoning, message = ask(
        gateway, RESPONSES, request(RESPONSES, store=False, stream=stream, reasoning={"summary": "auto"})
    ).items
    back = {"type": "reasoning", "summary": [], kept: reasoning[kept]}
    ask(gateway, RESPONSES, request(RESPONSES, user("Hi"), back, message, user("And?")))
    assert THOUGHT.items() <= pair.chats[1]["messages"][1].items()


def test_a_summary_and_encrypted_content_come_only_where_they_are_expected(pair: Pair) -> None:
    gateway = pair.answers(chats_only(THOUGHT))
    for fields, expected in [
        ({}, (False, False)),
        ({"reasoning": {"summary": "detailed"}}, (True, False)),
        ({"include": ["reasoning.encrypted_content"]}, (False, True)),
        ({"store": False}, (False, True)),
    ]:
        item = ask(gateway, RESPONSES, request(RESPONSES) | fields).items[0]
        assert (bool(item["summary"]), "encrypted_content" in item) == expected, fields


@pytest.mark.parametrize("sealed", ["gAAAAABanother-servers", "lwe1.!!!", "lwe1._w", "", None, 7])
def test_encrypted_content_that_cannot_be_read_is_passed_over(pair: Pair, sealed: object) -> None:
    reasoning = {"type": "reasoning", "summary": [], "encrypted_content": sealed}
    ask(pair.gateway, RESPONSES, request(RESPONSES, user("Hi"), reasoning, user("And?")))
    assert pair.chats[0]["messages"] == [user("Hi"), user("And?")]


def test_reasoning_survives_a_round_trip_through_openais_sdk(pair: Pair) -> None:
    responses = pair.answers(chats_only(THOUGHT)).client.responses
    with responses.stream(model="odd", input="Hi", store=False, reasoning={"summary": "auto"}) as stream:
        first = stream.get_final_response()
    responses.create(model="odd", input=[user("Hi"), *first.output, user("And?")], store=False)
    assert THOUGHT.items() <= pair.chats[1]["messages"][1].items()


def test_thinking_survives_a_round_trip_through_anthropics_sdk(pair: Pair) -> None:
    url = pair.answers(chats_only(THOUGHT)).url
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as client:
        with client.messages.stream(model="odd", max_tokens=9, messages=[user("Hi")]) as stream:
            first = stream.get_final_message()
            assert stream.request_id
        assert first.content[0].signature
        turns = [user("Hi"), {"role": "assistant", "content": first.content}, user("And?")]
        client.messages.create(model="odd", max_tokens=9, messages=turns)
    assert THOUGHT.items() <= pair.chats[1]["messages"][1].items()
