"""Has a server save and use prefixes, for the tests of --kv-cache-dir."""

import shutil
from pathlib import Path

import torch

from support import ROOT, Json, Serve, Server

PROMPT = [at * at % 200 + 50 for at in range(2001)]
STORED = ROOT / "tests/stored/lwkv1"


def ask(server: Server, prompt: list[int] = PROMPT) -> tuple[int, Json]:
    """How much of the prompt was cached, and the answer with its exact log-probabilities."""
    body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 2, "ignore_eos": True}
    reply = server.request("POST", "/v1/completions", body).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]


def stop(server: Server) -> int:
    """Returns how many tokens it saved."""
    server.process.terminate()
    assert server.wait_exit() == 0
    assert all(record["bytes_held"] == 0 for record in server.logs("Worker released"))
    return sum(record["tokens"] for record in server.logs("Prefixes saved"))


def assert_stored_file_loads(serve: Serve, name: str, dtype: torch.dtype, scratch: Path, **flags: object) -> None:
    """`name` is a folder of `STORED`, whose file holds numbers of this dtype."""
    old = Path(shutil.copytree(STORED / name, scratch / "old"))
    assert ask(serve(model=STORED / "model", kv_cache_dir=old, **flags), list(range(17)))[0] == 16

    # Another layout would load as well, so the numbers are compared with those that this release computes.
    new = serve(model=STORED / "model", kv_cache_dir=scratch / "new", **flags)
    ask(new, list(range(17)))
    stop(new)
    then, now = (bytearray(next(folder.iterdir()).read_bytes()[48 + 64 : -4]) for folder in (old, scratch / "new"))
    # libtorch's products in bfloat16 differ in their last bits from one CPU to another.
    tolerance = 0.05 if dtype == torch.bfloat16 else 1e-3
    assert torch.allclose(torch.frombuffer(then, dtype=dtype), torch.frombuffer(now, dtype=dtype), atol=tolerance)
