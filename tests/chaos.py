"""Runs seeded schedules of kills, freezes, drains, hang-ups and signals against the real binaries on `sim`.

A seed fixes what is done and when. How that interleaves with the server is up to the machine, so a failing seed may
need several runs to fail again.
"""

import argparse
import http.client
import io
import json
import math
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, redirect_stdout, suppress
from dataclasses import dataclass, field
from datetime import datetime

from harness import PATIENCE, Call, Json, Server, is_running, serving, wait_until

SHORT_GRACE, LONG_GRACE = 3, 60
DEADLINES = {SHORT_GRACE: 1.6, LONG_GRACE: 43}
# Three workers lost under one request fail it, and three failed starts in a row give a worker up.
STRIKES = 3
UPSETS = {"kill": 6, "freeze": 2, "thaw": 1, "drain worker": 3, "undrain worker": 2, "drain": 1, "undrain": 2}
SIGNALS = ["SIGTERM", "SIGINT", "hook"]
OUTCOMES = {"whole": "completed", "shutdown": "dropped", "worker_crashed": "failed", "no_worker": "failed"}


@dataclass(frozen=True)
class Step:
    at: float
    action: str
    worker: int = 0
    body: Json = field(default_factory=dict)
    hang_up_after: float | None = None


def draw_request(rng: random.Random, at: float, endless: bool) -> Step:
    body: Json = {"seed": rng.getrandbits(32), "max_tokens": 400 if endless else rng.randint(1, 70)}
    prompt = rng.choice(["the last word", "a stone", "slow river " * 20])
    body |= rng.choice([{"prompt": prompt}, {"messages": [{"role": "user", "content": prompt}]}])
    # Part of a stop string is held back often, and a move must neither lose it nor send it twice.
    options: list[Json] = [{"stop": [" the last", "ver ", "ld st"]}, {"n": rng.randint(2, 3)}, {"top_k": 5}]
    options += [{"frequency_penalty": 1.5, "presence_penalty": 0.5}, {"repetition_penalty": 1.3}]
    for option in options:
        body |= option if rng.random() < 0.3 else {}
    body["stream"] = rng.random() < 0.7
    return Step(at, "request", body=body, hang_up_after=rng.randint(0, 30) / 100 if rng.random() < 0.15 else None)


def draw(seed: int) -> tuple[Json, list[Step]]:
    """The server's flags, and what happens to it. With the long grace, no deadline can excuse a stuck request."""
    rng = random.Random(seed)
    workers, grace = rng.choice([1, 2, 2, 3]), rng.choice([SHORT_GRACE, LONG_GRACE])
    flags = {"devices": ",".join(["sim:10ms"] * workers), "max_num_seqs": rng.choice([3, 8, 32])}
    flags |= {"grace_period": grace, "withdraw_delay": rng.choice([0, 0, 0.2]), "stall_timeout": 0.7}
    signals = rng.choices(SIGNALS, k=rng.choice([0, 1, 1, 2, 3]))
    may_be_cut = bool(signals) and grace == SHORT_GRACE
    steps = [Step(rng.randint(100, 800) / 1000, name) for name in signals]
    for name in rng.choices(list(UPSETS), list(UPSETS.values()), k=rng.randint(1, 7)):
        steps.append(Step(rng.randint(0, 900) / 1000, name, rng.randrange(workers)))
    for _ in range(rng.randint(3, 9)):
        steps.append(draw_request(rng, round(0.7 * rng.random() ** 2, 3), may_be_cut and rng.random() < 0.1))
    return flags, sorted(steps, key=lambda step: step.at)


@dataclass
class Seen:
    """One request as its client saw it. The end is `whole`, `hung up`, `unanswered`, or an error's code."""

    step: Step
    sent: float
    ended: float = math.inf
    end: str = "unanswered"
    texts: dict[int, str] = field(default_factory=dict)
    finishes: dict[int, str] = field(default_factory=dict)
    usage: Json | None = None

    def add(self, chunk: Json) -> None:
        assert self.end == "unanswered", f"{chunk} came after the end"
        self.usage = chunk.get("usage")
        if "error" in chunk:
            self.end = chunk["error"]["code"]
        for choice in chunk.get("choices", []):
            index, said = choice["index"], choice.get("delta") or choice.get("message") or {}
            assert index not in self.finishes, f"{chunk} came after its finish_reason"
            self.texts[index] = self.texts.get(index, "") + (choice.get("text") or said.get("content") or "")
            self.finishes |= {index: choice["finish_reason"]} if choice["finish_reason"] else {}


def ask(address: str, step: Step) -> Seen:
    seen, streamed = Seen(step, time.time()), step.body["stream"]
    path = "/v1/completions" if "prompt" in step.body else "/v1/chat/completions"
    body = step.body | ({"stream_options": {"include_usage": True}} if streamed else {})
    with suppress(ConnectionError), closing(Call(address, "POST", path, body, {})) as call:
        if step.hang_up_after is not None:
            time.sleep(step.hang_up_after)
            seen.end = "hung up"
        elif call.response.status == 200 and streamed:
            for data in call.events():
                assert seen.end == "unanswered", f"{data} came after the end"
                if data == "[DONE]":
                    seen.end = "whole"
                else:
                    seen.add(json.loads(data))
            assert seen.end != "unanswered", f"a stream broke off with no error: {seen}"
        else:
            seen.add(call.reply().json())
            seen.end = "whole" if call.response.status == 200 else seen.end
    assert seen.end != "unanswered" or not seen.texts, f"a stream was reset: {seen}"
    seen.ended = time.time()
    return seen


class Trial:
    """Plays one schedule, and notes the earliest moment at which each kind of error would be fair."""

    def __init__(self, server: Server, flags: Json, pool: ThreadPoolExecutor) -> None:
        self.server, self.flags, self.pool = server, flags, pool
        self.clients: list[Future[Seen]] = []
        self.faults = self.interrupts = self.sent_before_shutdown = 0
        self.status_before_shutdown: Json = {}
        self.drains: list[list[float]] = []
        self.closes = self.deadline = math.inf

    def play(self, steps: list[Step]) -> list[Seen]:
        start = time.monotonic()
        for step in steps:
            time.sleep(max(0, start + step.at - time.monotonic()))
            if self.server.process.poll() is not None:
                break
            try:
                self.act(step)
            except (ConnectionError, http.client.IncompleteRead):
                assert self.status_before_shutdown, f"the admin port failed at {step}"
        seen = [client.result(PATIENCE) for client in self.clients]
        if not self.status_before_shutdown:
            self.server.wait_for_status(in_flight=0)
        self.shut_down("SIGTERM")
        return seen

    def act(self, step: Step) -> None:
        if step.action == "request":
            self.clients.append(self.pool.submit(ask, self.server.api, step))
        elif step.action in SIGNALS:
            self.shut_down(step.action)
        elif "drain" in step.action:
            self.drain(step)
        else:
            worker = self.server.status()["workers"][step.worker]
            # A worker has minutes for its first word, so one frozen before it would only make the schedule long.
            if worker["pid"] and (step.action != "freeze" or worker["state"] == "ready"):
                self.faults += step.action != "thaw"
                number = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "thaw": signal.SIGCONT}[step.action]
                with suppress(ProcessLookupError):
                    os.kill(worker["pid"], number)

    def drain(self, step: Step) -> None:
        if step.action == "drain":
            self.drains.append([time.time() + self.flags["withdraw_delay"], math.inf])
        path = f"/v1/drain?worker={step.worker}" if "worker" in step.action else "/v1/drain"
        reply = self.server.request("DELETE" if "undrain" in step.action else "POST", path, admin=True)
        if reply.status != 200:
            fair = "shutting_down" if self.status_before_shutdown else step.action == "drain worker" and "last_worker"
            assert reply.json()["error"]["code"] == fair, f"{step} got {reply.text}"
        elif step.action == "undrain":
            self.drains = [[began, min(ended, time.time())] for began, ended in self.drains]

    def shut_down(self, how: str) -> None:
        if not self.status_before_shutdown:
            self.status_before_shutdown, self.sent_before_shutdown = self.server.status(), len(self.clients)
        now = time.time()
        self.interrupts += how == "SIGINT"
        self.closes = min(self.closes, now + (0 if how == "SIGINT" else self.flags["withdraw_delay"]))
        self.deadline = min(self.deadline, now + (0 if self.interrupts > 1 else DEADLINES[self.flags["grace_period"]]))
        if how == "hook":
            self.pool.submit(self.server.request, "POST", "/v1/shutdown?terminating=true", admin=True)
        else:
            self.server.process.send_signal(signal.Signals[how])
        self.server.wait_for_log("Shutdown initiated")

    def times(self, message: str, **fields: object) -> list[float]:
        lines = [line for line in self.server.logs(message) if fields.items() <= line.items()]
        return [datetime.fromisoformat(line["timestamp"]).timestamp() for line in lines]

    def explains(self, seen: Seen) -> bool:
        drained = any(began <= seen.ended and seen.sent <= ended for began, ended in self.drains)
        return {
            "whole": True,
            "hung up": True,
            "unanswered": any(at <= seen.ended for at in self.times("Phase entered", phase="flush")),
            "admission_closed": seen.ended >= self.closes or drained,
            "shutdown": seen.ended >= self.deadline or self.gave_up_on_a_worker(),
            "worker_crashed": sum(seen.sent <= at <= seen.ended for at in self.times("Worker lost")) >= STRIKES,
            "no_worker": self.gave_up_on_a_worker(),
        }.get(seen.end, False)

    def gave_up_on_a_worker(self) -> bool:
        marks = {"Worker ready": "r", "Worker lost": "x"}
        lives: dict[int, str] = {}
        for line in self.server.logs():
            if line["message"] in marks:
                lives[line["worker"]] = lives.get(line["worker"], "") + marks[line["message"]]
        # The first loss is that of a worker which had started.
        return any("x" * (1 + STRIKES) in life for life in lives.values())

    def check_exit(self, seen: list[Seen]) -> None:
        status = self.server.wait_exit()
        left = [line["pid"] for line in self.server.logs("Worker starting") if is_running(line["pid"])]
        assert not left, f"the workers {left} outlived the server"
        assert not any("panicked" in line for line in self.server.lines), "something panicked"
        assert len(self.server.logs("Worker lost")) <= self.faults, "a worker was lost that nobody had harmed"
        assert self.server.logs("Shutdown complete"), f"it exited with {status} and did not log the end"
        [begun], [during] = self.server.logs("Shutdown initiated"), self.server.logs("Shutdown complete")
        assert status == (3 if during["dropped"] else 0), f"it exited with {status} after {during}"

        before = self.status_before_shutdown["outcomes"]
        counted = Counter({outcome: count + during[outcome] for outcome, count in before.items()})
        told = Counter(OUTCOMES[it.end] for it in seen if it.end in OUTCOMES)
        # A client that hung up cannot know its outcome, and one that was told `no_worker` may never have been admitted.
        unknown = sum(it.end == "hung up" for it in seen)
        refused = sum(it.end == "no_worker" for it in seen)
        # Neither count holds a request that ended between the last status and the signal.
        early = sum(it.end in (*OUTCOMES, "hung up") for it in seen[: self.sent_before_shutdown])
        missed = max(0, early - sum(before.values()) - begun["in_flight"])
        disagreement = f"the server counted {dict(counted)} and the clients saw {[it.end for it in seen]}"
        assert (counted - told).total() <= unknown, disagreement
        assert (told - counted).total() <= missed + refused, disagreement
        assert counted["dropped"] >= told["dropped"], disagreement
        assert counted["handed_off"] == 0, disagreement


def check_answer(seen: Seen, reference: Server) -> None:
    if not seen.texts and seen.end != "whole":
        return
    calm = ask(reference.api, Step(0, "request", body=seen.step.body | {"stream": False}))
    assert calm.end == "whole", calm
    difference = f"{seen}\nis not its undisturbed run\n{calm}"
    if seen.end == "whole":
        assert (seen.texts, seen.finishes, seen.usage) == (calm.texts, calm.finishes, calm.usage), difference
    assert all(calm.texts[index].startswith(text) for index, text in seen.texts.items()), difference
    assert all((calm.texts[at], calm.finishes[at]) == (seen.texts[at], why) for at, why in seen.finishes.items())
    assert seen.end == "whole" or seen.finishes != calm.finishes, f"{seen} looks finished, and yet failed"


def run_schedule(seed: int, reference: Server) -> Counter[str] | str:
    """Returns a tally of what happened, or else the report of a failure."""
    flags, steps = draw(seed)
    with ThreadPoolExecutor(len(steps)) as pool, Server(model="sim", **flags) as server:
        try:
            server.wait_ready()
            wait_until(lambda: {it["state"] for it in server.status()["workers"]} == {"ready"}, "every worker")
            trial = Trial(server, flags, pool)
            seen = trial.play(steps)
            trial.check_exit(seen)
            for it in seen:
                assert trial.explains(it), f"nothing in the schedule explains {it}"
                check_answer(it, reference)
        except Exception:
            schedule = "\n".join(map(str, [flags, *steps]))
            again = f"python tests/chaos.py --first-seed {seed} --schedules 1"
            return f"Seed {seed} failed ({again})\n{traceback.format_exc()}{schedule}\n{''.join(server.lines)}"
    tally = Counter(it.end for it in seen)
    tally.update({"workers lost": len(server.logs("Worker lost")), f"exit {server.process.returncode}": 1})
    return tally


def run_schedules(seeds: Iterable[int], jobs: int) -> Iterator[Counter[str] | str]:
    with serving(devices="sim:0ms") as reference, ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(lambda seed: run_schedule(seed, reference), seeds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=10, help="how many schedules run at once; each mostly sleeps")
    options = parser.parse_args()
    seeds, out = range(options.first_seed, options.first_seed + options.schedules), sys.stdout
    tally, failed, start = Counter[str](), [], time.monotonic()
    # The harness echoes every server's log.
    with redirect_stdout(io.StringIO()):
        for seed, result in zip(seeds, run_schedules(seeds, options.jobs), strict=True):
            if isinstance(result, str):
                failed.append(seed)
                print(result, file=out, flush=True)
            else:
                tally += result
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(f"{len(seeds) - len(failed)} of {len(seeds)} schedules passed in {time.monotonic() - start:.0f} s")
    if failed:
        print("Failed seeds:", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
