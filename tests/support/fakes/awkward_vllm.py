"""The fake vLLM with the habits of engines that are healthy but awkward. Called directly, it serves every request.

Marks in a prompt choose what a request meets: `SLOW_INTAKE`, and with `--odd-streams` those in `odd_streams.py`.
`POST /pause` and `/resume` stop and start its tokens, `POST /stall` blocks the whole process, `POST /step` sets the
`seconds` for each token, and `GET /work` counts. Flags that are not listed here go to the fake vLLM.
"""

import argparse
import asyncio
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support.fakes import odd_streams
from support.fakes.fake_vllm import __main__ as fake
from support.fakes.fake_vllm import params
from support.fakes.fake_vllm.engine import Engine, Job
from support.fakes.fake_vllm.faults import Faults
from support.fakes.fake_vllm.jobs import Generation
from support.fakes.fake_vllm.routes import Routes
from support.fakes.fake_vllm.shapes import Json, Refusal, compact
from support.fakes.fake_vllm.wire import Connection, Listener, Request

SLOW_INTAKE = "!slow intake!"
SLOW_INTAKE_SECONDS = 0.02
LONG_BODY_BYTES = 100_000
# Each is longer than a gateway's default --silence-timeout.
DEAF_SECONDS, LATE_PROBE_SECONDS = 5.0, 3.5


def awkward_vllm(*flags: str) -> list[str]:
    """A command for `running` or `wrapping`."""
    return [sys.executable, str(Path(__file__).resolve()), *flags, "--port={port}"]


class Batching(Connection):
    """Writes a stream's first token at once, and then several at a time. System calls are most of a soak's cost."""

    def __init__(self, connection: Connection, interval: int) -> None:
        self.connection, self.interval = connection, interval
        self.unsent, self.sends = "", 0

    def send(self, text: str) -> None:
        self.unsent += text
        if self.sends % self.interval == 0:
            self.connection.send(self.unsent)
            self.unsent = ""
        self.sends += 1

    def end_stream(self, text: str = "") -> None:
        self.connection.end_stream(self.unsent + text)


class CountingEngine(Engine):
    """Counts a prompt when it is taken in, since that work is done even if its client then leaves."""

    def __init__(self, step: float, stream_interval: int) -> None:
        super().__init__(step)
        self.stream_interval, self.counts = stream_interval, Counter[str]()

    def add(self, job: Job) -> None:
        self.counts["prompt_tokens"] += job.prompt_tokens
        super().add(job)
        if job.stream:
            job.connection = Batching(job.connection, self.stream_interval)

    def resume(self) -> None:
        self.frozen_running = None
        if not self.ticking:
            self.schedule(self.loop.time())


class AwkwardRoutes(Routes):
    engine: CountingEngine

    def __init__(self, flags: argparse.Namespace, engine: CountingEngine, faults: Faults) -> None:
        super().__init__(flags, engine, faults)
        self.last_late_probe = time.monotonic()
        self.gets["/work"] = self.work
        self.posts |= {"/pause": self.pause, "/resume": self.resume, "/stall": self.stall, "/step": self.set_step}
        if flags.dialect == "vllm":
            self.gets["/is_paused"] = self.is_paused
        if flags.no_health:
            del self.gets["/health"]

    def handle(self, request: Request, connection: Connection) -> None:
        answer, now = partial(super().handle, request, connection), time.monotonic()
        if request.path == "/health" and 0 < self.flags.late_probe_every <= now - self.last_late_probe:
            self.last_late_probe = now
            self.engine.counts["late_probes"] += 1
            self.engine.loop.call_later(LATE_PROBE_SECONDS, answer)
        else:
            answer()

    def post(self, request: Request, connection: Connection) -> None:
        if request.path.endswith("/completions"):
            self.take_in(request.body)
        super().post(request, connection)

    def take_in(self, body: bytes) -> None:
        """Blocks the one event loop, as templating and tokenising do."""
        self.engine.counts["requests"] += 1
        seconds = self.flags.intake + SLOW_INTAKE_SECONDS * (SLOW_INTAKE.encode() in body)
        if len(body) > LONG_BODY_BYTES:
            self.engine.counts["long_prompts"] += 1
            seconds += DEAF_SECONDS
        if seconds:
            time.sleep(seconds)

    def generate(self, connection: Connection, body: Json, chat: bool) -> None:
        if self.flags.refuse_seed and body.get("seed") is not None and body.get("temperature") != 0:
            self.engine.counts["refused_seeds"] += 1
            raise Refusal(400, "this backend does not support per-request seed")
        if self.flags.odd_streams and chat and (marks := odd_streams.marks_in(body)):
            name, weights = self.find_model(body)
            self.engine.add(odd_streams.play(connection, params.parse(body, chat, weights, self.flags), name, marks))
        else:
            super().generate(connection, body, chat)

    def models(self, connection: Connection) -> None:
        running = (job for job in self.engine.jobs if isinstance(job, Generation) and job.stream)
        if self.flags.no_health and (job := next(running, None)):
            self.engine.counts["interrupted_streams"] += 1
            job.connection.end_stream("data: [DONE]\n\n")
            self.engine.remove(job)
        super().models(connection)

    def work(self, connection: Connection) -> None:
        connection.respond(200, compact({**self.engine.counts, "generated_tokens": self.engine.generation_tokens}))

    def is_paused(self, connection: Connection) -> None:
        connection.respond(200, compact({"is_paused": self.engine.frozen_running is not None}))

    def pause(self, connection: Connection, _: Json) -> None:
        self.engine.freeze()
        connection.respond(200)

    def resume(self, connection: Connection, _: Json) -> None:
        self.engine.resume()
        connection.respond(200)

    def set_step(self, connection: Connection, body: Json) -> None:
        self.engine.step = float(body["seconds"])
        connection.respond(200)

    def stall(self, connection: Connection, _: Json) -> None:
        time.sleep(DEAF_SECONDS)
        connection.respond(200)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--intake", type=float, default=0, help="seconds for which each generation blocks the event loop")
    add("--late-probe-every", type=float, default=0, help="seconds from one late /health to the next")
    add("--stream-interval", type=int, default=1, help="tokens in each write after a stream's first")
    add("--refuse-seed", action="store_true", help="in a sampled request, as vLLM on a TPU does")
    add("--odd-streams", action="store_true", help="a chat's marks choose the shape of its stream")
    add("--no-health", action="store_true", help="as in llama-cpp-python, where GET /v1/models also cuts a stream")
    own, sys.argv[1:] = parser.parse_known_args()
    return argparse.Namespace(**vars(fake.parse_flags()), **vars(own))


async def serve(flags: argparse.Namespace) -> int:
    engine, listener = CountingEngine(flags.step, flags.stream_interval), Listener()
    faults = Faults(engine, listener, flags.shutdown_timeout, serves_in_drain=False)
    await listener.open(flags.host, flags.port, AwkwardRoutes(flags, engine, faults).handle)
    code = await faults.exit_code
    await listener.close()
    return code


if __name__ == "__main__":
    sys.exit(asyncio.run(serve(parse_flags())))
