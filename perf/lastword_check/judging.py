"""Judges an answer by what can be known of it when no two runs are the same."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .reading import Json

TYPES = {"object": dict, "array": list, "string": str, "integer": int, "number": (int, float), "boolean": bool}


def fault_in(body: Json, answer: Json) -> str | None:
    """The first thing that is wrong with an answer, which `gather` has joined."""
    return next(faults(body, answer), None)


def faults(body: Json, answer: Json) -> Iterator[str]:
    choices, prompt = answer["choices"].values(), body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1
    if len(answer["ids"]) != 1:
        yield "it has more than one id"
    if sorted(answer["choices"]) != list(range(body.get("n", 1) * prompts)):
        yield "it has the wrong choices"
    for choice in choices:
        yield from faults_of_choice(body, choice)
    if answer["usage"] is None:
        yield "it has no usage"
        return
    given, made, total = answer["usage"]
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    cut_off = sum(choice["finish_reason"] == "length" for choice in choices)
    if given + made != total or (limit and not limit * cut_off <= made <= limit * len(choices)):
        yield "its usage is wrong"
    scores = [choice["logprobs"] for choice in choices if choice.get("logprobs")]
    # Some engines give none for the end token.
    scored = sum(len(it.get("content") or it.get("tokens") or []) for it in scores)
    if scores and not made - (len(choices) - cut_off) <= scored <= made:
        yield "it has not one log-probability for each token"
    if any(offsets != sorted(offsets) for offsets in (it.get("text_offset") or [] for it in scores)):
        yield "its text offsets go backwards"


def faults_of_choice(body: Json, choice: Json) -> Iterator[str]:
    text, reason = choice.get("text") or choice["delta"].get("content", ""), choice["finish_reason"]
    calls, stops = list(choice["delta"].get("tool_calls", {}).values()), body.get("stop") or []
    if reason not in ("stop", "length", "tool_calls"):
        yield f"a choice ends with {reason}"
    if any(stop in text for stop in stops):
        yield "it runs past a stop string"
    if "messages" in body and choice["delta"].get("role") != "assistant":
        yield "its role is not given once"
    if reason == "length":
        return
    schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
    if schema is not None and not fits(text, schema):
        yield "it does not fit its schema"
    if (pattern := body.get("structured_outputs", {}).get("regex")) and not re.fullmatch(pattern, text):
        yield "it does not match its pattern"
    tools = {tool["function"]["name"]: tool["function"] for tool in body.get("tools", [])}
    if body.get("tool_choice", "auto") not in ("auto", "none") and not calls:
        yield "it has no call"
    if len(calls) > 1 and body.get("parallel_tool_calls") is False:
        yield "it has more than one call"
    if (reason == "tool_calls") != bool(calls) and not isinstance(body.get("tool_choice"), dict):
        yield f"a choice with {len(calls)} calls ends with {reason}"
    for function in (call["function"] for call in calls):
        tool = tools.get(function.get("name"))
        if tool is None or not fits(function.get("arguments", ""), tool["parameters"] if tool.get("strict") else {}):
            yield "a call does not fit its tool"


def fits(text: str, schema: Json) -> bool:
    try:
        return is_valid(json.loads(text, strict=False), schema)
    except ValueError:
        return False


def is_valid(value: Any, schema: Json) -> bool:
    """For the keywords that the cases use."""
    if not isinstance(value, TYPES.get(schema.get("type", ""), object)) or value not in schema.get("enum", [value]):  # type: ignore[arg-type]
        return False
    if isinstance(value, dict):
        properties = schema.get("properties", {})
        allowed = properties.keys() if schema.get("additionalProperties") is False else value.keys()
        has_keys = set(schema.get("required", [])) <= value.keys() <= allowed
        return has_keys and all(is_valid(value[name], properties.get(name, {})) for name in value)
    if isinstance(value, str):
        return bool(len(value) <= schema.get("maxLength", len(value)))
    return not isinstance(value, int) or bool(schema.get("minimum", value) <= value <= schema.get("maximum", value))


def same(one: Any, other: Any) -> bool:
    """Log-probabilities from a prefill and from decoding may differ in their last digits."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other) < 1e-3
    return bool(one == other)


def without_call_ids(answer: Json) -> Json:
    """Each run draws its own. Their lengths stay, so that one which was sent twice shows."""
    for choice in answer["choices"].values():
        for call in choice["delta"].get("tool_calls", {}).values():
            call["id"] = len(call["id"]) > 48
    return answer
