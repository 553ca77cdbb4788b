"""Keeps conversations going by `previous_response_id`, while `helm upgrade` replaces every gateway and server.

The chart has its defaults, but for `gateway.enabled` and `sim`. It runs on the cluster that KUBECONFIG names, in a
namespace of its own, and exits with 1 if a conversation does not go on.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter

from drills.rollouts import GATEWAY, ROOT, Drill, output, release, url_of
from soak.responses_client import Client, Lost
from support import require, wait_until

VALUES = GATEWAY | {"mode": "sim"}


def pods(namespace: str) -> set[str]:
    """All but the store's."""
    selector = "--selector=app.kubernetes.io/component in (gateway, server)"
    return set(output("kubectl", "get", "pods", f"--namespace={namespace}", selector, "--output=name").split())


def roll(namespace: str) -> None:
    old, flags = pods(namespace), [f"--namespace={namespace}", "--reuse-values", "--wait", "--timeout=10m"]
    output("helm", "upgrade", "lastword", str(ROOT / "helm"), *flags, "--set-string=podAnnotations.rollout=2")

    def are_gone() -> bool:
        time.sleep(1)
        return not old & pods(namespace)

    wait_until(are_gone, "the old pods to go", 600)


async def converse(service: str, rolling: asyncio.Future[None], counts: Counter[str]) -> None:
    client, previous, is_last = Client(lambda: service, "unused"), None, False
    try:
        while not is_last:
            await asyncio.sleep(random.uniform(0, 4))
            is_last = rolling.done()
            body = {"input": "Go on.", "max_output_tokens": 10, "previous_response_id": previous and previous["id"]}
            response = (await client.stream(body))[-1]["response"]
            before = previous["usage"]["total_tokens"] if previous else 0
            if response["status"] != "incomplete" or response["usage"]["input_tokens"] <= before:
                raise Lost(f"a turn failed, or lacks the turns before it: {response}")
            previous = response
            counts["turns"] += 1
        counts["went_on"] += 1
    except Lost as loss:
        print(loss, file=sys.stderr)
    counts["calls_repeated"] += client.resends.total() + client.reconnects.total()


async def drill(service: str, namespace: str, conversations: int) -> Counter[str]:
    async def roll_soon() -> None:
        await asyncio.sleep(5)
        await asyncio.to_thread(roll, namespace)

    # The Service can route a moment after the install has returned, and Valkey's too. This call waits for both.
    await Client(lambda: service, "unused", silence=3).ask(
        "POST", "/v1/responses", {"input": "a", "max_output_tokens": 1}
    )
    counts, rolling = Counter({"conversations": conversations}), asyncio.create_task(roll_soon())
    await asyncio.gather(rolling, *(converse(service, rolling, counts) for _ in range(conversations)))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, metavar="REPOSITORY:TAG")
    parser.add_argument("--conversations", type=int, default=200)
    args = parser.parse_args()
    with release(Drill(VALUES, []), args.image, []) as namespace:
        counts = asyncio.run(drill(url_of("lastword-gateway", namespace), namespace, args.conversations))
    print(json.dumps(counts))
    require(counts["went_on"] == args.conversations, "not every conversation went on")


if __name__ == "__main__":
    main()
