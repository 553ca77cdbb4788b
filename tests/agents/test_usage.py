"""What an agent is told of tokens: usage, counts ahead of a request, and log-probabilities."""

import pytest

from agents.clients import (
    Answer,
    ask,
    both_apis,
    count_tokens,
    function,
    gathered,
    instruction,
    read_until,
    request,
    tool_round,
    user,
    whole_and_streamed,
)
from agents.engines import THINKS, USAGE, Pair, chats_only, generating
from conftest import Start, Wrap
from support import Front, Json, Serve, Server, fake_vllm
from support.engines import wait_for_trials
from support.readers import CHAT, RESPONSES, named_events

CACHED = {"prompt_tokens_details": {"cached_tokens": 4}}
WITH_SCORES = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "seed": 7}


def scores(answer: Answer) -> list[Json]:
    return [entry for item in answer.items if item["type"] == "message" for entry in item["content"][0]["logprobs"]]


def spelled(entries: list[Json]) -> str:
    return b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="ignore")


@both_apis
@whole_and_streamed
@pytest.mark.parametrize(
    ("details", "expected"),
    [
        (CACHED | {"completion_tokens_details": {"reasoning_tokens": 2}}, (4, 2)),
        (CACHED | {"reasoning_tokens": 2}, (4, 2)),
        ({"prompt_tokens_details": None, "completion_tokens_details": None}, (0, 0)),
    ],
    ids=["vllm", "sglang", "not reported"],
)
def test_usage_has_the_engines_cached_and_reasoning_tokens(
    pair: Pair, path: str, stream: bool, details: Json, expected: tuple[int, int]
) -> None:
    answer = ask(pair.answers(chats_only(usage=USAGE | details)), path, request(path, stream=stream))
    assert (answer.prompt_tokens, answer.output_tokens) == (9, 3)
    assert (answer.cached_tokens, answer.reasoning_tokens) == expected


@both_apis
def test_a_count_is_the_length_of_the_prompt(any_command: Server, path: str) -> None:
    turns = [user("Look."), *tool_round(path, "a.txt"), instruction(path, "Go on.")]
    body = request(path, *turns, system="Be brief.", tools=[function("look", path=path)], stream=True)
    assert count_tokens(any_command, path, body) == ask(any_command, path, body).prompt_tokens


@both_apis
def test_a_prompt_that_is_too_long_can_be_counted(any_command: Server, path: str) -> None:
    assert 9000 < count_tokens(any_command, path, request(path, user("x" * 9000))) < 9100


@pytest.mark.parametrize("dialect", ["sglang", "llama", "other"])
def test_input_tokens_works_on_other_engines(wrap: Wrap, dialect: str) -> None:
    server, body = wrap(fake_vllm("--step=0", f"--dialect={dialect}")), request(RESPONSES, system="Be brief.")
    counted = server.client.responses.input_tokens.count(input="Hi", instructions="Be brief.")
    assert (counted.object, counted.input_tokens) == (
        "response.input_tokens",
        ask(server, RESPONSES, body).prompt_tokens,
    )


def test_input_tokens_counts_a_stored_history(sim: Server) -> None:
    first = ask(sim, RESPONSES, request(RESPONSES))
    body = request(RESPONSES, user("And?"), previous_response_id=first.json["id"])
    assert count_tokens(sim, RESPONSES, body) == ask(sim, RESPONSES, body).prompt_tokens > first.prompt_tokens
    assert sim.request("POST", f"{RESPONSES}/input_tokens", body | {"previous_response_id": "resp_0"}).status in (
        400,
        404,
    )


@whole_and_streamed
def test_a_response_has_the_chats_log_probabilities(any_command: Server, stream: bool) -> None:
    chat = {"messages": [user("Hi")], "max_tokens": 12, "seed": 7, "logprobs": True, "top_logprobs": 2}
    answer = ask(any_command, RESPONSES, request(RESPONSES, limit=12, stream=stream) | WITH_SCORES)
    assert scores(answer) == any_command.ask("POST", CHAT, chat)["choices"][0]["logprobs"]["content"]
    assert any_command.ask("GET", f"{RESPONSES}/{answer.json['id']}")["output"] == answer.items
    assert scores(ask(any_command, RESPONSES, request(RESPONSES, stream=stream))) == []


@whole_and_streamed
def test_they_are_those_of_the_text_and_not_of_the_reasoning(serve: Serve, wrap: Wrap, stream: bool) -> None:
    body = request(RESPONSES, limit=30, stream=stream, thinking_token_budget=4) | WITH_SCORES
    for server in (wrap(fake_vllm("--step=0", "--repeatable", "--reasoning")), serve(chat_template=THINKS)):
        answer = ask(server, RESPONSES, body)
        assert answer.reasoning
        assert all(entry["bytes"] for entry in scores(answer)), "a marker's token is among them"
        assert spelled(scores(answer)).lstrip() == answer.text.lstrip() != ""


@pytest.mark.parametrize("plugin", ["on", "off"])
def test_each_token_has_its_one_score_across_a_kill(start: Start, front: Front, plugin: str) -> None:
    engines = [start(fake_vllm(f"--plugin={plugin}")) for _ in range(2)]
    gateway = front(*engines)
    wait_for_trials(gateway)
    events = named_events(gateway.send(RESPONSES, request(RESPONSES, limit=80, stream=True) | WITH_SCORES))
    had = read_until(events, "response.output_text.delta", 5)
    generating(*engines).process.kill()
    had += events
    answer = gathered(had)
    assert spelled(scores(answer)) == answer.text
    assert [it for event in had if event["type"] == "response.output_text.delta" for it in event["logprobs"]] == scores(
        answer
    )
