"""Our own engine's trial generation, on real weights."""

import importlib.util
from pathlib import Path
from types import ModuleType

import pytest

from conftest import Wrap
from support import REAL_MODEL, ROOT, Json, Serve, Server, completion, fake_vllm, wait_until, weights

CPU: Json = {"devices": "cpu", "kv_cache_tokens": 1024, "max_model_len": 1024}


@pytest.mark.parametrize(("flaw", "cause"), [("shuffled", "gave garbage"), ("nan", "not numbers")])
def test_damaged_weights_never_turn_ready(tmp_path: Path, flaw: str, cause: str) -> None:
    (message := tmp_path / "termination-log").touch()
    with Server(model=weights.write(tmp_path / "model", flaw), termination_log=message, **CPU) as server:
        assert server.wait_exit() == 1
        assert not server.logs("Worker ready")
    assert cause in message.read_text()


@pytest.mark.parametrize("flags", [{"model": weights.BASE_MODEL}, {"model": REAL_MODEL, "load_format": "dummy"}])
def test_a_base_model_and_random_weights_that_were_asked_for_pass(serve: Serve, flags: Json) -> None:
    server = serve(trial_every="100ms", stall_timeout="2s", **flags, **CPU)
    first = server.metric("lastword_trial_tokens_total")
    assert server.metric("vllm:prefix_cache_queries_total") == 0
    assert list(server.send("/v1/completions", completion(2)).chunks())
    wait_until(lambda: server.metric("lastword_trial_tokens_total") > first > 0, "another trial")
    assert server.ask("GET", "/health/ready")["trial"]["fitness"] == "sound"


def test_an_operators_prompt_goes_through_the_chat_template() -> None:
    prompts = [f"--trial-prompt=What is the capital of {country}? => paris" for country in ("France", "Japan")]
    with Server("serve", *prompts, model=REAL_MODEL, **CPU) as server:
        assert server.wait_exit() == 1
        assert "--trial-prompt number 2" in server.wait_for_log("Worker failed its trial")["cause"]


@pytest.mark.parametrize("sharded", [False, True])
def test_serve_wrap_and_the_plug_ins_give_files_one_fingerprint(
    serve: Serve, wrap: Wrap, checkpoints: ModuleType, tmp_path: Path, sharded: bool
) -> None:
    model = checkpoints.generate(tmp_path, "llama", sharded=sharded) if sharded else REAL_MODEL
    spec = importlib.util.spec_from_file_location("files", ROOT / "plugin/lastword_files.py")
    assert spec
    assert spec.loader
    spec.loader.exec_module(files := importlib.util.module_from_spec(spec))
    own = serve(model=model, devices="cpu", trial="lenient").ask("GET", "/health/ready")["model"]
    wrapped = wrap(fake_vllm("serve", str(model)))
    assert wait_until(lambda: wrapped.status()["pods"][0]["files"], "a fingerprint") == own
    assert files.fingerprint(str(model), None, None, "auto") == own
