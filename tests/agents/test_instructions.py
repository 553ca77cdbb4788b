"""Instructions that come late or keep changing work on any template, and leave the prefix cache alone."""

from collections.abc import Iterator

import pytest

from agents.clients import ask, assistant, both_apis, count_tokens, function, instruction, request, tool_round, user
from agents.engines import SYSTEM_FIRST, Pair
from support import Json, Serve, Server
from support.readers import MESSAGES

# `sim` caches whole blocks of tokens.
BLOCK = 16


def conversation(path: str) -> Iterator[list[Json]]:
    """The history at each turn. An instruction comes after each kind of message."""
    history = []
    for more in [
        [user("What is here?"), instruction(path, "Note 1")],
        [*tool_round(path, "a.txt"), instruction(path, "Note 2"), instruction(path, "Note 3")],
        [assistant("One file."), instruction(path, "Note 4"), user("And now?")],
        [assistant("The same."), instruction(path, "Note 5")],
        tool_round(path, "b.txt", "c2"),
        [assistant("Two files."), user("Thanks.")],
    ]:
        history = history + more
        yield history


def billed(turn: int) -> list[Json]:
    lines = [f"x-anthropic-billing-header: cc_version=2.1; cch={turn:05x};", "Be brief. " * 20]
    return [{"type": "text", "text": line} for line in lines]


@both_apis
def test_only_the_first_message_is_the_systems_and_each_chat_begins_with_the_last(pair: Pair, path: str) -> None:
    before = []
    for history in conversation(path):
        ask(pair.gateway, path, request(path, *history, system="Be brief."))
        messages = pair.chats[-1]["messages"]
        assert messages[: len(before)] == before
        before = messages
    assert [it["role"] for it in before] == [
        *("system", "user", "assistant", "tool", "assistant", "user"),
        *("assistant", "user", "assistant", "tool", "assistant", "user"),
    ]
    assert [it["content"] for it in before if "Note" in it["content"]] == [
        "What is here?\n\n<system>\nNote 1\n</system>",
        "a.txt\n\n<system>\nNote 2\n</system>\n\n<system>\nNote 3\n</system>",
        "<system>\nNote 4\n</system>\n\nAnd now?",
        "<system>\nNote 5\n</system>",
    ]


@both_apis
def test_on_a_template_that_takes_the_system_only_first_each_turn_finds_the_last_in_the_cache(
    serve: Serve, path: str
) -> None:
    server, before = serve(chat_template=SYSTEM_FIRST), 0
    for history in conversation(path):
        answer = ask(server, path, request(path, *history, system="Be brief.", tools=[function("look", path=path)]))
        assert answer.cached_tokens >= before - BLOCK
        before = answer.prompt_tokens


@both_apis
def test_instructions_before_the_first_question_make_one_system_message(pair: Pair, path: str) -> None:
    ask(pair.gateway, path, request(path, instruction(path, "Two."), user("Hi"), system="One."))
    assert pair.chats[0]["messages"] == [{"role": "system", "content": "One.\n\nTwo."}, user("Hi")]


@both_apis
def test_an_instruction_does_not_come_between_a_call_and_its_result(pair: Pair, path: str) -> None:
    call, result = tool_round(path, "a.txt")
    ask(pair.gateway, path, request(path, user("Hi"), call, instruction(path, "Approved."), result))
    *_, called, told = pair.chats[0]["messages"]
    assert (called["role"], told["role"]) == ("assistant", "tool")
    assert told["content"] == "<system>\nApproved.\n</system>\n\na.txt"


@pytest.mark.parametrize("as_string", [False, True], ids=["blocks", "string"])
def test_a_billing_line_that_changes_keeps_the_cache(sim: Server, as_string: bool) -> None:
    def body(turn: int) -> Json:
        return request(MESSAGES, system="\n".join(it["text"] for it in billed(turn)) if as_string else billed(turn))

    first, second = (ask(sim, MESSAGES, body(turn)) for turn in range(2))
    assert first.prompt_tokens == count_tokens(sim, MESSAGES, request(MESSAGES, system=billed(0)[1:]))
    assert second.cached_tokens >= first.prompt_tokens - BLOCK


def test_a_users_own_words_about_a_billing_line_stay(pair: Pair) -> None:
    question = user("x-anthropic-billing-header: what is it?")
    ask(pair.gateway, MESSAGES, request(MESSAGES, question, system=billed(0)[:1]))
    assert pair.chats[0]["messages"] == [question]
