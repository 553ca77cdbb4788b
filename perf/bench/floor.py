"""The least time that a decode step can take: its bytes, once, at the device's measured bandwidth."""

import time
from functools import partial
from pathlib import Path

import torch
import transformers


def bandwidth(device: str) -> float:
    """Bytes a second: the best of several copies and sums of a buffer that no cache holds."""
    source, rounds = torch.ones(1 << 28, device=device), 1 if device == "cpu" else 20
    target = torch.ones_like(source)
    best = 0.0
    for moved, work in [(2, partial(target.copy_, source)), (1, source.sum)] * 5:
        began = time.perf_counter()
        for _ in range(rounds):
            result = work()
        # Reading a result waits for the device.
        result.view(-1)[0].item()
        best = max(best, moved * source.nbytes * rounds / (time.perf_counter() - began))
    return best


def step_bytes(folder: Path, cached_tokens: int) -> int:
    """Every weight that a step reads, and the KV cache of all of its streams, at 16 bits."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    # A table that is not also the output layer is only looked up in.
    weights -= 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    cache = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(2 * (weights + cached_tokens * cache))
