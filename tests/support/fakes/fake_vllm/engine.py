"""The one tick that moves every request on, and the figures that it keeps."""

import asyncio
from collections.abc import Callable

from support.fakes.fake_vllm.shapes import DONE, SERVER_ERROR, Refusal
from support.fakes.fake_vllm.wire import Connection

LATENCY_BOUNDS = [0.3, 1.0, 5.0, 30.0, float("inf")]


class Job:
    """A request in the engine."""

    def __init__(self, connection: Connection, stream: bool, prompt_tokens: int, prefill: float) -> None:
        self.connection, self.stream, self.prompt_tokens = connection, stream, prompt_tokens
        self.arrived = asyncio.get_running_loop().time()
        self.prefilled_at = self.arrived + prefill * prompt_tokens / 1000
        self.sequences = 1
        """How many are still running. At 0 the response has ended."""

    def step(self) -> int:
        """Moves on by a token, and says how many were generated."""
        raise NotImplementedError

    def abort(self) -> None:
        self.fail(SERVER_ERROR)

    def fail(self, error: Refusal) -> None:
        if self.stream:
            self.connection.end_stream(error.event() + DONE)
        else:
            self.connection.respond(error.status, error.body())


class Engine:
    def __init__(self, step: float) -> None:
        self.step = step
        self.loop = asyncio.get_running_loop()
        self.jobs: dict[Job, int] = {}
        """Each with its prompt tokens that are not counted yet."""
        self.ticking = False
        self.frozen_running: int | None = None
        self.on_idle: Callable[[], None] | None = None
        self.prompt_tokens = self.generation_tokens = 0
        self.latency_buckets = dict.fromkeys(LATENCY_BOUNDS, 0)
        self.latency_sum = 0.0

    def add(self, job: Job) -> None:
        self.jobs[job] = job.prompt_tokens
        job.connection.on_hang_up = lambda: self.remove(job)
        if not self.ticking:
            self.schedule(self.loop.time())

    def remove(self, job: Job) -> None:
        del self.jobs[job]
        if self.on_idle and not self.jobs:
            self.on_idle()

    def end_all(self, end: Callable[[Job], None]) -> None:
        for job in list(self.jobs):
            end(job)
            self.remove(job)

    def freeze(self) -> None:
        """No more tokens. The gauges stand still too, since vLLM's come from its core."""
        self.frozen_running = self.running()

    def running(self) -> int:
        return sum(job.sequences for job in self.jobs) if self.frozen_running is None else self.frozen_running

    def schedule(self, last_due: float) -> None:
        # Counting from when the last tick was due keeps the rate true. A late tick is not made up for with a burst.
        due = max(last_due + self.step, self.loop.time())
        self.ticking = True
        self.loop.call_at(due, self.tick, due)

    def tick(self, due: float) -> None:
        self.ticking = False
        if self.frozen_running is not None or not self.jobs:
            return
        now = self.loop.time()
        for job, uncounted in list(self.jobs.items()):
            if now < job.prefilled_at:
                continue
            if uncounted:
                self.prompt_tokens += uncounted
                self.jobs[job] = 0
            self.generation_tokens += job.step()
            if not job.sequences:
                self.observe(now - job.arrived)
                self.remove(job)
        self.schedule(due)

    def observe(self, latency: float) -> None:
        self.latency_sum += latency
        for bound in LATENCY_BOUNDS:
            self.latency_buckets[bound] += latency <= bound

    def metrics(self, model_name: str) -> str:
        labels = f'engine="0",model_name="{model_name}"'
        text = ""
        for name, kind, about, value in [
            ("num_requests_running", "gauge", "Sequences in the batch.", self.running()),
            ("num_requests_waiting", "gauge", "Sequences in the queue.", 0),
            ("prompt_tokens_total", "counter", "Tokens prefilled.", self.prompt_tokens),
            ("generation_tokens_total", "counter", "Tokens generated.", self.generation_tokens),
        ]:
            text += f"# HELP vllm:{name} {about}\n# TYPE vllm:{name} {kind}\nvllm:{name}{{{labels}}} {value:.1f}\n"
        name = "vllm:e2e_request_latency_seconds"
        text += f"# HELP {name} Time from a request to its end.\n# TYPE {name} histogram\n"
        for bound, count in self.latency_buckets.items():
            limit = str(bound).replace("inf", "+Inf")
            text += f'{name}_bucket{{engine="0",le="{limit}",model_name="{model_name}"}} {count:.1f}\n'
        total = self.latency_buckets[LATENCY_BOUNDS[-1]]
        return f"{text}{name}_count{{{labels}}} {total:.1f}\n{name}_sum{{{labels}}} {self.latency_sum}\n"
