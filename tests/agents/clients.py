"""Writes one conversation in either API, and reads the answer as a strict client would."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from support import Call, Json, Server
from support.readers import LAST_EVENTS, MESSAGES, RESPONSES, gather_message, named_events, prompt_tokens
from support.schemas import check_message, check_response, check_response_event

both_apis = pytest.mark.parametrize("path", [RESPONSES, MESSAGES], ids=["responses", "messages"])
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

SAMPLES = sorted(Path(__file__).with_name("requests").glob("*.json"))
KEEP_ALIVES = ("keepalive", "ping")
OBJECT = {"type": "object"}
# The member of an item that each kind of event adds to.
GROWS = {
    "response.output_text.delta": "content",
    "response.reasoning_text.delta": "content",
    "response.reasoning_summary_text.delta": "summary",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}
_request_ids = count()


def user(content: object) -> Json:
    return {"role": "user", "content": content}


def assistant(content: object) -> Json:
    return {"role": "assistant", "content": content}


def instruction(path: str, text: str) -> Json:
    return {"role": "developer" if path == RESPONSES else "system", "content": text}


def text_part(path: str, text: str) -> Json:
    return {"type": "input_text" if path == RESPONSES else "text", "text": text}


def image(path: str, data: str = "AAAA") -> Json:
    if path == RESPONSES:
        return {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def pdf(path: str) -> Json:
    if path == RESPONSES:
        return {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,AAAA"}
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


def tool_round(path: str, result: object, call_id: str = "c1") -> list[Json]:
    """A call of the tool `look`, and its result."""
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": call_id, "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": result}]
    use = {"type": "tool_use", "id": call_id, "name": "look", "input": {}}
    return [assistant([use]), user([{"type": "tool_result", "tool_use_id": call_id, "content": result}])]


def function(name: str, schema: Json = OBJECT, path: str = RESPONSES) -> Json:
    if path == RESPONSES:
        return {"type": "function", "name": name, "parameters": schema}
    return {"name": name, "input_schema": schema}


def request(path: str, *turns: Json, limit: int = 4, system: object = None, **fields: object) -> Json:
    names = (
        ("input", "max_output_tokens", "instructions") if path == RESPONSES else ("messages", "max_tokens", "system")
    )
    given = zip(names, (list(turns) or [user("Hi")], limit, system), strict=True)
    return {name: value for name, value in given if value is not None} | fields


def effort(path: str, level: str) -> Json:
    return {"reasoning" if path == RESPONSES else "output_config": {"effort": level}}


def budget(path: str, tokens: int) -> Json:
    """Responses has no field for it, so there it is the chat's."""
    if path == RESPONSES:
        return {"thinking_token_budget": tokens}
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


@dataclass(frozen=True)
class Answer:
    """A response or a message."""

    json: Json

    @property
    def items(self) -> list[Json]:
        return self.json["output" if "output" in self.json else "content"]

    @property
    def text(self) -> str:
        return "".join(_text_in(item) for item in self.items if item["type"] in ("message", "text"))

    @property
    def reasoning(self) -> str:
        return "".join(_text_in(item) for item in self.items if item["type"] in ("reasoning", "thinking"))

    @property
    def cached_tokens(self) -> int:
        usage = self.json["usage"]
        return usage.get("input_tokens_details", {}).get("cached_tokens", usage.get("cache_read_input_tokens"))

    @property
    def prompt_tokens(self) -> int:
        return prompt_tokens(self.json["usage"])

    @property
    def output_tokens(self) -> int:
        return self.json["usage"]["output_tokens"]

    @property
    def reasoning_tokens(self) -> int:
        return sum((self.json["usage"]["output_tokens_details"] or {}).values())


def _text_in(item: Json) -> str:
    return "".join(part["text"] for part in item["content"]) if "content" in item else item[item["type"]]


def ask(server: Server, path: str, body: Json | bytes, headers: Mapping[str, str] | None = None) -> Answer:
    call = server.send(path, body, headers)
    if is_stream(call):
        return gathered(named_events(call))
    reply = call.reply()
    assert reply.status == 200, reply.text
    (check_response if path == RESPONSES else check_message)(reply.json())
    return Answer(reply.json())


def is_stream(call: Call) -> bool:
    return call.response.headers.get_content_type() == "text/event-stream"


def gathered(events: Iterable[Json]) -> Answer:
    told = [event for event in events if event["type"] not in KEEP_ALIVES]
    return Answer(_response_of(told) if told[0]["type"] == "response.created" else gather_message(told))


def _response_of(events: list[Json]) -> Json:
    """The last event has all of it, and the others must add up to that."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] in LAST_EVENTS[:2], events[-1]
    for event in events:
        check_response_event(event)
    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    for item in response["output"]:
        own = [event for event in events if event.get("item_id") == item["id"]]
        for member in set(GROWS.values()) & item.keys() if item["type"] != "tool_search_call" else ():
            whole = item[member] if isinstance(item[member], str) else "".join(it["text"] for it in item[member])
            assert "".join(event["delta"] for event in own if GROWS.get(event["type"]) == member) == whole
    return response


def read_until(events: Iterator[Json], kind: str, times: int = 1) -> list[Json]:
    """The events up to one of this type, or with a delta of this type."""
    had = []
    for event in events:
        had.append(event)
        delta = event.get("delta")
        times -= kind in (event["type"], isinstance(delta, dict) and delta.get("type"))
        if not times:
            return had
    raise AssertionError(f"the stream ended with too few of {kind}: {had[-1:]}")


def error_of(call: Call) -> tuple[int, Json]:
    """The status, and the error in the body or in the last event."""
    last = list(named_events(call))[-1] if is_stream(call) else call.reply().json()
    error = last.get("response", last).get("error")
    assert error, f"there is no error in {last}"
    return call.response.status, error


def count_tokens(server: Server, path: str, body: Json) -> int:
    route = f"{path}/{'input_tokens' if path == RESPONSES else 'count_tokens'}"
    return server.ask("POST", route, body)["input_tokens"]


def named_request() -> dict[str, str]:
    """Headers by which `log_line` finds a request."""
    return {"X-Request-Id": f"request-{next(_request_ids)}"}


def log_line(server: Server, headers: Mapping[str, str]) -> Json:
    return server.wait_for_log("Request ended", request_id=headers["X-Request-Id"])
