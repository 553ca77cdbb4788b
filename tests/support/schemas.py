"""Checks what the server says against the published schemas of OpenAI's Responses API and Anthropic's Messages API.

The makers' packages do not carry their OpenAPI documents, but the SDKs' types are generated from them, so those are
used, with no coercion. They are looser in one way: a field that must be present, though it may be null, can be left
out. To check against the documents too, set OPENAPI_DOCUMENTS to a folder that holds `openai.json` and
`anthropic.json`.
"""

import copy
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import anthropic.types
import jsonschema
import openai.types.responses
import pydantic

from support import Json


def check_response(value: Json) -> None:
    _check(value, openai.types.responses.Response, "openai", "Response")


def check_response_event(value: Json) -> None:
    # OpenAI sends this event too, but its schema does not have it.
    if value.get("type") == "keepalive":
        assert {name: type(it) for name, it in value.items()} == {"type": str, "sequence_number": int}, value
        return
    # The same goes for this code.
    if value.get("type") == "response.failed" and value["response"]["error"]["code"] == "context_length_exceeded":
        value = copy.deepcopy(value)
        value["response"]["error"]["code"] = "invalid_prompt"
    _check(value, openai.types.responses.ResponseStreamEvent, "openai", "ResponseStreamEvent")


def check_input_items(value: Json) -> None:
    _check(value, openai.types.responses.ResponseItemList, "openai", "ResponseItemList")


def check_message(value: Json) -> None:
    _check(value, anthropic.types.Message, "anthropic", "Message")


def check_message_event(value: Json) -> None:
    # Anthropic describes these two events in prose only.
    if value.get("type") == "error":
        check_anthropic_error({"request_id": None} | value)
    elif value != {"type": "ping"}:
        _check(value, anthropic.types.RawMessageStreamEvent, "anthropic", "MessageStreamEvent")


def check_anthropic_error(value: Json) -> None:
    _check(value, anthropic.types.ErrorResponse, "anthropic", "ErrorResponse")


def check_token_count(value: Json) -> None:
    _check(value, anthropic.types.MessageTokensCount, "anthropic", "CountMessageTokensResponse")


def _check(value: Json, sdk_type: Any, maker: str, schema: str) -> None:
    try:
        _adapter(sdk_type).validate_json(json.dumps(value), strict=True)
    except pydantic.ValidationError as error:
        raise AssertionError("\n".join([f"not a {schema}: {json.dumps(value)}", *_sdk_causes(error)])) from None
    if folder := os.environ.get("OPENAPI_DOCUMENTS"):
        errors = _validator(Path(folder, f"{maker}.json"), schema).iter_errors(value)
        faults = [fault for error in errors for fault in _causes(error)]
        assert not faults, f"not a {schema} by {maker}.json: {json.dumps(value)}\n" + "\n".join(faults)


@cache
def _adapter(sdk_type: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(sdk_type)


@cache
def _validator(document: Path, schema: str) -> jsonschema.Draft202012Validator:
    components = json.loads(document.read_text(), object_hook=_as_json_schema)["components"]
    return jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{schema}", "components": components})


def _as_json_schema(node: Json) -> Json:
    """OpenAI's document has `nullable`, from an older OpenAPI, and `oneOf` with alternatives that overlap."""
    if isinstance(node.get("oneOf"), list) and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


def _sdk_causes(error: pydantic.ValidationError) -> list[str]:
    """Leaves out a union's alternatives of another `type`, as `_causes` does."""
    faults = error.errors()
    others = [it["loc"][:-1] for it in faults if it["loc"][-1:] == ("type",)]
    relevant = [it for it in faults if not any(it["loc"][: len(other)] == other for other in others)]
    return [f"{it['loc']}: {it['msg']}" for it in relevant or faults]


def _causes(error: jsonschema.ValidationError) -> list[str]:
    """Of a union's alternatives, only the one with the value's `type` has anything useful to say."""
    others = {it.relative_schema_path[0] for it in error.context if list(it.relative_path) == ["type"]}
    causes = [cause for it in error.context if it.relative_schema_path[0] not in others for cause in _causes(it)]
    return causes or [f"{error.json_path}: {error.message[:200]}"]
