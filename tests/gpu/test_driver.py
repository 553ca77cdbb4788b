"""Where an NVIDIA driver cannot be used, the real programs say what they found and what they need."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import BIN, ROOT, Json, Serve, Server, clean_environment
from support.fakes import checkpoints
from support.fakes.stub_gpu import CUDA_HEADERS, H100, V100, driver

# The stub's arguments, and what the log must name.
UNUSABLE: dict[str, tuple[Json, list[str]]] = {
    "old-driver": (
        {"cards": None, "release": "535.183.01", "cuda": 12020},
        ["libcuda.so.535.183.01", "CUDA 12.2", "too old", "driver 580", "gpu-driver-version=latest"],
    ),
    "no-device": ({"cards": []}, ["580.65.06", "finds no GPU", "no CUDA-capable device", "nvidia-smi -L"]),
    "old-card": ({"cards": [V100]}, ["Tesla V100", "compute capability 7.0", "too old", "7.5"]),
}
without_a_real_driver = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has an NVIDIA driver")


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return checkpoints.generate(tmp_path_factory.mktemp("model"), "llama", head_dim=32)


def gpus(env: dict[str, str], *flags: str) -> subprocess.CompletedProcess[str]:
    line = [BIN / "lastword-worker", "gpus", *flags]
    return subprocess.run(line, env=clean_environment() | env, capture_output=True, text=True, check=True)


def refusal(model: Path, env: dict[str, str], devices: str, termination_log: Path) -> str:
    termination_log.touch()
    with Server(model=model, devices=devices, trial="lenient", env=env, termination_log=termination_log) as server:
        assert server.wait_exit() == 1
        reason = server.logs("Worker cannot load the model")[0]["reason"]
    assert reason in termination_log.read_text()
    return reason


@pytest.mark.parametrize("case", UNUSABLE)
def test_auto_warns_why_it_takes_the_cpu(serve: Serve, model: Path, tmp_path: Path, case: str) -> None:
    stub, words = UNUSABLE[case]
    server = serve(model=model, devices="auto", trial="lenient", env=driver(tmp_path, **stub))
    warning = server.wait_for_log("No GPU can be used, so the CPU serves", level="WARN")
    assert [word for word in words if word not in warning["reason"]] == []
    assert [worker["device"] for worker in server.status()["workers"]] == ["cpu"]


@pytest.mark.parametrize("case", UNUSABLE)
def test_a_gpu_that_was_asked_for_is_refused_with_the_cause(model: Path, tmp_path: Path, case: str) -> None:
    stub, words = UNUSABLE[case]
    reason = refusal(model, driver(tmp_path, **stub), "cuda:0", tmp_path / "termination-log")
    assert [word for word in ["cuda:0", *words] if word not in reason] == []


def test_a_gpu_number_past_the_last_is_named(model: Path, tmp_path: Path) -> None:
    assert 'CUDA_VISIBLE_DEVICES="3"' in refusal(model, driver(tmp_path, [H100]), "cuda:3", tmp_path / "log")


@without_a_real_driver
def test_with_no_driver_auto_says_so_and_a_gpu_is_refused(serve: Serve, model: Path, tmp_path: Path) -> None:
    serve(model=model, devices="auto", trial="lenient").wait_for_log("No NVIDIA driver was found, so the CPU serves")
    reason = refusal(model, {}, "cuda:0", tmp_path / "termination-log")
    assert [word for word in ("libcuda.so.1", "LD_LIBRARY_PATH", "/usr/local/nvidia/lib64") if word not in reason] == []


def test_the_worker_counts_usable_cards_whatever_a_toolkit_has_put_on_the_path(tmp_path: Path) -> None:
    env = driver(tmp_path, [H100, V100, H100])
    (tmp_path / "toolkit").mkdir()
    driver(tmp_path / "toolkit", [])
    (tmp_path / "libcuda.so").symlink_to(tmp_path / "toolkit/libcuda.so.1")

    counted = gpus(env)
    assert counted.stdout == "2\n"
    assert counted.stderr.startswith("cuda:1: Tesla V100")
    assert json.loads(gpus(env, "--json").stdout)["usable"] == [0, 2]


SIGNATURES = """
#include <cuda.h>
#include <nvrtc.h>
#include <cstdio>
#include <type_traits>
template <class T> constexpr int size() { if constexpr (requires { sizeof(T); }) return sizeof(T); else return 0; }
template <class T> void show() { printf(" %s%d", std::is_pointer_v<T> ? "*" : "", size<std::remove_pointer_t<T>>()); }
template <class Status, class... Arguments> void show(Status (*)(Arguments...)) { (show<Arguments>(), ...); puts(""); }
"""
# Each type as `SIGNATURES` shows it: its size or, after a star, the size of what it points to.
RUST_TYPES = {"c_int": "4", "c_uint": "4", "Handle": "*0", "*c_void": "*0", "*c_char": "*1", "*c_int": "*4"}
RUST_TYPES |= {"*usize": "*8", "*Handle": "*8", "**c_void": "*8", "**c_char": "*8", "*[u8;16]": "*16"}


def test_the_workers_declarations_are_those_of_nvidias_headers(tmp_path: Path) -> None:
    """Most of these functions can be called only on a GPU."""
    source = (ROOT / "workers/src/torch/cuda/library.rs").read_text()
    declared = dict(re.findall(r"fn ((?:cu|nvrtc)[A-Z]\w+)\(([^)]*)\);", source))
    assert "cuLaunchKernel" in declared
    # A name that the header defines as a macro is the old form of a function that has a new one.
    calls = [f"#ifdef {name}\n#error {name}\n#endif\nshow(decltype(&{name})());" for name in declared]
    (tmp_path / "show.cpp").write_text("\n".join([SIGNATURES, "int main() {", *calls, "}"]))
    subprocess.run(["c++", "-std=c++20", f"-I{CUDA_HEADERS}", "-o", "show", "show.cpp"], cwd=tmp_path, check=True)
    headers = subprocess.run([tmp_path / "show"], capture_output=True, text=True, check=True).stdout.splitlines()

    for (name, arguments), header in zip(declared.items(), headers, strict=True):
        types = re.sub(r"\w+:|mut |const |\s", "", arguments).split(",")
        assert [RUST_TYPES[it] for it in types] == header.split(), name


def test_only_a_worker_on_a_gpu_loads_cudas_kernels(serve: Serve, model: Path, tmp_path: Path) -> None:
    pid = serve(model=model, devices="cpu", trial="lenient").status()["workers"][0]["pid"]
    loaded = set(re.findall(r"/(lib\w+)[^/]*\.so", Path(f"/proc/{pid}/maps").read_text()))
    assert {name for name in loaded if re.search("cu|nccl|nv", name)} == {"libc10_cuda", "libcudart", "libcupti"}
    # The stub's card is no use to CUDA's runtime, which the worker tries once it has found all that it calls.
    assert "CUDA runtime cannot start" in refusal(model, driver(tmp_path, [H100]), "cuda:0", tmp_path / "log")
