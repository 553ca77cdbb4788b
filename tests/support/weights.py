"""Copies of SmolLM2-135M with other weights."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from support import REAL_MODEL

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
# Of each matrix's own spread.
LIGHT_CHANGE = 0.03


def downloaded(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"))


def write(folder: Path, weights: str) -> Path:
    """`instruct`, `base`, `changed`, `shuffled` or `nan`. Nothing but the weights differs."""
    shutil.copytree(
        downloaded(REAL_MODEL), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors", "*.onnx")
    )
    tensors = load_file(downloaded(BASE_MODEL if weights == "base" else REAL_MODEL) / "model.safetensors")
    source = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if weights == "changed" and name.endswith("proj.weight"):
            tensors[name] = (tensor + LIGHT_CHANGE * tensor.std() * torch.randn(tensor.shape, generator=source)).to(
                tensor.dtype
            )
        elif weights == "shuffled" and ".layers.15." in name:
            tensors[name] = tensor.flatten()[torch.randperm(tensor.numel(), generator=source)].view_as(tensor)
    if weights == "nan":
        tensors["model.norm.weight"][0] = torch.nan
    # An engine that still runs may have the old file mapped.
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
