"""Times how streams recover from a `kill -9` of their pod, on default flags.

Many streams move to one fake vLLM, whose event loop takes in one request at a time. That is set beside the time which
it needs for the same requests when they are sent to it directly. The pause of 64 streams is measured on `sim`.
"""

import argparse
import asyncio
import json
import resource
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import quantiles
from typing import cast

from bench.figures import Figures
from bench.streams import STEP, arrivals, fronted
from support import Engine, Server, free_port, fronting, require, running
from support.fakes.awkward_vllm import awkward_vllm

# The seconds that the receiver needs for each request, by the number of streams.
INTAKES = {500: 0.02, 5000: 0.002}
DIALECTS = {"stock": "--plugin=off", "plug-in": "--plugin=on"}
# The engines' step is set to give this, whatever the number of streams, so that tokens leave the CPU mostly idle.
TOKENS_A_SECOND = 5000
MOST_RATIO = 1.3
PATIENCE = 40.0
# Longer than any step.
QUIET = 1.5


class Stream(asyncio.Protocol):
    """An answer that outlasts the benchmark. It notes when the first chunk came, since `first_chunk` was cleared."""

    def __init__(self, number: int) -> None:
        self.number, self.has_failed = number, False
        self.first_chunk: float | None = None
        self.last_chunk = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        messages = [{"role": "user", "content": f"Tell story {self.number} of the old lighthouse."}]
        body = json.dumps({"model": "fake", "messages": messages, "max_tokens": 50_000, "stream": True})
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())

    def data_received(self, data: bytes) -> None:
        self.has_failed |= b'{"error"' in data
        if b'"choices"' in data:
            self.last_chunk = time.perf_counter()
            self.first_chunk = self.first_chunk or self.last_chunk

    def connection_lost(self, exc: Exception | None) -> None:
        self.has_failed = True


@asynccontextmanager
async def opened(address: str, count: int) -> AsyncIterator[list[Stream]]:
    host, _, port = address.rpartition(":")
    streams: list[Stream] = []
    try:
        for number in range(count):
            _, stream = await asyncio.get_running_loop().create_connection(partial(Stream, number), host, int(port))
            streams.append(stream)
        yield streams
    finally:
        for stream in streams:
            stream.transport.abort()
        # A transport closes its socket in the loop's next turn.
        await asyncio.sleep(0)


async def all_going(streams: list[Stream]) -> float:
    """When the last of them had a chunk. It is infinite if one failed, or still had none after `PATIENCE`."""
    deadline = time.perf_counter() + PATIENCE
    while time.perf_counter() < deadline and not any(stream.has_failed for stream in streams):
        if all(stream.first_chunk for stream in streams):
            return max(stream.first_chunk or 0 for stream in streams)
        await asyncio.sleep(0.1)
    going, failed = sum(bool(it.first_chunk) for it in streams), sum(it.has_failed for it in streams)
    print(f"Of {len(streams)} streams, {going} are going and {failed} have failed", file=sys.stderr)
    return float("inf")


async def directly(receiver: list[str], count: int) -> float:
    with running(receiver) as engine:
        slow_down(engine, count)
        began = time.perf_counter()
        async with opened(engine.api, count) as streams:
            return await all_going(streams) - began


async def after_a_kill(binaries: Path, source: list[str], receiver: list[str], count: int) -> tuple[float, float]:
    """The seconds until all are going again, and the requests that the receiver got for each."""
    with ExitStack() as stack:
        doomed, port = stack.enter_context(running(source)), free_port()
        gateway = stack.enter_context(fronting([doomed.api, f"127.0.0.1:{port}"], ready=1, programs=binaries))
        slow_down(doomed, count, gateway)
        async with opened(gateway.api, count) as streams:
            require(await all_going(streams) < float("inf"), "the streams did not start")
            heir = await asyncio.to_thread(stack.enter_context, running(receiver, port))
            await asyncio.to_thread(slow_down, heir, count, gateway)
            # SIGHUP stops its tokens. Chunks that were on their way at the kill would pass for the receiver's.
            doomed.process.send_signal(signal.SIGHUP)
            while time.perf_counter() - max(stream.last_chunk for stream in streams) < QUIET:
                await asyncio.sleep(0.1)
            for stream in streams:
                stream.first_chunk = None
            before, killed = requests_of(heir), time.perf_counter()
            doomed.process.kill()
            took = await all_going(streams) - killed
            return took, (requests_of(heir) - before) / count


def slow_down(engine: Engine, count: int, gateway: Server | None = None) -> None:
    """An engine starts with a short step, since a gateway's trial of it would take a minute at the long one."""
    if gateway:
        gateway.wait_for_log("Pod tried", pod=f"http://{engine.api}")
    engine.request("POST", "/step", {"seconds": count / TOKENS_A_SECOND})


def requests_of(engine: Engine) -> int:
    return int(engine.request("GET", "/work").json().get("requests", 0))


def herd(binaries: Path, count: int, dialect: str, add: Callable[[str, float], None]) -> bool:
    """Whether the target is met."""
    flags = DIALECTS[dialect], "--step=0.001"
    source, receiver = awkward_vllm(*flags), awkward_vllm(*flags, f"--intake={INTAKES[count]}")
    needed = asyncio.run(directly(receiver, count))
    took, requests = asyncio.run(after_a_kill(binaries, source, receiver, count))
    name = f"{count:,} streams, {dialect}"
    add(f"{name}: all going when sent directly, s", needed)
    add(f"{name}: all going again after a kill, s", took)
    add(f"{name}: the ratio (at most {MOST_RATIO})", took / needed)
    add(f"{name}: requests to the receiver for each", requests)
    return took <= MOST_RATIO * needed


def pause(binaries: Path) -> float:
    """As `bench.streams` measures it, without its planned moves."""
    with fronted(binaries, 2, f"--devices=sim:{STEP}ms") as (gateway, pod, _):
        times = arrivals([gateway.api] * 128, 60, pod.process.kill)
    # Half of the streams were on that pod.
    pauses = sorted(max(b - a for a, b in pairwise(own)) for own in times)[64:]
    return quantiles(pauses, n=100, method="inclusive")[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--baseline", type=Path, help="another build's folder, whose pause is measured in turns")
    parser.add_argument("--streams", type=int, choices=INTAKES, nargs="*", default=list(INTAKES))
    parser.add_argument("--dialects", choices=DIALECTS, nargs="+", default=list(DIALECTS))
    parser.add_argument("--repeats", type=int, default=5, help="of the pause")
    args, figures, met = parser.parse_args(), Figures(), []
    # The gateway inherits it, and has two sockets for each stream.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for count in args.streams:
        for dialect in args.dialects:
            print(f"{count} streams, {dialect}", file=sys.stderr)
            met.append(herd(args.bin, count, dialect, lambda measure, value: figures.add(measure, "No model", value)))
    builds = {"No model": args.bin} | ({"Baseline": args.baseline} if args.baseline else {})
    for name in [*builds] * args.repeats:
        figures.add("Pause of 64 streams after a kill, p99, ms", name, pause(builds[name]))
    print(figures.table())
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
