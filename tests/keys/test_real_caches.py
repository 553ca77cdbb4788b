"""Real vLLM and SGLang keep a cache for each key, through the gateway."""

import json
from pathlib import Path

import pytest

from conftest import Start
from keys.holders import ANN, BOB, COMPLETIONS, PROMPT, assert_each_has_a_cache_of_its_own, bearer, cached
from support import Engine, Front, Server
from support.engines import SMOL, real, wait_for_trials
from support.readers import RESPONSES

pytestmark = pytest.mark.real_engines


def assert_a_response_is_its_keys_alone(gateway: Server) -> None:
    body = SMOL | {"input": "river " * 300, "max_output_tokens": 1}
    made = [gateway.request("POST", RESPONSES, body, bearer(key)).json() for key in (ANN, BOB, ANN)]
    assert [it["usage"]["input_tokens_details"]["cached_tokens"] > 0 for it in made] == [False, False, True]
    found = [gateway.request("GET", f"{RESPONSES}/{made[0]['id']}", headers=bearer(key)).status for key in (ANN, BOB)]
    assert found == [200, 404]


def assert_a_continued_answer_is_cached_for_its_key_alone(gateway: Server, engine: Engine) -> None:
    """Bob begins the answer, so all that Ann has cached of it is from its continuation."""
    fields = SMOL | {"prompt": PROMPT[::-1]}
    body = fields | {"max_tokens": 8, "stream": True, "ignore_eos": True, "temperature": 0}
    lines = gateway.request("POST", COMPLETIONS, body, bearer(BOB) | {"Lastword-Resume": "1"}).text.splitlines()
    resume = "".join([line.removeprefix("resume: ") for line in lines if line.startswith("resume: ")][:3])
    *_, last, done = gateway.send(COMPLETIONS, body | {"resume": resume}, bearer(ANN)).events()
    assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert cached(gateway, ANN, **fields) >= 256
    assert cached(engine, ANN, **fields) == 0


def test_vllm_that_checks_the_keys_itself(start: Start, front: Front, keys: Path) -> None:
    engine = start(real("vllm", "--enable-prompt-tokens-details", "--api-key", ANN, BOB))
    assert_each_has_a_cache_of_its_own(front(engine), **SMOL)
    gateway = front(engine, api_key_file=keys)
    wait_for_trials(gateway)
    assert_a_response_is_its_keys_alone(gateway)
    assert_a_continued_answer_is_cached_for_its_key_alone(gateway, engine)


def test_sglang_behind_a_gateway_that_checks_them(start: Start, front: Front, keys: Path) -> None:
    engine = start(real("sglang", "--enable-cache-report"))
    gateway = front(engine, api_key_file=keys)
    wait_for_trials(gateway)
    assert_each_has_a_cache_of_its_own(gateway, **SMOL)
    assert_a_response_is_its_keys_alone(gateway)
    assert_a_continued_answer_is_cached_for_its_key_alone(gateway, engine)
