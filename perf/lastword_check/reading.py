"""Sends a request, and joins its chunks as a client would."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]
# A part of the resume string, and the data that came with it.
Event = tuple[str, Json | None]

PATIENCE = 900


def path_of(body: Json) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def stream(address: str, body: Json, key: str | None = None) -> list[Event]:
    """An error is the last event's data. So is the response to a request that is not streamed."""
    if body.get("stream", True):
        body = {"stream": True, "stream_options": {"include_usage": True}} | body
    headers = {"Lastword-Resume": "1", "Accept": "text/event-stream", "Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    url = (address if "://" in address else f"http://{address}") + path_of(body)
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=PATIENCE
        ) as reply:
            text = reply.read().decode()
    except urllib.error.HTTPError as refusal:
        with refusal:
            return [("", error_of(refusal.read().decode(errors="replace")))]
    blocks = [dict(line.split(": ", 1) for line in it.split("\n")) for it in text.split("\n\n") if it[:1].isalpha()]
    events = [(it.get("resume", ""), json.loads(it.get("data", "null"))) for it in blocks if it.get("data") != "[DONE]"]
    has_ended = bool(blocks) and (blocks[-1].get("data") == "[DONE]" or "status" in blocks[-1])
    return events if has_ended else [*events, ("", error_of(f"the stream just stopped: {text[-300:]}"))]


def error_of(text: str) -> Json:
    try:
        error = json.loads(text)["error"]
    except (ValueError, LookupError, TypeError):
        error = None
    return {"error": error if isinstance(error, dict) else {"message": text}}


def add(total: Any, part: Any) -> Any:
    """Joins deltas as OpenAI's SDK does, so whatever is sent twice shows twice."""
    if isinstance(total, dict) and isinstance(part, dict):
        return total | {name: add(total.get(name), value) for name, value in part.items()}
    if isinstance(total, str | list) and part is not None:
        return total + part
    return total if part is None else part


def gather(chunks: Iterable[Json]) -> Json:
    """What a client makes of a stream. Tool calls are keyed by their index."""
    answer: Json = {"ids": set(), "choices": {}, "usage": None}
    for chunk in chunks:
        if "error" in chunk:
            return answer | {"error": chunk["error"]}
        answer["ids"].add((chunk["id"], chunk["created"]))
        if usage := chunk.get("usage"):
            answer["usage"] = [usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")]
        for choice in chunk["choices"]:
            choice = dict(choice)
            delta = dict(choice.pop("message", None) or choice.get("delta", {}))
            calls = delta.pop("tool_calls", None) or []
            for at, call in enumerate(calls):
                delta = add(delta, {"tool_calls": {call.get("index", at): call}})
            parts = {name: value for name, value in delta.items() if value}
            answer["choices"] = add(answer["choices"], {choice["index"]: choice | {"delta": parts}})
    return answer


def chunks_of(events: Iterable[Event]) -> list[Json]:
    return [data for _, data in events if data]
