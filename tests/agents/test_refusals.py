"""Requests that are not served get a clear error, on which a client can fall back or mend its request."""

import json
from collections.abc import Iterator

import pytest

from agents.clients import (
    ask,
    assistant,
    budget,
    effort,
    error_of,
    function,
    image,
    instruction,
    request,
    tool_round,
    user,
)
from support import Json, Server
from support.readers import MESSAGES, RESPONSES
from support.schemas import check_anthropic_error

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}
# The Open Responses schema requires these, and OpenAI's SDK does not.
REQUIRED = {"completed_at", "presence_penalty", "frequency_penalty", "top_logprobs", "max_tool_calls", "service_tier"}
REQUIRED |= {"safety_identifier", "prompt_cache_key", "usage", "temperature", "top_p"}
CUSTOM = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
# A request with every kind of part, to be damaged in one place at a time.
RICH = {
    RESPONSES: request(
        RESPONSES,
        user([{"type": "input_text", "text": "Hi"}]),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "lwe1.SG0u"},
        *tool_round(RESPONSES, [image(RESPONSES)]),
        {"type": "custom_tool_call", "call_id": "c2", "namespace": "notes", "name": "patch", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "ok"},
        {"type": "tool_search_call", "call_id": "c3", "arguments": {"query": "x"}},
        {"type": "tool_search_output", "call_id": "c3", "tools": [function("found")]},
        {"type": "additional_tools", "tools": [function("more")]},
        instruction(RESPONSES, "Go on."),
        system="Be brief.",
        tools=[{"type": "namespace", "name": "notes", "description": "Notes.", "tools": [CUSTOM]}],
        tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "more"}]},
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "text"}},
        top_logprobs=1,
        truncation="auto",
        prompt_cache_key="a",
    ),
    MESSAGES: request(
        MESSAGES,
        user([{"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Hi"}]}}]),
        assistant([{"type": "thinking", "thinking": "Hm.", "signature": "a"}]),
        *tool_round(MESSAGES, [image(MESSAGES), {"type": "tool_reference", "tool_name": "look"}]),
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}]},
        system=[{"type": "text", "text": "Be brief."}],
        tools=[function("look", path=MESSAGES)],
        tool_choice={"type": "auto"},
        **budget(MESSAGES, 2),
        **effort(MESSAGES, "low"),
    ),
}


def damaged(value: object) -> Iterator[object]:
    """Copies in which one member has another type."""
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        for other in (None, 7, "", [[]], {}, *damaged(member)):
            yield value | {key: other} if isinstance(value, dict) else [*value[:key], other, *value[key + 1 :]]


def test_compaction_gets_a_404_that_says_what_to_do(any_command: Server) -> None:
    # Large, since a refusal that left it unread would reset the connection.
    status, error = error_of(any_command.send(f"{RESPONSES}/compact", request(RESPONSES, user("x" * 4_000_000))))
    assert (status, "does not compact" in error["message"]) == (404, True)


def test_a_websocket_gets_the_426_on_which_codex_falls_back(any_command: Server) -> None:
    reply = any_command.request("GET", RESPONSES, headers=UPGRADE)
    assert (reply.status, "WebSocket" in reply.json()["error"]["message"]) == (426, True)
    assert any_command.request("GET", RESPONSES).status == 405


def test_a_response_has_what_the_open_responses_schema_requires(sim: Server) -> None:
    events = sim.send(RESPONSES, request(RESPONSES, stream=True, logit_bias={"304": 100})).events()
    first, *_, last = (event["response"] for event in map(json.loads, events) if "response" in event)
    assert first.keys() >= REQUIRED <= last.keys()
    assert (first["usage"], first["completed_at"], first["temperature"], first["top_p"]) == (None, None, 1, 1)
    assert last["completed_at"] >= last["created_at"]


@pytest.mark.parametrize("path", RICH)
def test_a_request_that_is_damaged_anywhere_is_served_or_gets_a_4xx(sim: Server, path: str) -> None:
    assert ask(sim, path, RICH[path]).output_tokens == 4
    for body in damaged(RICH[path]):
        # With no limit, `sim` would fill its context.
        reply = sim.request("POST", path, body | {"stop": " "})
        assert reply.status in (200, 400, 404), (body, reply.text)
        if reply.status != 200 and path == MESSAGES:
            check_anthropic_error(reply.json())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, {"input": 0}),
        (RESPONSES, {"input": "Hi", "instructions": 0}),
        (RESPONSES, {"input": [{"type": 0}]}),
        (RESPONSES, {"input": "Hi", "tools": [function(0)]}),
        (MESSAGES, {"messages": [user([{"type": "text", "text": 0}])]}),
        (MESSAGES, {"messages": [user("Hi")], "system": [{"type": "text", "text": 0}, {"type": "text", "text": "a"}]}),
        (MESSAGES, {"messages": [user("Hi")], "model": 0}),
    ],
)
def test_a_number_is_no_string_however_it_is_written(sim: Server, path: str, body: Json) -> None:
    text = json.dumps(request(path) | body)
    plain, padded = (sim.request("POST", path, text.replace(": 0", f": {it}").encode()) for it in ("1.5", "1.50"))
    assert plain.status == padded.status == 400, padded.text
    assert padded.json()["error"]["message"].replace("1.50", "1.5") == plain.json()["error"]["message"]
