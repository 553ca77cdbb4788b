"""Generates small checkpoints with transformers, so that a model family can be checked with nothing downloaded."""

import itertools
import json
import os
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Has the programs use this Python's libtorch, wherever they were built. A node may need its path to find the driver.
WITH_TORCH = {"LIBTORCH": str(Path(torch.__file__).parent)}
WITH_TORCH |= {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
BEGIN, END = "<|begin|>", "<|end|>"
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role }}: {{ message.content.strip() }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# The short original context puts frequencies in all three of the scaling's bands, and makes a short prompt feel it.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# The vocabulary is odd, as a fine-tune's often is, so that no kernel can count on a round number.
TINY = {
    "vocab_size": 419,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
}

transformers.logging.disable_progress_bar()


def generate(folder: Path, model_type: str, stored: str = "bfloat16", sharded: bool = False, **config: Any) -> Path:
    """Writes a whole model folder. `config` overrides `TINY`, and the same arguments give the same weights."""
    model = transformers.AutoModelForCausalLM.from_config(_config(model_type, config))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = _weights(name, torch.randn(parameter.shape, generator=generator))
    model.to(getattr(torch, stored))
    size = sum(parameter.nbytes for parameter in model.parameters())
    model.save_pretrained(folder, max_shard_size=size // 3 if sharded else 2 * size)
    _write_tokenizer(folder, model.config.vocab_size)
    return folder


def generate_without_weights(folder: Path, model_type: str, **config: Any) -> Path:
    """Writes all that `--load-format dummy` needs."""
    made = _config(model_type, config)
    made.save_pretrained(folder)
    _write_tokenizer(folder, made.vocab_size)
    return folder


def edit_config(folder: Path, **changes: Any) -> None:
    """Sets keys of `config.json` behind transformers' back. `...` removes a key."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}, indent=2))


def use_old_style_config(folder: Path) -> None:
    """Respells `config.json` as transformers 4 wrote it, which is how most published models have it."""
    config = json.loads((folder / "config.json").read_text())
    rope = config["rope_parameters"]
    theta = rope.pop("rope_theta")
    scaling = None if rope["rope_type"] == "default" else rope
    edit_config(folder, rope_theta=theta, rope_scaling=scaling, torch_dtype=config["dtype"])
    edit_config(folder, rope_parameters=..., dtype=..., layer_types=...)


def load(folder: Path | str, dtype: str = "float32", device: str = "cpu") -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    return model.to(device).eval()


def last_logits(model: Any, sequences: list[list[int]], last: int) -> torch.Tensor:
    """The logits after each of the last tokens, as `[sequence][last][vocabulary]`. Each sequence runs alone."""
    with torch.inference_mode():
        rows = [model(torch.tensor([tokens], device=model.device)).logits[0, -last:] for tokens in sequences]
        return torch.stack(rows).float().cpu()


def random_sequences(lengths: list[int], vocab_size: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(2, vocab_size, (length,), generator=generator).tolist() for length in lengths]


def _config(model_type: str, config: dict[str, Any]) -> Any:
    # A copy, because transformers writes into the dictionaries that it is given.
    return transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(TINY | config)))


def _weights(name: str, noise: torch.Tensor) -> torch.Tensor:
    """transformers starts norms at 1, biases at 0 and attention flat, which would hide a mistake in any of them."""
    if "norm" in name:
        return 1 + 0.25 * noise
    if name.endswith("bias"):
        return 0.5 * noise
    gain = 1.5 if any(part in name for part in ("q_proj", "k_proj", "embed_tokens", "lm_head")) else 1.0
    return gain * noise / noise.shape[1] ** 0.5


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A byte-level BPE whose merges spell out " a", " b", ... " aa", " ab", ... until the vocabulary is full."""
    single = [BEGIN, END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = ("Ġ" + "".join(letters) for letters in itertools.chain.from_iterable(spellings))
    merged = list(itertools.islice(words, vocab_size - len(single)))
    vocab = {token: index for index, token in enumerate(single + merged)}
    tokenizer = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BEGIN, END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BEGIN, "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
