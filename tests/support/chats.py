"""Chats to put through templates. Each word in capitals that ends in a digit must reach the prompt."""

import json
import re

from support import Json
from support.fakes.scripted import say

FIELDS = {
    "city": {"type": "string", "description": "A city, such as 'Zürich' or <Oslo> & co."},
    "days": {"type": "integer", "description": "How many", "minimum": 1, "default": 3},
    "margin": {"type": "number", "description": "In degrees", "minimum": 1e-7, "maximum": 1e21},
    "unit": {"type": "string", "description": 'The "unit"', "enum": ["°C", "°F"]},
    "hours": {"type": "array", "description": "When", "items": {"type": "integer"}},
    "exact": {"type": "boolean", "description": "Or not", "default": False},
}
WEATHER = {"type": "object", "properties": FIELDS, "required": ["city"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "TOOL1 isn't <late>", "parameters": WEATHER}},
    {
        "type": "function",
        "function": {"name": "clock", "description": "TOOL2", "parameters": {"type": "object", "properties": {}}},
    },
]


def calling(*ids: str, text: str = "") -> Json:
    def call(at: int, id: str) -> Json:
        arguments = {"city": f'CITY{at} "é"\n🌊', "days": 2, "margin": 1e-5, "hours": [1, 2], "exact": True}
        return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}

    return say("assistant", text, tool_calls=[call(at, id) for at, id in enumerate(ids, 1)])


def result(id: str, text: str) -> Json:
    return say("tool", text, tool_call_id=id, name="weather")


SYSTEM, ASK, ANSWER, AGAIN = (
    say("system", "SYSTEM1"),
    say("user", "ASK1"),
    say("assistant", "ANSWER1"),
    say("user", "ASK2"),
)
A, B = "aaaaaaaa1", "bbbbbbbb2"
ROUND = [ASK, calling(A), result(A, '{"t": "RESULT1"}')]
TWO_CALLS = [ASK, calling(A, B), result(A, "RESULT1"), result(B, "RESULT2")]

# As transformers takes them.
CLEAN: dict[str, Json] = {
    "one turn": {"messages": [ASK]},
    "a system message": {"messages": [SYSTEM, ASK]},
    "several turns": {"messages": [SYSTEM, ASK, ANSWER, AGAIN]},
    "no generation prompt": {"messages": [ASK, ANSWER], "add_generation_prompt": False},
    "odd text": {
        "messages": [say("user", "  ASK1 <b>&'\"\\ {{ x }} é🌊\r\n\t"), say("assistant", " ANSWER1\n"), AGAIN]
    },
    "a thought in the text": {"messages": [ASK, say("assistant", "<think>\nhm\n</think>\n\nANSWER1"), AGAIN]},
    "no thinking": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
    "a message to continue": {"messages": [ASK, say("assistant", "ANSWER1 and ")], "continue_final_message": True},
    "tools": {"messages": [ASK], "tools": TOOLS},
    "tools and a system message": {"messages": [SYSTEM, ASK], "tools": TOOLS},
    "a result": {"messages": ROUND, "tools": TOOLS},
    "two calls": {"messages": TWO_CALLS, "tools": TOOLS},
    "a whole round": {"messages": [SYSTEM, *ROUND, ANSWER, AGAIN], "tools": TOOLS},
}

_FOREIGN = "call_0123456789abcdef"
_CUT = {"id": A, "type": "function", "function": {"name": "weather", "arguments": '{"city": "CITY1'}}
_THOUGHT = [{"type": "thinking", "thinking": "hm", "signature": ""}, {"type": "text", "text": "ANSWER1"}]
_OLD_CALL = {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"city": "CITY1"}'}}
_NULLABLE = {"name": "TOOL1", "parameters": {"type": "object", "properties": {"FIELD1": {"type": ["string", "null"]}}}}
# As clients send them. Some template refuses each, or would lose part of it.
UNTIDY: dict[str, Json] = {
    "ids from elsewhere": {"messages": [ASK, calling(_FOREIGN), result(_FOREIGN, "RESULT1")], "tools": TOOLS},
    "a call that was cut": {
        "messages": [ASK, say("assistant", None, tool_calls=[_CUT]), result(A, "RESULT1")],
        "tools": TOOLS,
    },
    "results out of order": {"messages": [*TWO_CALLS[:2], *TWO_CALLS[:1:-1]], "tools": TOOLS},
    "a question after a result": {"messages": [*ROUND, AGAIN], "tools": TOOLS},
    "text and then a call": {"messages": [ASK, say("assistant", "Let me see."), *ROUND[1:]], "tools": TOOLS},
    "a call that got no result": {"messages": [*ROUND[:2], AGAIN], "tools": TOOLS},
    "a round with its tools left out": {"messages": [*ROUND, ANSWER, AGAIN]},
    "the older function API": {
        "messages": [ASK, _OLD_CALL, say("function", "RESULT1", name="weather")],
        "tools": TOOLS,
    },
    "a bare tool": {"messages": [ASK], "tools": [{"type": "function", "function": {"name": "TOOL1"}}]},
    "a field that may be null": {"messages": [ASK], "tools": [{"type": "function", "function": _NULLABLE}]},
    "two questions": {"messages": [ASK, AGAIN]},
    "two answers": {"messages": [ASK, ANSWER, say("assistant", "ANSWER2"), AGAIN]},
    "a greeting": {"messages": [SYSTEM, ANSWER, ASK]},
    "an empty answer": {"messages": [ASK, say("assistant", ""), AGAIN]},
    "two system messages": {"messages": [SYSTEM, say("developer", "SYSTEM2"), ASK]},
    "a late system message": {"messages": [ASK, ANSWER, SYSTEM, AGAIN]},
    "capitals": {"messages": [say("System", "SYSTEM1"), say("User", "ASK1")]},
    "a thinking part": {"messages": [ASK, say("assistant", _THOUGHT), AGAIN]},
    "an answer that only thought": {"messages": [ASK, say("assistant", None, reasoning="hm"), AGAIN]},
}


def on_the_wire(chat: Json) -> Json:
    """With each call's arguments as a string."""
    chat = json.loads(json.dumps(chat))
    for function in (call["function"] for message in chat["messages"] for call in message.get("tool_calls", [])):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"])
    return chat


def lost(chat: Json, prompt: str) -> list[str]:
    return [word for word in re.findall(r"[A-Z]{3,}\d", json.dumps(chat)) if word not in prompt]
