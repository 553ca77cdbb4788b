"""Measures the runtime, the gateway and `wrap` with no model in the way: on `sim`, and on the fake vLLM."""

import argparse
import selectors
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

from bench.clients import connect, load, stream
from bench.figures import Figures
from support import Server, cpu_seconds, fake_vllm, fronting, memory, require, started, wrapping

STEP = 20


@contextmanager
def fronted(binaries: Path, pods: int, *flags: str, gateway: str = "--moves-at-once=4") -> Iterator[list[Server]]:
    """A gateway, and then its pods."""
    with ExitStack() as stack:
        servers = [stack.enter_context(started("serve", *flags, programs=binaries)) for _ in range(pods)]
        yield [stack.enter_context(fronting([it.api for it in servers], gateway, programs=binaries)), *servers]


def arrivals(addresses: list[str], tokens: int, midway: Callable[[], object]) -> list[list[float]]:
    """Opens a stream to each, and gives the time of each token in ms. Calls `midway` when all have ten."""
    times: list[list[float]] = [[] for _ in addresses]
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for address, own in zip(addresses, times, strict=True):
            connection = stack.enter_context(closing(stream(address, [1] * 128, max_tokens=tokens)))
            selector.register(connection.sock, selectors.EVENT_READ, (connection.sock, own))
        pending = True
        while selector.get_map():
            ready, now = selector.select(), 1000 * time.perf_counter()
            for key, _ in ready:
                sock, own = key.data
                own += [now] * (data := sock.recv(1 << 20)).count(b'"token_ids"')
                # An engine keeps its connection open.
                if not data or b"[DONE]" in data:
                    selector.unregister(sock)
            if pending and min(map(len, times)) >= 10:
                pending = False
                midway()
    require({len(own) for own in times} == {tokens}, "a stream was cut")
    return times


def runtime(binaries: Path, add: Callable[[str, float], None]) -> None:
    with started("serve", f"--devices=sim:{2 * STEP}ms", "--max-num-seqs=1000", programs=binaries) as server:
        before = cpu_seconds(server.process.pid)
        tokens = load(binaries, server.url, streams=1000, max_tokens=200)["output_tokens"]
        add(
            "1,000 streams: tokens for each second of the runtime's CPU",
            tokens / (cpu_seconds(server.process.pid) - before),
        )


def footprint(binaries: Path, add: Callable[[str, float], None]) -> None:
    streams = 7500
    with fronted(binaries, 1, "--devices=sim:1s", f"--max-num-seqs={streams}") as (gateway, pod):
        groups = {"gateway": [gateway.process.pid], "server": [pod.process.pid, pod.status()["workers"][0]["pid"]]}
        before = {name: sum(map(memory, pids)) for name, pids in groups.items()}
        # The streams last long enough for all of them to be open at once.
        load(binaries, gateway.url, rate=1000, requests=streams, prompt_tokens=16, max_tokens=15)
        for name, pids in groups.items():
            add(f"7,500 streams: KiB for each in the {name}", (sum(map(memory, pids)) - before[name]) * 1024 / streams)


def delay(binaries: Path, add: Callable[[str, float], None]) -> None:
    """Two streams get their tokens from the same steps, one of them through the gateway."""
    with fronted(binaries, 1, f"--devices=sim:{STEP}ms") as servers:
        through, direct = arrivals([server.api for server in servers], 300, lambda: None)
    lags = [min((late - early for early in direct), key=abs) for late in through[10:-10]]
    add("The gateway adds to a token, median, ms", median(lags))
    add("The gateway adds to a token, p99, ms", quantiles(lags, n=100)[-1])


def wrap(binaries: Path, add: Callable[[str, float], None]) -> None:
    def wrapped(step: float) -> AbstractContextManager[Server]:
        return wrapping(fake_vllm("--plugin=on", f"--step={step}"), programs=binaries)

    with wrapped(STEP / 1000) as server:
        engine = server.status()["pods"][0]["url"].removeprefix("http://")
        through, direct = arrivals([server.api, engine], 300, lambda: None)
    lags = [min((late - early for early in direct), key=abs) for late in through[10:-10]]
    add("wrap adds to a token, median, ms", median(lags))
    add("wrap adds to a token, p99, ms", quantiles(lags, n=100)[-1])

    # The fake has one core, so its step is long enough for it to keep up.
    with wrapped(4 * STEP / 1000) as server:
        before = cpu_seconds(server.process.pid)
        tokens = load(binaries, server.url, streams=1000, max_tokens=200)["output_tokens"]
        add("1,000 streams: tokens for each second of wrap's CPU", tokens / (cpu_seconds(server.process.pid) - before))

    for streams, tokens, step in [(5000, 10, 1), (200, 1000, 0.01), (200, 3000, 0.01)]:
        with wrapped(step) as server:
            load(binaries, server.url, streams=8, requests=8, prompt_tokens=16, max_tokens=2)
            before = memory(server.process.pid)
            load(binaries, server.url, rate=1000, requests=streams, prompt_tokens=16, max_tokens=tokens)
            each = (memory(server.process.pid) - before) * 1024 / streams
            add(f"{streams:,} streams of {tokens:,} tokens: KiB for each in wrap", each)


def moves(binaries: Path, add: Callable[[str, float], None]) -> None:
    ways = {
        "an early move": (signal.SIGTERM, "--moves-at-once=4"),
        "a hand-off at the deadline": (signal.SIGTERM, "--moves-at-once=0"),
        "a kill": (signal.SIGKILL, "--moves-at-once=4"),
    }
    for way, (fault, pace) in ways.items():
        with fronted(binaries, 2, f"--devices=sim:{STEP}ms", "--grace-period=3s", gateway=pace) as (gateway, pod, _):
            times = arrivals([gateway.api] * 128, 150, lambda: pod.process.send_signal(fault))  # noqa: B023
            # Half of the streams were on that pod.
            pauses = sorted(max(b - a for a, b in pairwise(own)) for own in times)[64:]
            add(f"Pause of 64 streams after {way}, p99, ms", quantiles(pauses, n=100, method="inclusive")[-1])
            if way == "an early move":
                pod.process.wait()
                closed, ended = pod.logs("Phase entered")[1], pod.logs("Shutdown complete")[0]
                took = datetime.fromisoformat(ended["timestamp"]) - datetime.fromisoformat(closed["timestamp"])
                add("A pod with 64 long answers, end of withdraw to exit, ms", 1000 * took.total_seconds())


def overload(binaries: Path, add: Callable[[str, float], None]) -> None:
    """64 places and answers of a second serve 64 requests a second. It gets 640."""
    flags = f"--devices=sim:{STEP}ms", "--max-num-seqs=64", "--max-queue=128"
    with started("serve", *flags, programs=binaries) as server, ThreadPoolExecutor() as pool:
        run = pool.submit(load, binaries, server.url, True, rate=640, requests=640 * 30, max_tokens=1000 // STEP)
        sizes, probes = [], []
        while not run.done():
            began = time.perf_counter()
            with closing(connect(server.api)) as probe:
                probe.request("GET", "/health")
                require(probe.getresponse().status == 200, "a probe failed")
            probes.append(1000 * (time.perf_counter() - began))
            sizes.append(memory(server.process.pid, "VmRSS"))
            time.sleep(0.1)
    report = run.result()
    add("Ten times the load: percent refused with 429", 100 * report["refused"] / report["requests"])
    add("Ten times the load: admitted and not whole", report["failed"] - report["refused"])
    add("Ten times the load: gap between tokens, p99, ms", report["token_gap_ms"]["p99"])
    add("Ten times the load: slowest probe, ms", max(probes))
    add("Ten times the load: MiB after a third of the run", sizes[len(sizes) // 3])
    add("Ten times the load: most MiB after that", max(sizes[len(sizes) // 3 :]))


def main() -> None:
    parts = {part.__name__: part for part in (runtime, footprint, delay, wrap, moves, overload)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--baseline", type=Path, help="another build's folder, to measure in turns with that one")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    args, figures = parser.parse_args(), Figures()
    for name in args.only * args.repeats:
        print(name, file=sys.stderr)
        parts[name](args.bin, lambda measure, value: figures.add(measure, "No model", value))
        if args.baseline:
            parts[name](args.baseline, lambda measure, value: figures.add(measure, "Baseline", value))
    print(figures.table())


if __name__ == "__main__":
    main()
