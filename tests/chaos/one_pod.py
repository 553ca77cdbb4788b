"""A schedule for one server: its workers are killed, frozen and drained, and it is told to stop."""

import http.client
import math
import random
import signal
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime

from chaos.requests import Seen, Step, ask, draw_request
from support import PATIENCE, Json, Server, is_running
from support.faults import signal_worker

SHORT_GRACE, LONG_GRACE = 3, 60
DEADLINES = {SHORT_GRACE: 1.6, LONG_GRACE: 43}
# It takes three workers lost under one request to fail it, and three failed starts in a row give a worker up.
STRIKES = 3
UPSETS = {"kill": 6, "freeze": 2, "thaw": 1, "drain worker": 3, "undrain worker": 2, "drain": 1, "undrain": 2}
SIGNALS = ["SIGTERM", "SIGINT", "hook"]
OUTCOMES = {"whole": "completed", "shutdown": "dropped", "worker_crashed": "failed", "no_worker": "failed"}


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


class Trial:
    """Plays one schedule, and notes the earliest moment at which each kind of error would be fair."""

    def __init__(self, flags: Json, program: str, stack: ExitStack) -> None:
        self.server, self.flags = stack.enter_context(Server(model="sim", program=program, **flags)), flags
        self.servers = [self.server]
        self.clients: list[Future[Seen]] = []
        self.faults = self.interrupts = self.sent_before_shutdown = 0
        self.status_before_shutdown: Json = {}
        self.drains: list[list[float]] = []
        self.closes = self.deadline = math.inf

    def play(self, steps: list[Step], pool: ThreadPoolExecutor) -> list[Seen]:
        self.pool = pool
        self.server.wait_ready()
        self.server.wait_all_ready()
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
            number = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "thaw": signal.SIGCONT}[step.action]
            # A worker has minutes for its first word, so one frozen before it would only make the schedule long.
            if signal_worker(self.server, step.worker, number, spare_loading=step.action == "freeze"):
                self.faults += step.action != "thaw"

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

    def check(self, seen: list[Seen]) -> Counter[str]:
        self.check_exit(seen)
        for it in seen:
            assert self.explains(it), f"nothing in the schedule explains {it}"
        return Counter(
            {"workers lost": len(self.server.logs("Worker lost")), f"exit {self.server.process.returncode}": 1}
        )
