"""Guessed tokens change how many steps an answer takes, and nothing else."""

import os
import random
import signal
from collections.abc import Iterator

import pytest

from bench.speculation import CODE, PROSE
from support import REAL_MODEL, Json, Serve, Server, run, serving, text_of, wait_until
from support.cuts import assert_resumes_at_every_token, cuts, events

COMPLETIONS = "/v1/completions"
GUESSED, ACCEPTED = "vllm:spec_decode_num_draft_tokens_total", "vllm:spec_decode_num_accepted_tokens_total"
SCHEMA = {
    "type": "object",
    "properties": {"the_keepers_full_name": {"type": "string", "maxLength": 12}, "steps_to_climb": {"enum": [112, 7]}},
    "required": ["the_keepers_full_name", "steps_to_climb"],
    "additionalProperties": False,
}
QUOTE = {"prompt": f"{PROSE}\n\n{PROSE[:60]}"}
REQUESTS: dict[str, Json] = {
    "greedy": QUOTE | {"temperature": 0},
    "sampled": QUOTE | {"temperature": 0.9, "top_p": 0.95, "n": 2},
    "penalised": {"prompt": CODE + CODE[:30], "frequency_penalty": 0.3, "repetition_penalty": 1.1, "temperature": 0.5},
    "stopped": QUOTE | {"temperature": 0, "stop": "dawn each"},
    "schema": QUOTE | {"structured_outputs": {"json": SCHEMA}},
}
Pair = tuple[Server, Server]


@pytest.fixture(scope="module", params=["none", "int8"])
def real(request: pytest.FixtureRequest) -> Iterator[Pair]:
    """A server with the default, and one with no speculation."""
    with (
        serving(REAL_MODEL, "cpu", quantization=request.param) as on,
        serving(REAL_MODEL, "cpu", quantization=request.param, speculative_tokens=0, threads=1) as off,
    ):
        yield on, off


@pytest.fixture(scope="module")
def guessing() -> Iterator[Server]:
    with serving(devices="sim:0ms", speculative_tokens=9) as server:
        yield server


def choices(server: Server, body: Json) -> list[Json]:
    return server.request("POST", COMPLETIONS, body).json()["choices"]


@pytest.mark.parametrize("name", REQUESTS)
def test_the_real_model_gives_the_same_tokens_and_logprobs(real: Pair, name: str) -> None:
    (on, off), body = real, REQUESTS[name] | {"max_tokens": 40, "seed": 3, "logprobs": 2}
    before = on.metric(ACCEPTED)
    assert choices(on, body) == choices(off, body)
    assert (on.metric(ACCEPTED) > before, off.metric(GUESSED)) == (True, 0)


def test_a_wrong_guess_into_a_costly_branch_of_a_grammar_does_not_fail_the_answer(real: Pair) -> None:
    cat, bang = (real[0].request("POST", "/tokenize", {"prompt": it}).json()["tokens"][0] for it in (" cat", "!"))
    body = {"prompt": " cat" * 40, "temperature": 0, "logit_bias": {str(bang): 100, str(cat): 50}}
    body |= {"guided_regex": "( cat){4}(!| cat(?:(.{0,300}[a-z]{0,300} ?){0,300}))"}
    assert [choices(server, body)[0]["text"] for server in real] == [" cat cat cat cat!"] * 2


def test_a_move_either_way_changes_no_token(real: Pair) -> None:
    body = QUOTE | {"max_tokens": 24, "seed": 5, "temperature": 0.8, "presence_penalty": 0.4, "stream": True}
    for first, second in (real, real[::-1]):
        whole = events(first, COMPLETIONS, body)
        for string, had in list(cuts(whole))[2::7]:
            rest = second.send(COMPLETIONS, body | {"resume": string}).chunks()
            assert text_of([*had, *rest]) == text_of(data for _, data in whole if data)


@pytest.mark.parametrize("seed", range(24))
def test_a_cut_at_any_token_goes_on_alike_without_guesses(guessing: Server, sim: Server, seed: int) -> None:
    choose = random.Random(seed).choice
    body = {"prompt": "the", "max_tokens": 30, "seed": seed, "stream": True, "logit_bias": {"260": 9, "261": 6.5}}
    body |= {
        "temperature": choose([0, 1]),
        "n": choose([1, 2]),
        "frequency_penalty": choose([0, 0.1]),
        "repetition_penalty": choose([1, 1.1]),
        "min_tokens": choose([0, 20]),
        "stop": choose([None, None, " to" * 9]),
        "stop_token_ids": choose([None, None, [261]]),
        "logprobs": choose([None, 1]),
        "guided_regex": choose([None, None, "( to| in){3,9}: forced text( to)+"]),
    }
    assert_resumes_at_every_token(guessing, sim, COMPLETIONS, body)


def test_text_that_a_grammar_forces_takes_few_steps(guessing: Server) -> None:
    forced, before = "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", guessing.metric(ACCEPTED)
    (choice,) = choices(guessing, {"prompt": "the", "max_tokens": 99, "guided_choice": [forced]})
    assert choice["text"] == forced
    assert guessing.metric(ACCEPTED) - before > len(forced) * 2 / 3


def test_a_worker_that_dies_among_guesses_in_a_full_cache_changes_nothing(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:3ms,sim:3ms", speculative_tokens=9, max_model_len=512, kv_cache_tokens=512)
    body = {"prompt": "the", "max_tokens": 500, "logit_bias": {"260": 9, "261": 6}}
    calls = [server.send(COMPLETIONS, body | {"seed": seed}) for seed in range(6)]
    wait_until(lambda: server.metric(ACCEPTED) > 100, "some guesses")
    os.kill(server.children()[0], signal.SIGKILL)
    assert [it.reply().json()["choices"] for it in calls] == [choices(sim, body | {"seed": it}) for it in range(6)]
    assert server.metric("vllm:num_preemptions_total") > 0


def test_vllms_flag_for_it_is_taken_and_a_draft_model_is_left_to_vllm(serve: Serve) -> None:
    server = serve(speculative_config='{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 4}')
    choices(server, {"prompt": "the", "max_tokens": 60, "logit_bias": {"260": 99}})
    assert 30 < server.metric(GUESSED) <= 2 * server.metric("vllm:spec_decode_num_drafts_total")
    refused = run("lastword", "serve", "a/b", speculative_config='{"model": "a/c", "num_speculative_tokens": 2}')
    assert "vllm serve a/b --speculative-config" in refused.stderr
