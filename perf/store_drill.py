"""Kills every gateway and server pod at once, and checks that each background response finishes with nobody asking.

It installs the chart on the cluster that KUBECONFIG names, in a namespace of its own. It must run on the cluster's only
node, with helm, kubectl, ctr and redis-server. It exits with 1 if a response is lost, repeated or corrupt.
"""

import argparse
import asyncio
import json
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

# Users run this file by its path, which leaves `support` out of reach.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from drills.rollouts import GATEWAY, ROOT, SIM, Drill, output, release
from soak.responses_check import Verdicts, check, essence
from soak.responses_client import Client
from support import CheckFailed, Json, address, metric, require, serving, wait_until
from support.redis import running_redis

TOKENS = 200
VALUES = SIM | GATEWAY | {"simStep": "100ms", "store": {"url": {"name": "drill"}}}
VALUES["secrets"] = {"apiKey": {"name": "drill"}}
SIGKILLED = 137


def pods(namespace: str) -> list[Json]:
    return list(json.loads(output("kubectl", "get", "pods", f"--namespace={namespace}", "--output=json"))["items"])


def addresses(namespace: str, *components: str) -> list[str]:
    chosen = [it for it in pods(namespace) if it["metadata"]["labels"]["app.kubernetes.io/component"] in components]
    return [address(it["status"]["podIP"], 8000) for it in chosen]


def total(replicas: list[str], name: str) -> int:
    return round(sum(metric(replica, name) for replica in replicas))


def kill_all(namespace: str) -> None:
    """Even a forced `kubectl delete` begins with SIGTERM, which would let each pod hand its responses over."""
    ids = [pod["status"]["containerStatuses"][0]["containerID"].partition("//")[2] for pod in pods(namespace)]
    kills = [subprocess.Popen(["ctr", "--namespace=k8s.io", "tasks", "kill", "--all", "--signal=9", it]) for it in ids]
    require({kill.wait() for kill in kills} == {0}, "ctr could not kill every container")


def wait_for_restarts(namespace: str) -> None:
    def statuses() -> list[Json]:
        time.sleep(0.2)
        return [pod["status"]["containerStatuses"][0] for pod in pods(namespace)]

    wait_until(lambda: all(it["restartCount"] and it["ready"] for it in statuses()), "every pod to be back")
    exits = [it["lastState"]["terminated"]["exitCode"] for it in statuses()]
    require(set(exits) == {SIGKILLED}, f"the pods exited with {exits}, and not all by SIGKILL")


async def create(address: str, key: str, bodies: list[Json]) -> list[Json]:
    return await asyncio.gather(*(Client(lambda: address, key).ask("POST", "/v1/responses", it) for it in bodies))


async def judge(address: str, key: str, started: list[Json], undisturbed: list[Json]) -> Verdicts:
    verdicts, client = Verdicts(), Client(lambda: address, key)
    # All at once and only once, so that none can finish because it was asked for.
    asked = (client.ask("GET", f"/v1/responses/{it['id']}") for it in started)
    for found, calm in zip(await asyncio.gather(*asked, return_exceptions=True), undisturbed, strict=True):
        with verdicts.judging("a response"):
            if isinstance(found, BaseException):
                raise found
            await check(client, found, None, essence(calm))
    return verdicts


def drill(binaries: Path, image: str, count: int) -> Json:
    key, bodies = secrets.token_hex(), [{"input": f"Story {n}", "seed": n} for n in range(count)]
    bodies = [body | {"max_output_tokens": TOKENS} for body in bodies]
    with serving(programs=binaries) as reference:
        undisturbed = asyncio.run(create(reference.api, key, bodies))
    with ExitStack() as stack:
        node = output(
            "kubectl", "get", "nodes", '-o=jsonpath={.items[0].status.addresses[?(@.type=="InternalIP")].address}'
        )
        store = stack.enter_context(running_redis(host=node, locked=True))
        namespace = stack.enter_context(release(Drill(VALUES, []), image, [], {"url": store.url, "api-key": key}))
        service = output("kubectl", "get", "service/lastword-gateway", "-n", namespace, "-o=jsonpath={.spec.clusterIP}")
        service = address(service, 8000)
        servers, replicas = addresses(namespace, "server"), addresses(namespace, "server", "gateway")
        # The Service can route a moment after the install has returned, and this call waits for that.
        asyncio.run(Client(lambda: service, key, silence=1).ask("GET", "/v1/models"))

        started = asyncio.run(create(service, key, [body | {"background": True} for body in bodies]))
        wait_until(lambda: total(servers, "vllm:generation_tokens_total") > count * TOKENS / 4, "a quarter of each")
        report = {"responses": count, "pods_killed": len(replicas)}
        report["held_at_the_kill"] = total(replicas, "lastword_responses_held")
        report["tokens_before_the_kill"] = total(servers, "vllm:generation_tokens_total")
        require(report["held_at_the_kill"] == count, f"not every response was under way: {report}")
        kill_all(namespace)
        killed = time.monotonic()
        wait_for_restarts(namespace)
        times = {"seconds_until_pods_ready": time.monotonic() - killed}

        # Only metrics are read here. Every count began again at 0.
        def have_finished() -> bool:
            time.sleep(0.2)
            if total(replicas, "lastword_responses_taken_over_total") < count:
                return False
            times.setdefault("seconds_until_taken_over", time.monotonic() - killed)
            return total(replicas, "lastword_responses_held") == 0

        # If they never do, the verdicts say how many did not.
        with suppress(CheckFailed):
            wait_until(have_finished, "every response to be taken over and to finish")
            times["seconds_until_finished"] = time.monotonic() - killed
        report["taken_over"] = total(replicas, "lastword_responses_taken_over_total")
        report["tokens_after_the_kill"] = total(servers, "vllm:generation_tokens_total")
        verdicts = asyncio.run(judge(service, key, started, undisturbed))
    return (
        report | {name: round(it, 1) for name, it in times.items()} | {**verdicts.counts, "failures": verdicts.examples}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, metavar="REPOSITORY:TAG")
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release", help="for the undisturbed server")
    parser.add_argument("--responses", type=int, default=500)
    args = parser.parse_args()
    report = drill(args.bin.resolve(), args.image, args.responses)
    for name, value in report.items():
        print(f"{name}: {value}")
    return 0 if report["whole"] == args.responses else 1


if __name__ == "__main__":
    sys.exit(main())
