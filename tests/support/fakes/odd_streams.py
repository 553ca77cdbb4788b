"""Chat streams that OpenAI's servers never write, and that other engines' clients read all the same.

Marks at the start of the last message choose them.
"""

import json
import random
import zlib
from collections import deque
from dataclasses import replace

from support.fakes.fake_vllm.answer import usage
from support.fakes.fake_vllm.choice import Choice
from support.fakes.fake_vllm.dialects import OtherChat
from support.fakes.fake_vllm.engine import Job
from support.fakes.fake_vllm.params import Params
from support.fakes.fake_vllm.shapes import DONE, Json, compact, random_id
from support.fakes.fake_vllm.template import text_of
from support.fakes.fake_vllm.wire import Connection

EMPTY_FINISH_REASON = "!empty finish reason!"
NO_DONE = "!no done!"
IGNORES_N = "!ignores n!"
# A choice does not appear until the one before it has finished.
CHOICES_IN_TURN = "!choices in turn!"

TOOL_NAMES = ("read", "list")
# Each step is a call, its `index`, and its part: 0 is the name, 1 and 2 are the arguments. `None` is some text.
Step = tuple[int, int | None, int] | None
_ONE_INDEX: list[Step] = [(call, 0, part) for call in (0, 1) for part in range(3)]
NO_IDS = "!one index and no ids!"
CALL_SHAPES: dict[str, list[Step]] = {
    "!alternating calls!": [(call, call, part) for part in range(3) for call in (0, 1)],
    "!late closing brace!": [(0, 0, 0), (0, 0, 1), (1, 1, 0), (1, 1, 1), (1, 1, 2), (0, 0, 2)],
    "!text inside a call!": [(0, 0, 0), (0, 0, 1), None, (0, 0, 2), (1, 1, 0), (1, 1, 1), (1, 1, 2)],
    "!one index!": _ONE_INDEX,
    NO_IDS: _ONE_INDEX,
    "!no index!": [(call, None, part) for call in (0, 1) for part in range(3)],
}
TEXT_INSIDE = "."
MARKS = [EMPTY_FINISH_REASON, NO_DONE, IGNORES_N, CHOICES_IN_TURN, *CALL_SHAPES]


class Playback(Job):
    """Sends one prepared event for each token, and then the ending: the rest of a stream, or a whole response."""

    def __init__(self, connection: Connection, asked: Params, events: list[str], ending: str) -> None:
        super().__init__(connection, asked.stream, len(asked.prompts[0]), prefill=0)
        self.events, self.ending = deque(events), ending
        if self.stream:
            connection.start_stream()

    def step(self) -> int:
        event = self.events.popleft()
        self.sequences = int(bool(self.events))
        if self.stream and self.events:
            self.connection.send(event)
        elif self.stream:
            self.connection.end_stream(event + self.ending)
        elif not self.events:
            self.connection.respond(200, self.ending)
        return 1


def marks_in(body: Json) -> list[str]:
    text = text_of(body["messages"][-1])
    return [mark for mark in MARKS if mark in text] if text.startswith("!") else []


def play(connection: Connection, asked: Params, model_name: str, marks: list[str]) -> Playback:
    answer = OtherChat(replace(asked, n=1) if IGNORES_N in marks else asked, model_name)
    shape = next((mark for mark in marks if mark in CALL_SHAPES), None)
    events, ending = two_calls(answer, shape) if shape else prose(answer)
    if EMPTY_FINISH_REASON in marks:
        events = [event.replace('"finish_reason":null', '"finish_reason":""') for event in events]
    return Playback(connection, asked, events, ending + (DONE if asked.stream and NO_DONE not in marks else ""))


def prose(answer: OtherChat) -> tuple[list[str], str]:
    choices, events, pieces = [Choice(answer.params, index) for index in range(answer.params.n)], [], []
    for choice in choices:
        opening, own = answer.opening([choice]), []
        while not choice.finish_reason:
            own.append(choice.generate())
            events.append(opening + answer.chunk(choice, own[-1]))
            opening = ""
        pieces.append(own)
    return events, answer.closing(choices) if answer.params.stream else compact(answer.whole(choices, pieces))


def two_calls(answer: OtherChat, shape: str) -> tuple[list[str], str]:
    def event(delta: Json, finish_reason: str | None = None) -> str:
        return f"{answer.chunk_head}{compact({'index': 0, 'delta': delta, 'finish_reason': finish_reason})}]}}\n\n"

    calls: list[Json] = [
        {"id": random_id("call-"), "type": "function", "function": {"name": name, "arguments": arguments_of(name)}}
        for name in TOOL_NAMES
    ]
    steps = CALL_SHAPES[shape]
    events = [event(delta_of(step, calls, has_ids=shape != NO_IDS)) for step in steps]
    events[0] = event({"role": "assistant"}) + events[0]
    used = usage(len(answer.params.prompts[0]), len(steps))
    if answer.params.stream:
        closing = f'{answer.chunk_head}],"usage":{compact(used)}}}\n\n' if answer.params.include_usage else ""
        return events, event({}, "tool_calls") + closing
    message = {"role": "assistant", "content": TEXT_INSIDE if None in steps else None, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    return events, compact(answer.head | {"object": answer.whole_object, "choices": [choice], "usage": used})


def delta_of(step: Step, calls: list[Json], has_ids: bool) -> Json:
    if step is None:
        return {"content": TEXT_INSIDE}
    which, index, part = step
    call, function = calls[which], calls[which]["function"]
    if part:
        written: Json = {"function": {"arguments": function["arguments"][:-1] if part == 1 else "}"}}
    else:
        written = {"type": "function", "function": {"name": function["name"], "arguments": ""}}
        written |= {"id": call["id"]} if has_ids else {}
    return {"tool_calls": [written if index is None else {"index": index} | written]}


def arguments_of(name: str, path: str = "") -> str:
    """Never the same twice. The checksum ties them to the tool's name, so that a splice or a swap shows."""
    path = path or f"{random.getrandbits(32):x}"
    return compact({"path": path, "checksum": zlib.crc32(f"{name} {path}".encode())})


def is_intact(name: str, arguments: str) -> bool:
    try:
        given = json.loads(arguments)
        return bool(given == json.loads(arguments_of(name, given["path"])))
    except (ValueError, LookupError, TypeError):
        return False
