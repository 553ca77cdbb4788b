"""A schedule for a gateway in front of fake engines: stock, with the plug-in, and under `wrap`. No request may fail."""

import random
import signal
from collections import Counter
from contextlib import ExitStack
from functools import partial

from chaos import own_pods
from chaos.requests import Seen, Step, draw_request
from support import Engine, Json, Server, descendants, fake_vllm, wait_gone
from support.faults import ENDINGS, VLLM_FAULTS, BareEngine, OwnPod

KINDS = ["stock", "plug-in", "wrapped", "wrapped twice"]
# The last two strike `wrap` itself, where there is one.
UPSETS = [*VLLM_FAULTS, "terminate", "kill"]
SLOW_LOAD = 2


def draw(seed: int) -> tuple[Json, list[Step]]:
    """A step's worker is the number of its pod."""
    rng = random.Random(seed)
    pods = rng.choices(KINDS, k=rng.choice([1, 2, 2, 3]))
    steps = [
        Step(rng.randint(50, 1200) / 1000, rng.choice(UPSETS), rng.randrange(len(pods)))
        for _ in range(rng.randint(2, 5))
    ]
    steps += [draw_request(rng, round(rng.random() ** 2, 3), rng.random() < 0.05) for _ in range(rng.randint(3, 9))]
    return {"pods": pods, "prefill": rng.choice([0, 2]), "dialect": rng.choice(["vllm", "vllm", "sglang"])}, sorted(
        steps, key=lambda step: step.at
    )


class Trial(own_pods.Trial):
    def __init__(self, flags: Json, program: str, stack: ExitStack) -> None:
        self.flags = [f"--prefill={flags['prefill']}", f"--load-time={0 if program == 'lastword' else SLOW_LOAD}"]
        self.flags.append(f"--dialect={flags['dialect']}")
        self.servers: list[Server] = []
        self.pods = [stack.enter_context(self.pod(kind)) for kind in flags["pods"]]
        backends = ",".join(pod.api for pod in self.pods)
        self.gateway = stack.enter_context(
            self.launch("gateway", backends=backends, silence_timeout="700ms", token_timeout="2s")
        )

    def pod(self, kind: str) -> OwnPod | BareEngine:
        flags = [*self.flags, f"--plugin={'off' if kind == 'stock' else 'on'}"]
        if kind in ("stock", "plug-in"):
            return BareEngine(lambda host, port: Engine(fake_vllm(*flags, f"--host={host}"), port, host=host))
        named = {"devices": "cpu" if kind == "wrapped" else "cpu,cpu", "grace_period": 3, "stall_timeout": "2s"}
        return OwnPod(partial(self.launch, "wrap", engine=fake_vllm(*flags), **named))

    def upset_again(self, step: Step) -> None:
        """One fault at a time on each pod."""

    def upset(self, step: Step) -> None:
        pod = self.pods[step.worker]
        if isinstance(pod, BareEngine) or step.action not in ENDINGS:
            pod.suffer(step.action, lasts=1)
            return
        struck = pod.server
        struck.wait_for_log("Listening")
        processes = descendants(struck.process.pid)
        pod.suffer(step.action, lasts=0)
        assert struck.process.returncode in (0, -signal.SIGKILL), "a pod dropped a gateway's request"
        wait_gone(processes)

    def check(self, seen: list[Seen]) -> Counter[str]:
        assert {it.end for it in seen} <= {"whole", "hung up"}, [it for it in seen if it.end != "whole"]
        outcomes = self.gateway.wait_for_status(in_flight=0)["outcomes"]
        assert outcomes["failed"] == outcomes["dropped"] == 0, outcomes
        assert not any("panicked" in line for server in self.servers for line in server.lines), "something panicked"
        moves = int(self.gateway.metric("lastword_move_pause_seconds_count"))
        return Counter({"gateways before other engines": 1, "moves between other engines": moves})
