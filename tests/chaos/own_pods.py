"""A schedule for a gateway: its pods are killed, stopped, frozen and drained, and come back. No request may fail."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from chaos.requests import Seen, Step, ask, draw_request
from support import PATIENCE, Json, Server, wait_until
from support.faults import ENDINGS, OwnPod, kill_newest_worker

UPSETS = {"kill": 4, "terminate": 3, "freeze": 1, "kill worker": 4, "drain": 1, "drain worker": 1}
LASTS = {"freeze": 1.5, "drain": 0.5, "drain worker": 0.5}


def draw(seed: int) -> tuple[Json, list[Step]]:
    """How many pods there are and their flags, and what happens to them. A step's worker is the number of its pod."""
    rng = random.Random(seed)
    pods, workers = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2])
    flags = {"pods": pods, "devices": ",".join(["sim:10ms"] * workers), "max_num_seqs": rng.choice([3, 8, 32])}
    flags |= {"grace_period": 3, "max_num_batched_tokens": rng.choice([None, 16])}
    upsets = rng.choices(list(UPSETS), list(UPSETS.values()), k=rng.randint(2, 7))
    steps = [Step(rng.randint(50, 1200) / 1000, name, rng.randrange(pods)) for name in upsets]
    steps += [draw_request(rng, round(rng.random() ** 2, 3), rng.random() < 0.05) for _ in range(rng.randint(3, 9))]
    return flags, sorted(steps, key=lambda step: step.at)


class Trial:
    def __init__(self, flags: Json, program: str, stack: ExitStack) -> None:
        self.servers: list[Server] = []
        flags = flags | {"model": "sim", "program": program}
        self.pods = [stack.enter_context(OwnPod(partial(self.launch, **flags))) for _ in range(flags.pop("pods"))]
        backends = ",".join(pod.api for pod in self.pods)
        self.gateway = stack.enter_context(self.launch("gateway", backends=backends, silence_timeout="700ms"))

    def launch(self, command: str = "serve", **flags: object) -> Server:
        """Does not wait for it, so that a fault can strike while it loads."""
        server = Server(command, **flags)
        self.servers.append(server)
        return server

    def upset_again(self, step: Step) -> None:
        """Two faults at once."""
        if step.action == "kill worker":
            kill_newest_worker(self.pods[step.worker].server)

    def play(self, steps: list[Step], pool: ThreadPoolExecutor) -> list[Seen]:
        self.gateway.wait_ready()
        self.gateway.wait_for_metric("lastword_gateway_pods_ready", len(self.pods))
        start, clients, upsets = time.monotonic(), [], {}
        for step in steps:
            time.sleep(max(0, start + step.at - time.monotonic()))
            if step.action == "request":
                clients.append(pool.submit(ask, self.gateway.api, step))
            elif step.worker not in upsets or (upsets[step.worker].done() and not upsets[step.worker].result()):
                upsets[step.worker] = pool.submit(self.upset, step)
            else:
                self.upset_again(step)
        seen = [client.result(PATIENCE) for client in clients]
        for upset in upsets.values():
            upset.result(PATIENCE)
        return seen

    def upset(self, step: Step) -> None:
        pod = self.pods[step.worker]
        struck = pod.server
        if step.action == "kill worker":
            kill_newest_worker(struck)
        else:
            pod.suffer(step.action, LASTS.get(step.action, 0))
        if step.action in ENDINGS:
            assert struck.process.returncode in (0, -signal.SIGKILL), "a pod dropped a gateway's request"
            pod.server.wait_for_log("Listening")

    def check(self, seen: list[Seen]) -> Counter[str]:
        assert {it.end for it in seen} <= {"whole", "hung up"}, [it for it in seen if it.end != "whole"]
        outcomes = self.gateway.wait_for_status(in_flight=0)["outcomes"]
        assert outcomes["completed"] >= sum(it.end == "whole" for it in seen), outcomes
        assert outcomes["failed"] == outcomes["dropped"] == 0, outcomes
        wait_until(
            lambda: not any(pod.server.status()["in_flight"] for pod in self.pods), "the pods to be left with nothing"
        )
        moves = int(self.gateway.metric("lastword_moves_total"))
        self.gateway.process.terminate()
        assert self.gateway.wait_exit() == 0
        assert not any("panicked" in line for server in self.servers for line in server.lines), "something panicked"
        return Counter({"gateways": 1, "moves between pods": moves})
