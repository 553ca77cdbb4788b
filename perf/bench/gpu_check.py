"""Checks lastword's CUDA path against transformers, benchmarks it, and writes one report.

It needs torch, transformers, `bench` and `support`, and no network. It goes on past a failure, and then exits 1.
"""

import argparse
import http.client
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from bench import suite
from bench.clients import stream
from bench.gpu_report import Report
from support import PATIENCE, Json, Server, clean_environment, require, started, wait_until
from support.fakes import checkpoints
from support.fakes.checkpoints import WITH_TORCH

VOCAB = 4099
SIZE: Json = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 704, "max_position_embeddings": 8192}
# Between them: both common head sizes, groups of 1, 4, 7 and 8 query heads, and each family's own feature.
MODELS: dict[str, Json] = {
    "llama": {"head_dim": 64, "heads": (8, 2), "rope_parameters": checkpoints.LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {"head_dim": 128, "heads": (2, 2), "sliding_window": 50},
    "qwen2": {"head_dim": 64, "heads": (7, 1), "hidden_size": 448},
    "qwen3": {"head_dim": 128, "heads": (8, 1)},
}
# Ragged, and on both sides of a KV block, the sliding window and a prefill chunk.
PROMPTS = checkpoints.random_sequences([9, 16, 33, 130, 700], VOCAB)
DECODED, CHUNK = 8, 96
STREAMS = 16
# `lastword` tells its workers where libtorch is. A worker that is started from here must be told too.
LIBRARIES = [f"{WITH_TORCH['LIBTORCH']}/{folder}" for folder in ("lib", "../nvidia/cu13/lib")]
FOR_WORKER = clean_environment() | WITH_TORCH
FOR_WORKER["LD_LIBRARY_PATH"] = ":".join(filter(None, [*LIBRARIES, WITH_TORCH.get("LD_LIBRARY_PATH")]))


@dataclass(frozen=True)
class Target:
    # lastword's device, and the one that transformers runs on.
    device: str
    reference: str
    # Pairs of dtype and kernels. The servers run the first, which must not step down from `best_kernels`.
    variants: list[tuple[str, str]]
    best_kernels: str
    # On a GPU, enough that every thread block of attention makes several passes.
    long_prompts: list[int]
    # Enough that no stream can end before the signal.
    long_answer: int


def target_of(device: str) -> Target:
    if device == "cpu":
        return Target("cpu", "cpu", [("float32", "auto")], "fused", [1000, 100, 100], 400)
    best = "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16"
    # The plainer kernels tell a fault in a graph or a fused kernel from one in the forward pass that they share.
    variants = list(dict.fromkeys([(best, "auto"), ("float16", "auto"), (best, "fused"), (best, "plain")]))
    return Target("cuda:0", "cuda:0", variants, "graphs", [8000, *[1024] * 64], 4000)


def read_whole(connection: http.client.HTTPConnection, length: int) -> list[int]:
    with closing(connection):
        text = connection.getresponse().read().decode()
    events = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    require(events[-1:] == ["[DONE]"], f"a stream ended with {text[-300:]!r}")
    choices = [choice for event in events[:-1] for choice in json.loads(event).get("choices", [])]
    tokens = [token for choice in choices for token in choice.get("token_ids") or []]
    require(len(tokens) == length, f"a stream had {len(tokens)} of {length} tokens and ended with {text[-300:]!r}")
    require(choices[-1]["finish_reason"] == "length", f"a stream ended with {choices[-1]}")
    return tokens


class Subject:
    """One generated checkpoint, and the checks that are run on it. Each returns its findings or raises."""

    def __init__(self, binaries: Path, target: Target, folder: Path, model_type: str) -> None:
        self.binaries, self.target, self.folder = binaries, target, folder
        config = SIZE | MODELS[model_type]
        config["num_attention_heads"], config["num_key_value_heads"] = config.pop("heads")
        checkpoints.generate(folder, model_type, **config)

    @cached_property
    def exact(self) -> Any:
        return checkpoints.load(self.folder, "float32", self.target.reference)

    def expect(self, prompts: list[list[int]], dtype: str) -> tuple[torch.Tensor, float]:
        """The logits, and twice what transformers itself loses in this dtype, or what another order of sums would."""
        expected = checkpoints.last_logits(self.exact, prompts, DECODED)
        theirs = checkpoints.last_logits(checkpoints.load(self.folder, dtype, self.target.reference), prompts, DECODED)
        # The worker is about to size its cache from what is free.
        torch.cuda.empty_cache()
        return expected, max(2 * float((theirs - expected).abs().max()), 5e-4)

    def serving(self, workers: int) -> AbstractContextManager[Server]:
        """With the default budget of memory, and the default dtype."""
        devices = ",".join([self.target.device] * workers)
        return started(
            "serve",
            "--model",
            str(self.folder),
            "--devices",
            devices,
            "--trial=lenient",
            env=WITH_TORCH,
            programs=self.binaries,
        )

    def check_logits(self, dtype: str, kernels: str, prompts: list[list[int]] = PROMPTS, *flags: str) -> str:
        expected, tolerance = self.expect(prompts, dtype)
        line = [str(self.binaries / "lastword-worker"), "logits", "--model", str(self.folder)]
        line += ["--device", self.target.device.partition(":")[0], "--dtype", dtype, "--kernels", kernels]
        line += ["--chunk", str(CHUNK), "--last", str(DECODED), *flags]
        done = subprocess.run(
            line, input=json.dumps(prompts), capture_output=True, text=True, env=FOR_WORKER, timeout=PATIENCE
        )
        require(done.returncode == 0, f"the worker exited with {done.returncode}: {done.stderr[:3000]}")
        errors = (torch.tensor(json.loads(done.stdout)) - expected).abs().amax(dim=(1, 2))
        error = float(errors.max())
        finding = f"largest error {error:.2g}, tolerance {tolerance:.2g}"
        require(error <= tolerance, f"{finding}; by prompt {errors.tolist()}")
        return finding

    def check_long_contexts(self) -> str:
        """They lie at the end of a cache that fills the card, where an offset that is too narrow overflows."""
        prompts = checkpoints.random_sequences(self.target.long_prompts, VOCAB)
        return self.check_logits(*self.target.variants[0], prompts, "--whole-cache")

    def check_tokens(self) -> str:
        """Each token is judged given the served ones before it, so a near tie does not end the comparison."""
        length, top_k, penalty = 48, 5, 2.0
        with self.serving(workers=1) as server:
            kinds: list[Json] = [{"temperature": 0}, {"top_k": top_k, "seed": 1}]
            kinds.append({"temperature": 0, "frequency_penalty": penalty, "logit_bias": dict.fromkeys(range(5, 9), 20)})
            streams = [stream(server.api, prompt, max_tokens=length, **kind) for kind in kinds for prompt in PROMPTS]
            answers = [read_whole(it, length) for it in streams]
            (worker,) = server.status()["workers"]
            require(worker["kernels"] == self.target.best_kernels, f"the worker stepped down: {worker['step_down']}")
            require(worker["restarts"] == 0, "the worker crashed on the way")
        fed = [prompt + answer[:-1] for prompt, answer in zip(PROMPTS * len(kinds), answers, strict=True)]
        logits, tokens = checkpoints.last_logits(self.exact, fed, length).clone(), torch.tensor(answers)
        # The bias makes the last streams repeat themselves, so a token that the penalty misses changes the next.
        drawn = torch.nn.functional.one_hot(tokens[-len(PROMPTS) :], VOCAB)
        logits[-len(PROMPTS) :, :, 5:9] += 20
        logits[-len(PROMPTS) :] -= penalty * (drawn.cumsum(1) - drawn)
        # How far each chosen token lies below the best, the second best and so on.
        greedy, sampled, penalised = (logits.topk(top_k).values - logits.gather(2, tokens[..., None])).split(
            len(PROMPTS)
        )
        behind, outside = float(torch.cat([greedy, penalised])[..., 0].max()), float(sampled[..., -1].max())
        _, tie = self.expect(PROMPTS, self.target.variants[0][0])
        require(behind <= tie, f"a greedy token was {behind:.2g} below the best, and a near tie is {tie:.2g}")
        require(outside <= tie, f"a sampled token was {outside:.2g} below the top {top_k}, and a near tie is {tie:.2g}")
        require((sampled[..., 0] > 0).float().mean() > 0.25, "sampling nearly always chose the best token")
        equal, total = int((greedy[..., 0] == 0).sum()), length * len(PROMPTS)
        return f"{equal} of {total} greedy tokens equal, none over {behind:.2g} behind; sampled ones in the top {top_k}"

    def check_sigterm(self) -> str:
        length = self.target.long_answer
        with self.serving(workers=2) as server:
            pids = [worker["pid"] for worker in server.status()["workers"]]
            streams = [stream(server.api, PROMPTS[2], max_tokens=length, seed=seed) for seed in range(STREAMS)]
            shares = [STREAMS // 2] * 2
            wait_until(lambda: [w["running"] for w in server.status()["workers"]] == shares, "both workers to be busy")
            server.process.terminate()
            wait_until(lambda: server.status()["phase"] == "finish", "admission to close")
            in_flight = server.status()["in_flight"]
            with ThreadPoolExecutor(STREAMS) as pool:
                list(pool.map(read_whole, streams, [length] * STREAMS))
            require(in_flight > 0, "the streams ended before the signal, which proves nothing")
            require(server.process.wait(PATIENCE) == 0, f"the server exited with {server.process.returncode}")
            released = server.logs("Worker released")
            freed_all = [record["bytes_freed"] > 0 and record["bytes_held"] == 0 for record in released]
            require(freed_all == [True, True], f"the workers confirmed with {released}")
            require(not any(Path(f"/proc/{pid}").exists() for pid in pids), "a worker outlived the server")
        return f"{STREAMS} streams whole, {in_flight} in flight as admission closed; each worker held 0 bytes; exit 0"


def check_driver(binaries: Path) -> str:
    line = [str(binaries / "lastword-worker"), "gpus", "--json"]
    gpus = json.loads(subprocess.check_output(line, env=FOR_WORKER, timeout=PATIENCE))
    require(0 in gpus["usable"], "; ".join(gpus["problems"]))
    require(torch.cuda.is_available(), "the driver lists a GPU, but torch sees none")
    return f"usable GPUs: {len(gpus['usable'])}"


def run_checks(report: Report, binaries: Path, target: Target) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for model_type, config in MODELS.items():
            subject = Subject(binaries, target, Path(scratch, model_type), model_type)
            name = f"{model_type}, head size {config['head_dim']}"
            for dtype, kernels in target.variants:
                report.run(f"{name}, {dtype} logits, {kernels} kernels", partial(subject.check_logits, dtype, kernels))
            report.run(f"{name}, long contexts", subject.check_long_contexts)
            report.run(f"{name}, served tokens", subject.check_tokens)
        report.run("two workers through SIGTERM", subject.check_sigterm)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses it with no GPU")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parts = ["checks", *suite.PARTS]
    parser.add_argument("--only", choices=parts, nargs="+", default=parts, help="the checks, or parts of the benchmark")
    parser.add_argument("--model", help="benchmark only this: 1B or 8B for random weights, a folder or a hub id")
    options = parser.parse_args()
    binaries, on_gpu = options.bin.resolve(), options.device == "cuda"
    report = Report(options.report, binaries, "the first GPU" if on_gpu else "the CPU, which says nothing about CUDA")

    if not on_gpu or report.run("the driver", partial(check_driver, binaries)):
        if "checks" in options.only:
            run_checks(report, binaries, target_of(options.device))
        if parts := [part for part in options.only if part != "checks"]:
            words = [f"--bin={binaries}", f"--device={options.device}", "--only", *parts]
            words += [] if on_gpu else ["--model=tiny", "--repeats=1"]
            words += [f"--model={options.model}"] if options.model else []
            for name, step in suite.steps(suite.arguments(words), report.figures):
                report.run(f"benchmark of {name}", step)
    report.write(finished=True)
    print(f"{report.summary()}. The report is in {options.report}")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
