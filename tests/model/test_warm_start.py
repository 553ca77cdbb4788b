"""With --kv-cache-dir, a new worker has the prefixes that an earlier one used, and never a wrong one."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import REAL_MODEL, ROOT, Json, Serve, Server, completion, run
from support.fakes import checkpoints
from support.needs import tool
from support.prefixes import PROMPT, ask, assert_stored_file_loads, stop

PASSED_OVER = "Files in --kv-cache-dir passed over"
SlowDisk = Callable[[int], dict[str, str]]


def reasons(server: Server) -> dict[str, int]:
    server.wait_for_log("Prefixes loaded")
    return {record["reason"]: record["files"] for record in server.logs(PASSED_OVER) if record["level"] == "WARN"}


@pytest.fixture(scope="module")
def slow_disk(tmp_path_factory: pytest.TempPathFactory) -> SlowDisk:
    library = tmp_path_factory.mktemp("disk") / "slow_disk.so"
    source = ROOT / "tests/support/fakes/slow_disk.cpp"
    subprocess.run([tool("g++"), "-shared", "-fPIC", source, "-o", library], check=True)
    return lambda ms: {"LD_PRELOAD": str(library), "SLOW_DISK_MS": str(ms)}


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_the_real_model_answers_alike_from_a_saved_prefix(serve: Serve, tmp_path: Path, quantization: str) -> None:
    flags = {"model": REAL_MODEL, "devices": "cpu", "quantization": quantization, "kv_cache_dir": tmp_path / "new/kv"}
    first = serve(**flags)
    cached, answer = ask(first, PROMPT[:600])
    assert (cached, stop(first)) == (0, 592)
    assert ask(serve(**flags), PROMPT[:600]) == (592, answer)
    assert all(file.stat().st_mode & 0o007 == 0 for file in (tmp_path / "new/kv").iterdir())


def test_files_of_another_model_or_number_format_are_passed_over_and_kept(serve: Serve, tmp_path: Path) -> None:
    model = checkpoints.generate(tmp_path / "model", "qwen2", head_dim=32)
    formats = [{}, {"plain_kernels": True}, {"dtype": "float16"}, {"quantization": "int8"}]
    answers = []
    for at, flags in enumerate(formats):
        server = serve(model=model, devices="cpu", trial="lenient", kv_cache_dir=tmp_path / "kv", **flags)
        reason = "from another model" if "quantization" in flags else "in another number format"
        assert reasons(server) == ({reason: at} if at else {})
        cached, answer = ask(server, PROMPT[:100])
        assert (cached, stop(server)) == (0, 96)
        answers.append(answer)
    for flags, answer in zip(formats, answers, strict=True):
        cached, again = ask(
            serve(model=model, devices="cpu", trial="lenient", kv_cache_dir=tmp_path / "kv", **flags), PROMPT[:100]
        )
        assert (cached, again["text"]) == (96, answer["text"])


def test_a_change_to_one_row_of_the_weights_makes_another_model(serve: Serve, tmp_path: Path) -> None:
    model = checkpoints.generate(tmp_path / "model", "llama")
    first = serve(model=model, devices="cpu", trial="lenient", kv_cache_dir=tmp_path / "kv")
    ask(first, PROMPT[:100])
    stop(first)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][PROMPT[0]] = 1
    save_file(weights, model / "model.safetensors")
    second = serve(model=model, devices="cpu", trial="lenient", kv_cache_dir=tmp_path / "kv")
    assert second.logs("Model found")[0]["fingerprint"] == first.logs("Model found")[0]["fingerprint"]
    assert (reasons(second), ask(second, PROMPT[:100])[0]) == ({"from another model": 1}, 0)


def test_damage_costs_only_what_comes_after_it_and_is_mended_by_the_next_save(serve: Serve, tmp_path: Path) -> None:
    first = serve(kv_cache_dir=tmp_path)
    _, answer = ask(first)
    assert stop(first) == 2000
    files = sorted(tmp_path.iterdir())
    files[3].write_bytes(files[3].read_bytes()[:-100] + bytes(100))
    files[5].write_bytes(files[5].read_bytes()[:2000])
    (tmp_path / "a.lwkv-partial").write_bytes(files[0].read_bytes()[:999])
    (tmp_path / "later.lwkv").write_bytes(b"lwkv\3\0\0\0" + bytes(99))
    os.mkfifo(tmp_path / "pipe.lwkv")

    second = serve(kv_cache_dir=tmp_path)
    assert reasons(second) == {
        "damaged: its checksum is wrong": 1,
        "damaged: its length is wrong": 1,
        "half written": 1,
        "of a version that this release cannot read": 1,
    }
    assert (ask(second), stop(second)) == ((3 * 256, answer), 2000)
    assert ask(serve(kv_cache_dir=tmp_path)) == (2000, answer)


def test_pods_that_stop_together_share_a_folder_within_its_size(serve: Serve, tmp_path: Path) -> None:
    pods = [serve(kv_cache_dir=tmp_path, kv_cache_dir_size="128KiB") for _ in range(4)]
    for own, pod in enumerate(pods):
        answers = [ask(pod)[1], *(ask(pod, [*PROMPT, own, turn, *PROMPT])[1] for turn in range(3))]
    for pod in pods:
        pod.process.terminate()
    assert [pod.wait_exit() for pod in pods] == [0] * 4
    assert 100 << 10 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 128 << 10
    new = serve(kv_cache_dir=tmp_path)
    assert (reasons(new), ask(new)) == ({}, (2000, answers[0]))


def test_a_drained_worker_saves_and_one_that_comes_after_a_crash_loads(serve: Serve, tmp_path: Path) -> None:
    server = serve(devices="sim:1ms,sim:1ms", kv_cache_dir=tmp_path)
    workers = server.wait_for_workers("ready", "ready")
    _, answer = ask(server)
    assert server.control("drain", worker=0).returncode == 0
    server.wait_for_log("Prefixes saved", tokens=2000)
    os.kill(workers[1]["pid"], signal.SIGKILL)
    server.wait_for_log("Prefixes loaded", worker=1, tokens=2000)
    assert ask(server) == (2000, answer)


def test_a_disk_that_hangs_costs_neither_the_release_nor_the_budget(
    serve: Serve, tmp_path: Path, slow_disk: SlowDisk
) -> None:
    server = serve(devices="sim:20ms", kv_cache_dir=tmp_path, grace_period="3s", env=slow_disk(1_000_000))
    ask(server)
    # It runs into the deadline, which leaves the release the least time that it can have.
    next(server.send("/v1/completions", completion(5000), {"Lastword-Resume": "1"}).chunks())
    began = time.monotonic()
    assert stop(server) == 0
    assert time.monotonic() - began < 3
    assert len(server.logs("Worker released")) == 1
    assert "took longer" in server.logs("Not all prefixes were saved")[0]["reason"]


def test_a_slow_disk_gets_the_most_used_prefix_first_and_cannot_hold_up_a_start(
    serve: Serve, tmp_path: Path, slow_disk: SlowDisk
) -> None:
    first = serve(kv_cache_dir=tmp_path, env=slow_disk(400))
    for prompt in ([7] * 257, [7] * 257, PROMPT):
        ask(first, prompt)
    assert 256 <= stop(first) < 2000
    assert ask(serve(kv_cache_dir=tmp_path), [7] * 257)[0] == 256

    stuck = serve(kv_cache_dir=tmp_path, stall_timeout="1s", env=slow_disk(1_000_000))
    assert "took longer" in stuck.wait_for_log("Not all prefixes were loaded")["reason"]
    assert (ask(stuck, [7] * 257)[0], stuck.logs("Worker lost")) == (0, [])


def test_a_folder_that_cannot_be_used_is_a_warning(serve: Serve, tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    server = serve(kv_cache_dir=tmp_path / "file/kv")
    assert str(tmp_path / "file/kv") in server.wait_for_log("Not all prefixes were loaded")["reason"]
    assert (ask(server)[0], stop(server)) == (0, 0)
    serve(kv_cache_dir="/proc").wait_for_log("Nothing can be saved in --kv-cache-dir")
    refused = run("lastword", "serve", kv_cache_dir=tmp_path, no_prefix_cache=True)
    assert (refused.returncode, "cannot go with --no-prefix-cache" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "flags"), [("fused", {}), ("plain", {"plain_kernels": True}), ("int8", {"quantization": "int8"})]
)
def test_files_that_an_earlier_release_saved_still_load(serve: Serve, tmp_path: Path, name: str, flags: Json) -> None:
    dtype = torch.float16 if name == "int8" else torch.float32
    assert_stored_file_loads(serve, name, dtype, tmp_path, devices="cpu", **flags)
