"""Convert a SmolLM2 checkpoint (Hugging Face layout) to an f16 GGUF for llama.cpp.

    python to_gguf.py MODEL_DIR OUT.gguf

Needs gguf, safetensors and torch. Covers only what SmolLM2 uses: the Llama
architecture without biases or RoPE scaling, and its byte-level BPE tokenizer.
Other models are refused, because they would convert but give wrong output.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
from safetensors.torch import load_file


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def check_supported(config: Any, tokenizer: Any) -> None:
    if config["model_type"] != "llama":
        raise SystemExit(f"unsupported model_type: {config['model_type']}")
    for key in ("rope_scaling", "attention_bias", "mlp_bias"):
        if config.get(key):
            raise SystemExit(f"unsupported config field: {key}")
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != ["Digits", "ByteLevel"]:
        raise SystemExit("unsupported tokenizer: expected SmolLM's pre-tokenizer")


def add_hyperparameters(writer: Any, config: Any) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(writer: Any, config: Any, tokenizer: Any, chat_template: str) -> None:
    tokens = [f"[PAD{i}]" for i in range(config["vocab_size"])]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for text, i in tokenizer["model"]["vocab"].items():
        tokens[i], types[i] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    # tokenizer.json holds a merge as "a b" or, in newer files, as ["a", "b"].
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]

    writer.add_tokenizer_model("gpt2")  # llama.cpp's name for byte-level BPE
    writer.add_tokenizer_pre("smollm")  # single digits, then GPT-2's regex
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)  # the chat template supplies it
    writer.add_chat_template(chat_template)


def interleave_rope(weight: Any, heads: int) -> Any:
    """Reorder each head's rows: transformers rotates dimensions (i, i + d/2)
    together, llama.cpp rotates (2i, 2i + 1)."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def add_tensors(writer: Any, config: Any, model_dir: Path) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    shards = sorted(model_dir.glob("*.safetensors"))
    if not shards:
        raise SystemExit(f"no .safetensors files in {model_dir}")
    # With tied embeddings there is no lm_head; llama.cpp then reuses token_embd.
    for shard in shards:
        for name, tensor in load_file(shard).items():
            target = names.get_name(name, try_suffixes=(".weight",))
            if target is None:
                raise SystemExit(f"unknown tensor: {name}")
            if name.endswith("q_proj.weight"):
                tensor = interleave_rope(tensor, config["num_attention_heads"])
            elif name.endswith("k_proj.weight"):
                tensor = interleave_rope(tensor, config["num_key_value_heads"])
            # llama.cpp wants the norm vectors in float32.
            tensor = tensor.float() if tensor.ndim == 1 else tensor.half()
            writer.add_tensor(target, tensor.contiguous().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir", type=Path, help="folder with config.json and the weights")
    parser.add_argument("output", type=Path, help="GGUF file to write")
    args = parser.parse_args()

    config = read_json(args.model_dir / "config.json")
    tokenizer = read_json(args.model_dir / "tokenizer.json")
    chat_template = read_json(args.model_dir / "tokenizer_config.json")["chat_template"]
    check_supported(config, tokenizer)

    writer = gguf.GGUFWriter(args.output, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, config, tokenizer, chat_template)
    add_tensors(writer, config, args.model_dir)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
