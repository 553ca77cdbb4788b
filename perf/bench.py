"""Measures lastword over HTTP beside its peers and the memory floor, and writes a table, JSON and a plot.

On a GPU it uses random weights in the shapes of Llama-3.2-1B and Llama-3.1-8B, and needs no network.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

import checkpoints
import floor
from checkpoints import WITH_TORCH
from figures import Figures
from server import Json, load, memory, require, serving, wait_until

PEERS = Path(__file__).parent / "peers"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA: Json = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}
SHAPES: dict[str, Json] = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
    | LLAMA,
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32} | LLAMA,
    # Small enough for a CPU to rehearse the GPU's benchmark.
    "tiny": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1},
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
PARTS = ["servers", "mixed", "floor", "transformers", "growth"]


def prefix_measure(state: str) -> str:
    return f"first token after a {state} prefix of {PREFIX}, ms"


class Bench:
    def __init__(self, args: argparse.Namespace, figures: Figures, name: str, folder: Path) -> None:
        self.args, self.figures, self.name, self.folder = args, figures, name, folder
        self.on_gpu = args.device == "cuda"
        self.dummy = not any(folder.glob("*.safetensors"))
        self.works = GPU_WORK if self.on_gpu or name in SHAPES else CPU_WORK
        self.mixed_works = [UNIFORM, MIXED] if self.works is GPU_WORK else []

    def add(self, measure: str, engine: str, value: float) -> None:
        self.figures.add(f"{self.name}, {measure}", engine, value)
        print(f"{self.name}, {measure}, {engine}: {value:.1f}", file=sys.stderr)

    def measure(self, engine: str, url: str, work: Work) -> None:
        report = load(self.args.bin, url, **work.flags(), **work.sampling)
        self.add(f"{work}: tokens/s", engine, report["tokens_per_second"])
        # A peer may put several tokens in one event. There is no full batch if the streams did not all fit at once.
        if engine == "lastword" and (speed := report["full_batch_events_per_second"]):
            self.add(f"{work}: decoding tokens/s", engine, speed)
        self.add(f"{work}: first token, ms", engine, report["first_token_ms"]["p50"])

    @contextmanager
    def lastword(self, context: int) -> Iterator[tuple[str, int]]:
        """Its URL, and its worker's process id. A made-up model gets only the context needed, to fit a small card."""
        flags = [f"--model={self.folder}", f"--devices={self.args.device}", *["--load-format=dummy"] * self.dummy]
        if self.name in SHAPES:
            flags += [f"--max-model-len={context}", "--max-num-batched-tokens=2048"]
        began = time.perf_counter()
        with serving(self.args.bin, *flags, env=WITH_TORCH) as server:
            self.add("start to ready, ms", "lastword", 1000 * (time.perf_counter() - began))
            # The log is written by a thread of its own, and can be behind the status.
            wait_until(lambda: server.logs("Worker ready"), "the log of the start")
            print("parts of the start:", server.logs("Worker ready")[0]["load_times"], file=sys.stderr)
            (worker,) = server.status()["workers"]
            require(not worker.get("step_down"), f"the worker stepped down: {worker.get('step_down')}")
            yield server.url, worker["pid"]

    @contextmanager
    def llama_cpp(self) -> Iterator[tuple[str, int]]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        url, slots, threads = f"http://127.0.0.1:{port}", self.works[-1].streams, len(os.sched_getaffinity(0))

        def is_up() -> bool:
            require(process.poll() is None, "llama-server did not start")
            with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health"):
                return True
            return False

        with tempfile.NamedTemporaryFile(suffix=".gguf") as model:
            subprocess.run([sys.executable, PEERS / "to_gguf.py", self.folder, model.name], check=True)
            # The least context that holds the work (it rounds up to 256), and no store of old prompts, to spare memory.
            flags = f"--port {port} --parallel {slots} --ctx-size {slots * 512} --threads {threads} --cache-ram 0"
            line = [self.args.llama_server, "--model", model.name, *flags.split()]
            with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                try:
                    wait_until(is_up, "llama-server")
                    yield url, process.pid
                finally:
                    process.kill()

    def servers(self) -> None:
        """Repeats take turns, so that a machine's slow minute falls on every server alike."""
        with ExitStack() as stack:
            ours = {"lastword": stack.enter_context(self.lastword(4096))}
            if self.args.llama_server and not self.dummy:
                ours["llama.cpp"] = stack.enter_context(self.llama_cpp())
            urls = {name: url for name, (url, _) in ours.items()} | dict(self.args.peer)
            for work in self.works:
                warm_up: Json = work.flags() | {"max_tokens": 4}
                for url in urls.values():
                    load(self.args.bin, url, **warm_up)
                for name, url in [*urls.items()] * self.args.repeats:
                    self.measure(name, url, work)
            for name, (_, pid) in ours.items():
                self.add("peak host memory, MiB", name, memory(pid))
            for seed in range(self.args.repeats):
                for state in ("new", "cached"):
                    flags: Json = {"prompt_tokens": PREFIX + 16, "shared_prefix": PREFIX, "max_tokens": 1, "seed": seed}
                    first = load(self.args.bin, urls["lastword"], **flags)["first_token_ms"]["p50"]
                    self.add(prefix_measure(state), "lastword", first)

    def mixed(self) -> None:
        """One long conversation among short ones, beside the short ones alone."""
        if self.mixed_works:
            with self.lastword(32_768) as (url, _):
                for work in self.mixed_works * self.args.repeats:
                    for name, server in ({"lastword": url} | dict(self.args.peer)).items():
                        self.measure(name, server, work)

    def growth(self) -> None:
        """Ten times the context and ten times the streams, each once, on a new server."""
        one, many = self.works[:2]
        for work in (Work(1, 10 * one.prompt_tokens, 10 * one.max_tokens), Work(10 * many.streams, 128, 128)):
            with self.lastword(16_384) as (url, pid):
                self.measure("lastword", url, work)
                self.add(f"{work}: peak host memory, MiB", "lastword", memory(pid))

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
        bandwidth = floor.bandwidth(self.args.device)
        torch.cuda.empty_cache()
        self.add("memory bandwidth, GB/s", "floor", bandwidth / 1e9)
        for work in self.works + self.mixed_works:
            step = floor.step_bytes(self.folder, sum(prompt + work.max_tokens // 2 for prompt in work.prompts()))
            self.add(f"{work}: decoding tokens/s", "floor", len(work.prompts()) * bandwidth / step)


def arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", help=f"a folder or hub id, or {' or '.join(SHAPES)} for random weights")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, for SmolLM2 on a CPU")
    peer = "another server of the same model, such as vLLM"
    parser.add_argument("--peer", type=lambda it: it.split("=", 1), action="append", default=[], help=peer)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("target/bench"))
    args = parser.parse_args(words)
    if any(len(pair) != 2 for pair in args.peer):
        parser.error("--peer takes NAME=URL")
    if args.model or args.device == "cuda":
        args.llama_server = None
    return args


def steps(args: argparse.Namespace, figures: Figures) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each part for each model, by name. Running one adds to `figures`."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in [args.model] if args.model else ["1B", "8B"] if args.device == "cuda" else [CPU_MODEL]:
            if name in SHAPES:
                shape = SHAPES[name] | {"max_position_embeddings": 32_768}
                folder = checkpoints.generate_without_weights(Path(scratch, name), "llama", **shape)
            elif not (folder := Path(name)).is_dir():
                folder = Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
            bench = Bench(args, figures, Path(name).name, folder)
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
