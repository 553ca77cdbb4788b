"""Checks lastword's CUDA path against transformers, on a GPU machine with no network.

Needs only torch, transformers, `checkpoints.py` and `server.py`. Prints a line for each check; exits 1 if any failed.
"""

import argparse
import http.client
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path

import torch

import checkpoints
from server import ENVIRONMENT, PATIENCE, Json, Server, require, serving, wait_until

VOCAB = 4099
SIZE: Json = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 704, "max_position_embeddings": 4096}
# Between them: both common head sizes, groups of 1, 4 and 7 query heads, and each family's own feature.
MODELS: dict[str, Json] = {
    "llama": {"head_dim": 64, "heads": (8, 2), "rope_parameters": checkpoints.LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {"head_dim": 128, "heads": (2, 2), "sliding_window": 50},
    "qwen2": {"head_dim": 64, "heads": (7, 1), "hidden_size": 448},
    "qwen3": {"head_dim": 128, "heads": (8, 2)},
}
# Ragged, and on both sides of a KV block, the sliding window and a prefill chunk.
PROMPTS = checkpoints.random_sequences([9, 16, 33, 130, 700], VOCAB)
DECODED, CHUNK = 8, 96
STREAMS = 16
WITH_TORCH = ENVIRONMENT | {"LIBTORCH": str(Path(torch.__file__).parent)}


@dataclass(frozen=True)
class Target:
    device: str
    # Pairs of dtype and kernels. The servers run the first.
    variants: list[tuple[str, str]]
    # Enough that no stream can end before the signal.
    long_answer: int


TARGETS = {
    # The plain kernels tell a fault in a fused kernel from one in the forward pass that they share.
    "cuda": Target("cuda:0", [("bfloat16", "auto"), ("float16", "auto"), ("bfloat16", "plain")], 4000),
    "cpu": Target("cpu", [("float32", "auto")], 400),
}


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
        self.exact = checkpoints.load(folder, "float32", target.device)
        self.expected = checkpoints.last_logits(self.exact, PROMPTS, DECODED)

    def tolerance(self, dtype: str) -> float:
        """Twice what transformers itself loses in this dtype. The floor allows for float32 summed in another order."""
        theirs = checkpoints.last_logits(checkpoints.load(self.folder, dtype, self.target.device), PROMPTS, DECODED)
        return max(2 * float((theirs - self.expected).abs().max()), 5e-4)

    def serving(self, workers: int, kv_cache_tokens: int) -> AbstractContextManager[Server]:
        flags = ["--model", str(self.folder), "--devices", ",".join([self.target.device] * workers)]
        flags += ["--dtype", self.target.variants[0][0], "--kv-cache-tokens", str(kv_cache_tokens)]
        return serving(self.binaries, *flags, env=WITH_TORCH)

    def check_logits(self, dtype: str, kernels: str) -> str:
        line = [str(self.binaries / "lastword-worker"), "logits", "--model", str(self.folder)]
        line += ["--device", self.target.device.partition(":")[0], "--dtype", dtype, "--kernels", kernels]
        line += ["--chunk", str(CHUNK), "--last", str(DECODED)]
        done = subprocess.run(
            line, input=json.dumps(PROMPTS), capture_output=True, text=True, env=WITH_TORCH, timeout=PATIENCE
        )
        require(done.returncode == 0, f"the worker exited with {done.returncode}: {done.stderr[-3000:]}")
        errors = (torch.tensor(json.loads(done.stdout)) - self.expected).abs().amax(dim=(1, 2))
        error, tolerance = float(errors.max()), self.tolerance(dtype)
        finding = f"largest error {error:.2g}, tolerance {tolerance:.2g}"
        require(error <= tolerance, f"{finding}; by prompt {errors.tolist()}")
        return finding

    def check_tokens(self) -> str:
        """Each token is judged given the served ones before it, so a near tie does not end the comparison."""
        length, top_k = 48, 5
        with self.serving(workers=1, kv_cache_tokens=8192) as server:
            streams = [server.stream(prompt, max_tokens=length, temperature=0) for prompt in PROMPTS]
            streams += [server.stream(prompt, max_tokens=length, top_k=top_k, seed=1) for prompt in PROMPTS]
            answers = [read_whole(stream, length) for stream in streams]
            require(server.status()["workers"][0]["restarts"] == 0, "the worker crashed on the way")
        fed = [prompt + answer[:-1] for prompt, answer in zip(PROMPTS * 2, answers, strict=True)]
        logits = checkpoints.last_logits(self.exact, fed, length)
        chosen = logits.gather(2, torch.tensor(answers)[..., None])
        # How far each chosen token lies below the best, the second best and so on.
        greedy, sampled = (logits.topk(top_k).values - chosen).split(len(PROMPTS))
        behind, outside = float(greedy[..., 0].max()), float(sampled[..., -1].max())
        tie = self.tolerance(self.target.variants[0][0])
        require(behind <= tie, f"a greedy token was {behind:.2g} below the best, and a near tie is {tie:.2g}")
        require(outside <= tie, f"a sampled token was {outside:.2g} below the top {top_k}, and a near tie is {tie:.2g}")
        require((sampled[..., 0] > 0).float().mean() > 0.25, "sampling nearly always chose the best token")
        equal, total = int((greedy[..., 0] == 0).sum()), length * len(PROMPTS)
        return f"{equal} of {total} greedy tokens equal, none over {behind:.2g} behind; sampled ones in the top {top_k}"

    def check_sigterm(self) -> str:
        length = self.target.long_answer
        with self.serving(workers=2, kv_cache_tokens=STREAMS // 2 * 4096) as server:
            pids = [worker["pid"] for worker in server.status()["workers"]]
            streams = [server.stream(PROMPTS[2], max_tokens=length, seed=seed) for seed in range(STREAMS)]
            shares = [STREAMS // 2] * 2
            wait_until(lambda: [w["running"] for w in server.status()["workers"]] == shares, "both workers to be busy")
            server.process.terminate()
            wait_until(lambda: server.status()["phase"] == "finish", "admission to close")
            in_flight = server.status()["in_flight"]
            with ThreadPoolExecutor(STREAMS) as pool:
                list(pool.map(read_whole, streams, [length] * STREAMS))
            require(in_flight > 0, "the streams ended before the signal, which proves nothing")
            require(server.process.wait(PATIENCE) == 0, f"the server exited with {server.process.returncode}")
            held = [record["bytes_held"] for record in server.logs("Worker released")]
            require(held == [0, 0], f"the workers confirmed with {held} bytes")
            require(not any(Path(f"/proc/{pid}").exists() for pid in pids), "a worker outlived the server")
        return f"{STREAMS} streams whole, {in_flight} in flight as admission closed; each worker held 0 bytes; exit 0"


def report(name: str, check: Callable[..., str], *arguments: str) -> bool:
    """A failure does not stop the run, because time on a GPU is short and the other results help to explain it."""
    try:
        print(f"ok    {name}: {check(*arguments)}", flush=True)
    except Exception as error:
        print(f"FAIL  {name}: {type(error).__name__}: {error}", flush=True)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword and lastword-worker")
    parser.add_argument("--device", choices=TARGETS, default="cuda", help="cpu rehearses the checks with no GPU")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU; `--device cpu` rehearses the checks without one")
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, which says nothing about CUDA"
    print(f"torch {torch.__version__} on {where}", flush=True)

    target, passed = TARGETS[options.device], []
    with tempfile.TemporaryDirectory() as scratch:
        for model_type, config in MODELS.items():
            subject = Subject(options.bin.resolve(), target, Path(scratch, model_type), model_type)
            name = f"{model_type}, head size {config['head_dim']}"
            for dtype, kernels in target.variants:
                passed.append(
                    report(f"{name}, {dtype} logits, {kernels} kernels", subject.check_logits, dtype, kernels)
                )
            passed.append(report(f"{name}, served tokens", subject.check_tokens))
        passed.append(report("two workers through SIGTERM", subject.check_sigterm))
    print(f"{sum(passed)} of {len(passed)} checks passed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
