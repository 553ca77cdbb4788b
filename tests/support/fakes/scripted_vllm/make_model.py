"""Writes the folder of a model of one small layer, with a format's markers and template. It runs in vLLM's Python."""

import base64
import json
import sys
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerFast

TURNS = (
    "{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{%- for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content FILTER }}<|im_end|>\n{% endfor %}"
    "{%- if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
# Like the real ones, the second trims each message and opens the reasoning.
TEMPLATES = {
    "qwen3": TURNS.replace("FILTER", "").replace("OPENING", ""),
    "qwen3.5": TURNS.replace("FILTER", "| trim").replace("OPENING", "<think>\n"),
}
HARMONY = {199998: "<|startoftext|>", 199999: "<|endoftext|>", 200002: "<|return|>", 200003: "<|constrain|>"}
HARMONY |= {200005: "<|channel|>", 200006: "<|start|>", 200007: "<|end|>", 200008: "<|message|>", 200012: "<|call|>"}


def qwen_tokenizer(name: str) -> PreTrainedTokenizerFast:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TEMPLATES[name]
    return tokenizer


def harmony_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    """From the vocabulary that vLLM's own Harmony library carries."""
    import openai_harmony
    from transformers.convert_slow_tokenizer import TikTokenConverter

    encoding = openai_harmony.load_harmony_encoding(openai_harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    pieces = (base64.b64encode(bytes(encoding._inner.decode_bytes([token]))).decode() for token in range(min(HARMONY)))
    (folder / "ranks").write_text("".join(f"{piece} {rank}\n" for rank, piece in enumerate(pieces)))
    converted = TikTokenConverter(str(folder / "ranks"), extra_special_tokens=[]).converted()
    converted.add_special_tokens([HARMONY.get(token, f"<|reserved_{token}|>") for token in range(min(HARMONY), 200019)])
    return PreTrainedTokenizerFast(tokenizer_object=converted, eos_token="<|return|>")


def main(name: str, folder: Path) -> None:
    tokenizer = harmony_tokenizer(folder) if name == "gpt-oss" else qwen_tokenizer(name)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "vocab_size": len(tokenizer)}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    ends = [200002, 200012] if name == "gpt-oss" else [tokenizer.eos_token_id]
    kind = {"model_type": "gpt_oss" if name == "gpt-oss" else "llama", "architectures": ["LlamaForCausalLM"]}
    rest = {"eos_token_id": ends, "max_position_embeddings": 131072, "layer_types": ["full_attention"]}
    (folder / "config.json").write_text(json.dumps(sizes | counts | kind | rest))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
