"""Measures the gateway beside smg, vllm-router, Envoy and nginx. They take turns before the same two engines."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path

from bench.figures import Figures
from support import (
    Call,
    Engine,
    Json,
    Server,
    cpu_seconds,
    fake_vllm,
    free_port,
    fronting,
    memory,
    require,
    running,
    wait_until,
)
from support.routers import ROUTERS, routing

OURS = ["lastword, stock", "lastword, plug-in"]
BODIES, BODY_BYTES = 200, 800_000


@dataclass
class Turn:
    """One router's turn at one part of the benchmark."""

    name: str
    binaries: Path
    add: Callable[[str, float], None]

    @contextmanager
    def before(self, addresses: list[str]) -> Iterator[Server | Engine]:
        if self.name not in OURS:
            with routing(self.name, addresses) as router:
                yield router
            return
        with fronting(addresses, programs=self.binaries) as gateway:
            wait_until(lambda: all(it["promise"] != "untried" for it in gateway.status()["pods"]), "the trials")
            yield gateway

    @contextmanager
    def stand_ins(self, count: int = 2) -> Iterator[list[str]]:
        ports = list(dict.fromkeys(free_port() for _ in range(2 * count)))[:count]
        line = [self.binaries / "lastword-perf", "engine", f"--port={','.join(map(str, ports))}"]
        with running([*line, *(["--plugin"] if "plug-in" in self.name else [])], ports[-1]):
            yield [f"127.0.0.1:{port}" for port in ports]

    @contextmanager
    def warm_router(self) -> Iterator[Server | Engine]:
        with self.stand_ins() as engines, self.before(engines) as router:
            self.chats(router.api, streams=16, requests=200, max_tokens=8)
            yield router

    def chats(self, address: str, *words: str, **flags: int) -> Json:
        """The figures of `lastword-perf chats`. Every answer must be whole."""
        line = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with tempfile.NamedTemporaryFile() as report:
            program = [
                str(self.binaries / "lastword-perf"),
                "chats",
                f"--url=http://{address}",
                f"--json={report.name}",
            ]
            done = subprocess.run([*program, *line, *words], capture_output=True, text=True)
            require(done.returncode == 0, done.stderr)
            figures: Json = json.load(report)
        return figures

    def cost(self, router: Server | Engine, *words: str, **flags: int) -> Json:
        """With the router's CPU time for each request, in µs."""
        before = cpu_seconds(router.process.pid)
        figures = self.chats(router.api, *words, **flags)
        return figures | {"cpu": 1e6 * (cpu_seconds(router.process.pid) - before) / flags["requests"]}


def tokens(turn: Turn) -> None:
    """Both loads are 10,000 tokens a second. The streams start one after another, and so are not in step."""
    for streams, step, length in [(200, 20, 150), (2000, 200, 40)]:
        with turn.warm_router() as router, ThreadPoolExecutor() as pool:
            flags = {"streams": streams, "requests": streams, "max_tokens": length, "step_ms": step}
            run = pool.submit(turn.chats, router.api, **flags, gap_us=1000 * 5 * step // streams)
            # Only while all of them are streaming, so that no request's start or end counts.
            time.sleep(5 * step / 1000 + 0.5)
            before, began = cpu_seconds(router.process.pid), time.monotonic()
            time.sleep((length - 5) * step / 1000 - 0.7)
            share = (cpu_seconds(router.process.pid) - before) / (time.monotonic() - began)
            turn.add(f"CPU for a token, {streams:,} streams, µs", 1000 * share * step / streams)
            if streams == 200:
                turn.add("A token's way from the engine to the client, p99, ms", run.result()["token_delay_ms"]["p99"])
            run.result()


def requests(turn: Turn) -> None:
    with turn.warm_router() as router:
        short = turn.cost(router, "--whole", streams=16, requests=8000, max_tokens=8)
        turn.add("CPU for a short request, not streamed, µs", short["cpu"])
        large = turn.cost(router, streams=4, requests=200, bytes=500_000, max_tokens=8)
        turn.add("CPU for a streamed request of 0.5 MB, µs", large["cpu"])


def first_token(turn: Turn) -> None:
    """200 short streams a second, beside 40 requests of 0.5 MB a second."""

    def p99(address: str) -> float:
        with ThreadPoolExecutor() as pool:
            large = pool.submit(
                turn.chats, address, streams=8, requests=160, gap_us=25_013, bytes=500_000, max_tokens=8
            )
            short = turn.chats(address, streams=32, requests=800, gap_us=5_000, max_tokens=8)
            large.result()
        return float(short["first_token_ms"]["p99"])

    with turn.stand_ins() as engines, turn.before(engines) as router:
        turn.chats(router.api, streams=4, requests=20, bytes=500_000, max_tokens=8)
        turn.add("Added to the first token beside large bodies, p99, ms", p99(router.api) - p99(engines[0]))


def second_core(turn: Turn) -> None:
    """The engine sends as fast as it can. It and the client share the two cores with the router."""
    everywhere = os.sched_getaffinity(0)
    for cores in (1, 2):
        with turn.stand_ins() as engines, ExitStack() as stack:
            os.sched_setaffinity(0, sorted(everywhere)[:cores])
            try:
                router = stack.enter_context(turn.before(engines))
            finally:
                os.sched_setaffinity(0, everywhere)
            # A connection stays on its thread, so they come one after another, as a fleet's do.
            took = turn.chats(router.api, streams=64, requests=256, max_tokens=4000, gap_us=15_000)["seconds"]
            turn.add(f"Most tokens a second, in thousands, on {cores} core{'s' * (cores - 1)}", 256 * 4 / took)
            if cores == 2:
                tasks = Path(f"/proc/{router.process.pid}/task").iterdir()
                spent = [int((it / "schedstat").read_text().split()[0]) for it in tasks]
                *others, _, busiest = sorted(spent)
                turn.add("There, the busier HTTP thread's share of the CPU time, percent", 100 * busiest / sum(spent))
                turn.add("There, the share of all but the two HTTP threads, percent", 100 * sum(others) / sum(spent))


def idle(turn: Turn) -> None:
    with turn.stand_ins(500) as engines, turn.before(engines) as router:
        time.sleep(3)
        before = cpu_seconds(router.process.pid)
        time.sleep(10)
        turn.add("500 idle pods, percent of a core", 10 * (cpu_seconds(router.process.pid) - before))


@contextmanager
def fakes(turn: Turn, step: float) -> Iterator[tuple[Engine, Server | Engine]]:
    """The router before two fake vLLMs, which can go on with an answer, and the one of them to kill."""
    command = fake_vllm(
        f"--step={step}", "--max-model-len=1000000", f"--plugin={'on' if 'plug-in' in turn.name else 'off'}"
    )
    with running(command) as first, running(command) as second, turn.before([first.api, second.api]) as router:
        yield first, router


def begin(router: Server | Engine, text: str, length: int) -> Call:
    body = {"model": "fake", "messages": [{"role": "user", "content": text}], "stream": True, "ignore_eos": True}
    call = router.send("/v1/chat/completions", body | {"max_tokens": length})
    events = call.events()
    next(events), next(events)
    return call


def goes_on(call: Call, until: float) -> bool:
    """Whether the stream ends well, or has a token after this time."""
    with suppress(OSError, HTTPException):
        for data in call.events():
            if '"error"' in data:
                return False
            if '"length"' in data or time.monotonic() > until:
                return True
    return False


def losses(turn: Turn) -> None:
    with fakes(turn, 0.05) as (victim, router):
        with ThreadPoolExecutor(100) as pool:
            calls = list(pool.map(lambda at: begin(router, f"Story {at}", 60), range(100)))
        victim.process.kill()
        turn.add(
            "Streams lost of 100, when one of two pods is killed", sum(not goes_on(it, float("inf")) for it in calls)
        )


def bodies(turn: Turn) -> None:
    """A fake takes long over such a prompt, so a few begin at a time. Its words make 200,000 tokens."""
    text = " the sea was old" * (BODY_BYTES // 16)
    with fakes(turn, 0.2) as (victim, router), ThreadPoolExecutor(4) as pool:
        before = memory(router.process.pid, "VmRSS")

        def growth() -> float:
            return (memory(router.process.pid) - before) * 2**20 / (BODIES * BODY_BYTES)

        calls = list(pool.map(lambda at: begin(router, f"{at}{text}", 100_000), range(BODIES)))
        turn.add(f"Peak memory with {BODIES} bodies of 0.8 MB, times their size", growth())
        if isinstance(router, Server):
            victim.process.kill()
            wait_until(lambda: router.metric("lastword_move_pause_seconds_count") >= 1, "a failover", 600)
            moved = partial(router.metric, "lastword_move_pause_seconds_count")
            wait_until(lambda: moved() >= router.metric("lastword_moves_total", cause="pod_lost"), "the failover", 600)
            require(router.status()["in_flight"] == BODIES, "a stream was lost")
            turn.add("The same, through a failover of half of them", growth())
        for call in calls:
            call.close()


def main() -> None:
    parts = {it.__name__: it for it in (tokens, requests, first_token, losses, bodies, second_core, idle)}
    names = [*OURS, *ROUTERS, "nginx"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--repeats", type=int, default=3, help="of the parts that measure a time")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--routers", choices=names, nargs="+", default=names)
    parser.add_argument("--out", type=Path, default=Path("target/bench-routers"), help="for a table, JSON and a plot")
    args, figures = parser.parse_args(), Figures()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for part in args.only:
        # The others do not probe each second, and have no threads to compare.
        takers = [it for it in args.routers if it in OURS or part not in ("second_core", "idle")]
        for name in takers * (1 if part in ("losses", "bodies", "idle") else args.repeats):
            print(part, name, file=sys.stderr)
            parts[part](Turn(name, args.bin.resolve(), lambda measure, value: figures.add(measure, name, value)))  # noqa: B023
    figures.write(args.out)
    print(figures.table())


if __name__ == "__main__":
    main()
