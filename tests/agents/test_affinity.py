"""The gateway keeps an agent's conversation on one pod."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import pytest

from agents.clients import ask, assistant, both_apis, instruction, log_line, named_request, request, user
from support import Json, Server, fronting, serving
from support.readers import CHAT, MESSAGES, RESPONSES

# By chance, this many requests go to one of two pods once in half a million runs.
TURNS = 20


@pytest.fixture(scope="module")
def gateway() -> Iterator[Server]:
    with ExitStack() as stack:
        yield stack.enter_context(fronting([stack.enter_context(serving()).api for _ in range(2)]))


def pod_of(gateway: Server, path: str, body: Json, headers: Mapping[str, str] | None = None) -> str:
    headers = named_request() | dict(headers or {})
    reply = gateway.request("POST", path, body, headers)
    assert reply.status == 200, reply.text
    return log_line(gateway, headers)["pod"]


def test_a_billing_line_that_changes_does_not_split_a_conversation(gateway: Server) -> None:
    def pods(line: str) -> set[str]:
        systems = ([{"type": "text", "text": f"{line}: cch={turn};"}] for turn in range(TURNS))
        return {pod_of(gateway, MESSAGES, request(MESSAGES, system=system)) for system in systems}

    assert (len(pods("x-anthropic-billing-header")), len(pods("another line"))) == (1, 2)


@pytest.mark.parametrize(
    ("path", "header"),
    [
        (RESPONSES, "session-id"),
        (RESPONSES, "session_id"),
        (MESSAGES, "X-Claude-Code-Session-Id"),
        (CHAT, "x-session-affinity"),
    ],
)
def test_a_clients_own_header_names_its_conversation(gateway: Server, path: str, header: str) -> None:
    # The first message changes whenever a client compacts its conversation.
    compacted = {pod_of(gateway, path, request(path, user(f"Part {at}")), {header: "one"}) for at in range(TURNS)}
    alike = {pod_of(gateway, path, request(path), {header: f"number {at}"}) for at in range(TURNS)}
    assert (len(compacted), len(alike)) == (1, 2)


def test_claude_codes_subagents_are_spread_over_the_pods(gateway: Server) -> None:
    headers = ({"x-claude-code-session-id": "one", "x-claude-code-agent-id": str(at)} for at in range(TURNS))
    assert len({pod_of(gateway, MESSAGES, request(MESSAGES), it) for it in headers}) == 2


def test_a_cache_key_goes_before_a_header(gateway: Server) -> None:
    body = request(RESPONSES, prompt_cache_key="one")
    assert len({pod_of(gateway, RESPONSES, body, {"session-id": str(at)}) for at in range(TURNS)}) == 1


@both_apis
def test_with_no_header_a_later_instruction_does_not_move_a_conversation(gateway: Server, path: str) -> None:
    for number in range(TURNS):
        opening = [user(f"Task {number}. " * 10), instruction(path, "Be brief.")]
        first = ask(gateway, path, request(path, *opening))
        later = [assistant(first.text), instruction(path, "Go on."), user("And?")]
        assert ask(gateway, path, request(path, *opening, *later)).cached_tokens > first.prompt_tokens // 2
