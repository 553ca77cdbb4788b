"""A full context gives the error on which each client compacts its conversation. A large one is served."""

from collections.abc import Callable

import pytest

from agents.clients import (
    ask,
    assistant,
    both_apis,
    count_tokens,
    error_of,
    gathered,
    log_line,
    named_request,
    read_until,
    request,
    tool_round,
    user,
    whole_and_streamed,
)
from agents.engines import Pair, chats_only, generating, refusal
from conftest import Start
from support import Call, Front, Json, Serve, Server, fake_vllm
from support.engines import wait_for_trials
from support.fakes.scripted_server import Scripted
from support.readers import MESSAGES, RESPONSES, named_events

Refusal = tuple[int, object]


def sglang(message: str) -> Json:
    return {"object": "error", "message": message, "type": "BAD_REQUEST", "param": None, "code": 400}


def llama(message: str) -> Refusal:
    error = {
        "code": 400,
        "message": message,
        "type": "exceed_context_size_error",
        "n_prompt_tokens": 9000,
        "n_ctx": 8192,
    }
    return 400, {"error": error}


FROM_SCHEDULER = "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens). Use a shorter input."
WORDINGS: dict[str, Refusal] = {
    "vllm": refusal(
        "This model's maximum context length is 8192 tokens. However, your prompt contains at least 8193 input tokens, "
        "which exceeds this limit even without any output tokens.",
        "input_tokens",
    ),
    "vllm's core": refusal("The decoder prompt (length 9000) is longer than the maximum model length of 8192."),
    "sglang": (400, sglang("The input (9000 tokens) is longer than the model's context length (8192 tokens).")),
    "sglang's scheduler": (400, sglang(FROM_SCHEDULER)),
    "llama": llama("request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it"),
    "llama, in one batch": llama("input (9000 tokens) is larger than the max context size (8192 tokens). skipping"),
}
# A path, and what else the request has.
STREAMS = [(MESSAGES, {}), (RESPONSES, {"store": False}), (RESPONSES, {"store": True})]


def in_the_asked_wording(chat: Json) -> Refusal:
    wording = chat["messages"][-1]["content"]
    # What SGLang's scheduler refuses comes after a stream's 200.
    if wording == "sglang's scheduler" and chat.get("stream"):
        return 200, [{"error": sglang(FROM_SCHEDULER)}, "[DONE]"]
    return WORDINGS[wording]


def assert_compacts(call: Call, path: str, stream: bool) -> None:
    status, error = error_of(call)
    if path == RESPONSES:
        # Codex looks for the code only in an event.
        assert (status, error["code"]) == (200 if stream else 400, "context_length_exceeded"), error
    else:
        assert (error["type"], error["message"][:18]) == ("invalid_request_error", "prompt is too long"), error


@both_apis
@whole_and_streamed
def test_every_command_gives_that_error(any_command: Server, path: str, stream: bool) -> None:
    headers = named_request()
    call = any_command.send(path, request(path, user("x" * 9000), limit=32000, stream=stream), headers)
    assert_compacts(call, path, stream)
    assert path == RESPONSES or call.response.status == 400
    line = log_line(any_command, headers)
    assert line.keys().isdisjoint({"lost", "untranslated"})
    assert line["outcome"] != "completed"


@whole_and_streamed
def test_so_does_a_last_turn_that_truncation_cannot_help(sim: Server, stream: bool) -> None:
    body = request(RESPONSES, user("Hi"), assistant("Yes?"), user("x" * 9000), truncation="auto", stream=stream)
    assert_compacts(sim.send(RESPONSES, body), RESPONSES, stream)


@both_apis
@whole_and_streamed
@pytest.mark.parametrize("wording", WORDINGS)
def test_it_is_the_same_in_every_engines_wording(pair: Pair, path: str, stream: bool, wording: str) -> None:
    gateway = pair.answers(chats_only(refuses=in_the_asked_wording))
    call = gateway.send(path, request(path, user(wording), stream=stream))
    assert_compacts(call, path, stream)
    assert path == RESPONSES or call.response.status == 400 or (stream and wording == "sglang's scheduler")
    assert len(pair.engine.posts) == 2, "with the limit, and then with none"


@pytest.mark.slow
def test_it_is_the_same_for_a_stream_that_began_while_it_was_held(
    scripted: Callable[..., Scripted], front: Front, vacant: int
) -> None:
    gateway = front(f"127.0.0.1:{vacant}", served_model_name="odd")
    bodies = [
        (path, request(path, user(it), model="odd", stream=True, **more)) for path, more in STREAMS for it in WORDINGS
    ]
    calls = [(path, gateway.send(path, body)) for path, body in bodies]
    assert {call.response.status for _, call in calls} == {200}
    scripted(chats_only(refuses=in_the_asked_wording), port=vacant)
    for path, call in calls:
        assert_compacts(call, path, stream=True)


@both_apis
@whole_and_streamed
def test_a_limit_that_the_context_has_no_room_for_is_no_error(any_command: Server, path: str, stream: bool) -> None:
    answer = ask(any_command, path, request(path, user("x" * 8100), limit=32000, stream=stream))
    assert 8100 < answer.prompt_tokens < answer.prompt_tokens + answer.output_tokens <= 8192


@both_apis
def test_sim_serves_a_prompt_of_100000_tokens_and_finds_it_again(serve: Serve, front: Front, path: str) -> None:
    gateway = front(serve(max_model_len="128K"))
    assert gateway.ask("GET", "/v1/models")["data"][0]["max_model_len"] == 131072
    history = [user("Read it."), *tool_round(path, " river" * 100_000)]
    first = ask(gateway, path, request(path, *history, stream=True))
    assert count_tokens(gateway, path, request(path, *history)) == first.prompt_tokens > 100_000
    second = ask(gateway, path, request(path, *history, assistant(first.text), user("And?"), stream=True))
    assert second.cached_tokens > 100_000
    assert_compacts(gateway.send(path, request(path, user(" river" * 131_072))), path, stream=False)


@pytest.mark.parametrize("context", [64, 10_000_000, 2**32 - 1])
def test_sim_starts_with_any_context(serve: Serve, context: int) -> None:
    server = serve(max_model_len=context)
    assert ask(server, MESSAGES, request(MESSAGES)).output_tokens == 4


@pytest.mark.slow
def test_an_answer_to_100000_tokens_survives_a_kill(start: Start, front: Front) -> None:
    engines = [start(fake_vllm("--step=0.02")) for _ in range(2)]
    gateway = front(*engines)
    wait_for_trials(gateway)
    body = request(MESSAGES, user("Read it."), *tool_round(MESSAGES, " sea" * 100_000), limit=64, stream=True)
    events = named_events(gateway.send(MESSAGES, body))
    had = read_until(events, "text_delta")
    generating(*engines).process.kill()
    answer = gathered([*had, *events])
    assert (answer.prompt_tokens > 100_000, answer.output_tokens) == (True, 64)
