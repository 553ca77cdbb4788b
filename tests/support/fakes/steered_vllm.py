"""The fake vLLM, healthy but with the habits that a test gives it. `support/steering.py` is the test's side.

`$HABITS` holds the first ones, `POST /habits` changes them, and `GET /seen` tells what clients have asked of it.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support.fakes.fake_vllm import __main__ as fake
from support.fakes.fake_vllm import engine, faults, routes, shapes
from support.fakes.fake_vllm.shapes import DONE, Json, LateRefusal, Refusal, compact
from support.fakes.fake_vllm.wire import Connection, Request

SWITCHES = {
    "/pause": {"paused": True},
    "/resume": {"paused": False},
    "/sleep": {"asleep": True},
    "/wake_up": {"asleep": False},
    "/pause_generation": {"paused": True},
    "/continue_generation": {"paused": False},
    "/release_memory_occupation": {"asleep": True},
    "/resume_memory_occupation": {"asleep": False},
}


@dataclass(frozen=True)
class Habits:
    step: float = 0.01
    """Seconds for each token."""
    intake: float = 0
    """Seconds for which each generation blocks the one event loop, as tokenising a long prompt does."""
    probe_delay: float = 0
    """Seconds before `/health` answers. Tokens flow meanwhile."""
    paused: bool = False
    asleep: bool = False
    shows_pause: bool = True
    """Whether `/is_paused` and `/metrics` tell of those two."""
    closes_port: bool = False
    """It takes no more connections, and exits when its requests have ended, as uvicorn does on SIGTERM."""
    reuses_connections: bool = True
    """Without that, it reads requests in the order of their sending. One on a new connection would be overtaken."""
    drops_connections: bool = False
    """It closes a connection after each stream, and has not said that it would."""
    refuses: list[str] = field(default_factory=list)
    """Fields of a request."""
    refusal_status: int = 400
    """With 200, the refusal is an error in the stream. With 422, it does not name the field."""
    has_one_lock: bool = False
    """As llama-cpp-python: there is no `/health`, and any call that needs the model ends the running stream."""
    cleans_up_into: str = ""
    """A file that it writes a second after SIGTERM, and then exits."""


class Engine(engine.Engine):
    habits = Habits(**json.loads(os.environ.get("HABITS", "{}")))

    def tick(self, due: float) -> None:
        if self.habits.paused or self.habits.asleep:
            self.loop.call_later(0.02, self.tick, due)
        else:
            super().tick(due)

    def metrics(self, model_name: str) -> str:
        text, asleep = super().metrics(model_name), self.habits.asleep and self.habits.shows_pause
        for state, value in [("awake", not asleep), ("weights_offloaded", asleep), ("discard_all", False)]:
            text += (
                f'vllm:engine_sleep_state{{engine="0",model_name="{model_name}",sleep_state="{state}"}} {value:.1f}\n'
            )
        return text


class Faults(faults.Faults):
    def shut_down(self) -> None:
        if note := Engine.habits.cleans_up_into:
            self.loop.call_later(1, Path(note).touch)
            self.loop.call_later(1.05, super().shut_down)
        else:
            super().shut_down()


class Routes(routes.Routes):
    def __init__(self, flags: argparse.Namespace, engine: Engine, faults: Faults) -> None:
        super().__init__(flags, engine, faults)
        self.runs: list[Json] = []
        self.refused: list[str] = []
        self.gets["/seen"] = lambda it: it.respond(200, compact({"runs": self.runs, "refused": self.refused}))
        if flags.dialect == "vllm" and Engine.habits.shows_pause:
            self.gets["/is_paused"] = lambda it: it.respond(200, compact({"is_paused": Engine.habits.paused}))
        if Engine.habits.has_one_lock:
            del self.gets["/health"]
        self.change({})

    def change(self, habits: Json) -> None:
        Engine.habits = replace(Engine.habits, **habits)
        self.engine.step = Engine.habits.step
        if Engine.habits.closes_port:
            self.faults.listener.stop_accepting()
            self.faults.exit_when_idle()

    def handle(self, request: Request, connection: Connection) -> None:
        habits, generates = Engine.habits, request.path.endswith("/completions")
        if habits.has_one_lock and (generates or request.path == "/v1/models"):
            self.engine.end_all(lambda job: job.connection.end_stream(DONE))
        if request.method == "POST" and request.path in ("/habits", *SWITCHES):
            self.change(SWITCHES.get(request.path) or json.loads(request.body))
            connection.respond(200, "{}")
        elif request.path == "/health" and habits.probe_delay:
            self.engine.loop.call_later(habits.probe_delay, super().handle, request, connection)
        elif generates:
            self.take_in(request, connection)
        else:
            super().handle(request, connection)

    def take_in(self, request: Request, connection: Connection) -> None:
        habits, body = Engine.habits, json.loads(request.body)
        is_clients = request.headers.get("user-agent") != "lastword-trial"
        connection.keep_alive &= habits.reuses_connections
        if name := next((name for name in habits.refuses if body.get(name) not in (None, False)), None):
            self.refused += [name] if is_clients else []
            is_late, is_vague = habits.refusal_status == 200, habits.refusal_status == 422
            words = "Extra inputs are not permitted." if is_vague else f"This backend does not support `{name}`."
            refusal = LateRefusal(400, words) if is_late else Refusal(habits.refusal_status, words)
            routes.refuse(connection, refusal, stream=is_late and bool(body.get("stream")))
            return
        if is_clients:
            port = connection.transport.get_extra_info("peername")[1]
            self.runs.append({"user": body.get("user"), "fields": sorted(body), "connection": port})
            time.sleep(habits.intake)
        super().handle(request, connection)
        # The head of a stream has gone by now, with no word of this.
        connection.keep_alive &= not habits.drops_connections


if __name__ == "__main__":
    shapes.ERROR_TYPES[422] = "UnprocessableEntityError"
    vars(fake).update(Engine=Engine, Faults=Faults, Routes=Routes)
    sys.exit(asyncio.run(fake.serve(fake.parse_flags())))
