"""The tools that Codex and Claude Code offer: how the model is shown them, and how its calls come back."""

import json
from pathlib import Path

import pytest

from agents.clients import (
    OBJECT,
    Answer,
    ask,
    assistant,
    error_of,
    function,
    gathered,
    read_until,
    request,
    user,
    whole_and_streamed,
)
from agents.engines import Pair, calls, chats_only, generating
from conftest import Start
from support import Front, Json, Serve, Server, fake_vllm, holder
from support.engines import wait_for_trials
from support.fakes.fake_vllm.oracle import fault_of
from support.readers import CHAT, MESSAGES, RESPONSES, named_events, rest_of
from support.schemas import check_input_items

GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR}
NOTES = {"type": "namespace", "name": "notes", "description": "Your notes.", "tools": [function("find"), PATCH]}
SEARCH = {"type": "tool_search", "execution": "client"}
HOSTED = [
    {"type": "web_search", "external_web_access": False},
    {"type": "tool_search"},
    {"type": "image_generation"},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "mcp", "server_label": "docs", "server_url": "http://127.0.0.1:1"},
]
TEXT = '*** Begin Patch\n+say("é🌊\\n")\t\x01\n*** End Patch'


def shown(chat: Json) -> list[str]:
    return [tool["function"]["name"] for tool in chat.get("tools", [])]


def made(answer: Answer) -> list[tuple[object, ...]]:
    """Each call's type, namespace, name and input."""
    items = [item for item in answer.items if item["type"].endswith("_call")]
    return [(it["type"], it.get("namespace"), it.get("name"), it.get("input", it.get("arguments"))) for it in items]


@whole_and_streamed
def test_codexs_default_tools_are_served_on_every_command(any_command: Server, stream: bool) -> None:
    body = request(RESPONSES, tools=[function("run"), NOTES, PATCH, SEARCH, *HOSTED], tool_choice="auto", store=False)
    answer = ask(any_command, RESPONSES, body | {"stream": stream})
    assert answer.output_tokens == 4
    assert [tool["type"] for tool in answer.json["tools"]] == ["function", "namespace", "custom", "tool_search"]


@whole_and_streamed
def test_each_kind_of_call_comes_back_as_its_own_item(pair: Pair, stream: bool) -> None:
    patch = json.dumps({"input": TEXT})
    message = calls(
        run="{}", notes__find='{"a": 1}', notes__apply_patch=patch, apply_patch=patch, tool_search='{"query": "x"}'
    )
    body = request(RESPONSES, tools=[function("run"), NOTES, PATCH, SEARCH, *HOSTED], stream=stream)
    answer = ask(pair.answers(chats_only(message)), RESPONSES, body)
    assert shown(pair.chats[0]) == ["run", "notes__find", "notes__apply_patch", "apply_patch", "tool_search"]
    assert made(answer) == [
        ("function_call", None, "run", "{}"),
        ("function_call", "notes", "find", '{"a": 1}'),
        ("custom_tool_call", "notes", "apply_patch", TEXT),
        ("custom_tool_call", None, "apply_patch", TEXT),
        ("tool_search_call", None, None, {"query": "x"}),
    ]
    assert pair.gateway.ask("GET", f"{RESPONSES}/{answer.json['id']}")["output"] == answer.items


def test_the_model_is_told_a_grammar_and_what_a_namespace_is_for(pair: Pair) -> None:
    ask(pair.gateway, RESPONSES, request(RESPONSES, tools=[NOTES]))
    find, patch = (tool["function"] for tool in pair.chats[0]["tools"])
    assert "Your notes." in find["description"]
    assert "Edits files." in patch["description"]
    assert GRAMMAR["definition"] in patch["description"]
    assert patch["parameters"]["required"] == ["input"]


def test_a_call_with_no_namespace_finds_its_tool_only_if_no_other_has_the_name(pair: Pair) -> None:
    gateway = pair.answers(chats_only(calls(find="{}")))
    for others, namespace in [([], "notes"), ([function("find")], None), ([NOTES | {"name": "mail"}], None)]:
        answer = ask(gateway, RESPONSES, request(RESPONSES, tools=[NOTES, *others]))
        assert made(answer) == [("function_call", namespace, "find", "{}")]


@pytest.mark.parametrize("is_stored", [False, True], ids=["sent back", "stored"])
def test_the_next_turn_shows_the_model_its_calls_as_it_wrote_them(pair: Pair, is_stored: bool) -> None:
    message = calls(notes__find='{"a":1}', apply_patch='{"input":"x\\ny"}', tool_search='{"query":"mail"}')
    gateway, tools = pair.answers(chats_only(message)), [NOTES, PATCH, SEARCH]
    first = ask(gateway, RESPONSES, request(RESPONSES, tools=tools))
    results = [
        {"type": "function_call_output", "call_id": "c0", "output": "found"},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "done"}]},
        {"type": "tool_search_output", "call_id": "c2", "execution": "client", "tools": [function("send_mail")]},
    ]
    if is_stored:
        body = request(RESPONSES, *results, previous_response_id=first.json["id"])
    else:
        body = request(RESPONSES, user("Hi"), *first.items, *results)
    second = ask(gateway, RESPONSES, body | {"tools": tools})
    _, called, *told = pair.chats[1]["messages"]
    assert called["tool_calls"] == message["tool_calls"]
    assert [(it["role"], it["tool_call_id"]) for it in told] == [("tool", "c0"), ("tool", "c1"), ("tool", "c2")]
    assert [told[0]["content"], told[1]["content"], "send_mail" in told[2]["content"]] == ["found", "done", True]
    assert shown(pair.chats[1]) == [*shown(pair.chats[0]), "send_mail"]
    check_input_items(gateway.ask("GET", f"{RESPONSES}/{second.json['id']}/input_items"))


def test_tools_that_an_item_brings_are_shown_and_their_calls_come_back(pair: Pair) -> None:
    gateway = pair.answers(chats_only(calls(notes__find="{}")))
    more = {"type": "additional_tools", "role": "developer", "tools": [NOTES, *HOSTED]}
    letter = {
        "type": "agent_message",
        "author": "a",
        "recipient": "b",
        "content": [{"type": "input_text", "text": "Go"}],
    }
    answer = ask(gateway, RESPONSES, request(RESPONSES, more, letter))
    assert shown(pair.chats[0]) == ["notes__find", "notes__apply_patch"]
    assert pair.chats[0]["messages"] == [user("Go")]
    assert made(answer) == [("function_call", "notes", "find", "{}")]


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "function", "namespace": "notes", "name": "find"}, "notes__find"),
        ({"type": "function", "name": "find"}, "notes__find"),
        ({"type": "custom", "name": "apply_patch"}, "apply_patch"),
    ],
)
def test_a_choice_names_the_function_that_the_model_is_shown(pair: Pair, choice: Json, name: str) -> None:
    ask(pair.gateway, RESPONSES, request(RESPONSES, tools=[NOTES, PATCH], tool_choice=choice))
    assert pair.chats[0]["tool_choice"] == {"type": "function", "function": {"name": name}}


def test_with_only_hosted_tools_on_offer_the_chat_has_no_word_of_tools(pair: Pair) -> None:
    ask(pair.gateway, RESPONSES, request(RESPONSES, tools=HOSTED, tool_choice="auto", parallel_tool_calls=True))
    assert pair.chats[0].keys().isdisjoint({"tools", "tool_choice", "parallel_tool_calls"})


def test_two_tools_that_the_model_could_not_tell_apart_are_refused(sim: Server) -> None:
    status, error = error_of(sim.send(RESPONSES, request(RESPONSES, tools=[NOTES, function("notes__find")])))
    assert (status, error["param"], "notes__find" in error["message"]) == (400, "tools", True)


def test_a_namespaces_name_has_a_limit_since_each_of_its_tools_repeats_it(sim: Server) -> None:
    assert ask(sim, RESPONSES, request(RESPONSES, tools=[NOTES | {"name": "n" * 128}])).output_tokens == 4
    status, error = error_of(sim.send(RESPONSES, request(RESPONSES, tools=[NOTES | {"name": "n" * 129}])))
    assert (status, error["param"], "128 bytes" in error["message"]) == (400, "tools", True)


def test_results_with_no_id_repeat_only_a_short_one_of_the_call_just_before_them(pair: Pair) -> None:
    results = user([{"type": "tool_result"}] * 2)
    short, long = (assistant([{"type": "tool_use", "id": "c" * size, "name": "look"}]) for size in (128, 129))
    ask(pair.gateway, MESSAGES, request(MESSAGES, user("Hi"), short, results, user("And?"), results, long, results))
    assert [it["tool_call_id"] for it in pair.chats[0]["messages"] if it["role"] == "tool"] == ["c" * 128] * 2 + [
        ""
    ] * 4


def test_messages_passes_over_hosted_tools_and_follows_additions_and_removals(pair: Pair) -> None:
    tools = [function(name, OBJECT, MESSAGES) | {"defer_loading": True} for name in ("read", "write")]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "write"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": function("run", OBJECT, MESSAGES)}},
    ]
    turns = [user("Hi"), assistant("Yes?"), user("Go on.")]
    ask(pair.gateway, MESSAGES, request(MESSAGES, *turns, tools=tools))
    ask(pair.gateway, MESSAGES, request(MESSAGES, *turns, {"role": "system", "content": changes}, tools=tools))
    assert list(map(shown, pair.chats)) == [["read", "write"], ["read", "run"]]
    assert pair.chats[1]["messages"] == turns


@pytest.mark.parametrize("store", [False, True], ids=["not stored", "stored"])
@pytest.mark.parametrize("cut", ["reasoning_text", "function_call_arguments"])
@pytest.mark.parametrize("plugin", ["on", "off"])
def test_a_call_in_a_namespace_survives_a_kill_of_an_engine_that_never_repeats_itself(
    start: Start, front: Front, tmp_path: Path, plugin: str, cut: str, store: bool
) -> None:
    command = fake_vllm("--reasoning", "--step=0.02", f"--plugin={plugin}", f"--record={tmp_path}/posts")
    engines = [start(command), start(command)]
    gateway = front(*engines)
    wait_for_trials(gateway)
    body = request(RESPONSES, user("Find it"), limit=200, tools=[NOTES], reasoning={"summary": "auto"}, store=store)
    events = named_events(gateway.send(RESPONSES, body | {"stream": True}))
    had = read_until(events, f"response.{cut}.delta")
    generating(*engines).process.kill()
    answer = gathered([*had, *events])

    ((*called, arguments),) = made(answer)
    assert called == ["function_call", "notes", "find"]
    posts = [json.loads(line) for line in (tmp_path / "posts").read_text().splitlines()]
    chat = next(it["body"] for it in posts if it["path"] == CHAT and it["body"]["messages"] == [user("Find it")])
    call = {"id": "c", "type": "function", "function": {"name": "notes__find", "arguments": arguments}}
    delta = {"role": "assistant", "reasoning": answer.reasoning, "content": answer.text, "tool_calls": {0: call}}
    usage = [answer.prompt_tokens, answer.output_tokens, answer.json["usage"]["total_tokens"]]
    as_chat = {"ids": {"a"}, "choices": {0: {"delta": delta, "finish_reason": "tool_calls"}}, "usage": usage}
    assert fault_of(chat, as_chat) is None


def test_a_custom_tools_text_goes_on_after_a_kill_and_after_a_lost_connection(
    serve: Serve, front: Front, sim: Server
) -> None:
    pods = [serve(devices="sim:10ms") for _ in range(2)]
    gateway, choice = front(*pods), {"type": "custom", "name": "apply_patch"}
    body = request(RESPONSES, limit=90, tools=[NOTES], tool_choice=choice, seed=7, stream=True)
    call = gateway.send(RESPONSES, body)
    events = named_events(call)
    had = read_until(events, "response.custom_tool_call_input.delta", 2)
    holder(pods).process.kill()
    had += read_until(events, "response.custom_tool_call_input.delta", 10)
    call.close()
    moved = made(gathered([*had, *rest_of(gateway, had)]))
    assert moved == made(ask(sim, RESPONSES, body))
    assert moved[0][:3] == ("custom_tool_call", "notes", "apply_patch")
