"""Measures the store of responses on `sim`, with a real Redis: its cost to a token, a takeover, and memory."""

import argparse
import http.client
import json
import resource
import selectors
import signal
import socket
import sys
import time
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench.clients import connect
from bench.figures import Figures
from support import Json, Server, fronting, memory, metric, require, started
from support.redis import running_redis

Add = Callable[[str, str, float], None]
STREAMS = 1000
TOKEN = b"event: response.output_text.delta"


def gateway(binaries: Path, pods: list[Server], *flags: str) -> AbstractContextManager[Server]:
    return fronting([pod.api for pod in pods], *flags, programs=binaries)


def post(connection: http.client.HTTPConnection, body: Json) -> http.client.HTTPConnection:
    connection.request("POST", "/v1/responses", json.dumps({"input": "word " * 200} | body))
    return connection


def create(connection: http.client.HTTPConnection, body: Json) -> Json:
    response = post(connection, body).getresponse()
    created: Json = json.load(response)
    require(response.status == 200, f"{created}")
    return created


def arrivals(connections: list[http.client.HTTPConnection], midway: Callable[[], object]) -> list[list[float]]:
    """The time of each token of each stream, in ms. Calls `midway` when all have ten."""
    times: list[list[float]] = [[] for _ in connections]
    with selectors.DefaultSelector() as selector:
        for connection, own in zip(connections, times, strict=True):
            selector.register(connection.sock, selectors.EVENT_READ, own)
        short = len(times)
        while selector.get_map():
            # One time for all that are ready, so that this reader's own slowness counts as little as it can.
            ready, now = selector.select(), 1000 * time.perf_counter()
            for key, _ in ready:
                assert isinstance(key.fileobj, socket.socket)
                had, data = len(key.data), key.fileobj.recv(1 << 16)
                key.data.extend([now] * data.count(TOKEN))
                if not data:
                    selector.unregister(key.fileobj)
                if had < 10 <= len(key.data):
                    short -= 1
                    if short == 0:
                        midway()
    for connection in connections:
        connection.close()
    return times


def delay(binaries: Path, add: Add) -> None:
    """A token's lag is counted from when a stream straight from its pod got the token of the same step."""
    for count, step in ((20, 500), (10, 250), (4, 100)):
        with ExitStack() as stack:
            store = stack.enter_context(running_redis(locked=True))
            flags = f"--devices=sim:{step}ms", f"--max-num-seqs={STREAMS + 1}"
            # Each has a model of its own, so that it is known which pod a stream is on.
            pods = [stack.enter_context(started("serve", f"pod{at}", *flags, programs=binaries)) for at in range(count)]
            medians, load = {}, f"{count} pods, {STREAMS * 1000 // step:,} tokens/s"
            for name, store_flags in {"store: false": [], "Embedded": [], "Redis": [f"--store={store.url}"]}.items():
                with gateway(binaries, pods, *store_flags) as front:
                    medians[name] = median(lags_through(front, pods, step, name != "store: false"))
                add(f"{load}: a token's lag, median, ms", name, medians[name])
            for name in ("Embedded", "Redis"):
                add(f"{load}: the store adds, ms", name, medians[name] - medians["store: false"])


def lags_through(front: Server, pods: list[Server], step: int, is_stored: bool) -> list[float]:
    tokens = 10_000 // step + 10
    body = {"stream": True, "max_output_tokens": tokens}
    direct, began = [connect(pod.api) for pod in pods], time.perf_counter()
    for at, connection in enumerate(direct):
        # A pod's first stream sets the beat of its steps, and real pods do not step together.
        time.sleep(max(0, began + at * step / 1000 / len(pods) - time.perf_counter()))
        post(connection, body | {"store": False})
    address, models = front.api, [at % len(pods) for at in range(STREAMS)]
    bodies = [body | {"store": is_stored, "model": f"pod{at}"} for at in models]
    times = arrivals(direct + [post(http.client.HTTPConnection(address), it) for it in bodies], lambda: None)
    require({len(own) for own in times} == {tokens}, "a stream was cut")
    begun, ended = max(own[2] for own in times), min(own[-2] for own in times)
    lags = []
    for model, own in zip(models, times[len(pods) :], strict=True):
        steps, steady = times[model], [(token, at) for token, at in enumerate(own) if begun < at < ended]
        # The stream began some steps after the direct one. Its promptest token says how many.
        shift = min(bisect(steps, at + step / 4) - 1 - token for token, at in steady)
        lags += [at - steps[token + shift] for token, at in steady]
    require(len(lags) > 10 * STREAMS, "the streams hardly overlapped")
    return lags


def takeover(binaries: Path, add: Add) -> None:
    """Each response is followed at the second gateway, while the first one holds it and then goes."""
    for streams in (100, STREAMS):
        for way, fault in {"kill -9": signal.SIGKILL, "SIGTERM": signal.SIGTERM}.items():
            with ExitStack() as stack:
                store = stack.enter_context(running_redis(locked=True))
                pod = stack.enter_context(
                    started("serve", "--devices=sim:200ms", f"--max-num-seqs={2 * streams}", programs=binaries)
                )
                first, second = (
                    stack.enter_context(gateway(binaries, [pod], f"--store={store.url}")) for _ in range(2)
                )
                with closing(connect(first.api)) as connection:
                    made = [create(connection, {"background": True, "max_output_tokens": 50}) for _ in range(streams)]
                address = second.api
                followers = [http.client.HTTPConnection(address) for _ in made]
                for follower, response in zip(followers, made, strict=True):
                    follower.request("GET", f"/v1/responses/{response['id']}?stream=true")
                times = arrivals(followers, lambda: first.process.send_signal(fault))  # noqa: B023
                require({len(own) for own in times} == {50}, "a stream was cut")
                require(metric(address, "lastword_responses_taken_over_total") == streams, "some were not taken over")
                pauses = [max(b - a for a, b in pairwise(own)) for own in times]
                add(f"{streams} streams, {way}: pause, median, ms", "Redis", median(pauses))
                add(f"{streams} streams, {way}: pause, longest, ms", "Redis", max(pauses))


def footprint(binaries: Path, add: Add) -> None:
    """Ten times as many responses as are retained: by size in the embedded store, and by time in Redis."""
    with running_redis(locked=True) as store:
        for name, flags in {
            "Embedded": ["--store-size=64MiB"],
            "Redis": [f"--store={store.url}", "--store-retention=5s"],
        }.items():
            with (
                started("serve", "--devices=sim:0ms", *flags, programs=binaries) as server,
                ThreadPoolExecutor(16) as pool,
            ):
                for turn in range(1, 11):
                    made = sum(pool.map(turn_over, [server] * 16, [0.5 if flags else 0] * 16))
                    if turn in (2, 10):
                        add(f"After {turn} times what is retained: responses in that turn", name, made)
                        add(f"After {turn} times what is retained: MiB in lastword", name, memory(server.process.pid))
                        if flags:
                            add(f"After {turn} times what is retained: MiB in Redis", name, store.peak_memory())


def turn_over(server: Server, pace: float) -> int:
    """Makes ten responses each `pace` seconds until its first is no longer retained, and returns how many."""
    body, count = {"max_output_tokens": 50, "input": "word " * 1000}, 1
    with closing(connect(server.api)) as connection:
        first = create(connection, body)["id"]
        while True:
            due = time.monotonic() + pace
            for _ in range(10):
                create(connection, body)
            time.sleep(max(0, due - time.monotonic()))
            count += 10
            connection.request("GET", f"/v1/responses/{first}")
            if "id" not in json.load(connection.getresponse()):
                return count


def main() -> None:
    parts = {part.__name__: part for part in (delay, takeover, footprint)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    args, figures = parser.parse_args(), Figures()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for name in args.only * args.repeats:
        print(name, file=sys.stderr)
        parts[name](args.bin, figures.add)
    print(figures.table())


if __name__ == "__main__":
    main()
