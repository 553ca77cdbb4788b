"""Requests for `sim`, and what tests read from their answers."""

import json
from collections.abc import Iterable

from support.calls import Call
from support.checks import Json, wait_until
from support.launcher import Server


def completion(tokens: int, **fields: object) -> Json:
    """A seeded, streamed request for `sim`."""
    return {"prompt": "the last word", "max_tokens": tokens, "seed": 7, "stream": True} | fields


def text_of(chunks: Iterable[Json]) -> str:
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def undisturbed(server: Server, body: Json) -> str:
    return text_of([server.request("POST", "/v1/completions", body | {"stream": False}).json()])


def holder(pods: list[Server]) -> Server:
    def find() -> Server | None:
        return next((pod for pod in pods if pod.process.poll() is None and pod.status()["in_flight"]), None)

    return wait_until(find, "a pod to take the request")


def last_error(call: Call) -> dict[str, str]:
    error: dict[str, str] = json.loads(list(call.events())[-1])["error"]
    return error


def without_cached(usage: Json | None) -> Json | None:
    """The part of a usage that is the same in every run of a request."""
    return usage and {name: usage[name] for name in usage.keys() - {"prompt_tokens_details", "input_tokens_details"}}
