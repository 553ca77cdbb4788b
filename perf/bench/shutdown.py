"""Times a shutdown, and the pause of a stream that moves between workers. Prints a Markdown table.

Every time is taken at the client, with no withdraw delay. A missed target is shown, and does not fail the run.
"""

import argparse
import http.client
import json
import os
import random
import select
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

from bench.clients import stream
from support import PATIENCE, Server, require, started, wait_until

PROMPT, ANSWER, MOVED_AT = 128, 48, 16
BUSY_STREAMS = 8


@dataclass(frozen=True)
class Subject:
    model: str
    device: str

    def flags(self) -> list[str]:
        return ["--model", self.model, "--devices", f"{self.device},{self.device}", "--max-model-len", "1024"]


SUBJECTS = {"sim": Subject("sim", "sim:20ms"), "real": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu")}


def fresh_stream(server: Server, prompt_length: int, answer_length: int) -> http.client.HTTPConnection:
    """The prompt is random, so that no worker has it cached. Both models have these tokens."""
    return stream(server.api, random.choices(range(32, 256), k=prompt_length), max_tokens=answer_length, temperature=0)


def arrivals(connection: http.client.HTTPConnection) -> Iterator[float]:
    """When each token came. The stream must end whole."""
    with closing(connection):
        for line in connection.getresponse():
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data: "):
                now, event = time.monotonic(), json.loads(line.removeprefix(b"data: "))
                require("error" not in event, f"a stream ended with {event}")
                yield from (now for choice in event["choices"] for _ in choice["token_ids"])
    require(False, "a stream ended without [DONE]")


def exit_time(server: Server) -> float:
    """`Popen.wait` with a timeout polls, and would add up to 50 ms."""
    descriptor = os.pidfd_open(server.process.pid)
    exited, _, _ = select.select([descriptor], [], [], PATIENCE)
    now = time.monotonic()
    os.close(descriptor)
    require(exited and server.process.wait() == 0, f"the server's exit status is {server.process.returncode}")
    return now


def idle_exit(server: Server) -> float:
    start = time.monotonic()
    server.process.terminate()
    return exit_time(server) - start


def busy_exit(server: Server) -> float:
    # The last one is the longest and is read first, so that its last token is the last of all and is timed as it comes.
    streams = [fresh_stream(server, 16, ANSWER) for _ in range(BUSY_STREAMS - 1)]
    streams.append(fresh_stream(server, 16, 2 * ANSWER))
    wait_until(lambda: server.status()["in_flight"] == BUSY_STREAMS, "every stream to be admitted")
    server.process.terminate()
    *_, last_token = arrivals(streams.pop())
    took = exit_time(server) - last_token
    require(all(len(list(arrivals(stream))) == ANSWER for stream in streams), "a stream was short")
    require(server.logs("Shutdown initiated")[0]["in_flight"] > 0, "the streams ended before the signal")
    return took


def prefill(server: Server) -> float:
    """The time to the first token of a prompt as long as a moved sequence."""
    start = time.monotonic()
    [first] = arrivals(fresh_stream(server, PROMPT + MOVED_AT, 1))
    return first - start


def pause(server: Server, kill: bool) -> float:
    """The longest gap between tokens, from the one at which the stream's worker is killed or drained."""
    tokens = arrivals(fresh_stream(server, PROMPT, ANSWER))
    times = list(islice(tokens, MOVED_AT - 1))
    [worker] = [worker for worker in server.status()["workers"] if worker["running"]]
    times.append(next(tokens))
    if kill:
        os.kill(worker["pid"], signal.SIGKILL)
    else:
        server.ask("POST", f"/v1/drain?worker={worker['id']}", admin=True)
    times += tokens
    require(len(times) == ANSWER, f"a moved stream had {len(times)} of {ANSWER} tokens")
    server.ask("DELETE", f"/v1/drain?worker={worker['id']}", admin=True)
    server.wait_all_ready()
    return max(later - earlier for earlier, later in pairwise(times[MOVED_AT - 1 :]))


def row(subject: Subject, what: str, times: list[float], target: float | None, rule: str = "") -> str:
    figures = [f"{1000 * seconds:.0f} ms" for seconds in (statistics.median(times), max(times))]
    goal = "" if target is None else f"{1000 * target:.0f} ms{rule}{'' if max(times) <= target else ', missed'}"
    return "| " + " | ".join([f"{subject.model} on {subject.device}", what, *figures, goal]) + " |"


def measure(binaries: Path, subject: Subject, repeats: int) -> Iterator[str]:
    def on_new_server(*measures: Callable[[Server], float]) -> list[float]:
        with started("serve", *subject.flags(), programs=binaries) as server:
            return [measure(server) for measure in measures]

    # A new server for each repeat, because a worker that keeps dying is restarted ever more slowly.
    moves = [partial(pause, kill=False), partial(pause, kill=True)]
    runs = [on_new_server(prefill, *moves, idle_exit) + on_new_server(busy_exit) for _ in range(repeats)]
    prefills, drains, kills, idle, busy = map(list, zip(*runs, strict=True))
    allowed, rule = 0.1 + statistics.median(prefills), " (100 ms + prefill)"
    # The idle target is for `sim` alone: a real worker has weights to free and libtorch to unload.
    yield row(subject, "SIGTERM to exit, idle", idle, 0.3 if subject.model == "sim" else None)
    yield row(subject, f"Last token to exit, {BUSY_STREAMS} streams", busy, 0.5)
    yield row(subject, f"Prefill of {PROMPT + MOVED_AT} tokens", prefills, None)
    yield row(subject, "Pause, worker killed", kills, allowed, rule)
    yield row(subject, "Pause, worker drained", drains, allowed, rule)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword and its workers")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    print(f"| Model, two workers | Time | Median of {options.repeats} | Max | Target |\n|{' --- |' * 5}", flush=True)
    for name in options.models:
        print(*measure(options.bin.resolve(), SUBJECTS[name], options.repeats), sep="\n", flush=True)


if __name__ == "__main__":
    main()
