"""Numbers in arguments, histories and schemas stay exactly as they were written."""

import json
import random

import pytest

from agents.clients import ask, assistant, both_apis, error_of, function, request, user, whole_and_streamed
from agents.engines import Pair, calls, chats_only
from support import Json, Serve, Server
from support.readers import MESSAGES, RESPONSES, named_events

_draw = random.Random(1)
NUMBERS = [
    *("2512292042121000001", "25000000000000000001", "-9223372036854775809", "1" + "0" * 60),
    *("51.248178375505404", "0.9999999999999999", "0.1234567890123456789012345", "5e-324", "1e-400"),
    *("1.10", "1.0", "1E5", "1e+21", "-0", "-0.0"),
    *(repr(_draw.uniform(-180, 180)) for _ in range(200)),
]
LIST = f"[{','.join(NUMBERS)}]"
ARGUMENTS = f'{{"n":{LIST}}}'
# Stands for `LIST` in a body, since Python would write the numbers in its own way.
PLACE = "the numbers"


def written(body: Json, numbers: str = LIST) -> bytes:
    return json.dumps(body).replace(json.dumps(PLACE), numbers).encode()


def with_history(path: str, numbers: str = LIST) -> bytes:
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "pay", "arguments": f'{{"n":{numbers}}}'}
        result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    else:
        call = assistant([{"type": "tool_use", "id": "c", "name": "pay", "input": {"n": PLACE}}])
        result = user([{"type": "tool_result", "tool_use_id": "c", "content": "ok"}])
    return written(request(path, user("Pay."), call, result), numbers)


@both_apis
@whole_and_streamed
def test_the_client_gets_the_models_arguments(pair: Pair, path: str, stream: bool) -> None:
    call = pair.answers(chats_only(calls(pay=ARGUMENTS))).send(path, request(path, stream=stream))
    if path == MESSAGES and stream:
        assert "".join(event.get("delta", {}).get("partial_json", "") for event in named_events(call)) == ARGUMENTS
    else:
        assert LIST in call.reply().text


def test_so_it_does_those_of_a_search_also_from_the_store(pair: Pair) -> None:
    gateway, tools = (
        pair.answers(chats_only(calls(tool_search=ARGUMENTS))),
        [{"type": "tool_search", "execution": "client"}],
    )
    first = gateway.request("POST", RESPONSES, request(RESPONSES, tools=tools))
    assert LIST in first.text
    found = {"type": "tool_search_output", "call_id": "c0", "tools": []}
    second = ask(gateway, RESPONSES, request(RESPONSES, found, previous_response_id=first.json()["id"]))
    assert pair.chats[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == ARGUMENTS
    assert LIST in gateway.request("GET", f"{RESPONSES}/{second.json['id']}/input_items").text


@both_apis
def test_the_engine_gets_the_historys_arguments(pair: Pair, path: str) -> None:
    ask(pair.gateway, path, with_history(path))
    assert pair.chats[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == ARGUMENTS


@both_apis
@pytest.mark.parametrize("is_fitted", [False, True], ids=["as it is", "after a refusal"])
def test_the_engine_gets_the_schemas(pair: Pair, path: str, is_fitted: bool) -> None:
    schema = {"type": "object", "properties": {"n": {"enum": PLACE}}}
    shape = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    body = request(path, tools=[function("pay", schema, path)]) | {
        "text" if path == RESPONSES else "output_config": shape
    }
    no_room = 400, {"error": {"message": "This model's maximum context length is 8192 tokens."}}
    gateway = pair.answers(chats_only(refuses=lambda chat: no_room if is_fitted and "max_tokens" in chat else None))
    reply = gateway.request("POST", path, written(body))
    assert reply.status == 200, reply.text
    assert pair.engine.last_body.decode().count(LIST) == 2
    assert reply.text.count(LIST) == (2 if path == RESPONSES else 0)


def test_so_does_the_engines_own_route(pair: Pair) -> None:
    gateway = pair.answers(lambda *_: (200, {}))
    body = request(MESSAGES, mcp_servers=[{}], tools=[function("pay", {"enum": PLACE}, MESSAGES)])
    assert gateway.request("POST", MESSAGES, written(body)).status == 200
    assert LIST in pair.engine.last_body.decode()


@both_apis
def test_our_engines_template_gets_large_integers_and_every_digit_of_a_float(serve: Serve, path: str) -> None:
    numbers = "[25000000000000000001, 51.248178375505404]"
    # On `sim` each character of a number is a token, so the length of the prompt shows one that has changed.
    template = "{{ tools | tojson }} as <tool_call>{{ messages | tojson }}"
    server = serve(chat_template=template)
    short = "[2, 5]"
    for body in (
        lambda it: with_history(path, it),
        lambda it: written(request(path, tools=[function("pay", {"enum": PLACE}, path)]), it),
    ):
        longer = ask(server, path, body(numbers)).prompt_tokens - ask(server, path, body(short)).prompt_tokens
        assert longer == len(numbers) - len(short)


@pytest.mark.parametrize(
    ("number", "is_held"),
    [("9007199254740992", True), ("0.1", True), *((it, False) for it in (*NUMBERS[:3], "51.248178375505404"))],
)
def test_our_engine_writes_a_schemas_constant_as_it_was_given_or_refuses_it(
    sim: Server, number: str, is_held: bool
) -> None:
    tool = function("pay", {"const": {"n": PLACE}}, MESSAGES) | {"strict": True}
    body = written(request(MESSAGES, limit=200, tools=[tool], tool_choice={"type": "any"}, seed=7), number)
    if is_held:
        assert ask(sim, MESSAGES, body).items[0]["input"] == {"n": json.loads(number)}
    else:
        status, error = error_of(sim.send(MESSAGES, body))
        assert (status, "too many digits" in error["message"]) == (400, True), error


@both_apis
def test_a_setting_may_be_written_in_any_way(any_command: Server, path: str) -> None:
    body = request(path, limit=20, seed=7, temperature=PLACE)
    plain, padded = (ask(any_command, path, written(body, number)) for number in ("0.7", "0.70"))
    assert plain.text == padded.text
    assert padded.json.get("temperature", 0.7) == 0.7
