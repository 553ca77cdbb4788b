"""A schedule for a gateway in front of fake engines: stock, with the plug-in, and under `wrap`. No request may fail."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress

from chaos import own_pods
from chaos.requests import Seen, Step, draw_request
from support.engines import FAKE_VLLM, VLLM_FAULTS, Engine, fake_vllm
from support.harness import PATIENCE, Json, Server, descendants, is_running, wait_until
from support.server import spare_address

KINDS = ["stock", "plug-in", "wrapped", "wrapped twice"]
# The last two strike `wrap` itself, where there is one.
UPSETS = [*VLLM_FAULTS, "end the pod", "kill the pod"]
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
        self.kinds, self.stack = flags["pods"], stack
        self.flags = [f"--prefill={flags['prefill']}", f"--load-time={0 if program == 'lastword' else SLOW_LOAD}"]
        self.flags.append(f"--dialect={flags['dialect']}")
        self.addresses = [spare_address() for _ in self.kinds]
        self.servers: list[Server] = []
        self.pods = [self.start(at) for at in range(len(self.kinds))]
        backends = ",".join(f"{host}:{port}" for host, port in self.addresses)
        self.gateway = stack.enter_context(
            Server("gateway", backends=backends, silence_timeout="700ms", token_timeout="2s")
        )
        self.servers.append(self.gateway)

    def start(self, at: int) -> Server | Engine:
        (host, port), kind = self.addresses[at], self.kinds[at]
        flags = [*self.flags, f"--plugin={'off' if kind == 'stock' else 'on'}"]
        if kind in ("stock", "plug-in"):
            engine = Engine([*FAKE_VLLM, *flags, f"--host={host}", f"--port={port}"], port, {})
            self.stack.callback(engine.process.wait)
            self.stack.callback(engine.process.kill)
            return engine
        named = {"devices": "cpu" if kind == "wrapped" else "cpu,cpu", "grace_period": 3, "stall_timeout": "2s"}
        self.servers.append(
            self.stack.enter_context(Server("wrap", engine=fake_vllm(*flags), host=host, port=port, **named))
        )
        return self.servers[-1]

    def upset_again(self, step: Step) -> None:
        """One fault at a time on each pod."""

    def upset(self, step: Step) -> None:
        pod = self.pods[step.worker]
        fault = VLLM_FAULTS.get(step.action, signal.SIGTERM if step.action == "end the pod" else signal.SIGKILL)
        if isinstance(pod, Engine):
            pod.process.send_signal(fault)
            time.sleep(1)
            pod.process.kill()
            pod.process.wait()
        elif step.action in VLLM_FAULTS:
            # One that is loading is spared, because `wrap` exits for good if its engines all fail to start.
            for worker in (it for it in pod.status()["workers"][:1] if it["state"] == "ready" and it["pid"]):
                with suppress(ProcessLookupError):
                    os.kill(worker["pid"], fault)
            return
        else:
            pod.wait_for_log("Listening")
            processes = descendants(pod.process.pid)
            pod.process.send_signal(fault)
            assert pod.process.wait(PATIENCE) in (0, -signal.SIGKILL), "a pod dropped a gateway's request"
            wait_until(lambda: not any(map(is_running, processes)), "no process of the engine to be left")
        self.pods[step.worker] = self.start(step.worker)

    def check(self, seen: list[Seen]) -> Counter[str]:
        assert {it.end for it in seen} <= {"whole", "hung up"}, [it for it in seen if it.end != "whole"]
        outcomes = self.gateway.wait_for_status(in_flight=0)["outcomes"]
        assert outcomes["failed"] == outcomes["dropped"] == 0, outcomes
        assert not any("panicked" in line for server in self.servers for line in server.lines), "something panicked"
        moves = int(self.gateway.metric("lastword_move_pause_seconds_count"))
        return Counter({"gateways before other engines": 1, "moves between other engines": moves})
