"""The long runs on real engines, which `engines.real` describes: answers cut at many tokens, and drills with signals.

Each prints a table for the docs, and fails if lastword has not kept its promise.
"""

import argparse
import io
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from http.client import HTTPException
from pathlib import Path

import torch
from safetensors.torch import save_file

import harness
from engine_cuts import CASES, NEED_A_SPECIAL_SERVER, chat, cut_everywhere
from engines import Answer, real, running, vllm_core, wrapping
from harness import Json, Server, wait_until

USUAL = [name for name in CASES if name not in NEED_A_SPECIAL_SERVER]
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
REASONING = ["--reasoning-parser=olmo3", '--structured-outputs-config={"enable_in_reasoning":true}']
IMAGES = ["--limit-mm-per-prompt.image=1", '--mm-processor-kwargs={"size":{"longest_edge":512}}']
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


def cuts(column: str, most: int) -> Iterator[tuple[str, Counter[str]]]:
    usual = {name: CASES[name] | {"model": "smol"} for name in CASES}
    with tempfile.TemporaryDirectory() as folder:
        with_lora = {name: usual[name] for name in USUAL} | {"LoRA": CASES["plain text"] | {"model": "tuned"}}
        runs = [
            (real("vllm", *TOOLS, *random_adapter(Path(folder))), {}, with_lora),
            (real("vllm", *REASONING), {}, {"reasoning": usual["reasoning"]}),
            (real("vllm", *IMAGES), {"MODEL": "HuggingFaceTB/SmolVLM-256M-Instruct"}, {"image": usual["image"]}),
        ]
        if column == "llama-server":
            runs = [(real("llama"), {}, {name: usual[name] for name in USUAL})]
        for command, env, bodies in runs:
            with wrapping(command, env=env, stall_timeout="5m", no_plugin=column == "stock" or None) as server:
                for name, body in bodies.items():
                    yield name, Counter(cut_everywhere(server.api, server.api, body, most))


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
        # Twice as many, so that eight are on the victim.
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
    parser.add_argument("runs", nargs="+", choices=["plug-in", "stock", "llama-server", "drills"])
    parser.add_argument("--cuts", type=int, default=8, help="the most for each case")
    args, out, passed = parser.parse_args(), sys.stdout, True
    # Real vLLM takes minutes to start on a crowded CPU.
    harness.PATIENCE = 600
    # The harness echoes every server's log.
    with redirect_stdout(io.StringIO()):
        for run in args.runs:
            if run == "drills":
                print("| Fault | Bare vLLM | Through the gateway | Under wrap |", file=out)
                for name, results in drills():
                    print(f"| {name} | {' | '.join(map(cell, results))} |", file=out, flush=True)
                    passed &= set(results[1] + results[2]) <= {"whole", "moved"}
                continue
            for name, counts in cuts(run, args.cuts):
                print(f"| {run} | {name} | {cell(counts)} |", file=out, flush=True)
                passed &= set(counts) <= ({"equal"} if run == "plug-in" else {"equal", "different", "error"})
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
