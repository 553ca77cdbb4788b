"""Kills a pod of a real engine and then rolls them all, under a mix of every kind of answer, and judges each answer.

It installs the chart, with `wrap` and the gateway, on the cluster that KUBECONFIG names, in a namespace of its own. It
must run on the cluster's only node, with helm, kubectl and ctr. It exits with 1 if an answer is lost or wrong.
"""

import argparse
import itertools
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from drills.rollouts import A_REAL_VLLM, VLLM, Drill, output, release, url_of
from lastword_check import CASES, NEED_A_SPECIAL_SERVER, chunks_of, fault_in, gather, stream
from store_drill import addresses, pods
from support import Json, metric, wait_until

CLIENTS = 8
# So that most of the time goes to answers that have begun.
LEAD_SECONDS = 10


def keep_asking(url: str, bodies: "itertools.cycle[tuple[str, Json]]", done: threading.Event) -> Counter[str]:
    verdicts = Counter[str]()
    while not done.is_set():
        name, body = next(bodies)
        answer = gather(chunks_of(stream(url, body)))
        fault = str(answer["error"]) if "error" in answer else fault_in(body, answer)
        verdicts["lost" if "error" in answer else "wrong" if fault else "whole"] += 1
        if fault:
            print(f"{name}: {fault}: {answer}", file=sys.stderr)
    return verdicts


def servers(namespace: str) -> list[Json]:
    found = [it for it in pods(namespace) if it["metadata"]["labels"]["app.kubernetes.io/component"] == "server"]
    return [it["status"]["containerStatuses"][0] for it in found]


def kill_one(namespace: str) -> None:
    container = servers(namespace)[0]["containerID"].partition("//")[2]
    subprocess.run(["ctr", "--namespace=k8s.io", "tasks", "kill", "--all", "--signal=9", container], check=True)

    def is_back() -> bool:
        time.sleep(1)
        return all(it["ready"] for it in servers(namespace)) and any(it["restartCount"] for it in servers(namespace))

    wait_until(is_back, "the pod to be back")


def roll(namespace: str) -> None:
    output("kubectl", "rollout", "restart", f"--namespace={namespace}", "deployment/lastword")
    output("kubectl", "rollout", "status", f"--namespace={namespace}", "deployment/lastword", "--timeout=15m")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, metavar="REPOSITORY:TAG")
    parser.add_argument("--values", type=Path, action="append", required=True, help=A_REAL_VLLM)
    parser.add_argument("--model", required=True, help="the served name")
    args, done = parser.parse_args(), threading.Event()
    kinds = {name: body | {"model": args.model} for name, body in CASES.items() if name not in NEED_A_SPECIAL_SERVER}
    bodies = itertools.cycle(kinds.items())
    with release(Drill(VLLM | {"replicaCount": 2}, []), args.image, args.values) as namespace:
        url = url_of("lastword-gateway", namespace)
        time.sleep(LEAD_SECONDS)
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(keep_asking, url, bodies, done) for _ in range(CLIENTS)]
            try:
                for disturb in (kill_one, roll):
                    time.sleep(LEAD_SECONDS)
                    disturb(namespace)
                    moves = sum(
                        metric(it, "lastword_move_pause_seconds_count") for it in addresses(namespace, "gateway")
                    )
                    print(f"After {disturb.__name__}, {moves:.0f} begun answers have moved", flush=True)
                time.sleep(LEAD_SECONDS)
            finally:
                done.set()
        verdicts = sum((client.result() for client in clients), Counter[str]())
    print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("whole", "lost", "wrong")))
    return int(set(verdicts) != {"whole"})


if __name__ == "__main__":
    sys.exit(main())
