"""Has a program make a tool round with an engine that reasons, and that pauses until the client is kept alive."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from support import Json, fronting, wait_until
from support.fakes.scripted_server import chat_chunk, scripting
from support.sdks.programs import QUESTION, WEATHER, run_program
from support.sdks.recorder import Exchange, recording

THOUGHT, ANSWER = ("I must look\n", "it up, déjà vu. 🌊"), ("It is ", "foggy.")
CALL = {"index": 0, "id": "c1", "function": {"name": "get_weather", "arguments": json.dumps({"city": "Paris"})}}
USAGE = {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 9, "total_tokens": 29}}


class Round(NamedTuple):
    # What the program printed, what the engine was asked, and what the program was sent.
    told: Json
    chats: list[Json]
    exchanges: list[Exchange]


def thinking_round(program: str, *arguments: str) -> Round:
    def pause(turn: int) -> None:
        wait_until(lambda: any(it.is_kept_alive() for it in recorder.exchanges[turn:]), "a keep-alive event")

    def answer() -> Iterator[object]:
        yield chat_chunk({"content": ANSWER[0]})
        pause(1)
        yield from [chat_chunk({"content": ANSWER[1]}, "stop"), USAGE, "[DONE]"]

    def script(_: str, body: Json) -> tuple[int, object]:
        """The first pause is before an answer has begun, and the second in the middle of one."""
        if body["messages"][-1]["role"] == "tool":
            return 200, answer()
        pause(0)
        thought = [chat_chunk({"reasoning": piece}) for piece in THOUGHT]
        return 200, [*thought, chat_chunk({"tool_calls": [CALL]}, "tool_calls"), USAGE, "[DONE]"]

    with (
        scripting(script) as engine,
        fronting([engine.api], silence_timeout="60s", token_timeout="60s") as gateway,
        recording(gateway) as recorder,
    ):
        told = run_program(program, recorder.url, engine.model, QUESTION, WEATHER, *arguments)
    return Round(told, engine.posts, recorder.exchanges)
