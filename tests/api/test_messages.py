"""Anthropic's Messages API: what it means in a chat, its errors, and its moves."""

import json
from itertools import islice

import pytest

from conftest import Start, Wrap
from support import Front, Json, Serve, Server, fake_vllm, holder
from support.fakes.proxy import Answer, proxy
from support.readers import CHAT, MESSAGES, SCHEMA, gather_message, message_of, named_events, prompt_tokens
from support.schemas import check_anthropic_error, check_token_count

ASK: Json = {"messages": [{"role": "user", "content": "the last word"}], "max_tokens": 12, "seed": 7}
SAY = {"name": "say", "input_schema": SCHEMA}
CALLING = {"tools": [SAY], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "max_tokens": 200}


def refusal(server: Server, body: Json | bytes, method: str = "POST", path: str = MESSAGES) -> tuple[int, str, str]:
    reply = server.request(method, path, body)
    check_anthropic_error(reply.json())
    return reply.status, reply.json()["error"]["type"], reply.json()["error"]["message"]


def test_a_message_is_the_chats_answer_on_every_command(sim: Server, front: Front, wrap: Wrap, start: Start) -> None:
    engine = fake_vllm("--repeatable", "--step=0.001")
    for server in (sim, front(sim), wrap(engine), front(start(engine))):
        chat = server.request("POST", CHAT, ASK).json()
        for stream in (False, True):
            message = message_of(server, ASK | {"stream": stream})
            assert message["content"][0]["text"] == chat["choices"][0]["message"]["content"]
            assert (message["stop_reason"], message["model"]) == ("max_tokens", chat["model"])
            assert message["usage"]["output_tokens"] == 12
        count = server.request("POST", f"{MESSAGES}/count_tokens", {"messages": ASK["messages"]}).json()
        check_token_count(count)
        start_event = next(named_events(server.send(MESSAGES, ASK | {"stream": True})))
        assert count["input_tokens"] == chat["usage"]["prompt_tokens"] == prompt_tokens(start_event["message"]["usage"])


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_stop(sim: Server, stream: bool) -> None:
    def ending(**fields: object) -> tuple[str, str | None]:
        message = message_of(sim, ASK | {"stream": stream, "max_tokens": 2000} | fields)
        return message["stop_reason"], message["stop_sequence"]

    assert ending(stop_sequences=["river"]) == ("stop_sequence", "river")
    assert ending(logit_bias={"304": 100}) == ("end_turn", None)
    message = message_of(sim, ASK | CALLING | {"stream": stream})
    assert (message["stop_reason"], [it["input"] for it in message["content"]]) == ("tool_use", [SCHEMA["const"]])


def test_a_limit_past_the_context_and_a_last_turn_of_the_assistants_are_taken(serve: Serve) -> None:
    server = serve(max_model_len=64)
    message = message_of(server, ASK | {"max_tokens": 32000})
    given, made = prompt_tokens(message["usage"]), message["usage"]["output_tokens"]
    assert (message["stop_reason"], given + made) == ("max_tokens", 64)
    empty, begun = (ASK | {"messages": [*ASK["messages"], {"role": "assistant", "content": it}]} for it in ("", "So"))
    assert message_of(server, empty)["content"] == message_of(server, ASK)["content"]
    assert server.request("POST", f"{MESSAGES}/count_tokens", begun).json()["input_tokens"] > given
    status, _, cause = refusal(server, ASK | {"system": "x" * 100})
    assert (status, cause.startswith("prompt is too long"), "context length" in cause) == (400, True, True), cause


def test_what_reaches_the_engine(sim: Server, front: Front) -> None:
    def text(words: str) -> Json:
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    use = {"type": "tool_use", "id": "t1", "name": "say", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("No.")], "is_error": True}
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("So."), use]},
        {"role": "user", "content": [result, text("And?")]},
    ]
    body = {"system": [text("One."), text("Two.")], "messages": turns, "max_tokens": 2, "metadata": {"user_id": "u"}}
    body |= {"thinking": {"type": "disabled"}}

    def as_mistral(number: int, answer: Answer) -> Answer:
        error = {"error": {"message": "not for Mistral tokenizers", "param": "chat_template", "code": "invalid_value"}}
        return answer if number else Answer(json.dumps(error).encode(), 400, "application/json")

    with proxy(sim, as_mistral) as between:
        message_of(front(between), body | {"tools": [SAY], "tool_choice": {"type": "auto"}})
    call = {"id": "t1", "type": "function", "function": {"name": "say", "arguments": '{"a":1}'}}
    expected = {
        "messages": [
            {"role": "system", "content": "One.\nTwo."},
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": "So.",
                "reasoning": "Hm.",
                "reasoning_content": "Hm.",
                "tool_calls": [call],
            },
            {"role": "tool", "tool_call_id": "t1", "content": "The tool failed.\nNo."},
            {"role": "user", "content": "And?"},
        ],
        "max_tokens": 2,
        "tools": [{"type": "function", "function": {"name": "say", "parameters": SCHEMA}}],
        "tool_choice": "auto",
        "reasoning_effort": "none",
    }
    assert list(map(json.loads, between.bodies)) == [
        expected | {"chat_template_kwargs": {"enable_thinking": False}},
        expected,
    ]


def test_every_error_has_anthropics_shape(sim: Server) -> None:
    pdf = {"type": "document", "source": {"type": "base64"}}
    for body, named in [
        (b"{", "not valid JSON"),
        (ASK | {"messages": []}, "at least one"),
        (ASK | {"messages": [{"role": "user", "content": [pdf]}]}, "messages[0].content[0] is not supported"),
        (ASK | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (ASK | {"mcp_servers": [{}]}, "mcp_servers"),
        (ASK | {"tool_choice": {"type": "any"}}, "no tools"),
        (ASK | {"thinking": {"type": "deep"}}, "thinking"),
        (ASK | {"temperature": -1, "stream": True}, "temperature"),
    ]:
        status, kind, message = refusal(sim, body)
        assert (status, kind, named in message) == (400, "invalid_request_error", True), message
    assert refusal(sim, ASK | {"model": "claude"})[:2] == refusal(sim, ASK, path=f"{MESSAGES}/batches")[:2]
    assert refusal(sim, ASK | {"model": "claude"})[:2] == (404, "not_found_error")
    assert refusal(sim, b"", "GET")[0] == 405


def test_x_api_key_opens_a_gateway_and_its_pods(serve: Serve, front: Front) -> None:
    gateway = front(serve(api_key="secret"), api_key="secret")
    assert refusal(gateway, ASK)[:2] == (401, "authentication_error")
    assert gateway.request("POST", MESSAGES, ASK, {"x-api-key": "wrong"}).status == 401
    for headers in ({"x-api-key": "secret"}, {"x-api-key": "secret", "Authorization": "Bearer other"}):
        assert gateway.request("POST", MESSAGES, ASK, headers).status == 200
        assert gateway.request("GET", "/v1/models", headers=headers).status == 200


@pytest.mark.parametrize("fields", [{"max_tokens": 80}, CALLING], ids=["text", "call"])
def test_a_message_survives_the_death_of_two_pods(serve: Serve, front: Front, sim: Server, fields: Json) -> None:
    pods = [serve(devices="sim:20ms") for _ in range(3)]
    events, had = named_events(front(*pods).send(MESSAGES, ASK | fields | {"stream": True})), []
    for _ in range(2):
        had += islice(events, 8)
        (pod := holder(pods)).process.kill()
        pod.process.wait()
    moved, expected = gather_message([*had, *events]), message_of(sim, ASK | fields)
    for message in (moved, expected):
        message["id"] = message["content"][0]["id"] = None
        # How much of the prompt was cached depends on the pod.
        message["usage"] |= {"input_tokens": prompt_tokens(message["usage"]), "cache_read_input_tokens": 0}
    assert moved == expected


def test_a_cut_stream_ends_in_an_error_and_a_whole_one_can_be_resumed(serve: Serve, sim: Server) -> None:
    server, body = serve(devices="sim:5ms", grace_period=3), ASK | {"max_tokens": 1000}
    whole, streamed = server.send(MESSAGES, body), server.send(MESSAGES, body | {"stream": True})
    server.wait_for_status(in_flight=2)
    server.process.terminate()
    last = list(named_events(streamed))[-1]
    check_anthropic_error(last)
    assert last["error"]["type"] == "overloaded_error"
    resumed = message_of(sim, body | {"resume": whole.reply().json()["error"]["resume"]})
    assert resumed["content"] == message_of(sim, body)["content"]
