"""The soak of stored responses: gateways share a real Redis, and they and their pods suffer one fault after another."""

import asyncio
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from soak.pods import draw_fault, own_pod, scaled
from soak.responses_load import KEY, Load
from support import Json, fake_vllm, metric, serving, wait_until
from support.fakes.distance import distant
from support.faults import ENDINGS, OwnPod
from support.redis import Redis, running_redis
from support.redis_groups import Group, running_group

LEASE = 2
SIM = ["--model=sim", "--devices=sim:20ms,sim:20ms", "--stall-timeout=1s"]
WRAP = ["--devices=cpu,cpu", "--stall-timeout=2s"]
# Dealt in a new order each round, so that a short run has every kind. Each is what one gateway and one pod suffer,
# where "any" is one of the other soak's faults.
ROUND = [("", "any")] * 4 + [("kill", ""), ("terminate", ""), ("freeze", ""), ("kill", "kill")] * 2
EVERYTHING = ("kill all", "kill all")


class Replica(OwnPod):
    """A gateway or a pod, whose counts outlive its restarts."""

    is_listed, earlier_takeovers = True, 0

    def takeovers(self) -> int:
        return self.earlier_takeovers + int(metric(self.api, "lastword_responses_taken_over_total"))

    def suffer(self, fault: str, lasts: float, worker: int = 0) -> None:
        if fault in ENDINGS:
            self.earlier_takeovers = self.takeovers()
        # A load balancer goes on sending it calls for a moment.
        unlisting = threading.Timer(0.05, setattr, (self, "is_listed", False))
        unlisting.start()
        super().suffer(fault, lasts, worker)
        unlisting.join()
        self.is_listed = True


def strike(gateways: list[Replica], pods: list[Replica], every: float, seed: int, end: threading.Event) -> Counter[str]:
    """Deals faults until the end, and returns once every replica is back."""
    rng, faults = random.Random(seed), Counter[str]()
    deck: list[tuple[str, str]] = []
    with ThreadPoolExecutor(len(gateways + pods)) as pool:
        while not end.wait(rng.uniform(0, 2 * every)):
            deck = deck or rng.sample([*ROUND, EVERYTHING], len(ROUND) + 1)
            card = deck.pop()
            needed = all if card == EVERYTHING else any
            while not all(needed(it.is_free() for it in group) for group in (gateways, pods)):
                time.sleep(0.01)
            names = []
            for fault, group, kind in zip(card, (gateways, pods), ("gateway", "pod"), strict=True):
                if not fault:
                    continue
                if fault == "any":
                    fault = draw_fault(rng)
                names.append(f"{kind}: {fault}")
                # A freeze takes twice `lasts`. A gateway's ends from just before its leases lapse to well after.
                lasts = rng.uniform(0.4, 1) * LEASE if (fault, kind) == ("freeze", "gateway") else rng.uniform(0, every)
                for it in group if card == EVERYTHING else [rng.choice([it for it in group if it.is_free()])]:
                    worker = rng.randrange(2)
                    it.fault = pool.submit(it.suffer, fault.removesuffix(" all"), scaled(lasts, fault, it), worker)
            faults[" and ".join(names)] += 1
    assert all(it.is_free() for it in gateways + pods)
    return faults


def wait_until_idle(replicas: list[Replica], store: Group | Redis) -> float:
    """Returns the longest time, in seconds, for which the store had unfinished responses and no gateway ran one."""
    servers, database = (store.primaries(), store.database) if isinstance(store, Group) else ([store], 0)
    last_busy, longest = time.monotonic(), 0.0

    def is_idle() -> bool:
        nonlocal last_busy, longest
        if any(metric(it.api, "lastword_responses_held") for it in replicas):
            last_busy = time.monotonic()
            return False
        is_waiting = any(it.command("-n", database, "keys", "lastword:*background") for it in servers)
        longest = max(longest, (time.monotonic() - last_busy) * is_waiting)
        return not is_waiting

    wait_until(is_idle, "every response to finish")
    return longest


def fail_over(store: Group, every: float, end: threading.Event) -> int:
    """Returns how often it has."""
    count = 0
    while not end.wait(every):
        store.replace(store.kill_a_primary())
        count += 1
    return count


def start_store(stack: ExitStack, group: str, delay: float) -> tuple[Group | Redis, str]:
    """With the URL to call it by."""
    if group:
        servers = stack.enter_context(running_group(group, delay))
        return servers, servers.url
    redis = stack.enter_context(running_redis(locked=True))
    port = stack.enter_context(distant(redis.port, delay)).port if delay else redis.port
    return redis, redis.url.replace(f":{redis.port}", f":{port}")


def soak_responses(
    binaries: Path, responses: int, fault_every: float, seed: int, model: str = "sim", group: str = "", delay: float = 0
) -> Json:
    """`group` is a kind of Redis that fails over. `delay` is added to each round trip to the store, in seconds."""
    with ExitStack() as stack:
        store, url = start_store(stack, group, delay)

        def start(command: str, *words: str, **flags: object) -> Replica:
            return stack.enter_context(own_pod(Replica, binaries, command, f"--api-key={KEY}", *words, **flags))

        def start_pod(plugin: str) -> Replica:
            engine = fake_vllm("--step=0.02", f"--plugin={plugin}")
            return start("serve", *SIM) if model == "sim" else start("wrap", *WRAP, engine=engine)

        pods = [start_pod(plugin) for plugin in ("on", "off", "off")]
        backends = f"--backends={','.join(pod.api for pod in pods)}"
        gateways = [start("gateway", backends, f"--store={url}", "--silence-timeout=1s") for _ in range(3)]

        load = Load(lambda: random.choice([it for it in gateways if it.is_listed] or gateways).api, seed)
        if model == "sim":
            with serving(programs=binaries) as reference:
                asyncio.run(load.draw_cases(reference.api, min(responses // 5 + 1, 5000)))
            print(f"Got the undisturbed answers to {len(load.cases)} conversations", file=sys.stderr)
        else:
            load.draw_cases_for_fakes(1000)

        began, end, pool = time.monotonic(), threading.Event(), stack.enter_context(ThreadPoolExecutor(2))
        striking = pool.submit(strike, gateways, pods, fault_every, seed, end)
        failing = pool.submit(fail_over, store, 10 * fault_every, end) if isinstance(store, Group) else None
        stack.callback(end.set)
        asyncio.run(load.send(responses, until=striking.done))
        end.set()
        faults, failovers = striking.result(), failing.result() if failing else 0
        unattended = wait_until_idle(gateways, store)
        asyncio.run(load.check_unasked())
        return load.report() | {
            "seconds": round(time.monotonic() - began),
            "faults": dict(sorted(faults.items())),
            "failovers": failovers,
            "seconds_unattended_at_the_end": round(unattended, 1),
            # A little low, since a count is read just before its process is ended.
            "takeovers": sum(map(Replica.takeovers, gateways)),
            "redis_peak_mib": round(store.peak_memory(), 1),
        }
