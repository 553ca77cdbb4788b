"""Schemas as Zod and Pydantic write them are served, and what cannot be enforced is refused or passed over."""

import json
import string

import jsonschema
import pytest

from api.generated_schemas import of_pydantic
from support import Json, Reply, Server
from support.chats import ASK
from support.sdks.programs import run_program

pytestmark = pytest.mark.slow

# The stand-in then writes characters and not its words, and soon ends each string, list and object.
WEIGHTS = dict.fromkeys(string.printable, 90) | dict.fromkeys('"}]', 94) | dict.fromkeys(",@.", 92)
BRIEF = {str(ord(character)): weight for character, weight in WEIGHTS.items()}


def holding(field: Json) -> Json:
    return {"type": "object", "properties": {"v": field}, "required": ["v"], "additionalProperties": False}


def ask(server: Server, **fields: object) -> Reply:
    body = {"messages": [ASK], "max_tokens": 400, "seed": 1, "logit_bias": BRIEF} | fields
    return server.request("POST", "/v1/chat/completions", body)


def shaped(server: Server, schema: Json, n: int = 1, **more: object) -> Reply:
    return ask(
        server, n=n, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **more}}
    )


def tool(parameters: Json, name: str = "a", **more: object) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def valid_answers(server: Server, schema: Json, n: int) -> list[Json]:
    """Those that ended within their limit."""
    reply = shaped(server, schema, n)
    assert reply.status == 200, (reply.text, schema)
    answers = [json.loads(it["message"]["content"]) for it in reply.json()["choices"] if it["finish_reason"] == "stop"]
    # Python's own patterns have no Unicode properties.
    if "\\p{" not in json.dumps(schema):
        for answer in answers:
            jsonschema.validate(answer, schema)
    return answers


@pytest.mark.parametrize("maker", [pytest.param("zod", marks=pytest.mark.node), "pydantic"])
def test_everyday_types_are_served_and_their_answers_are_valid(sim: Server, maker: str) -> None:
    schemas = of_pydantic() if maker == "pydantic" else run_program("zod_schemas.mjs", "")
    ended = [name for name, schema in schemas.items() if valid_answers(sim, schema, 2)]
    assert len(ended) > 0.8 * len(schemas) > 70


@pytest.mark.parametrize(
    "field",
    [
        # As earlier releases of Zod 4 and Pydantic 2 write an address and a Decimal.
        {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
            r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        },
        {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
        {
            "anyOf": [
                {"type": "number"},
                {
                    "type": "string",
                    "pattern": r"^(?!^[-+.]*$)[+-]?0*"
                    r"(?:\d{0,4}|(?=[\d.]{1,7}0*$)\d{0,4}\.\d{0,2}0*$)",
                },
            ]
        },
        {"type": "string", "pattern": r"^(?=.*[a-c])(?=.*(\d|\)))[a-z\d)]{3}$"},
        {"type": "string", "pattern": r"^[a-c]{2}\Z"},
        {"type": "number", "exclusiveMinimum": 5e-324, "maximum": 1},
        {"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": False, "maxProperties": 5},
        {"$ref": "#/$defs/Page%5Bint%5D"},
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": False, "minContains": 2},
        {
            "type": "object",
            "minProperties": 0,
            "dependentRequired": {},
            "unevaluatedProperties": True,
            "if": {"type": "object"},
        },
        {
            "type": "object",
            "properties": {"format": {"const": {"format": "x"}}, "not": {"const": 1}},
            "required": ["format", "not"],
        },
    ],
)
def test_what_can_be_said_in_other_words_is_enforced(sim: Server, field: Json) -> None:
    assert valid_answers(
        sim,
        holding(field)
        | {"$defs": {"unused": {"uniqueItems": True}, "Page[int]": {"type": "string", "format": "path"}}},
        16,
    )


def test_dictionaries_within_dictionaries_are_refused_before_they_fill_memory(sim: Server) -> None:
    schema: Json = {"type": "boolean"}
    for _ in range(7):
        schema = {"type": "object", "propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": schema}
    assert "too many names" in shaped(sim, schema).text


UNENFORCEABLE = {
    "uniqueItems": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
    "minProperties": {"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2},
    "not": {"not": {"type": "null"}},
    "items/pattern": {"type": "array", "items": {"type": "string", "pattern": "^(?!x)(.)\\1"}},
    "anyOf/1/propertyNames": {"anyOf": [{"type": "null"}, {"type": "object", "propertyNames": {"format": "email"}}]},
}


@pytest.mark.parametrize("path", UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_with_its_path_only_where_it_is_strict(sim: Server, path: str) -> None:
    schema = holding({"$ref": "#/$defs/it"}) | {"$defs": {"it": UNENFORCEABLE[path]}}
    for reply in (shaped(sim, schema), ask(sim, tools=[tool(schema, strict=True)])):
        assert (reply.status, f"#/$defs/it/{path} cannot be enforced: " in reply.text) == (400, True), reply.text
    (choice,) = shaped(sim, schema, strict=False).json()["choices"]
    assert choice["message"]["content"].startswith('{"v": ')


@pytest.mark.parametrize(
    "parameters",
    [
        *map(holding, UNENFORCEABLE.values()),
        holding({"type": "integer", "minimum": 2, "maximum": 1}),
        holding({"$ref": "#/nowhere"}),
        holding({"type": "text"}),
        {"type": "string"},
        {"properties": {"v": {"type": "boolean"}}},
        {"anyOf": [{"type": "null"}, holding({"type": "boolean"})]},
    ],
    ids=lambda it: json.dumps(it)[:90],
)
def test_a_tool_that_is_not_strict_never_fails_and_a_required_call_has_an_object(sim: Server, parameters: Json) -> None:
    reply = ask(sim, tools=[tool(parameters)], tool_choice="required", max_tokens=60, n=8)
    assert reply.status == 200, reply.text
    assert {it["message"]["tool_calls"][0]["function"]["arguments"][0] for it in reply.json()["choices"]} == {"{"}
    assert ask(sim, tools=[tool(parameters), tool({}, "b", strict=True)], max_tokens=2).status == 200
