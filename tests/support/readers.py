"""Reads the Responses and Messages APIs as a strict client would."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

from support import Call, Json, Server, wait_until, without_cached
from support.schemas import check_message, check_message_event, check_response, check_response_event

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
SCHEMA = {"const": {"text": "x" * 30 + "é🌊"}}
SAY = {"type": "function", "name": "say", "parameters": SCHEMA}
CALLING = {"tools": [SAY], "tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 200}


def asking(tokens: int, **fields: object) -> Json:
    """A seeded request for a response."""
    return {"input": "the last word", "max_output_tokens": tokens, "seed": 7} | fields


def named_events(call: Call) -> Iterator[Json]:
    assert call.response.status == 200, call.reply()
    name = None
    while line := call.response.readline().decode():
        if line.startswith("event: "):
            name = line.removeprefix("event: ").strip()
        elif line.startswith("data: "):
            event = json.loads(line.removeprefix("data: "))
            assert event["type"] == name
            yield event


def events_of(call: Call) -> Iterator[Json]:
    """A response's own events, without the `keepalive` that any pause may bring."""
    for event in named_events(call):
        check_response_event(event)
        if event["type"] != "keepalive":
            yield event


def rest_of(server: Server, had: list[Json], headers: Mapping[str, str] | None = None) -> Iterator[Json]:
    path = f"{RESPONSES}/{had[0]['response']['id']}?stream=true&starting_after={had[-1]['sequence_number']}"
    with closing(Call(server.api, "GET", path, None, headers or {})) as call:
        yield from events_of(call)


def outline(response: Json) -> list[tuple[str, str]]:
    """Each item's type and text."""
    return [
        (it["type"], it["content"][0]["text"] if "content" in it else it.get("arguments", it.get("input")))
        for it in response["output"]
    ]


def assert_whole(events: list[Json]) -> Json:
    """Returns the response, once the events are seen to add up to it."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"] in LAST_EVENTS) == ("response.created", True), events[-1]
    response, items, summaries = events[-1]["response"], [], defaultdict[str, str](str)
    for event in events:
        if event["type"] == "response.output_item.added":
            items.append((event["item"]["type"], ""))
        elif event["type"].endswith(".delta"):
            assert (event["output_index"], event["item_id"]) == (
                len(items) - 1,
                response["output"][len(items) - 1]["id"],
            )
            if "summary_index" in event:
                summaries[event["item_id"]] += event["delta"]
            else:
                items[-1] = (items[-1][0], items[-1][1] + event["delta"])
        elif event["type"] == "response.output_item.done" and event["item"]["type"] == "tool_search_call":
            # A search has no deltas.
            items[-1] = (items[-1][0], event["item"]["arguments"])
    assert items == outline(response)
    assert summaries == {it["id"]: it["summary"][0]["text"] for it in response["output"] if it.get("summary")}
    if response["status"] in ("completed", "incomplete"):
        assert [it["item"] for it in events if it["type"] == "response.output_item.done"] == response["output"]
    return dict(response)


def essence(response: Json) -> object:
    """What two runs of one request have in common."""
    return response["status"], outline(response), without_cached(response["usage"])


def uncut(server: Server, body: Json) -> object:
    reply = server.request("POST", RESPONSES, body | {"stream": False, "background": False, "store": False})
    assert reply.status == 200, reply.text
    return essence(reply.json())


def wait_for_end(server: Server, response: Json, headers: Mapping[str, str] | None = None) -> Json:
    def ended() -> Json | None:
        latest = server.request("GET", f"{RESPONSES}/{response['id']}", headers=headers).json()
        check_response(latest)
        return None if latest["status"] == "in_progress" else latest

    return wait_until(ended, "the response to end")


def gather_message(events: Iterable[Json]) -> Json:
    start, *middle, ending, stop = (event for event in events if event != {"type": "ping"})
    assert [start["type"], ending["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"], stop
    message, text = start["message"], None
    for event in (start, *middle, ending, stop):
        check_message_event(event)
    for event in middle:
        assert event["index"] == len(message["content"]) - (text is not None)
        if event["type"] == "content_block_start":
            message["content"].append(event["content_block"])
            text = ""
        elif event["type"] == "content_block_delta" and "signature" in event["delta"]:
            message["content"][-1]["signature"] = event["delta"]["signature"]
        elif event["type"] == "content_block_delta":
            text += next(value for name, value in event["delta"].items() if name != "type")
        else:
            assert text is not None, "a block was closed that was not open"
            block = message["content"][-1]
            block |= {"input": json.loads(text)} if block["type"] == "tool_use" else {block["type"]: text}
            text = None
    assert text is None, "a block was left open"
    return {**message, **ending["delta"], "usage": message["usage"] | ending["usage"]}


def prompt_tokens(usage: Json) -> int:
    """The whole prompt. In Messages, `input_tokens` leaves out what came from the cache."""
    return int(usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0))


def message_of(server: Server, body: Json) -> Json:
    call = server.send(MESSAGES, body)
    message = gather_message(named_events(call)) if body.get("stream") else call.reply().json()
    check_message(message)
    return message
