"""The routes and the shape of their answers and errors, on the stand-in model."""

import json

import openai
import pytest

from support import Json, Reply, Serve, Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "the last word"}]
REQUESTS: dict[str, Json] = {
    CHAT: {"model": "sim", "messages": MESSAGES, "max_tokens": 12, "seed": 7},
    COMPLETIONS: {"model": "sim", "prompt": "the last word", "max_tokens": 12, "seed": 7},
}


def error_of(reply: Reply, status: int) -> Json:
    assert reply.status == status, reply.text
    assert reply.headers.get_content_type() == "application/json"
    error = reply.json()["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    assert error["message"]
    return error


def test_a_chat_completion_has_openais_shape(sim: Server) -> None:
    answer = sim.client.chat.completions.create(**REQUESTS[CHAT])
    # The SDK does not validate what it parses unless asked to.
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert (answer.model, choice.index, choice.finish_reason) == ("sim", 0, "length")
    assert len(choice.message.content.split()) == 12


def test_a_completion_has_openais_shape_and_16_tokens_by_default(sim: Server) -> None:
    answer = sim.client.completions.create(model="sim", prompt="the last word")
    openai.types.Completion.model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert (answer.model, choice.index, choice.finish_reason) == ("sim", 0, "length")
    assert len(choice.text.split()) == 16


def test_each_answer_has_an_id_of_its_own(sim: Server) -> None:
    assert len({sim.request("POST", CHAT, REQUESTS[CHAT]).json()["id"] for _ in range(3)}) == 3


@pytest.mark.parametrize("path", REQUESTS)
def test_usage_counts_the_tokens(sim: Server, path: str) -> None:
    answer = sim.request("POST", path, REQUESTS[path] | {"return_token_ids": True}).json()
    (choice,) = answer["choices"]
    prompt = (answer if path == CHAT else choice)["prompt_token_ids"]
    assert len(choice["token_ids"]) == 12
    usage = {"prompt_tokens": len(prompt), "completion_tokens": 12, "total_tokens": len(prompt) + 12}
    assert usage.items() <= answer["usage"].items()


def test_a_streamed_chat_equals_the_whole_one(sim: Server) -> None:
    whole = sim.client.chat.completions.create(**REQUESTS[CHAT])
    stream = sim.client.chat.completions.create(**REQUESTS[CHAT], stream=True, stream_options={"include_usage": True})
    *chunks, last = [openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]

    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {chunk.id for chunk in chunks} == {last.id}


def test_a_streamed_completion_equals_the_whole_one(sim: Server) -> None:
    whole = sim.client.completions.create(**REQUESTS[COMPLETIONS])
    options = {"include_usage": True}
    *chunks, last = sim.client.completions.create(**REQUESTS[COMPLETIONS], stream=True, stream_options=options)

    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.parametrize("path", REQUESTS)
def test_a_stream_is_plain_events_that_no_proxy_holds_or_pools(sim: Server, path: str) -> None:
    reply = sim.request("POST", path, REQUESTS[path] | {"stream": True})
    assert reply.headers.get_content_type() == "text/event-stream"
    assert (reply.headers["Connection"], reply.headers["X-Accel-Buffering"]) == ("close", "no")
    *events, done, nothing = reply.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]
    # A client that did not ask for usage may index `choices` in every chunk.
    assert {len(chunk["choices"]) for chunk in chunks} == {1}


def test_a_prompt_of_token_ids_equals_its_text(sim: Server) -> None:
    request = REQUESTS[COMPLETIONS] | {"return_token_ids": True}
    choices = sim.request("POST", COMPLETIONS, request).json()["choices"]
    again = sim.request("POST", COMPLETIONS, request | {"prompt": choices[0]["prompt_token_ids"]})
    assert again.json()["choices"] == choices


@pytest.mark.parametrize("limits", [{}, {"max_tokens": 9}])
def test_max_completion_tokens_limits_a_chat_and_wins_over_max_tokens(sim: Server, limits: Json) -> None:
    answer = sim.client.chat.completions.create(model="sim", messages=MESSAGES, max_completion_tokens=5, **limits)
    assert answer.usage.completion_tokens == 5


def test_a_chat_with_no_limit_runs_to_the_end_of_the_context(serve: Serve) -> None:
    answer = serve(max_model_len=100).client.chat.completions.create(model="sim", messages=MESSAGES)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (100, "length")


def test_generate_gives_a_result(serve: Serve) -> None:
    reply = serve(max_model_len=100).request("POST", "/generate", {"prompt": "the last word"})
    assert reply.status == 200
    assert reply.json()["result"].split()


def test_the_model_is_listed_and_served_under_its_served_name(serve: Serve) -> None:
    client = serve(served_model_name="house-model").client
    (model,) = client.models.list()
    assert openai.types.Model.model_validate(model.to_dict()).id == "house-model"
    assert client.completions.create(model="house-model", prompt="the").model == "house-model"


@pytest.mark.parametrize("path", ["/health", "/health/ready", "/health/live"])
def test_a_serving_server_is_healthy(sim: Server, path: str) -> None:
    assert sim.request("GET", path).status == 200


def test_status_describes_the_workers_and_counts_outcomes(serve: Serve) -> None:
    server = serve(devices="sim:2ms")
    server.request("POST", CHAT, REQUESTS[CHAT])
    status = server.wait_for_status(in_flight=0)

    assert {"phase": "serving", "ready": True, "queued": 0}.items() <= status.items()
    assert status["outcomes"] == {
        "completed": 1,
        "cancelled": 0,
        "handed_off": 0,
        "dropped": 0,
        "failed": 0,
        "refused": 0,
    }
    (worker,), (pid,) = status["workers"], server.children()
    expected = {"id": 0, "device": "sim:2ms", "pid": pid, "state": "ready", "running": 0, "restarts": 0}
    assert expected.items() <= worker.items()


@pytest.mark.parametrize("gauge", ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"])
def test_vllms_gauges_are_there_before_any_request_and_on_both_ports(serve: Serve, gauge: str) -> None:
    server = serve()
    assert server.metric(f"vllm:{gauge}", model_name="sim") == 0
    assert f"# TYPE vllm:{gauge} gauge" in server.request("GET", "/metrics", admin=True).text


@pytest.mark.parametrize("path", REQUESTS)
def test_an_unknown_model_is_not_found(sim: Server, path: str) -> None:
    assert "gpt-4" in error_of(sim.request("POST", path, REQUESTS[path] | {"model": "gpt-4"}), 404)["message"]


@pytest.mark.parametrize(
    ("path", "param", "value"),
    [
        (CHAT, "temperature", -1),
        (CHAT, "temperature", "hot"),
        (CHAT, "top_p", 1.5),
        (CHAT, "top_k", -5),
        (CHAT, "max_tokens", 0),
        (CHAT, "max_completion_tokens", -1),
        (CHAT, "presence_penalty", 2.5),
        (CHAT, "frequency_penalty", -2.5),
        (CHAT, "stop", 7),
        (CHAT, "messages", []),
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", [1_000_000]),
    ],
)
def test_a_bad_value_is_refused_by_name(sim: Server, path: str, param: str, value: object) -> None:
    # Streamed, because the refusal must come as a status and not as an event after a 200.
    reply = sim.request("POST", path, REQUESTS[path] | {param: value, "stream": True})
    error = error_of(reply, 400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


def test_a_prompt_longer_than_the_context_is_refused_with_the_limit(sim: Server) -> None:
    with pytest.raises(openai.BadRequestError, match="8192"):
        sim.client.completions.create(model="sim", prompt=[65] * 9000)


@pytest.mark.parametrize("path", [*REQUESTS, "/generate"])
@pytest.mark.parametrize("body", [b"", b'{"model": "sim"', b"[]", b'{"model": "sim"}'])
def test_a_malformed_body_is_refused_in_openais_shape(sim: Server, path: str, body: bytes) -> None:
    error_of(sim.request("POST", path, body), 400)


def test_an_unknown_route_is_not_found_in_openais_shape(sim: Server) -> None:
    error_of(sim.request("GET", "/v1/nothing"), 404)
