"""Kills and terminates a real vLLM behind real routers, each with a gateway in front, and judges every answer.

vLLM has noise in its logits. The scripted model reasons and calls tools in Qwen's format, through vLLM's own parsers.
"""

import argparse
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from engines import scripted_formats
from lastword_check import CASES, fault_in
from support import Engine, Json, Server, free_port, fronting, run, running, wrapping
from support.engines import PATIENT, SMOL, Answer, real, wait_for_trials
from support.routers import QUICK, ROUTERS, routing

RUNS = ["plug-in", "stock", "scripted-plug-in", "scripted-wrap", "scripted-stock"]
FRONTS = [*ROUTERS, "envoy /v1"]
# Its tokens hold parts of characters, whose text is the hardest to get through smg.
SPLIT = {"role": "user", "content": "🐈 灯台守"}
SCRIPTED = [scripted_formats.CASES[it] for it in ("reasoning and prose", "prose and calls")]
SCRIPTED = [it | {"messages": [*it["messages"], SPLIT]} for it in SCRIPTED]
UNSCRIPTED = [CASES[it] | SMOL | {"seed": None, "max_tokens": 80} for it in ("plain text", "tool call")]
# So that it outlasts the wait for the others to begin.
UNSCRIPTED[0] |= {"max_tokens": 160, "ignore_eos": True}

Pod = Engine | Server
Judge = Callable[[Json, Json], str | None]


def launcher(name: str, folder: Path) -> Callable[[int], AbstractContextManager[Pod]]:
    if not name.startswith("scripted"):
        command, env = real("vllm", "--tool-call-parser=hermes", "--enable-auto-tool-choice"), {}
    else:
        command, env = scripted_formats.server("qwen3", folder / "model")
    env["JITTER"] = "0.3"
    if name.endswith("wrap"):
        return lambda port: wrapping(command, env=env, port=port, grace_period="3s", **PATIENT)
    if name.endswith("plug-in"):
        run("lastword", "vllm-plugin", str(folder / "plugin"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder / "plugin"), env.get("PYTHONPATH")]))
    return partial(running, command, env=env)


def gateway_before(router: str, addresses: list[str], stack: ExitStack) -> Server:
    name, _, prefix = router.partition(" ")
    pool = stack.enter_context(routing(name, addresses, *QUICK[name], prefix=prefix or "/"))
    gateway = stack.enter_context(fronting([pool.api], token_timeout="30s"))
    wait_for_trials(gateway)
    return gateway


def as_passed_on(body: Json, router: str) -> Json:
    """vllm-router drops `strict` from tools, so with no gateway either, a call need not fit its schema."""
    if router != "vllm-router" or "tools" not in body:
        return body
    return body | {"tools": [it | {"function": it["function"] | {"strict": False}} for it in body["tools"]]}


def verdicts(gateway: Server, router: str, answers: list[Answer], judge: Judge) -> Counter[str]:
    ends = [(as_passed_on(it.body, router), it.joined()) for it in answers]
    counts = Counter(end["error"]["code"] if "error" in end else judge(body, end) or "whole" for body, end in ends)
    if counts.keys() != {"whole"}:
        print(gateway.log.tail(8000), file=sys.stderr)
    return counts


def drill(name: str) -> Iterator[tuple[str, str, Counter[str]]]:
    bodies, judge = (SCRIPTED, scripted_formats.fault_of) if name.startswith("scripted") else (UNSCRIPTED, fault_in)
    with ExitStack() as stack, ThreadPoolExecutor(32) as pool:
        launch = launcher(name, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        # The last of three is the one that is left for the second fault.
        pods = list(pool.map(lambda port: stack.enter_context(launch(port)), [free_port() for _ in range(3)]))
        addresses = [it.api for it in pods]
        gateways = list(pool.map(lambda router: gateway_before(router, addresses, stack), FRONTS))
        for victim, fault in zip(pods, (signal.SIGKILL, signal.SIGTERM), strict=False):
            before = [it.metric("lastword_move_pause_seconds_count") for it in gateways]
            # Three of each in a row, so that a router that goes in turns gives one to each pod.
            sent = [[pool.submit(Answer, it, body, 4) for body in bodies for _ in range(3)] for it in gateways]
            begun = [[it.result() for it in own] for own in sent]
            victim.process.send_signal(fault)
            results = pool.map(partial(verdicts, judge=judge), gateways, FRONTS, begun)
            for router, gateway, counts, had in zip(FRONTS, gateways, results, before, strict=True):
                counts["moved"] = int(gateway.metric("lastword_move_pause_seconds_count") - had)
                yield router, fault.name, counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    is_clean = True
    for name in parser.parse_args().runs:
        for router, fault, counts in drill(name):
            print(f"| {name} | {router} | {fault} | {dict(counts)} |", flush=True)
            # A fault that disturbed nothing would pass too.
            is_clean &= counts.keys() == {"whole", "moved"} and counts["moved"] > 0
    return 0 if is_clean else 1


if __name__ == "__main__":
    sys.exit(main())
