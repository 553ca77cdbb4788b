"""The long runs on real engines, which `engines.real` describes: answers cut at many tokens, and drills with signals.

Each prints a table for the docs, and fails if lastword has not kept its promise.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPException
from pathlib import Path

import torch
from safetensors.torch import save_file

from engines import scripted_formats
from lastword_check import CASES, NEED_A_SPECIAL_SERVER, UncutRunFailed, chat, cut_everywhere, fault_in
from support import Json, Server, calls, running, wait_until, wrapping
from support.engines import Answer, real, vllm_core, wait_for_trials

USUAL = [name for name in CASES if name not in NEED_A_SPECIAL_SERVER]
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
SGLANG_TOOLS = ["--tool-call-parser=qwen"]
IMAGES = ["--limit-mm-per-prompt.image=1", '--mm-processor-kwargs={"size":{"longest_edge":512}}']
# Each is stock unless its name says otherwise.
RUNS = ["stock", "plug-in", "rust-front-end", "image", "image-plug-in", "lora", "sglang", "sglang-reasoning"]
RUNS += ["sglang-plug-in", "llama-server", *scripted_formats.PARSERS]
FAULTS = [(name, part) for part in ("server", "engine core") for name in ("SIGTERM", "SIGKILL")]
STREAMS = [chat("Tell me a story.", model="smol", max_tokens=48, seed=seed, ignore_eos=True) for seed in range(8)]


def random_adapter(folder: Path) -> list[str]:
    """vLLM's flags for a LoRA of SmolLM2-135M, served as `tuned`."""
    torch.manual_seed(0)
    names = [f"base_model.model.model.layers.{layer}.self_attn.q_proj" for layer in range(30)]
    shapes = {"lora_A": (8, 576), "lora_B": (576, 8)}
    weights = {f"{name}.{part}.weight": torch.randn(shape) / 10 for name in names for part, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return ["--enable-lora", "--max-lora-rank=8", f"--lora-modules=tuned={folder}"]


def set_up(run: str, folder: Path) -> tuple[list[str], dict[str, str], dict[str, Json]]:
    """A run's command, its environment and its requests."""
    usual = {name: CASES[name] | {"model": "smol"} for name in USUAL}
    if run in scripted_formats.PARSERS:
        return *scripted_formats.server(run, folder), scripted_formats.CASES
    if run.startswith("image"):
        body = CASES["image"] | {"model": "smol"}
        return real("vllm", *IMAGES), {"MODEL": "HuggingFaceTB/SmolVLM-256M-Instruct"}, {"image": body}
    if run == "lora":
        return real("vllm", *random_adapter(folder)), {}, {"LoRA": CASES["plain text"] | {"model": "tuned"}}
    if run == "sglang-reasoning":
        # With this parser, all that SmolLM2 writes is reasoning.
        return real("sglang", "--reasoning-parser=qwen3"), {}, {name: usual[name] for name in ("plain text", "n=3")}
    if run.startswith("sglang"):
        return real("sglang", *SGLANG_TOOLS), {}, usual
    if run == "llama-server":
        return real("llama"), {}, usual
    env = {"VLLM_USE_RUST_FRONTEND": "1"} if run == "rust-front-end" else {}
    return real("vllm", *TOOLS), env, usual | {"regex": CASES["regex"] | {"model": "smol"}}


def cuts(run: str, most: int, jitter: float) -> Iterator[tuple[str, Counter[str]]]:
    with tempfile.TemporaryDirectory() as folder:
        command, env, bodies = set_up(run, Path(folder))
        env |= {"JITTER": str(jitter)} if jitter else {}
        oracle = scripted_formats.fault_of if run in scripted_formats.PARSERS else fault_in
        with wrapping(command, env=env, stall_timeout="5m", no_plugin="plug-in" not in run or None) as server:
            (pod,) = wait_for_trials(server)
            yield f"{pod['promise']}: {', '.join(pod['passed'])}", Counter()
            for name, body in bodies.items():
                try:
                    yield name, Counter(cut_everywhere(server.api, server.api, body, most, oracle=oracle))
                except UncutRunFailed as failure:
                    yield f"{name}, which fails with no cut too: {failure}", Counter()


def ending(answer: Answer, expected: Json) -> str:
    try:
        got = answer.finish()
    except (OSError, HTTPException, ValueError, AssertionError):
        return "cut"
    if "error" in got:
        return "cut"
    return "whole" if got == expected else "cut and looks whole"


def drill(fault: str, part: str, pool: ThreadPoolExecutor, wrapped: Server, spare_api: str) -> list[Counter[str]]:
    """How the streams ended on bare vLLM, through a gateway in front of it, and under `wrap`."""

    def begin(server: object) -> list[Answer]:
        return list(pool.map(Answer, [server] * len(STREAMS), STREAMS))

    def strike(server_pid: int) -> None:
        os.kill(server_pid if part == "server" else vllm_core(server_pid), getattr(signal, fault))

    expected = list(pool.map(Answer.finish, begin(wrapped)))
    with (
        running(real("vllm")) as victim,
        Server("gateway", backends=f"{victim.api},{spare_api}", no_affinity=True) as gateway,
    ):
        gateway.wait_for_metric("lastword_gateway_pods_ready", 2)
        # Twice as many, since they are spread over two servers.
        through, bare = pool.map(
            lambda servers: [it for one in servers for it in begin(one)], [[gateway] * 2, [victim]]
        )
        strike(victim.process.pid)
        results = [Counter(pool.map(ending, answers, expected * 2)) for answers in (bare, through)]
        results[1]["moved"] = int(gateway.metric("lastword_move_pause_seconds_count"))
    answers = begin(wrapped)
    strike(wrapped.status()["workers"][0]["pid"])
    return [*results, Counter(pool.map(ending, answers, expected))]


def drills() -> Iterator[tuple[str, list[Counter[str]]]]:
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(32))
        wrapped, spare = (stack.enter_context(it) for it in (wrapping(real("vllm")), running(real("vllm"))))
        for count, (fault, part) in enumerate(FAULTS, 1):
            yield f"{fault} to the {part}", drill(fault, part, pool, wrapped, spare.api)
            wait_until(lambda: wrapped.metric("lastword_worker_restarts_total") == count, "one restart")  # noqa: B023


def cell(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=[*RUNS, "drills"])
    parser.add_argument("--jitter", type=float, default=0.3, help="noise for the logits of vLLM and SGLang")
    parser.add_argument("--cuts", type=int, default=8, help="the most for each case")
    args, passed = parser.parse_args(), True
    # A real engine can take minutes over an answer on a crowded CPU.
    calls.PATIENCE = 600
    for run in args.runs:
        if run == "drills":
            print("| Fault | Bare vLLM | Through the gateway | Under wrap |")
            for name, results in drills():
                print(f"| {name} | {' | '.join(map(cell, results))} |", flush=True)
                passed &= set(results[1] + results[2]) <= {"whole", "moved"}
            continue
        for name, counts in cuts(run, args.cuts, args.jitter):
            print(f"| {run} | {name} | {cell(counts)} |", flush=True)
            of_plugin = {"equal", "different"} if args.jitter else {"equal"}
            passed &= set(counts) <= (of_plugin if "plug-in" in run else {"equal", "different", "error"})
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
