"""--quantization int8 stays close to float32, is exact with itself, and is another model."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from bench import accuracy
from support import REAL_MODEL, Serve, Server, run, serving
from support.cuts import cuts, events
from support.fakes import checkpoints

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def int8() -> Iterator[Server]:
    with serving(REAL_MODEL, "cpu", quantization="int8") as server:
        yield server


def logits(folder: Path, sequences: list[list[int]], **flags: object) -> torch.Tensor:
    done = run("lastword-worker", "logits", stdin=json.dumps(sequences), model=folder, int8=True, last=3, **flags)
    assert done.returncode == 0, done.stderr
    return torch.tensor(json.loads(done.stdout))


@pytest.mark.parametrize(("family", "stored"), [("llama", "float16"), ("qwen2", "float32"), ("qwen3", "bfloat16")])
def test_logits_are_near_float32s_and_do_not_depend_on_the_batch(tmp_path: Path, family: str, stored: str) -> None:
    shape = {"head_dim": 32, "intermediate_size": 301, "tie_word_embeddings": family == "qwen3"}
    folder = checkpoints.generate(tmp_path, family, stored, **shape)
    sequences = checkpoints.random_sequences([3, 40, 150], checkpoints.TINY["vocab_size"])
    ours, exact = logits(folder, sequences), checkpoints.last_logits(checkpoints.load(folder), sequences, 3)
    assert 1e-3 < (ours - exact).norm() / exact.norm() < 0.05
    assert torch.equal(logits(folder, sequences[2:], chunk=7)[0], ours[2])


def test_the_real_models_perplexity_is_within_a_percent(int8: Server) -> None:
    tokens = int8.request("POST", "/tokenize", {"prompt": accuracy.TEXT[:12_000]}).json()["tokens"]
    chunks = [tokens[at * accuracy.CHUNK :][: accuracy.CHUNK] for at in range(4)]
    ours = accuracy.of_server(lambda path, body: int8.request("POST", path, body).json(), chunks)
    assert ours == pytest.approx(accuracy.of_transformers(REAL_MODEL, chunks, "cpu"), rel=0.01)


def test_an_answer_does_not_move_between_it_and_the_unquantised_model(int8: Server, serve: Serve) -> None:
    body = {"prompt": "The sea", "max_tokens": 4, "stream": True}
    string, _ = next(cuts(events(int8, COMPLETIONS, body)))
    reply = serve(model=REAL_MODEL, devices="cpu").request("POST", COMPLETIONS, body | {"resume": string})
    assert (reply.status, reply.json()["error"]["code"]) == (409, "model_mismatch")
    assert int8.logs("Worker ready")[0]["dtype"] == "int8"


def test_where_it_cannot_run_it_says_so(tmp_path: Path) -> None:
    folder = checkpoints.generate(tmp_path, "llama", head_dim=24)
    for flags, cause in [
        ({"devices": "cuda:0"}, "runs only on a CPU"),
        ({"devices": "cpu", "plain_kernels": True}, "cannot go with --plain-kernels"),
        ({"devices": "cpu"}, "needs lastword's own CPU kernels: head_dim 24"),
    ]:
        done = run("lastword", "serve", model=folder, port=0, admin_port=0, quantization="INT8", **flags)
        assert done.returncode != 0
        assert cause in done.stderr + done.stdout
