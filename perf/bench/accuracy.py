"""Perplexity on real text, as llama.cpp has it: the text is cut into chunks, and the second half of each is scored."""

import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import torch
from tokenizers import Tokenizer

from support import Json
from support.fakes import checkpoints

# The Python language reference, which comes with Python. Its lines are joined, so that every tokenizer splits it alike.
TEXT = " ".join(" ".join(topics.values()).split())
CHUNK, CHUNKS = 512, 16
FIRST_SCORED = CHUNK // 2 + 1


def chunks(folder: Path) -> list[list[int]]:
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT, add_special_tokens=False).ids
    return [tokens[at * CHUNK : (at + 1) * CHUNK] for at in range(CHUNKS)]


def of_transformers(folder: Path | str, chunks: list[list[int]], device: str) -> float:
    """In float32."""
    model, losses = checkpoints.load(folder, device=device), []
    for chunk in chunks:
        logits = checkpoints.last_logits(model, [chunk[:-1]], CHUNK - FIRST_SCORED)[0]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(chunk[FIRST_SCORED:])).item())
    return math.exp(fmean(losses))


def of_server(post: Callable[[str, Json], Json], chunks: list[list[int]]) -> float:
    choices = post("/v1/completions", {"prompt": chunks, "echo": True, "logprobs": 0, "max_tokens": 0})["choices"]
    return math.exp(-fmean(score for it in choices for score in it["logprobs"]["token_logprobs"][FIRST_SCORED:]))
