"""Measures transformers' batched `generate` on the load that `lastword-perf load` gives a server.

Prints one JSON object. Tokens a second are output tokens over the whole wall time, prefill included.
"""

import argparse
import json
import time
from typing import Any

import torch
import transformers


class FirstTokenClock:
    """A streamer. `generate` hands it the prompt and then each step's tokens, already copied off the device."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def first_token_at(self) -> float:
        return self.times[1]


def load(name: str, device: str, dtype: str, dummy: bool) -> Any:
    if not dummy:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(device).eval()
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def measure(model: Any, streams: int, prompt_tokens: int, max_tokens: int) -> dict[str, float]:
    prompts = torch.randint(model.config.vocab_size, (streams, prompt_tokens), device=model.device)
    clock = FirstTokenClock()
    start = time.perf_counter()
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        max_new_tokens=max_tokens,
        # With no end token every stream runs to its limit, as under `ignore_eos`.
        eos_token_id=None,
        streamer=clock,
    ).cpu()
    seconds = time.perf_counter() - start
    return {
        "tokens_per_second": output[:, prompt_tokens:].numel() / seconds,
        "first_token_ms": 1000 * (clock.first_token_at - start),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--streams", type=int, default=1, help="the size of the batch")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dummy", action="store_true", help="use random weights, so that only config.json is needed")
    options = parser.parse_args()

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = load(options.model, options.device, options.dtype, options.dummy)
    # A GPU picks its attention kernels for each new length, so only a whole run warms it. A CPU needs a few steps.
    warm_up = min(4, options.max_tokens) if options.device == "cpu" else options.max_tokens
    measure(model, options.streams, options.prompt_tokens, warm_up)
    runs = [measure(model, options.streams, options.prompt_tokens, options.max_tokens) for _ in range(options.repeats)]
    print(json.dumps({"runs": runs}))


if __name__ == "__main__":
    main()
