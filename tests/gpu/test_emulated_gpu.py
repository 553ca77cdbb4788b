"""The server on a worker whose CUDA kernels run in the emulator: it starts on each kind of card, and steps down."""

import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import transformers

from support import REAL_MODEL, Json, Serve, Server, wait_until
from support.fakes import checkpoints
from support.fakes.stub_gpu import H100, T4, V100, Card, driver, emulated_programs
from support.prefixes import assert_stored_file_loads

# Longer than a thread block's pass, so that attention is split.
PROMPT = checkpoints.random_sequences([150], checkpoints.TINY["vocab_size"])[0]
LENGTH = 12
OnGpu = Callable[..., Server]


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return checkpoints.generate(tmp_path_factory.mktemp("model"), "qwen2", head_dim=32)


@pytest.fixture(scope="module")
def lastword(tmp_path_factory: pytest.TempPathFactory) -> str:
    return str(emulated_programs(tmp_path_factory.mktemp("bin")) / "lastword")


@pytest.fixture
def on_gpu(serve: Serve, model: Path, lastword: str, tmp_path: Path) -> OnGpu:
    def start(cards: tuple[Card, ...] = (H100,), fault: str | None = None, **flags: object) -> Server:
        env = driver(Path(tempfile.mkdtemp(dir=tmp_path)), list(cards)) | ({"EMULATOR_FAULT": fault} if fault else {})
        return serve(
            **{"model": model, "devices": "auto", "max_num_seqs": 4, "trial": "lenient"} | flags,
            program=lastword,
            env=env,
        )

    return start


def greedy_tokens(server: Server, prompt: list[int], length: int, **fields: object) -> list[int]:
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return server.request("POST", "/v1/completions", body | fields).json()["choices"][0]["token_ids"]


def assert_serves_rightly(server: Server, model: Path) -> None:
    """Each token is transformers' best, or nearly tied with it, given those before it."""
    tokens = greedy_tokens(server, PROMPT, LENGTH)
    logits = checkpoints.last_logits(checkpoints.load(model), [PROMPT + tokens[:-1]], LENGTH)[0]
    assert (logits.amax(1) - logits[range(LENGTH), tokens]).max() < 0.1


def assert_releases_everything(server: Server) -> None:
    server.process.terminate()
    assert server.wait_exit() == 0
    (released,) = server.logs("Worker released")
    assert released["bytes_held"] == 0
    assert released["bytes_freed"] > 1 << 30


def stepped_down(server: Server) -> Json:
    return {level: server.metric("lastword_workers_stepped_down", kernels=level) for level in ("fused", "plain")}


@pytest.mark.parametrize(
    ("card", "flags", "dtype", "kernels"),
    [
        (H100, {}, "bfloat16", "graphs"),
        (H100, {"enforce_eager": True}, "bfloat16", "fused"),
        (T4, {}, "float16", "graphs"),
        (T4, {"plain_kernels": True}, "float16", "plain"),
    ],
    ids=str,
)
def test_a_sound_card_serves_as_asked(
    on_gpu: OnGpu, model: Path, card: Card, flags: Json, dtype: str, kernels: str
) -> None:
    server = on_gpu([card], **flags)
    assert card[0] in server.wait_for_log("Worker ready", device="cuda:0", dtype=dtype, kernels=kernels)["card"]
    (worker,) = server.status()["workers"]
    assert (worker["kernels"], worker["step_down"], worker["restarts"]) == (kernels, None, 0)
    assert stepped_down(server) == {"fused": 0, "plain": 0}
    assert_serves_rightly(server, model)
    assert_releases_everything(server)


def test_auto_leaves_an_old_card_out_and_names_each_uuid_as_nvidia_smi_does(on_gpu: OnGpu) -> None:
    server = on_gpu([H100, V100, ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 80)])
    assert "cuda:1: Tesla V100" in server.wait_for_log("A GPU is left out", level="WARN")["reason"]
    assert [(worker["device"], worker["uuid"]) for worker in server.wait_for_workers("ready", "ready")] == [
        ("cuda:0", "GPU-00112233-4455-6677-8899-aabbccddeeff"),
        ("cuda:2", "MIG-02132435-4657-6879-8a9b-acbdcedff001"),
    ]


# What `EMULATOR_FAULT` takes, the kernels that then serve, and words of the reason.
FAULTS = {
    "capture-fails": ("capture-fails", "fused", "when stream is capturing"),
    "wrong-graph": ("idle-graphs", "fused", "the graph for 1 rows"),
    "capture-crashes": ("capture-aborts", "fused", "SIGABRT"),
    "capture-hangs": ("capture-freezes", "fused", "hung"),
    "no-compile": ("struct Running=>strict Running", "plain", "do not compile"),
    "launch-fails": ("launch-fails", "plain", "illegal memory access"),
    "wrong-attention": ("total *= shrink=>total *= 1", "plain", "attend"),
    "wrong-flash": ("wrong-flash", "plain", "attend"),
    "wrong-sampling": ("chosen = top.token=>chosen = 0", "plain", "sampling"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_failed_check_steps_down_once_and_says_why(on_gpu: OnGpu, model: Path, case: str) -> None:
    fault, kernels, words = FAULTS[case]
    server = on_gpu(fault=fault, stall_timeout="5s")
    assert_serves_rightly(server, model)
    # A later restart goes straight to the kernels that work.
    os.kill(server.children()[0], signal.SIGKILL)
    wait_until(lambda: len(server.logs("Worker ready")) == 2, "the restart")

    (worker,) = server.wait_for_workers("ready")
    assert (worker["kernels"], worker["restarts"]) == (kernels, 2)
    assert words in worker["step_down"]
    assert stepped_down(server) == {"fused": 0, "plain": 0} | {kernels: 1}
    assert worker["step_down"] in server.control("status").stdout
    assert_releases_everything(server)
    assert [(it["level"], it["reason"]) for it in server.logs("Worker stepped down")] == [("WARN", worker["step_down"])]
    assert [it for it in server.logs() if it["level"] == "ERROR"] == []


def test_a_worker_that_is_killed_in_a_check_does_not_step_down(model: Path, lastword: str, tmp_path: Path) -> None:
    env = driver(tmp_path, [H100]) | {"EMULATOR_FAULT": "capture-freezes"}
    with Server(
        program=lastword, model=model, devices="cuda:0", trial="lenient", max_num_seqs=2, stall_timeout="10m", env=env
    ) as server:
        pid = server.wait_for_log("Worker starting")["pid"]
        wait_until(lambda: "T (stopped)" in Path(f"/proc/{pid}/status").read_text(), "the capture")
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: len(server.logs("Worker starting")) == 2, "the restart")
        assert server.status()["workers"][0]["step_down"] is None


@pytest.mark.parametrize(("card", "dtype", "words"), [(H100, "float32", "float32"), (T4, "bfloat16", "no bfloat16")])
def test_what_the_fused_kernels_cannot_run_is_served_plainly(
    on_gpu: OnGpu, model: Path, card: Card, dtype: str, words: str
) -> None:
    server = on_gpu([card], dtype=dtype)
    assert words in server.wait_for_log("Worker stepped down", kernels="plain")["reason"]
    assert server.status()["workers"][0]["restarts"] == 0
    assert_serves_rightly(server, model)


def test_a_cpu_says_once_why_it_is_on_the_plain_kernels(serve: Serve, tmp_path: Path) -> None:
    server = serve(model=checkpoints.generate(tmp_path, "qwen3", head_dim=40), devices="cpu", trial="lenient")
    os.kill(server.children()[0], signal.SIGKILL)
    wait_until(lambda: len(server.logs("Worker ready")) == 2, "the restart")
    assert [it["reason"] for it in server.logs("Worker stepped down")] == ["head_dim 40 is not a multiple of 16"]
    assert stepped_down(server) == {"fused": 0, "plain": 1}


def test_a_model_that_overflows_float16_is_refused_and_not_served(lastword: str, tmp_path: Path) -> None:
    loud = checkpoints.load(checkpoints.generate(tmp_path, "llama", head_dim=32), "bfloat16")
    loud.model.layers[0].mlp.down_proj.weight.data *= 1e6
    loud.save_pretrained(tmp_path)
    with Server(program=lastword, model=tmp_path, devices="cuda:0", env=driver(tmp_path, [T4])) as server:
        assert server.wait_exit() == 1
        assert "not numbers in float16" in server.logs("Worker cannot load the model")[0]["reason"]
        assert server.logs("Worker ready") == []


def test_the_real_model_gives_transformers_tokens_on_graphs_with_a_penalty(on_gpu: OnGpu) -> None:
    text = "The keeper of the lighthouse wrote down all that he saw. " * 6 + "The keeper"
    prompt = transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode(text)
    reference = checkpoints.load(REAL_MODEL)
    server = on_gpu(model=REAL_MODEL, dtype="float16", max_num_seqs=1, max_model_len=128, stall_timeout="2m")
    assert server.status()["workers"][0]["kernels"] == "graphs"

    answers = []
    for penalty in (1.0, 2.0):
        options = {"do_sample": False, "max_new_tokens": LENGTH, "eos_token_id": None, "repetition_penalty": penalty}
        answers.append(reference.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist())
        assert greedy_tokens(server, prompt, LENGTH, repetition_penalty=penalty) == answers[-1]
    assert answers[0] != answers[1]


def test_a_saved_prefix_and_guesses_serve_rightly(on_gpu: OnGpu, model: Path, tmp_path: Path) -> None:
    first = on_gpu(kv_cache_dir=tmp_path / "kv")
    assert_serves_rightly(first, model)
    assert_releases_everything(first)
    second = on_gpu(kv_cache_dir=tmp_path / "kv", speculative_tokens=3)
    assert_serves_rightly(second, model)
    assert second.metric("vllm:prefix_cache_hits_total") == 144
    assert greedy_tokens(second, [7], 20, logit_bias={"7": 100}) == [7] * 20
    assert second.metric("vllm:spec_decode_num_accepted_tokens_total") > 8


@pytest.mark.parametrize(("name", "flags"), [("cuda", {}), ("cuda-plain", {"plain_kernels": True})])
def test_files_that_an_earlier_release_saved_still_load(on_gpu: OnGpu, tmp_path: Path, name: str, flags: Json) -> None:
    assert_stored_file_loads(on_gpu, name, torch.bfloat16, tmp_path, **flags)
