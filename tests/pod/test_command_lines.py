"""Command lines that were written for `vllm serve`."""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import BIN, PATIENCE, Front, Server, clean_environment, completion, fake_vllm

OURS = "--devices sim:1ms --port 0 --admin-port 0 --log-format json"


@contextmanager
def running(line: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """The launcher writes its own flags, so a shell puts the line in their place."""
    script = f"exec {BIN / 'lastword'} serve {line} {OURS}"
    with Server(through=["sh", "-c", script, "sh"], env=env) as server:
        server.wait_ready()
        yield server


def refusal(line: str, command: str = "serve") -> str:
    words = [str(BIN / "lastword"), command, *shlex.split(line)]
    done = subprocess.run(words, capture_output=True, text=True, env=clean_environment(), timeout=PATIENCE)
    assert done.returncode == 2, done.stderr
    return done.stderr


def opens(server: Server, key: str) -> bool:
    reply = server.request("POST", "/v1/completions", completion(1, stream=False), {"Authorization": f"Bearer {key}"})
    assert reply.status in (200, 401)
    return reply.status == 200


@pytest.mark.parametrize(
    ("line", "env", "keys"),
    [
        ("--model foo --api-key KEY1 KEY2", {}, "12"),
        ("--api-key KEY1 KEY2 --model foo", {}, "12"),
        ("foo --api_key=KEY1 KEY2 --api-key KEY3", {}, "123"),
        ("--api-key KEY1 KEY2 --dtype auto foo", {}, "12"),
        ("--api-key KEY1 KEY2", {"LASTWORD_MODEL": "foo"}, "12"),
        ("foo '--api-key KEY1' --api-key KEY2 -KEY_3", {}, "12"),
        ("--api-key KEY1 -- foo", {}, "1"),
        ("foo", {"VLLM_API_KEY": "KEY1\n"}, "1"),
        ("foo --api-key KEY2", {"VLLM_API_KEY": "KEY1"}, "2"),
        ("foo", {"VLLM_API_KEY": "KEY1", "LASTWORD_API_KEY": "KEY3"}, "3"),
        ("foo --model bar", {"VLLM_API_KEY": ""}, "123"),
    ],
)
def test_keys_are_told_from_the_model(line: str, env: dict[str, str], keys: str) -> None:
    # Our own flags must come before a `--`.
    line = line.replace("-- foo", f"{OURS} -- foo #")
    with running(line, env) as server:
        assert server.wait_for_log("Model found")["model"] == "foo"
        assert "".join(digit for digit in "123" if opens(server, f"KEY{digit}")) == keys
    assert "KEY" not in "".join(server.lines)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--api-key KEY1 KEY2", "Name the model first"),
        ("--devices sim --api-key KEY1 KEY2", "Name the model first"),
        ("--api-key KEY1 a/KEY2", "Name the model first"),
        ("foo --api-keys KEY1", "did you mean --api-key?"),
        ("--api-key KEY1 KEY2 a/KEY3", "Name the model first"),
        ("--served-model-name a b --api-key KEY1 KEY2", "Name the model first"),
        ("--model foo --admin-token KEY1 KEY2", "named twice"),
        ("foo --api-key KEY1 a/KEY2 --hf-token KEY3 --store redis://:KEY4@host --enable-lora", "--api-key SECRET"),
    ],
)
def test_an_ambiguous_line_is_refused_and_no_secret_is_printed(line: str, cause: str) -> None:
    error = refusal(line)
    assert cause in error
    assert not re.search(r"KEY\d", error)


def test_every_name_is_served_directly_and_through_a_gateway_that_has_several_keys(front: Front) -> None:
    with running("--served-model-name old --served-model-name a b,c --model foo --api-key KEY1 KEY2") as pod:
        assert pod.wait_for_log("Model found")["model"] == "foo"
        gateway = front(pod, through=["sh", "-c", 'exec "$@" --api_key KEY1 KEY2', "sh"])
        for server in (pod, gateway):
            client = server.client.with_options(api_key="KEY2")
            assert [card.id for card in client.models.list()] == ["a", "b,c"]
            assert client.models.retrieve("b,c").id == "b,c"
            assert client.completions.create(model="b,c", prompt="the").model == "a"
            assert not opens(server, "KEY3")
    with running("--served-model-name a foo") as server:
        assert (server.wait_for_log("Model found")["model"], server.status()["models"]) == ("foo", ["a"])


@pytest.mark.parametrize(
    ("given", "context"),
    [
        ("--max_model_len 4k", 4000),
        ("--max-model-len=4K", 4096),
        ("--max-model-len 1.5k", 1500),
        ("--max-model-len -1", 8192),
    ],
)
def test_vllms_spellings_are_read(given: str, context: int) -> None:
    with running(f"foo {given} --max_num_seqs 7 -tp 1 --no-enable-prefix-caching --enable_prefix_caching") as server:
        assert server.wait_for_log("Model found")["context"] == context
        assert server.request("GET", "/health").json()["capacity"] == 7
        replies = [
            server.request("POST", "/v1/completions", completion(1, prompt="x" * 99, stream=False)) for _ in "12"
        ]
        assert replies[1].json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


YARN = (
    """--hf-overrides '{"rope_scaling":{"rope_type":"yarn","factor":2.0,"original_max_position_embeddings":32768}}'"""
)
QUIET = "--disable-access-log-for-endpoints=/health,/metrics,/v1/models"
NIXL = """--kv-transfer-config '{"kv_connector":"NixlConnector", "kv_role":"kv_both"}'"""


# The flags of the Kubernetes guides of vLLM, llm-d and KServe. Contexts are cut to the stand-in's.
@pytest.mark.parametrize(
    "line",
    [
        "meta-llama/Llama-3.2-1B-Instruct",
        "mistralai/Mistral-7B-Instruct-v0.3 --trust-remote-code --enable-chunked-prefill --max_num_batched_tokens 1024",
        f"Qwen/Qwen3-32B {QUIET} --tensor-parallel-size=1 --shutdown-timeout=45",
        f"meta-llama/Llama-3.2-3B-Instruct {QUIET} --disable-hybrid-kv-cache-manager --max_model_len=8192",
        f"Qwen/Qwen3-32B --enable-auto-tool-choice --tool-call-parser=hermes --reasoning-parser=qwen3 {YARN} --seed=42",
        "--model /mnt/models --served-model-name qwen --dtype=bfloat16 --enforce-eager --disable-log-requests",
        "Qwen/Qwen3-8B --hf-overrides.rope_scaling.factor 4 --block-size=128 --gpu-memory-utilization 0.95",
    ],
)
def test_a_guides_line_starts(line: str) -> None:
    with running(line) as server:
        assert opens(server, "any")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--tensor-parallel-size 8 --pipeline-parallel-size 2", "--pipeline-parallel-size"),
        (f"{QUIET} -tp 4 --block-size=128 {NIXL} --no-disable-hybrid-kv-cache-manager", "--kv-transfer-config"),
        ("--tool-call-parser=qwen3_coder --reasoning-parser=nemotron_v3", "nemotron_v3"),
        ("--kv-cache-dtype=fp8 --trust-remote-code", "--kv-cache-dtype"),
        ("--enable-lora --lora-modules a=/one b=/two", "--lora-modules"),
        ("--task=embed", "--task"),
        ("--load-format runai_streamer", "runai_streamer"),
    ],
)
def test_a_flag_that_needs_vllm_is_named_with_the_line_that_runs_it(flags: str, named: str) -> None:
    cause, line = refusal(f"--model a/b --port=8200 {flags} --no-prefix-cache").split("lastword wrap ")
    assert named in cause
    given = [part for word in shlex.split(flags) for part in (word.split("=", 1) if word[0] == "-" else [word])]
    assert shlex.split(line) == ["--port", "8200", "--", "vllm", "serve", "a/b", *given, "--no-enable-prefix-caching"]


def test_the_line_that_is_shown_runs(tmp_path: Path) -> None:
    record = tmp_path / "arguments"
    engine = shlex.join(fake_vllm()[:-1])
    (tmp_path / "vllm").write_text(f'#!/bin/bash\nprintf "%s\\n" "$@" >{record}\nexec {engine} "${{@: -2}}"\n')
    (tmp_path / "vllm").chmod(0o755)
    line = refusal(f"a/b --port 0 --admin-port 0 --log-format json {NIXL}").splitlines()[-1]
    env = {"PATH": f"{tmp_path}:{BIN}:{Path(sys.executable).parent}:/usr/bin:/bin"}
    with Server(through=["sh", "-c", f"exec {line}", "sh"], engine=["unused"], env=env) as server:
        server.wait_ready()
    arguments = record.read_text().splitlines()
    assert (arguments[:3], json.loads(arguments[3])["kv_role"]) == (["serve", "a/b", "--kv-transfer-config"], "kv_both")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("a/b --grpc --port 50051 --trust-remote-code", "only HTTP"),
        ("a/b --otlp-traces-endpoint=http://collector:4317", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
        ("a/b --data-parallel-size 2", "--devices"),
        ("--quantization awq a/b", "vllm serve a/b --quantization awq\n"),
        ("a/b --max-num-seq 2", "did you mean --max-num-seqs?"),
        ("a/b --max-model-len 32x", "32K (32,768)"),
    ],
)
def test_other_refusals_say_what_to_do(line: str, advice: str) -> None:
    assert advice in refusal(line)


def test_vllms_shutdown_timeout_sets_the_grace_unless_that_is_given() -> None:
    def deadline(line: str) -> float:
        with running(f"foo {line}") as server:
            server.control("shutdown")
            return server.wait_for_log("Shutdown initiated")["deadline_seconds"]

    for line, grace in [("--shutdown-timeout 8", 10), ("--grace-period 30 --shutdown-timeout 8", 30)]:
        assert deadline(line) == deadline(f"--grace-period {grace}") != deadline("")


def test_tls_flags_in_a_wrapped_vllms_command_are_sent_before_it() -> None:
    assert "before the `--`" in refusal("-- vllm serve a/b --ssl-certfile c.pem", "wrap")
