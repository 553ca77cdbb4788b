"""Fingerprints a model's files, so that lastword can tell new weights from old ones of the same name.

It must give what `fingerprint.rs` gives. Resume strings hold the result, so it must never change.
"""

import functools
import hashlib
import json
import logging
from pathlib import Path

TEXT_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
TEXT_FILES += ["special_tokens_map.json", "chat_template.jinja"]
SAMPLE, DIGEST_BYTES, MOST_HEADER_BYTES = 16 << 10, 12, 100_000_000


@functools.cache
def fingerprint(model: str, revision: str | None, cache: str | None, load_format: str) -> str:
    """In hex. Empty for random weights, and for those that are not safetensors on this machine."""
    try:
        return "" if "dummy" in load_format.lower() else of_folder(folder_of(model, revision, cache))
    except Exception as error:
        logging.getLogger("lastword").info("The model's files have no fingerprint: %r", error)
        return ""


def folder_of(model: str, revision: str | None, cache: str | None) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", cache, revision)
    if not isinstance(config, str):
        raise FileNotFoundError(model)
    return Path(config).parent


def of_folder(folder: Path) -> str:
    whole, index = hashlib.sha256(), folder / "model.safetensors.index.json"
    for path in filter(Path.exists, (folder / name for name in TEXT_FILES)):
        whole.update(hashlib.sha256(path.read_bytes()).digest())
    shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    tensors = {name: digest for shard in sorted(shards) for name, digest in samples(folder / shard).items()}
    whole.update(b"".join(tensors[name] for name in sorted(tensors)))
    return whole.digest()[:DIGEST_BYTES].hex()


def samples(path: Path) -> dict[str, bytes]:
    """A digest of the middle of each tensor."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header, found = json.loads(file.read(min(length, MOST_HEADER_BYTES))), {}
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            file.seek(8 + length + start + max(end - start - SAMPLE, 0) // 2)
            found[name] = hashlib.sha256(file.read(min(end - start, SAMPLE))).digest()[:DIGEST_BYTES]
        return found
