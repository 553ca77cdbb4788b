"""A few cases on real engines that never repeat themselves: with noise in their logits, or with a scripted model."""

from collections.abc import Iterator

import pytest

from engines import scripted_formats
from lastword_check import CASES, chunks_of, cut_everywhere, gather, stream
from support import Server, wrapping
from support.engines import (
    BAD_TOKENS,
    PATIENT,
    SMOL,
    assert_known_through_routers,
    assert_weights_are_known,
    real,
    wait_for_trials,
)

pytestmark = pytest.mark.real_engines

VALID = {"equal", "different"}


@pytest.fixture(scope="class")
def stock_vllm(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    command, env = scripted_formats.server(request.cls.FORMAT, tmp_path_factory.mktemp("model"))
    with wrapping(command, env=env, no_plugin=True, **PATIENT) as server:
        yield server


@pytest.fixture(scope="class")
def sglang() -> Iterator[Server]:
    with wrapping(real("sglang", "--tool-call-parser=qwen"), env={"JITTER": "0.3"}, **PATIENT) as server:
        yield server


class TestStockVllmInQwensFormat:
    """The script draws each word anew, so a call that goes on shows that its ids were forced."""

    FORMAT = "qwen3"

    def test_it_passes_its_trial(self, stock_vllm: Server) -> None:
        (pod,) = wait_for_trials(stock_vllm)
        assert (pod["promise"], pod["closed"]) == ("continue", [])
        assert set(pod["passed"]) >= {"prompt_text", "completion", "forcing", "whole"}

    @pytest.mark.parametrize("case", scripted_formats.CASES)
    def test_every_kind_goes_on(self, stock_vllm: Server, case: str) -> None:
        wait_for_trials(stock_vllm)
        body, address = scripted_formats.CASES[case], stock_vllm.api
        assert set(cut_everywhere(address, address, body, 8, oracle=scripted_formats.fault_of)) <= VALID

    @pytest.mark.parametrize("case", scripted_formats.WITH_TOKENS)
    def test_a_client_that_sees_each_token_goes_on_from_half_a_character_and_from_held_text(
        self, stock_vllm: Server, case: str
    ) -> None:
        wait_for_trials(stock_vllm)
        body, address = scripted_formats.WITH_TOKENS[case], stock_vllm.api
        assert set(cut_everywhere(address, address, body, oracle=scripted_formats.fault_of)) <= VALID


class TestStockVllmInHarmony:
    """We parse this format ourselves, and with a grammar each of its messages takes a request of its own."""

    FORMAT = "gpt-oss"

    @pytest.mark.parametrize("case", [it for it in scripted_formats.CASES if it not in ("stop strings", "logprobs")])
    def test_every_kind_that_is_promised_goes_on(self, stock_vllm: Server, case: str) -> None:
        wait_for_trials(stock_vllm)
        body, address = scripted_formats.CASES[case], stock_vllm.api
        assert set(cut_everywhere(address, address, body, 6, oracle=scripted_formats.fault_of)) <= VALID

    def test_a_call_that_is_not_strict_goes_on_outside_its_schema(self, stock_vllm: Server) -> None:
        wait_for_trials(stock_vllm)
        tool = {"name": "note", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
        body = scripted_formats.case("call", tools=[{"type": "function", "function": tool}], tool_choice="required")
        whole = stream(stock_vllm.api, body)
        had = whole[: next(at for at, (_, chunk) in enumerate(whole) if "'arguments': 'age'" in str(chunk))]
        rest = stream(stock_vllm.api, body | {"resume": "".join(piece for piece, _ in had)})
        assert scripted_formats.fault_of(body, gather(chunks_of(had + rest))) is None


class TestSglang:
    def test_it_passes_its_trial_with_the_plug_in_and_without(self, sglang: Server) -> None:
        assert wait_for_trials(sglang)[0]["passed"][:2] == ["output", "prompt_text"]

    def test_its_weights_are_known_by_their_files_and_their_scores(self, sglang: Server) -> None:
        assert_weights_are_known(sglang)

    @pytest.mark.routers
    def test_its_plug_in_is_found_through_a_router(self, sglang: Server) -> None:
        assert_known_through_routers(sglang, "sglang")

    @pytest.mark.parametrize("case", ["n=3", "chat logprobs", "two prompts", "tool call"])
    def test_a_cut_answer_goes_on(self, sglang: Server, case: str) -> None:
        assert set(cut_everywhere(sglang.api, sglang.api, CASES[case] | SMOL, 4)) <= VALID

    @pytest.mark.parametrize(("case", "tokens", "cause"), BAD_TOKENS)
    def test_bad_tokens_harm_only_their_own_request(self, sglang: Server, case: str, tokens: str, cause: str) -> None:
        body = CASES[case] | SMOL | {"custom_params": {"lastword_tokens": tokens}}
        assert cause in gather(chunks_of(stream(sglang.api, body)))["error"]["message"]
        assert sglang.metric("lastword_worker_restarts_total") == 0
