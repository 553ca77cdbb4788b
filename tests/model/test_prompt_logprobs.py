"""A prompt's log-probabilities are transformers', in OpenAI's shape and vLLM's, wherever the request runs."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from bench import accuracy
from support import REAL_MODEL, ROOT, Front, Json, Serve, Server, serving, wait_until
from support.cuts import RESUMABLE, assert_resumes_at_every_token
from support.fakes import checkpoints

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ECHO = {"echo": True, "logprobs": 1, "max_tokens": 3, "seed": 1}


@pytest.fixture(scope="module")
def real() -> Iterator[Server]:
    # A prime, so that chunks end inside KV blocks.
    with serving(REAL_MODEL, "cpu", max_num_batched_tokens=23) as server:
        yield server


def first_choice(server: Server, body: Json) -> Json:
    reply = server.request("POST", COMPLETIONS, body)
    assert reply.status == 200, reply.text
    return reply.json()["choices"][0]


def test_they_are_transformers_even_if_the_prompt_is_cached(real: Server) -> None:
    body = {"prompt": accuracy.TEXT[:400], "prompt_logprobs": 3, "return_token_ids": True} | ECHO
    choice = first_choice(real, body)
    assert first_choice(real, body) == choice
    tokens, echoed = choice["prompt_token_ids"], choice["logprobs"]
    expected = checkpoints.last_logits(checkpoints.load(REAL_MODEL), [tokens[:-1]], len(tokens) - 1)[0].log_softmax(1)
    assert (choice["prompt_logprobs"][0], echoed["token_logprobs"][0], echoed["top_logprobs"][0]) == (None,) * 3
    assert len(echoed["tokens"]) == len(tokens) + 3
    for at, (token, row, listed) in enumerate(zip(tokens[1:], expected, choice["prompt_logprobs"][1:], strict=True), 1):
        ranks = {str(it): int((row > row[it]).sum()) + 1 for it in [token, *row.topk(3).indices.tolist()]}
        assert {it: entry["rank"] for it, entry in listed.items()} == pytest.approx(ranks, rel=0.002)
        assert all(entry["logprob"] == pytest.approx(row[int(it)].item(), abs=1e-3) for it, entry in listed.items())
        own = listed[str(token)]
        assert (echoed["token_logprobs"][at], echoed["tokens"][at]) == (own["logprob"], own["decoded_token"])
        assert len(echoed["top_logprobs"][at]) == (1 if own["rank"] == 1 else 2)


# The vocabulary has no token for the two control characters, and 187 is a byte that begins no character.
@pytest.mark.parametrize(
    "prompt", ["Café 🌊 by the<|im_end|> sea", "a\x04b\x06c d e", [19556, 187, 187, 187, 19556, 19556]]
)
def test_offsets_count_characters_of_the_text_with_its_echo(real: Server, prompt: str | list[int]) -> None:
    (choice,) = real.client.completions.create(model=REAL_MODEL, prompt=prompt, **ECHO).choices
    found = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert all(choice.text.startswith(token, offset) for token, offset in found if "\ufffd" not in token)
    assert choice.logprobs.text_offset == sorted(choice.logprobs.text_offset)


@pytest.mark.parametrize("headers", [{}, RESUMABLE])
def test_responses_that_nobody_reads_count_toward_the_memory_budget(serve: Serve, headers: dict[str, str]) -> None:
    server = serve(devices="sim:0ms")
    body = ECHO | {"prompt": [5] * 190, "n": 128, "logprobs": 20, "prompt_logprobs": 20, "max_tokens": 1}
    unread = server.send(COMPLETIONS, body, headers)
    server.wait_for_metric("vllm:generation_tokens_total", 128)
    assert unread.response.status == 200
    assert server.request("POST", COMPLETIONS, body).status == 429
    unread.close()
    wait_until(lambda: server.request("POST", COMPLETIONS, body).status == 200, "the memory to be free")


def test_a_chat_has_them_beside_its_choices(sim: Server) -> None:
    body = {"messages": [{"role": "user", "content": "the"}], "max_tokens": 2, "n": 2, "prompt_logprobs": "0"}
    reply = sim.request("POST", CHAT, body).json()
    assert [len(it or "") for it in reply["prompt_logprobs"]] == [0] + [1] * (reply["usage"]["prompt_tokens"] - 1)
    assert not any("prompt_logprobs" in choice for choice in reply["choices"])
    assert "prompt_logprobs" not in sim.request("POST", CHAT, body | {"prompt_logprobs": False}).json()


def test_no_tokens_gives_the_prompt_alone(sim: Server) -> None:
    reply = sim.request("POST", COMPLETIONS, ECHO | {"prompt": ["the last", "a"], "max_tokens": 0}).json()
    assert [(it["text"], it["finish_reason"]) for it in reply["choices"]] == [("the last", "length"), ("a", "length")]
    assert ["".join(it["logprobs"]["tokens"]) for it in reply["choices"]] == ["the last", "a"]
    assert (reply["choices"][1]["logprobs"]["token_logprobs"], reply["usage"]["completion_tokens"]) == ([None], 0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt_logprobs": 21}, "from 0 to 20"),
        ({"prompt_logprobs": -1}, "from 0 to 20"),
        ({"prompt_logprobs": "all"}, "whole number"),
        ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
        ({"prompt_logprobs": 20, "n": 7, "prompt": [5] * 4000}, "over the limit of 524288"),
        ({"echo": True, "logprobs": 20, "stream": True, "prompt": [5] * 7000}, "over the limit of 131072"),
        ({"max_tokens": 0}, "max_tokens must be from 1"),
    ],
)
def test_what_cannot_be_given_is_refused(sim: Server, fields: Json, cause: str) -> None:
    reply = sim.request("POST", COMPLETIONS, {"prompt": "the"} | fields)
    assert (reply.status, cause in reply.json()["error"]["message"]) == (400, True), reply.text


@pytest.mark.parametrize(
    "fields", [{"stream": True}, {"prompt_logprobs": 2}, {"max_tokens": 0}, {"max_tokens": 0, "stream": True}]
)
def test_a_cut_anywhere_changes_nothing(sim: Server, serve: Serve, fields: Json) -> None:
    body = ECHO | {"prompt": ["the last word", "a"], "n": 2} | fields
    assert_resumes_at_every_token(sim, serve(max_num_batched_tokens=2), COMPLETIONS, body)


def test_a_stored_string_that_holds_them_still_opens(sim: Server) -> None:
    stored = json.loads((ROOT / "tests/stored/lw1-scores.json").read_text())
    assert sim.request("POST", COMPLETIONS, stored["request"]).json()["choices"] == stored["choices"]


def test_a_worker_and_then_a_pod_die_among_the_largest_request(sim: Server, serve: Serve, front: Front) -> None:
    pods = [serve(devices="sim:5ms") for _ in range(2)]
    gateway = front(*pods)
    body = ECHO | {"prompt": [[300 - own] * 8000 for own in range(32)], "max_tokens": 2}
    call = gateway.send(COMPLETIONS, body)
    pod = wait_until(lambda: next((it for it in pods if it.metric("vllm:num_requests_running")), None), "a prefill")
    os.kill(pod.children()[0], signal.SIGKILL)
    pod = wait_until(lambda: next((it for it in pods if it.metric("vllm:generation_tokens_total") > 8), None), "tokens")
    pod.process.kill()
    assert call.reply().json()["choices"] == sim.request("POST", COMPLETIONS, body).json()["choices"]


def test_lm_evaluation_harness_agrees_with_transformers(real: Server, tmp_path: Path) -> None:
    # The task is the harness's own. Its data cannot be downloaded here, so a folder of that name stands in.
    words, data = accuracy.TEXT.split(), tmp_path / "EleutherAI/lambada_openai"
    data.mkdir(parents=True)
    texts = [" ".join(words[at * 500 :][: 20 + at]) for at in range(24)]
    (data / "test.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))

    def evaluate(model: str, arguments: str, *flags: str) -> tuple[Json, torch.Tensor]:
        line = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments, *flags]
        line += ["--tasks", "lambada_openai", "--batch_size", "8", "--log_samples", "--output_path", model]
        environment = os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_DATASETS_OFFLINE": "1"}
        subprocess.run(line, cwd=tmp_path, env=environment, check=True)
        results, samples = (next((tmp_path / model).rglob(f"{name}_*")).read_text() for name in ("results", "samples"))
        scores = torch.tensor([json.loads(sample)["perplexity"] for sample in samples.splitlines()])
        return json.loads(results)["results"]["lambada_openai"], scores

    ours, our_scores = evaluate("local-completions", f"model={REAL_MODEL},base_url=http://{real.api}{COMPLETIONS}")
    theirs, scores = evaluate("hf", f"pretrained={REAL_MODEL},dtype=float32", "--device", "cpu")
    print(f"lastword: {ours}\ntransformers: {theirs}\nlargest difference: {(our_scores - scores).abs().max()}")
    assert 0 < ours["acc,none"] == theirs["acc,none"] < 1
    assert (len(scores), (our_scores - scores).abs().max() < 1e-3) == (24, True)
