"""Measures lastword over HTTP beside its peers and the memory floor, and writes a table, JSON and a plot.

On a GPU it uses random weights in the shapes of Llama-3.2-1B and Llama-3.1-8B, and needs no network.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from bench import accuracy, floor, llama_cpp, speculation
from bench.clients import load
from bench.figures import Figures
from support import Json, Server, memory, require, started, wait_until
from support.fakes import checkpoints
from support.fakes.checkpoints import WITH_TORCH

PEERS = Path(__file__).parent / "peers"
CPU_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
INT8 = "--quantization=int8"
LLAMA: Json = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}
SHAPES: dict[str, Json] = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
    | LLAMA,
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32} | LLAMA,
    # Small enough for a CPU to rehearse the GPU's benchmark. The whole vocabulary makes decoding slow beside a prefill.
    # With a small one, the first answer ends before the last request has arrived, and no full batch can be timed.
    "tiny": LLAMA | {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1},
}
PREFIX = 2000


@dataclass(frozen=True)
class Work:
    streams: int
    prompt_tokens: int
    max_tokens: int
    sampling: Json = field(default_factory=dict)
    # If not 0, there is one stream more, with a prompt of this length.
    long_prompt: int = 0

    def __str__(self) -> str:
        long = f" and 1 × ({self.long_prompt} + {self.max_tokens})" * bool(self.long_prompt)
        return f"{self.streams} × ({self.prompt_tokens} + {self.max_tokens}){long}{', top_p' * bool(self.sampling)}"

    def prompts(self) -> list[int]:
        return [self.prompt_tokens] * self.streams + [self.long_prompt] * bool(self.long_prompt)

    def flags(self) -> Json:
        flags = {"streams": len(self.prompts()), "prompt_tokens": self.prompt_tokens, "max_tokens": self.max_tokens}
        return flags | ({"first_prompt_tokens": self.long_prompt} if self.long_prompt else {})


CPU_WORK = [Work(1, 128, 128), Work(16, 128, 128)]
# Over their answers, these have a mean context of 1,024, and the long stream one of 32,000.
DECODING = [Work(streams, 960, 128) for streams in (1, 32, 128)]
SAMPLED = Work(32, 960, 128, {"temperature": 0.8, "top_p": 0.9})
UNIFORM, MIXED = Work(64, 960, 128), Work(64, 960, 128, long_prompt=31_936)
PROMPT = Work(1, 1024, 2)
GPU_WORK = [*DECODING, SAMPLED, PROMPT]
PARTS = ["servers", "mixed", "floor", "transformers", "growth", "restart"]
# These need a model that has been trained.
TEXT_PARTS = ["accuracy", "speculation"]


def prefix_measure(state: str) -> str:
    return f"first token after a {state} prefix of {PREFIX}, ms"


def worker_of(server: Server) -> int:
    return int(server.status()["workers"][0]["pid"])


class Bench:
    def __init__(self, args: argparse.Namespace, figures: Figures, name: str, folder: Path, scratch: Path) -> None:
        self.args, self.figures, self.name, self.folder = args, figures, name, folder
        self.on_gpu = args.device == "cuda"
        self.dummy = not any(folder.glob("*.safetensors"))
        self.llama_cpp = llama_cpp.peers(args.llama_server.parent, folder, scratch / name) if args.llama_server else {}
        # Our servers, by their names in the figures.
        self.variants: dict[str, list[str]] = {"lastword": []}
        if not self.on_gpu and name not in SHAPES:
            self.variants["lastword int8"] = [INT8]
        self.works = GPU_WORK if self.on_gpu or name in SHAPES else CPU_WORK
        self.mixed_works = [UNIFORM, MIXED] if self.works is GPU_WORK else []

    def add(self, measure: str, engine: str, value: float) -> None:
        self.figures.add(f"{self.name}, {measure}", engine, value)
        print(f"{self.name}, {measure}, {engine}: {value:.1f}", file=sys.stderr)

    def measure(self, engine: str, url: str, work: Work) -> None:
        report = load(self.args.bin, url, **work.flags(), **work.sampling)
        self.add(f"{work}: tokens/s", engine, report["tokens_per_second"])
        # A peer may put several tokens in one event. There is no full batch if the streams did not all fit at once.
        if engine in self.variants and (speed := report["full_batch_events_per_second"]):
            self.add(f"{work}: decoding tokens/s", engine, speed)
        self.add(f"{work}: first token, ms", engine, report["first_token_ms"]["p50"])

    @contextmanager
    def lastword(self, context: int, *more: str) -> Iterator[Server]:
        """With no speculation unless `more` asks. A made-up model gets only the context needed, to fit a small card."""
        flags = [f"--model={self.folder}", f"--devices={self.args.device}", *["--load-format=dummy"] * self.dummy]
        if self.name in SHAPES:
            flags += [f"--max-model-len={context}", "--max-num-batched-tokens=2048"]
        began = time.perf_counter()
        with started(
            "serve", *flags, "--speculative-tokens=0", *more, env=WITH_TORCH, programs=self.args.bin
        ) as server:
            self.add("start to ready, ms", "lastword" + " int8" * (INT8 in more), 1000 * (time.perf_counter() - began))
            # The log is written by a thread of its own, and can be behind the status.
            wait_until(lambda: server.logs("Worker ready"), "the log of the start")
            print("parts of the start:", server.logs("Worker ready")[0]["load_times"], file=sys.stderr)
            (worker,) = server.status()["workers"]
            require(not worker.get("step_down"), f"the worker stepped down: {worker.get('step_down')}")
            yield server

    def servers(self) -> None:
        """Repeats take turns, so that a machine's slow minute falls on every server alike."""
        with ExitStack() as stack:
            started = {}
            for name, flags in self.variants.items():
                server = stack.enter_context(self.lastword(4096, *flags))
                started[name] = server.url, worker_of(server)
            for name, peer in self.llama_cpp.items():
                started[name] = stack.enter_context(peer.serving(self.works[-1].streams))
            urls = {name: url for name, (url, _) in started.items()} | dict(self.args.peer)
            for work in self.works:
                warm_up: Json = work.flags() | {"max_tokens": 4}
                for url in urls.values():
                    load(self.args.bin, url, **warm_up)
                for _ in range(self.args.repeats):
                    for name, url in urls.items():
                        self.measure(name, url, work)
                    # A shared host's bandwidth changes by the minute.
                    if not self.on_gpu and work.streams == 1:
                        self.add_floor([work])
            for name, (_, pid) in started.items():
                self.add("peak host memory, MiB", name, memory(pid))
            for seed in range(self.args.repeats):
                for state in ("new", "cached"):
                    self.time_prefix(state, "lastword", urls["lastword"], seed)

    def time_prefix(self, state: str, engine: str, url: str, seed: int) -> None:
        flags: Json = {"prompt_tokens": PREFIX + 16, "shared_prefix": PREFIX, "max_tokens": 1, "seed": seed}
        self.add(prefix_measure(state), engine, load(self.args.bin, url, **flags)["first_token_ms"]["p50"])

    def restart(self) -> None:
        """The first request of a new server, with nothing saved and then with what that server has saved."""
        for engine, flags in [*self.variants.items()] * self.args.repeats:
            with tempfile.TemporaryDirectory() as folder:
                for state, line in [("restarted, unsaved", "Prefixes saved"), ("restarted, saved", "Prefixes loaded")]:
                    with self.lastword(4096, *flags, f"--kv-cache-dir={folder}") as server:
                        self.time_prefix(state, engine, server.url, 0)
                        server.process.terminate()
                        require(server.process.wait() == 0, "the server did not stop cleanly")
                        (record,) = server.logs(line)
                        require(record["tokens"] >= PREFIX, f"the prefix was not kept whole: {record}")
                        self.add(f"{line.lower()}, ms", engine, record["ms"])

    def accuracy(self) -> None:
        if self.dummy:
            return
        chunks = accuracy.chunks(self.folder)
        reference = accuracy.of_transformers(self.folder, chunks, self.args.device)
        self.add("perplexity", "transformers", reference)
        found = {}
        for name, flags in self.variants.items():
            with self.lastword(4096, *flags) as server:
                found[name] = accuracy.of_server(partial(server.ask, "POST"), chunks)
        for name, peer in self.llama_cpp.items():
            found[name] = peer.perplexity(accuracy.TEXT, accuracy.CHUNK, len(chunks))
        for name, perplexity in found.items():
            self.add("perplexity above float32's, %", name, round(100 * (perplexity / reference - 1), 2))

    def speculation(self) -> None:
        if self.dummy:
            return
        for name, flags in self.variants.items():
            line = [*flags, "--no-prefix-cache"]
            with self.lastword(4096, *line) as off, self.lastword(4096, *line, speculation.ON) as on:
                for task in [*speculation.TASKS] * self.args.repeats:
                    for measure, value in speculation.compare(off, on, task).items():
                        self.add(f"{task}: {measure}", name, value)

    def mixed(self) -> None:
        """One long conversation among short ones, beside the short ones alone."""
        if self.mixed_works:
            with self.lastword(32_768) as server:
                for work in self.mixed_works * self.args.repeats:
                    for name, url in ({"lastword": server.url} | dict(self.args.peer)).items():
                        self.measure(name, url, work)

    def growth(self) -> None:
        """Ten times the context and ten times the streams, each once, on a new server."""
        one, many = self.works[:2]
        for work in (Work(1, 10 * one.prompt_tokens, 10 * one.max_tokens), Work(10 * many.streams, 128, 128)):
            with self.lastword(16_384) as server:
                self.measure("lastword", server.url, work)
                self.add(f"{work}: peak host memory, MiB", "lastword", memory(worker_of(server)))

    def transformers(self) -> None:
        line = [sys.executable, str(PEERS / "transformers_generate.py"), f"--model={self.folder}"]
        line += [f"--device={self.args.device}", f"--repeats={self.args.repeats}"]
        line += ["--dtype=bfloat16"] * self.on_gpu + ["--dummy"] * self.dummy
        for work in (work for work in self.works if not work.sampling):
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in work.flags().items()]
            for run in json.loads(subprocess.run(line + flags, stdout=subprocess.PIPE, check=True).stdout)["runs"]:
                self.add(f"{work}: tokens/s", "transformers", run["tokens_per_second"])
                self.add(f"{work}: first token, ms", "transformers", run["first_token_ms"])

    def floor(self) -> None:
        self.add_floor(self.works + self.mixed_works)

    def add_floor(self, works: list[Work]) -> None:
        bandwidth = floor.bandwidth(self.args.device)
        torch.cuda.empty_cache()
        self.add("memory bandwidth, GB/s", "floor", bandwidth / 1e9)
        for work in works:
            step = floor.step_bytes(self.folder, sum(prompt + work.max_tokens // 2 for prompt in work.prompts()))
            self.add(f"{work}: decoding tokens/s", "floor", len(work.prompts()) * bandwidth / step)


def arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", help=f"a folder or hub id, or {' or '.join(SHAPES)} for random weights")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, beside its other programs")
    peer = "another server of the same model, such as vLLM"
    parser.add_argument("--peer", type=lambda it: it.split("=", 1), action="append", default=[], help=peer)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=PARTS + TEXT_PARTS, nargs="+", default=PARTS + TEXT_PARTS)
    parser.add_argument("--out", type=Path, default=Path("target/bench"))
    args = parser.parse_args(words)
    if any(len(pair) != 2 for pair in args.peer):
        parser.error("--peer takes NAME=URL")
    if args.model not in [None, *CPU_MODELS] or args.device == "cuda":
        args.llama_server = None
    return args


def steps(args: argparse.Namespace, figures: Figures) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each part for each model, by name. Running one adds to `figures`."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in [args.model] if args.model else ["1B", "8B"] if args.device == "cuda" else CPU_MODELS:
            if name in SHAPES:
                shape = SHAPES[name] | {"max_position_embeddings": 32_768}
                folder = checkpoints.generate_without_weights(Path(scratch, name), "llama", **shape)
            elif not (folder := Path(name)).is_dir():
                folder = Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
            bench = Bench(args, figures, Path(name).name, folder, Path(scratch))
            for part in args.only:
                yield f"{bench.name}, {part}", getattr(bench, part)


def main() -> None:
    args, figures = arguments(sys.argv[1:]), Figures()
    for _, step in steps(args, figures):
        step()
        figures.write(args.out)
    print(figures.table())


if __name__ == "__main__":
    main()
