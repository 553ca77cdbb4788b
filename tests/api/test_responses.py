"""The Responses API on one process: what it means in a chat, what it keeps, and what it refuses."""

import json
from contextlib import ExitStack, closing
from itertools import islice

import pytest

from conftest import Start, Wrap
from support import ROOT, Call, Front, Json, Serve, Server, fake_vllm, wait_until
from support.fakes.proxy import proxy
from support.readers import (
    CALLING,
    CHAT,
    RESPONSES,
    SAY,
    SCHEMA,
    asking,
    assert_whole,
    essence,
    events_of,
    named_events,
    outline,
    rest_of,
    uncut,
    wait_for_end,
)
from support.schemas import check_input_items, check_response


@pytest.fixture(params=["serve", "gateway", "wrap", "gateway on stock vLLM"])
def server(request: pytest.FixtureRequest, sim: Server, front: Front, wrap: Wrap, start: Start) -> Server:
    makers = {
        "serve": lambda: sim,
        "gateway": lambda: front(sim),
        "wrap": lambda: wrap(fake_vllm("--repeatable", "--plugin=on", "--step=0.001")),
        "gateway on stock vLLM": lambda: front(start(fake_vllm("--repeatable", "--step=0.001"))),
    }
    return makers[request.param]()


def create(server: Server, body: Json, headers: dict[str, str] | None = None) -> Json:
    reply = server.request("POST", RESPONSES, body, headers)
    assert reply.status == 200, reply.text
    check_response(reply.json())
    return reply.json()


def refusal(server: Server, method: str, path: str, body: Json | None = None, **headers: str) -> tuple[int, Json]:
    reply = server.request(method, path, body, headers)
    return reply.status, reply.json()["error"]


def test_every_way_to_ask_gives_the_chats_answer(server: Server) -> None:
    body = asking(12, instructions="Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": body["input"]}]
    chat = server.request("POST", CHAT, {"messages": messages, "max_tokens": 12, "seed": 7}).json()
    whole = create(server, body)
    assert outline(whole) == [("message", chat["choices"][0]["message"]["content"])]
    assert (whole["model"], whole["usage"]["total_tokens"]) == (chat["model"], chat["usage"]["total_tokens"])
    assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})

    for fields in ({}, {"store": False}, {"background": True}):
        events = list(events_of(server.send(RESPONSES, body | fields | {"stream": True})))
        assert essence(assert_whole(events)) == essence(whole)
        stored = server.request("GET", f"{RESPONSES}/{events[0]['response']['id']}")
        assert stored.status == 404 if "store" in fields else stored.json() == events[-1]["response"]
    for cut in range(1, len(events) + 1):
        assert list(rest_of(server, events[:cut])) == events[cut:]
    assert essence(wait_for_end(server, create(server, body | {"background": True}))) == essence(whole)
    assert assert_whole(list(rest_of(server, [{"response": whole, "sequence_number": -1}]))) == whole


def test_a_call_streams_its_arguments_and_its_result_continues_the_conversation(sim: Server) -> None:
    events = list(events_of(sim.send(RESPONSES, asking(1, stream=True) | CALLING)))
    (call,) = (first := assert_whole(events))["output"]
    assert (first["status"], call["name"], json.loads(call["arguments"])) == ("completed", "say", SCHEMA["const"])
    assert sum(event["type"] == "response.function_call_arguments.delta" for event in events) > 30

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "said"}
    question = {"role": "user", "content": [{"type": "input_text", "text": "the last word"}]}
    ways = [
        {"previous_response_id": first["id"], "input": [result]},
        {"input": [question, call, result]},
        {"input": [question, {"type": "item_reference", "id": call["id"]}, result]},
        {"input": [question, {"id": call["id"]}, result | {"output": [{"type": "input_text", "text": "said"}]}]},
    ]
    answers = [uncut(sim, asking(5) | way) for way in ways]
    assert answers == [answers[0]] * 4 != [uncut(sim, asking(5))] * 4


def test_what_reaches_the_engine(sim: Server, front: Front) -> None:
    call = {"type": "function_call", "call_id": "c1", "name": "say", "arguments": "{}"}
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
    items = [
        {"role": "developer", "content": "Rules."},
        {"role": "user", "content": [{"type": "input_text", "text": "See:"}, image]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "I look."}]},
        call,
        call | {"call_id": "c2"},
        {"type": "function_call_output", "call_id": "c1", "output": "A cat."},
    ]
    body = {"input": items, "tools": [SAY | {"strict": True}], "tool_choice": {"type": "function", "name": "say"}}
    body |= {"text": {"format": {"type": "json_schema", "name": "n", "schema": {}}, "verbosity": "medium"}}
    body |= {"reasoning": {"effort": "low", "summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    body |= {"top_k": 3, "temperature": None, "prompt_cache_key": "k", "truncation": "disabled", "top_logprobs": 0}
    with proxy(sim, lambda _, answer: answer) as between:
        front(between).ask("POST", RESPONSES, body | {"max_output_tokens": 2})
    called = [{"id": it, "type": "function", "function": {"name": "say", "arguments": "{}"}} for it in ("c1", "c2")]
    parts = [{"type": "text", "text": "See:"}, {"type": "image_url", "image_url": {"url": image["image_url"]}}]
    assert json.loads(between.bodies[0]) == {
        "max_tokens": 2,
        "messages": [
            {"role": "system", "content": "Rules."},
            {"role": "user", "content": parts},
            {
                "role": "assistant",
                "content": "I look.",
                "reasoning": "Hm.",
                "reasoning_content": "Hm.",
                "tool_calls": called,
            },
            {"role": "tool", "tool_call_id": "c1", "content": "A cat."},
        ],
        "tools": [{"type": "function", "function": {"name": "say", "parameters": SCHEMA, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "say"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}},
        "reasoning_effort": "low",
        "prompt_cache_key": "k",
        "top_k": 3,
    }


def test_encrypted_content_that_an_earlier_release_gave_still_opens(sim: Server, front: Front) -> None:
    sample = json.loads((ROOT / "tests/stored/lwe1.json").read_text())
    thought = {"type": "reasoning", "summary": [], "encrypted_content": sample["encrypted_content"]}
    question, answer = {"role": "user", "content": "Well?"}, {"role": "assistant", "content": "So."}
    with proxy(sim, lambda _, answer: answer) as between:
        create(front(between), asking(2, input=[question, thought, answer, question], store=False))
    reasoning = dict.fromkeys(["reasoning", "reasoning_content"], sample["text"])
    assert json.loads(between.bodies[0])["messages"] == [question, answer | reasoning, question]


def test_a_conversation_outlives_its_first_turn_and_is_listed_in_pages(sim: Server) -> None:
    turns = [create(sim, asking(2, instructions="Only for this turn."))]
    for text in ("two", "three"):
        turns.append(create(sim, asking(2, input=text, previous_response_id=turns[-1]["id"])))
        assert sim.request("DELETE", f"{RESPONSES}/{turns[-2]['id']}").json()["deleted"]

    def listed(query: str) -> Json:
        page = sim.request("GET", f"{RESPONSES}/{turns[-1]['id']}/input_items?{query}").json()
        check_input_items(page)
        return page

    first = listed("order=asc&limit=3")
    second = listed(f"order=asc&after={first['last_id']}")
    texts = [item["content"][0]["text"] for item in first["data"] + second["data"]]
    assert texts == ["the last word", outline(turns[0])[0][1], "two", outline(turns[1])[0][1], "three"]
    assert (first["has_more"], second["has_more"]) == (True, False)
    assert listed("")["data"] == (first["data"] + second["data"])[::-1]
    status, error = refusal(sim, "POST", RESPONSES, asking(2, previous_response_id=turns[0]["id"]))
    assert (status, error["param"]) == (404, "previous_response_id")


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools", "not inside function"),
        ({"tools": [SAY], "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"input": [{"type": "computer_call_output"}]}, "input", "computer_call_output"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", "input_file"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input", "role must be"),
        ({"input": None}, "input", "missing"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "p"}}, "prompt", "prompt is not supported"),
        ({"truncation": "middle"}, "truncation", "auto"),
        ({"background": True, "store": False}, "store", "must be stored"),
        ({"n": 2}, "n", "chat completions"),
        ({"max_output_tokens": "many"}, "max_output_tokens", "whole number"),
        ({"text": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}}, "text", "uniqueItems"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(sim: Server, fields: Json, param: str, named: str) -> None:
    for stream in (False, True):
        status, error = refusal(sim, "POST", RESPONSES, asking(2, stream=stream) | fields)
        assert (status, error["param"], named in error["message"]) == (400, param, True), error


def test_a_prompt_that_is_too_long_gets_400_and_in_a_stream_a_failed_response(sim: Server) -> None:
    body = asking(2, input="a" * 9000)
    status, error = refusal(sim, "POST", RESPONSES, body)
    assert (status, error["param"], error["code"]) == (400, "input", "context_length_exceeded")
    failed = assert_whole(list(events_of(sim.send(RESPONSES, body | {"stream": True}))))
    assert (failed["status"], failed["error"]["code"]) == ("failed", "context_length_exceeded")
    assert error["message"] in failed["error"]["message"]


def test_the_openapi_document_has_every_route_of_this_api(sim: Server) -> None:
    paths = {it.removeprefix(RESPONSES) for it in sim.ask("GET", "/openapi.json")["paths"] if it.startswith(RESPONSES)}
    assert paths >= {"", "/input_tokens", "/{id}", "/{id}/cancel", "/{id}/input_items"}


def test_a_bad_query_is_refused(sim: Server) -> None:
    path = f"{RESPONSES}/{create(sim, asking(2))['id']}"
    for query in ("?stream=yes", "?stream=true&starting_after=x", "?stream=true&starting_after=99"):
        assert refusal(sim, "GET", path + query)[0] == 400
    for query in ("limit=0", "limit=101", "order=up", "after=msg_1"):
        assert refusal(sim, "GET", f"{path}/input_items?{query}")[1]["param"] == query.partition("=")[0]
    assert (refusal(sim, "GET", f"{RESPONSES}/resp_%C3%A9")[0], refusal(sim, "PUT", path)[0]) == (404, 405)


def test_a_response_is_visible_only_to_the_key_that_made_it(sim: Server) -> None:
    response = create(sim, asking(2), {"Authorization": "Bearer mine"})
    path, reference = f"{RESPONSES}/{response['id']}", [{"id": response["output"][0]["id"]}]
    for headers in ({}, {"Authorization": "Bearer other"}):
        for call in [
            ("GET", path),
            ("GET", f"{path}?stream=true"),
            ("GET", f"{path}/input_items"),
            ("POST", f"{path}/cancel"),
            ("DELETE", path),
            ("POST", RESPONSES, asking(2, previous_response_id=response["id"])),
            ("POST", RESPONSES, asking(2, input=reference)),
        ]:
            status, error = refusal(sim, *call, **headers)
            assert (status, error["code"]) == (404, "response_not_found")
    assert sim.request("GET", path, headers={"x-api-key": "mine"}).json() == response


@pytest.mark.parametrize("streamed", [False, True])
def test_a_stream_whose_client_leaves_stops_until_someone_asks(serve: Serve, sim: Server, streamed: bool) -> None:
    server, body = serve(devices="sim:10ms"), asking(150, stream=True)
    call = server.send(RESPONSES, body)
    had = list(islice(events_of(call), 8))
    call.close()
    server.wait_for_metric("lastword_responses_held", 0)
    server.wait_for_status(in_flight=0)
    status, error = refusal(server, "POST", RESPONSES, asking(2, previous_response_id=had[0]["response"]["id"]))
    assert (status, "has not ended" in error["message"]) == (400, True)
    ended = assert_whole(had + list(rest_of(server, had))) if streamed else wait_for_end(server, had[0]["response"])
    assert (essence(ended), server.metric("lastword_responses_taken_over_total")) == (uncut(sim, body), 1)


@pytest.mark.parametrize("devices", ["sim:5ms", "sim:3s"])
def test_cancelling_and_deleting_stop_the_work_and_end_the_stream(serve: Serve, devices: str) -> None:
    server = serve(devices=devices)
    streams = [events_of(server.send(RESPONSES, asking(5000, stream=True, background=True))) for _ in range(2)]
    firsts = [next(stream) for stream in streams]
    cancelled, deleted = (f"{RESPONSES}/{first['response']['id']}" for first in firsts)
    response = server.request("POST", f"{cancelled}/cancel").json()
    check_response(response)
    assert (response["status"], assert_whole([firsts[0], *streams[0]])) == ("cancelled", response)
    assert server.request("POST", f"{cancelled}/cancel").json() == server.request("GET", cancelled).json() == response

    assert server.request("DELETE", deleted).status == 200
    assert list(streams[1])[-1]["code"] == "response_not_found"
    assert server.wait_for_status(in_flight=0)["outcomes"]["cancelled"] == 2


@pytest.mark.slow
def test_retention_and_size_are_bounded(serve: Serve) -> None:
    def is_kept(server: Server, response: Json) -> bool:
        return server.request("GET", f"{RESPONSES}/{response['id']}").status == 200

    small = serve(devices="sim:0ms", store_size="32KiB", max_stored_response="8Ki")
    made = [create(small, asking(2)) for _ in range(60)]
    kept = [is_kept(small, response) for response in made]
    assert (kept == sorted(kept), kept[0], kept[-10]) == (True, False, True)
    status, error = refusal(small, "POST", RESPONSES, asking(2, input="a" * 8000))
    assert (status, error["code"]) == (413, "response_too_large")
    assert uncut(small, asking(2, input="a" * 8000))
    response = assert_whole(list(events_of(small.send(RESPONSES, asking(4000, stream=True)))))
    assert (response["status"], "response_too_large" in response["error"]["message"]) == ("failed", True)

    brief = serve(devices="sim:20ms", store_retention="1s")
    response = assert_whole(list(events_of(brief.send(RESPONSES, asking(200, stream=True)))))
    assert response["usage"]["output_tokens"] == 200, "it does not expire while it runs"
    wait_until(lambda: not is_kept(brief, response), "the response to expire")


@pytest.mark.parametrize(("tokens", "exit_status"), [(100, 0), (5000, 3)])
def test_with_the_embedded_store_a_shutdown_drains_and_a_cut_is_a_loss(
    serve: Serve, tokens: int, exit_status: int
) -> None:
    server = serve(devices="sim:5ms", grace_period=3 if exit_status else 60)
    create(server, asking(tokens, background=True))
    stream = events_of(server.send(RESPONSES, asking(tokens, stream=True)))
    next(stream)
    server.process.terminate()
    assert list(stream)[-1]["type"] == ("error" if exit_status else "response.incomplete")
    assert server.wait_exit() == exit_status
    assert server.wait_for_log("Shutdown complete")["dropped" if exit_status else "completed"] == 2


def test_the_embedded_store_refuses_new_responses_and_ends_none_that_it_took(serve: Serve, sim: Server) -> None:
    server, body = serve(devices="sim:2ms", store_size="64KiB"), asking(700, stream=True, background=True)
    calls = [server.send(RESPONSES, body) for _ in range(6)]
    taken = [call for call in calls if call.response.status == 200]
    assert {call.reply().json()["error"]["code"] for call in calls if call not in taken} == {"store_full"}
    assert [essence(assert_whole(list(events_of(call)))) for call in taken] == [uncut(sim, body)] * 3
    assert server.metric("lastword_responses_failed_total") == 0
    assert create(server, asking(2))


def test_paused_responses_that_fill_it_go_on_when_their_pod_is_back(serve: Serve, front: Front, vacant: int) -> None:
    pod = serve(devices="sim:50ms", port=vacant)
    gateway = front(pod, store_size="64KiB", hold_timeout="100ms")
    for size in (4000, 400, 4):
        while gateway.request("POST", RESPONSES, asking(100, input="a" * size, background=True)).status == 200:
            pass
    count = gateway.metric("lastword_responses_held")
    pod.close()
    gateway.wait_for_metric("lastword_responses_held", 0)
    pod = serve(port=vacant)
    wait_until(lambda: pod.status()["outcomes"]["completed"] == count, "each to end with nobody asking")
    wait_until(lambda: gateway.request("POST", RESPONSES, asking(2)).status == 200, "room for another")


@pytest.mark.slow
def test_a_client_that_stops_reading_gets_the_rest_from_the_store(serve: Serve) -> None:
    server = serve(devices="sim:0ms", max_model_len=100_000)
    call = server.send(RESPONSES, asking(40_000, stream=True))
    assert call.response.status == 200
    server.wait_for_status(in_flight=0)
    assert assert_whole(list(named_events(call)))["usage"]["output_tokens"] == 40_000


@pytest.mark.slow
def test_readers_of_a_large_response_share_a_budget(serve: Serve) -> None:
    server = serve()
    path = f"{RESPONSES}/{create(server, asking(2, metadata={'a': 'x' * (15 << 20)}))['id']}?stream=true"
    with ExitStack() as stack:
        stalled = (stack.enter_context(closing(Call(server.api, "GET", path, None, {}))) for _ in range(12))
        assert {call.response.status for call in stalled} == {200, 429}
    wait_until(lambda: server.request("GET", path).status == 200, "the memory to be freed")


def test_loosely_written_input_means_the_same_as_clean_input(sim: Server) -> None:
    call = {"type": "function_call", "call_id": "c", "name": "say", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "Said."}
    question, said = {"role": "user", "content": "Well?"}, {"role": "assistant", "content": "So."}
    clean = asking(5, instructions="One.\n\nTwo.", input=[question, said, call, result], tools=[SAY], temperature=0.5)
    turns = [{"role": "developer", "content": "Two."}, question, said | {"content": None}, call, said, result]
    loose = clean | {"instructions": "One.", "input": turns, "tool_choice": {"type": "auto"}, "temperature": "0.5"}
    responses = [
        create(sim, body) for body in (clean, loose | {"max_output_tokens": 5.0, "text": {"verbosity": "low"}})
    ]
    first, second = ((essence(it), it["temperature"], it["max_output_tokens"], it["tool_choice"]) for it in responses)
    assert first == second
