"""Times planned moves of a long context on the real model, and a batch that keeps losing its worker on `sim`."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import islice, pairwise, product
from pathlib import Path

from bench import speculation
from bench.clients import load
from bench.figures import Figures
from bench.shutdown import arrivals, fresh_stream
from bench.streams import fronted
from support import Server, require, started, wait_until

Add = Callable[[str, float], None]
CONTEXT, MOVED_AT, ANSWER = 2000, 8, 6000
REAL = "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--threads=1", "--max-model-len=8192"
# The answer to a random prompt soon repeats itself. So with speculation it is as hard to catch as a stream can be.
VARIANTS = {"no speculation": ["--speculative-tokens=0"], "speculation": [speculation.ON]}
STREAMS, TOKENS, KILLS = 64, 500, 4


def planned_move(front: Server, drain: Callable[[], object], has_moved: Callable[[], bool], way: str, add: Add) -> None:
    """The prefill is this stream's own time to its first token, on a worker like the one that it moves to."""
    sent = time.monotonic()
    tokens = arrivals(fresh_stream(front, CONTEXT - MOVED_AT, ANSWER))
    times = list(islice(tokens, MOVED_AT))
    drain()
    while not has_moved() and len(times) < ANSWER:
        times += islice(tokens, MOVED_AT)
    add(f"Between {way}: until it has moved or ended, ms", 1000 * (times[-1] - times[MOVED_AT - 1]))
    add(f"Between {way}: tokens until then", len(times))
    # Enough to pass those that the old place had sent.
    times += islice(tokens, 8 * MOVED_AT)
    prefill, pause = times[0] - sent, max(later - earlier for earlier, later in pairwise(times[MOVED_AT - 1 :]))
    add(f"Between {way}: prefill of {CONTEXT:,} tokens, ms", 1000 * prefill)
    add(f"Between {way}: longest pause, ms", 1000 * pause)
    add(f"Between {way}: pause, percent of the prefill", 100 * pause / prefill)


def pods(binaries: Path, add: Add, flags: list[str]) -> None:
    with fronted(binaries, 2, *REAL, *flags, "--devices=cpu") as (gateway, *servers):

        def drain() -> None:
            [holder] = [server for server in servers if server.status()["in_flight"]]
            holder.ask("POST", "/v1/drain", admin=True)

        planned_move(gateway, drain, lambda: any(it.status()["outcomes"]["handed_off"] for it in servers), "pods", add)


def workers(binaries: Path, add: Add, flags: list[str]) -> None:
    with started("serve", *REAL, *flags, "--devices=cpu,cpu", programs=binaries) as server:

        def drain() -> None:
            [holder] = [worker for worker in server.status()["workers"] if worker["running"]]
            server.ask("POST", f"/v1/drain?worker={holder['id']}", admin=True)

        planned_move(server, drain, lambda: bool(server.logs("Worker released")), "workers", add)


def crashes(binaries: Path, add: Add, flags: list[str]) -> None:
    with started("serve", *flags, "--devices=sim:10ms", programs=binaries) as server, ThreadPoolExecutor() as pool:
        calm = load(binaries, server.url, streams=STREAMS, max_tokens=TOKENS)["seconds"]
        run = pool.submit(load, binaries, server.url, streams=STREAMS, max_tokens=TOKENS)
        for kill in range(1, KILLS + 1):
            time.sleep(calm / (KILLS + 2))
            require(server.status()["in_flight"] == STREAMS, "the streams ended before the last kill")
            os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
            wait_until(lambda: len(server.logs("Worker ready")) > kill, "a restart")  # noqa: B023
        took = run.result()["seconds"]
        lost, back = (
            [datetime.fromisoformat(it["timestamp"]) for it in server.logs(f"Worker {what}")]
            for what in ("lost", "ready")
        )
    restarts = sum((end - start).total_seconds() for start, end in zip(lost, back[1:], strict=True))
    add(f"{STREAMS} streams: undisturbed, ms", 1000 * calm)
    add(f"{STREAMS} streams: losing their worker {KILLS} times, ms", 1000 * took)
    add(f"{STREAMS} streams: of that, the restarts, ms", 1000 * restarts)
    add(f"{STREAMS} streams: the rest, percent of undisturbed", 100 * (took - restarts) / calm)


def main() -> None:
    parts = {part.__name__: part for part in (pods, workers, crashes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    args, figures = parser.parse_args(), Figures()

    def adder(variant: str) -> Add:
        return lambda measure, value: figures.add(measure, variant, value)

    for name, (variant, flags) in product(args.only * args.repeats, VARIANTS.items()):
        print(f"{name}, {variant}", file=sys.stderr)
        parts[name](args.bin.resolve(), adder(variant), flags)
    print(figures.table())


if __name__ == "__main__":
    main()
