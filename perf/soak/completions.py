"""Sends mixed requests through a gateway while its pods suffer one fault after another.

Each answer is compared with its undisturbed one. Fake engines never repeat themselves, so there each token must follow
from the text before it. The run fails if any answer is lost, cut or corrupt. With --responses it
sends stored responses through three gateways that share a Redis, and strikes gateways and connections too.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

from soak.fleets import FLEETS, POOLS, draw_fake_case, fake_pods, judge
from soak.pods import Pod, draw_fault, own_pod, scaled
from soak.responses import soak_responses
from support import Json, Server, fronting, memory
from support.faults import ENDINGS, OwnPod
from support.redis_groups import GROUPS
from support.routers import QUICK, ROUTERS, routing

SIM = ["--model=sim", "--devices=sim:1ms,sim:1ms", "--stall-timeout=1s"]
REAL = ["--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--devices=cpu,cpu", "--threads=1", "--dtype=float32"]
REAL += ["--max-model-len=1024", "--kv-cache-tokens=8192"]
DEFAULT_REQUESTS = {"sim": 1_000_000, "real": 1000} | dict.fromkeys(FLEETS, 100_000)
DEFAULT_RESPONSES = 100_000
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 22]}, "ok": {"type": "boolean"}}, "required": ["n", "ok"]}
TOOL = {"type": "function", "function": {"name": "note", "parameters": SCHEMA | {"additionalProperties": False}}}


def draw_case(rng: random.Random, is_quick: bool) -> Json:
    prompt = rng.choice(["the last word", "a stone in the river", "Tell me of the old house.", "slow rain " * 30])
    body: Json = {"seed": rng.getrandbits(32), "max_tokens": rng.randint(1, 24), "stream": rng.random() < 0.7}
    is_chat = rng.random() < 0.5
    body |= {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
    options: list[Json] = [{"n": rng.randint(2, 3)}, {"stop": [" the last", "ver ", "ld st"]}, {"top_k": 5}]
    options += [{"frequency_penalty": 1.5, "presence_penalty": 0.5}, {"repetition_penalty": 1.3}]
    # A real model's prefill and decoding may differ in a log-probability's last digit.
    options += [{"logprobs": True}] if is_quick else []
    for option in options:
        body |= option if rng.random() < 0.15 else {}
    if (shape := rng.random()) < 0.08:
        body |= {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "max_tokens": 40}
    elif shape < 0.16 and is_chat:
        body |= {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    return {"path": "/v1/chat/completions" if is_chat else "/v1/completions", "body": body}


def pods_of(binaries: Path, model: str, pool: str | None = None) -> Iterator[Pod]:
    if model in FLEETS:
        yield from fake_pods(binaries, model, pool)
        return
    for _ in range(3 if model == "sim" else 2):
        yield own_pod(OwnPod, binaries, "serve", *(SIM if model == "sim" else REAL))


def trial_figures(gateway: Server, pods: list[Pod]) -> Json:
    """For a run with no faults, whose counters are whole. A prompt counts only if its engine tells its length."""
    ours = [gateway, *(pod.server for pod in pods if isinstance(pod, OwnPod))]
    work = sum(line.get(f"{kind}_tokens", 0) for line in gateway.logs("Request ended") for kind in ("input", "output"))
    return {
        "taken_out": sum(line["health"] == "Out" for it in ours for line in it.logs("Pod changed")),
        "trial_percent": round(100 * sum(it.metric("lastword_trial_tokens_total") for it in ours) / work, 3),
    }


def soak(
    binaries: Path, model: str, requests: int, fault_every: float, seed: int, router: str = "", wraps: bool = False
) -> Json:
    rng, is_quick = random.Random(seed), model != "real"
    faults, sizes = Counter[str](), list[tuple[float, float]]()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        count = min(requests, 5000 if is_quick else 200)
        cases = [draw_fake_case(rng, model) if model in FLEETS else draw_case(rng, is_quick) for _ in range(count)]
        (folder / "cases").write_text("\n".join(map(json.dumps, cases)))
        pods = list(pods_of(binaries, model, ("wrap" if wraps else "bare") if router else None))
        for pod in pods:
            stack.enter_context(pod)
        timeouts = ["--silence-timeout=1s", *(["--token-timeout=1s"] if model in FLEETS else [])]
        addresses = [pod.api for pod in pods]
        if router:
            addresses = [stack.enter_context(routing(router, addresses, *QUICK[router])).api]
        gateway = stack.enter_context(fronting(addresses, *timeouts, programs=binaries))

        line = [str(binaries / "lastword-perf"), "compare", f"--url={gateway.url}", f"--cases={folder}/cases"]
        line += [f"--json={folder}/report", f"--requests={requests}", f"--streams={128 if is_quick else 16}"]
        reference = None if model in FLEETS else next(pods_of(binaries, model))
        with reference or ExitStack():
            line += [f"--reference={reference.api}" if reference else f"--answers={folder}/answers"]
            load = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
            stack.callback(load.kill)
            assert load.stdout is not None
            if reference:
                print(load.stdout.readline(), end="", file=sys.stderr)

        pool = stack.enter_context(ThreadPoolExecutor(len(pods)))
        # The first pod's own process is spared, so that its memory can be followed through the whole run.
        spared = pods[0] if is_quick and isinstance(pods[0], OwnPod) else None
        while load.poll() is None:
            sizes.append(
                (memory(gateway.process.pid, "VmRSS"), memory(spared.server.process.pid, "VmRSS") if spared else 0)
            )
            if not fault_every:
                time.sleep(1)
                continue
            fault = draw_fault(rng)
            free = [pod for pod in pods if pod.is_free() and not (pod is spared and fault in ENDINGS)]
            # Now and then it strikes every pod at once.
            for pod in rng.sample(free, len(free) if rng.random() < 0.1 else min(1, len(free))):
                worker, lasts = rng.randrange(2), scaled(rng.uniform(0, fault_every), fault, pod)
                pod.fault = pool.submit(pod.suffer, fault, lasts, worker)
                faults[fault] += 1
            with suppress(subprocess.TimeoutExpired):
                load.wait(rng.uniform(0, 2 * fault_every))

        report: Json = json.loads((folder / "report").read_text())
        if model in FLEETS:
            report["corrupt"] = judge(cases, folder / "answers")
            report["whole"] -= report["corrupt"]
        rows = [row.split('"') for row in gateway.request("GET", "/metrics").text.splitlines()]
        trials = trial_figures(gateway, pods) if not faults else {}
        moves = {row[1]: int(row[2][1:]) for row in rows if row[0].startswith("lastword_moves_total")}
    tenths = [sizes[len(sizes) * at // 10 : len(sizes) * (at + 1) // 10 + 1] for at in range(10)]
    by_tenth = [[round(median(size[which] for size in tenth), 1) for tenth in tenths] for which in (0, 1)]
    return (
        report
        | trials
        | {
            "faults": dict(faults),
            "moves": moves,
            "gateway_mib": by_tenth[0],
            "pod_mib": by_tenth[1] if is_quick else None,
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--model", choices=DEFAULT_REQUESTS, default="sim", help="real is SmolLM2-135M on the CPU")
    parser.add_argument("--responses", action="store_true", help="soak the Responses API. It needs redis-server")
    parser.add_argument("--router", choices=ROUTERS, help=f"between the gateway and the pods, of {', '.join(POOLS)}")
    parser.add_argument("--wrap", action="store_true", help="with --router: the pods' engines run under wrap")
    parser.add_argument("--store", choices=GROUPS, help="with --responses: a Redis that fails over now and then")
    parser.add_argument("--store-delay", type=float, default=0, metavar="SECONDS", help="added to each round trip")
    parser.add_argument("--requests", type=int, help=f"default: {DEFAULT_REQUESTS}, or {DEFAULT_RESPONSES} responses")
    parser.add_argument("--fault-every", type=float, default=1, metavar="SECONDS", help="on average. 0 is never")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.responses and args.model not in ("sim", "fake-vllm"):
        parser.error("--responses runs only on sim and fake-vllm")
    if args.router and (args.responses or args.model not in POOLS):
        parser.error(f"--router runs only on {', '.join(POOLS)}, and not with --responses")
    if args.responses:
        count, store = args.requests or DEFAULT_RESPONSES, (args.store or "", args.store_delay)
        report = soak_responses(args.bin.resolve(), count, args.fault_every, args.seed, args.model, *store)
    else:
        requests = args.requests or DEFAULT_REQUESTS[args.model]
        report = soak(args.bin.resolve(), args.model, requests, args.fault_every, args.seed, args.router, args.wrap)
    for name, value in report.items():
        print(f"{name}: {value}")
    return 0 if report["whole"] == report["requests"] and not report["lost"] and not report.get("taken_out") else 1


if __name__ == "__main__":
    sys.exit(main())
