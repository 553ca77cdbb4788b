"""Each model family gives transformers' logits, and what the engine cannot run is refused by name."""

import json
import subprocess
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers

from support import Json, Serve, Server, run
from support.fakes import checkpoints

# Ragged, with one prompt that is nearly all decode, and others that cross KV blocks, chunks and the sliding window.
SEQUENCES = checkpoints.random_sequences([5, 18, 47, 150], checkpoints.TINY["vocab_size"])
DECODED = 4


def rope(theta: float, **scaling: object) -> Json:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | scaling}


LLAMA3 = {"model_type": "llama", "rope_parameters": checkpoints.LLAMA3_ROPE, "tie_word_embeddings": True}
# What `checkpoints.generate` takes, and then, for an old-style config, the keys to set as published models do.
FAMILIES: dict[str, tuple[Json, Json | None]] = {
    "llama2": (
        {"model_type": "llama", "stored": "float16", "num_key_value_heads": 4},
        {"head_dim": ..., "num_key_value_heads": ..., "rope_theta": ...},
    ),
    "llama3": (LLAMA3 | {"stored": "float32"}, None),
    "llama3-old-config-sharded": (LLAMA3 | {"sharded": True}, {}),
    "mistral": ({"model_type": "mistral", "sliding_window": 21, "num_key_value_heads": 1, **rope(1e6)}, None),
    # Qwen2's configs name a window that they have switched off.
    "qwen2": ({"model_type": "qwen2", **rope(1e6)}, {"sliding_window": 8, "use_sliding_window": False}),
    "qwen3": ({"model_type": "qwen3", "head_dim": 40, "rms_norm_eps": 1e-3, **rope(1e6)}, None),
}


@pytest.fixture(scope="module", params=FAMILIES)
def checkpoint(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    recipe, old_style = FAMILIES[request.param]
    folder = checkpoints.generate(tmp_path_factory.mktemp("checkpoint"), **recipe)
    if old_style is not None:
        checkpoints.use_old_style_config(folder)
        checkpoints.edit_config(folder, **old_style)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("sharded" in recipe)
    return folder


def worker_logits(folder: Path, **flags: object) -> subprocess.CompletedProcess[str]:
    return run("lastword-worker", "logits", stdin=json.dumps(SEQUENCES), model=folder, last=DECODED, **flags)


def assert_equal_to_transformers(done: subprocess.CompletedProcess[str], folder: Path) -> None:
    assert done.returncode == 0, done.stderr
    expected = checkpoints.last_logits(checkpoints.load(folder), SEQUENCES, DECODED)
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout)), expected, atol=2e-4, rtol=0)


def refusal(folder: Path, **flags: Any) -> str:
    with Server(model=folder, devices="cpu", trial="lenient", **flags) as server:
        assert server.wait_exit() == 1
        return json.dumps([record for record in server.logs() if record["level"] == "ERROR"])


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_logits_equal_transformers(checkpoint: Path, kernels: str) -> None:
    assert_equal_to_transformers(worker_logits(checkpoint, kernels=kernels, chunk=37), checkpoint)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("bias", {"model_type": "llama", "attention_bias": True, "mlp_bias": True}),
        ("linear", {"model_type": "llama", **rope(1e4, rope_type="linear", factor=4.0)}),
        ("sliding", {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    ],
)
def test_a_rare_option_is_run_rightly_or_refused_by_name(tmp_path: Path, name: str, recipe: Json) -> None:
    done = worker_logits(checkpoints.generate(tmp_path, **recipe))
    if done.returncode == 1:
        assert name in done.stderr.replace(str(tmp_path), "")
    else:
        assert_equal_to_transformers(done, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_factor": 1.5, "beta_fast": 4, "beta_slow": 0.5, "truncate": False},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn_gives_transformers_logits(tmp_path: Path, options: Json) -> None:
    scaling = rope(1e4, rope_type="yarn", factor=4.0, original_max_position_embeddings=128, **options)
    checkpoints.generate(tmp_path, "qwen3", head_dim=32, **scaling)
    assert_equal_to_transformers(worker_logits(tmp_path), tmp_path)


def test_overrides_reach_the_worker_and_stretch_the_context(tmp_path: Path, serve: Serve) -> None:
    checkpoints.generate(tmp_path, "qwen3", head_dim=32, **rope(1e6))
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    server = serve(
        model=tmp_path,
        devices="cpu",
        trial="lenient",
        hf_overrides=json.dumps({"rope_scaling": yarn}),
        max_model_len="2K",
    )
    (prompt,) = checkpoints.random_sequences([600], checkpoints.TINY["vocab_size"])
    request = {"prompt": prompt, "max_tokens": 20, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    tokens = server.request("POST", "/v1/completions", request).json()["choices"][0]["token_ids"]

    checkpoints.edit_config(tmp_path, **rope(1e6, **yarn))
    expected = checkpoints.last_logits(checkpoints.load(tmp_path), [prompt + tokens[:-1]], 20)
    assert tokens == expected[0].argmax(1).tolist()


def test_a_folder_is_served_with_its_own_template_and_sampling_defaults(tmp_path: Path, serve: Serve) -> None:
    checkpoints.generate(tmp_path, "qwen3", sharded=True, head_dim=32)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 1e-4}))
    messages = [{"role": "user", "content": "  a bc de  "}]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    server = serve(model=tmp_path, devices="cpu", trial="lenient", served_model_name="tiny")
    request = {"model": "tiny", "messages": messages, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
    answer = server.request("POST", "/v1/chat/completions", request).json()

    assert answer["prompt_token_ids"] == prompt
    tokens = answer["choices"][0]["token_ids"]
    assert (
        tokens == checkpoints.last_logits(checkpoints.load(tmp_path), [prompt + tokens[:-1]], 20)[0].argmax(1).tolist()
    )


UNSUPPORTED: dict[str, Json] = {
    "gemma2": {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]},
    "quantization_config": {"quantization_config": {"quant_method": "awq", "bits": 4}},
    "dynamic": {"rope_parameters": ..., "rope_theta": 1e4, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "gelu": {"hidden_act": "gelu"},
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_config_is_refused_by_name(tmp_path: Path, name: str) -> None:
    checkpoints.edit_config(checkpoints.generate(tmp_path, "llama"), **UNSUPPORTED[name])
    error = refusal(tmp_path, port=0)
    assert name in error.replace(str(tmp_path), "")
    assert "lastword wrap --port 0" in error
    assert f"-- vllm serve {tmp_path}" in error


def test_a_model_too_large_for_memory_is_refused_before_it_is_loaded(tmp_path: Path) -> None:
    # Each matrix alone is terabytes. Were the check missing, the first allocation would fail and not fill the machine.
    width = 1 << 20
    heads = {"num_attention_heads": width // 256, "num_key_value_heads": width // 256}
    checkpoints.generate_without_weights(tmp_path, "llama", hidden_size=width, intermediate_size=width, **heads)
    checkpoints.edit_config(tmp_path, vocab_size=width)
    assert "does not fit" in refusal(tmp_path, load_format="dummy")
