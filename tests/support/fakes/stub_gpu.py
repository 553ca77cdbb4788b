"""A machine with NVIDIA's driver and no GPU: a stub that lists cards, and a worker that runs kernels in an emulator."""

import json
import shutil
import subprocess
from pathlib import Path

import torch

from support import BIN

CUDA_HEADERS = Path(torch.__file__).parent.parent / "nvidia/cu13/include"
# A name, and the compute capability times 10.
Card = tuple[str, int]
H100, T4, V100 = ("NVIDIA H100 80GB HBM3", 90), ("Tesla T4", 75), ("Tesla V100-SXM2-16GB", 70)


def driver(folder: Path, cards: list[Card] | None, release: str = "580.65.06", cuda: int = 13000) -> dict[str, str]:
    """Builds the stub, and returns the environment that finds it."""
    library = folder / f"libcuda.so.{release}"
    line = ["c++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{CUDA_HEADERS}", f"-DCUDA={cuda}"]
    if cards is not None:
        line.append("-DCARDS=" + json.dumps(cards).replace("[", "{").replace("]", "}"))
    subprocess.run([*line, "-o", library, Path(__file__).with_name("stub_driver.cpp")], check=True)
    (folder / "libcuda.so.1").symlink_to(library)
    return {"LD_LIBRARY_PATH": str(folder)}


def emulated_programs(folder: Path) -> Path:
    """The programs, with the emulated worker in place of the real one. `lastword` looks beside its own real file."""
    for program in ("lastword", "lastword-perf"):
        shutil.copy(BIN / program, folder)
    shutil.copy(BIN / "examples/emulated-worker", folder / "lastword-worker")
    return folder
