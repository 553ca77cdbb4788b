"""What cannot be translated goes to the engine's own route, where it is drained and not moved."""

import pytest

from agents.clients import ask, both_apis, error_of, log_line, named_request, pdf, request, user, whole_and_streamed
from agents.engines import Pair, generating, refusal
from conftest import Start, Wrap
from support import Front, Json, Server, fake_vllm
from support.engines import wait_for_trials
from support.readers import CHAT, MESSAGES, RESPONSES, named_events

OWN = {"id": "the engine's own"}
# A path, what makes a request untranslatable, and the field that is to blame.
CASES = [
    (RESPONSES, {"prompt": {"id": "a"}}, "prompt"),
    (RESPONSES, {"input": [user([pdf(RESPONSES)])]}, "input"),
    (RESPONSES, {"input": [user("Hi"), {"type": "mcp_call", "id": "a"}]}, "input"),
    (RESPONSES, {"tools": [{"type": "code_interpreter"}], "tool_choice": {"type": "code_interpreter"}}, "tool_choice"),
    (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools"),
    (MESSAGES, {"messages": [user([pdf(MESSAGES)])]}, "messages"),
]
each_case = pytest.mark.parametrize(("path", "fields", "cause"), CASES)
LONG = request(RESPONSES, limit=100, stream=True, prompt={"id": "a"})


@each_case
def test_the_engine_gets_the_request_as_it_is_and_the_log_says_why(
    pair: Pair, path: str, fields: Json, cause: str
) -> None:
    gateway = pair.answers(lambda asked, _: (200, OWN | {"path": asked}))
    body, headers = request(path) | fields, named_request()
    reply = gateway.request("POST", f"{path}?beta=true", body, headers)
    assert (reply.status, reply.json(), pair.engine.posts) == (200, OWN | {"path": f"{path}?beta=true"}, [body])
    line = log_line(gateway, headers)
    assert (line["untranslated"], line["outcome"], line.get("error")) == (cause, "completed", None)


@each_case
def test_with_no_such_route_the_error_names_the_cause(
    pair: Pair, sim: Server, front: Front, path: str, fields: Json, cause: str
) -> None:
    for server in (pair.gateway, sim, front(sim)):
        status, error = error_of(server.send(path, request(path) | fields))
        assert (status, error["message"].startswith(cause), "not supported" in error["message"]) == (400, True, True), (
            error
        )


@both_apis
@whole_and_streamed
def test_a_request_whose_chat_is_refused_goes_there_too(pair: Pair, path: str, stream: bool) -> None:
    own = [OWN] if stream else OWN
    gateway = pair.answers(
        lambda asked, _: refusal("no such tool choice", "tool_choice") if asked == CHAT else (200, own)
    )
    headers = named_request()
    reply = gateway.request("POST", path, request(path, stream=stream), headers)
    assert (reply.status, OWN["id"] in reply.text) == (200, True)
    assert log_line(gateway, headers)["untranslated"] == "tool_choice"


def test_a_translated_requests_line_has_no_such_word(pair: Pair) -> None:
    ask(pair.gateway, RESPONSES, request(RESPONSES), headers := named_request())
    assert "untranslated" not in log_line(pair.gateway, headers)


def test_a_request_that_needs_the_store_stays_here(pair: Pair) -> None:
    stored = ask(pair.gateway, RESPONSES, request(RESPONSES)).json["id"]
    gateway = pair.answers(lambda *_: (200, OWN))
    for fields in ({"background": True}, {"previous_response_id": stored}):
        assert error_of(gateway.send(RESPONSES, request(RESPONSES, prompt={"id": "a"}) | fields))[0] == 400
    assert pair.engine.posts == []


def test_the_engine_gets_the_reasoning_that_only_we_could_read(pair: Pair) -> None:
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": "lwe1.SG0u"}
    pair.answers(lambda *_: (200, OWN)).ask(
        "POST", RESPONSES, request(RESPONSES, user("Hi"), sealed, prompt={"id": "a"})
    )
    content = [{"type": "reasoning_text", "text": "Hm."}]
    assert pair.engine.posts[0]["input"][1] == {"type": "reasoning", "summary": [], "content": content}


@pytest.mark.parametrize("command", ["wrap", "gateway"])
def test_its_stream_is_drained_through_a_sigterm(wrap: Wrap, start: Start, front: Front, command: str) -> None:
    server, headers = wrap(fake_vllm()) if command == "wrap" else front(start(fake_vllm())), named_request()
    events = named_events(server.send(RESPONSES, LONG, headers))
    first = next(events)
    server.process.terminate()
    had = [first, *events]
    assert ([event["sequence_number"] for event in had], had[-1]["type"]) == (list(range(103)), "response.completed")
    assert server.wait_exit() == 0
    (line,) = (it for it in server.logs() if it.get("request_id") == headers["X-Request-Id"])
    assert (line["untranslated"], line["outcome"]) == ("prompt", "completed")


def test_its_stream_is_never_spliced_onto_another_engines(start: Start, front: Front) -> None:
    engines = [start(fake_vllm()) for _ in range(2)]
    gateway, headers = front(*engines), named_request()
    wait_for_trials(gateway)
    made = [engine.generated() for engine in engines]
    call = gateway.send(RESPONSES, LONG | {"max_output_tokens": 1000}, headers)
    next(call.events())
    (killed := generating(*engines)).process.kill()
    line = log_line(gateway, headers)
    assert (line["untranslated"], line["lost"]) == ("prompt", True)
    assert all(
        engine.generated() == before for engine, before in zip(engines, made, strict=True) if engine is not killed
    )
