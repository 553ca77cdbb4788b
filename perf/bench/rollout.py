"""Counts the cold prefills that a rollout of three `sim` pods costs each conversation, through two gateways."""

import argparse
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from bench.figures import Figures
from support import Call, Server, require, serving, started
from support.fakes.cluster import endpoint_slice, running_cluster

PODS, CONVERSATIONS, PROMPT = 3, 24, 4000
# Each conversation takes several turns in every stage of the rollout.
STAGE_SECONDS = 3
TARGET = 1.2


def converse(number: int, gateways: list[Server], done: threading.Event) -> None:
    draws = random.Random(number)
    prompt = draws.choices(range(50, 250), k=PROMPT)
    while not done.wait(draws.uniform(0, 0.4)):
        prompt += draws.choices(range(50, 250), k=20)
        body = {"prompt": prompt, "max_tokens": 30, "ignore_eos": True, "stream": True, "prompt_cache_key": str(number)}
        with closing(Call(draws.choice(gateways).api, "POST", "/v1/completions", body, {})) as call:
            require(list(call.events())[-1] == "[DONE]", "a turn was lost")


def cold_prefills(programs: Path, has_spare: bool, seed: int) -> float:
    """For each conversation, beyond its first. The pods' own logs count them, so a move's warm-up counts too."""
    pods, done = list[Server](), threading.Event()
    with ExitStack() as stack:
        cluster = stack.enter_context(running_cluster(Path(stack.enter_context(tempfile.TemporaryDirectory()))))

        def announce(pod: Server, **conditions: bool) -> None:
            port = int(pod.api.rpartition(":")[2])
            cluster.put(endpoint_slice(f"pod-{port}", {"http": port}, **conditions))

        def load() -> Server:
            pods.append(stack.enter_context(serving("sim", "sim:10ms", programs=programs)))
            announce(pods[-1], ready=False)
            return pods[-1]

        for _ in range(PODS):
            announce(load())
        flags = {"service": "ours/llm", "env": cluster.env, "programs": programs}
        gateways = [stack.enter_context(started("gateway", **flags)) for _ in range(2)]
        for gateway in gateways:
            gateway.wait_for_metric("lastword_gateway_pods_ready", PODS)
        pool = stack.enter_context(ThreadPoolExecutor(CONVERSATIONS))
        stack.callback(done.set)
        clients = [pool.submit(converse, seed * CONVERSATIONS + at, gateways, done) for at in range(CONVERSATIONS)]
        time.sleep(STAGE_SECONDS)
        # As in Kubernetes, the next pod is told to go at the moment that the last new one turns ready.
        for old in random.Random(seed).sample(pods, PODS):
            if not has_spare:
                announce(old, ready=False, terminating=True)
            new = load()
            time.sleep(STAGE_SECONDS)
            announce(new)
            announce(old, ready=False, terminating=True)
        time.sleep(STAGE_SECONDS)
        done.set()
        for client in clients:
            client.result()
    lines = [line for pod in pods for line in pod.logs("Request ended") if line.get("output_tokens")]
    return sum(line.get("cached_tokens", 0) < PROMPT / 2 for line in lines) / CONVERSATIONS - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--peer", type=Path, help="the same of another release, to measure beside it")
    parser.add_argument("--repeats", type=int, default=3)
    args, figures = parser.parse_args(), Figures()
    for seed in range(args.repeats):
        for rollout, has_spare in {"With a spare pod": True, "With no spare GPU": False}.items():
            for name, programs in {"lastword": args.bin, "The peer": args.peer}.items():
                if programs:
                    figures.add(rollout, name, cold_prefills(programs, has_spare, seed))
    print(f"{figures.table()}\n\nThe target is {TARGET} for each conversation.")
    return int(max(figures.runs["With a spare pod"]["lastword"]) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
