"""Model folders that need no download and no transformers to make."""

import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support import Json, Server

END = "<|end|>"
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
WIDTH = 64


def files(template: object = PLAIN, script: Sequence[str] = ("ok",), special: Sequence[str] = ()) -> dict[str, bytes]:
    """A one-layer Llama whose every answer is the pieces of `script`, a token each, and then its end token.

    Any other text is a token for each byte. The pieces in `special` are special tokens.
    """
    printable = [byte for byte in range(256) if 33 <= byte <= 126 or 161 <= byte <= 172 or byte >= 174]
    others = [byte for byte in range(256) if byte not in printable]
    names = [chr(byte) if byte in printable else chr(256 + others.index(byte)) for byte in range(256)]
    pieces = [piece if piece in special else "".join(names[byte] for byte in piece.encode()) for piece in script]
    vocab = {name: token for token, name in enumerate([*names, *pieces, END])}
    end = vocab[END]
    assert len(vocab) == 257 + len(script), "pieces must differ, and be longer than a byte"
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": vocab[name], "content": name, "special": True, **flags} for name in [*special, END]]
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    config = {"model_type": "llama", "vocab_size": end + 1, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 16384, "eos_token_id": end}
    texts = {
        "config.json": config,
        "tokenizer.json": {"added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model},
        "tokenizer_config.json": {"eos_token": END, "chat_template": template},
    }
    return {name: json.dumps(text).encode() for name, text in texts.items()} | {"model.safetensors": _weights(end + 1)}


def _weights(tokens: int) -> bytes:
    """The layer adds nothing. Every byte's embedding points at the first piece, and each piece's at the next."""
    cells = [(token, at) for token in range(tokens) for at in range(WIDTH)]
    tensors = {
        "model.embed_tokens": ([tokens, WIDTH], [float(at == max(token - 255, 0)) for token, at in cells]),
        "lm_head": ([tokens, WIDTH], [10.0 * (at == token - 256) for token, at in cells]),
    }
    for part in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{part}"] = ([WIDTH], [1.0] * WIDTH)
    for part in [*(f"self_attn.{it}" for it in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{part}_proj"] = ([WIDTH, WIDTH], [0.0] * WIDTH * WIDTH)
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        span = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": span}
        data += struct.pack(f"<{len(values)}f", *values)
    head = json.dumps(header).encode()
    return struct.pack("<Q", len(head)) + head + data


def write(folder: Path, contents: dict[str, bytes]) -> Path:
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def edited(contents: dict[str, bytes], name: str, **changes: object) -> dict[str, bytes]:
    return contents | {name: json.dumps(json.loads(contents[name]) | changes).encode()}


@contextmanager
def tokenizing(folder: Path, **flags: Any) -> Iterator[Server]:
    """A server that can tokenise, which it can before its worker has loaded."""
    with Server(model=folder, devices="cpu", threads=1, load_format="dummy", **flags) as server:
        server.wait_for_log("Model found")
        while server.request("GET", "/v1/models").status != 200:
            assert server.process.poll() is None
        yield server


def prompt_of(server: Server, **chat: object) -> str:
    reply = server.request("POST", "/tokenize", chat)
    assert reply.status == 200, reply.text
    return server.request("POST", "/detokenize", {"tokens": reply.json()["tokens"]}).json()["prompt"]


def say(role: str, content: object, **more: object) -> Json:
    return {"role": role, "content": content, **more}
