"""Another engine's answer, cut at every token, is equal or ends in a plain error. The engine is the fake vLLM."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from conftest import Start
from engine_cuts import CASES, chat, chunks_of, cut_everywhere, gather, stream
from engines import fake_vllm, wrapping
from harness import ROOT, Front, Json, Server

FAKE_CASES = {name: body for name, body in CASES.items() if name != "reasoning"} | {
    "long text": chat("Hi", max_tokens=60),
    "ids": chat("Hi", max_tokens=40, return_token_ids=True),
    "completion with ids": {"prompt": "Hi", "seed": 1, "max_tokens": 40, "return_token_ids": True},
    "chat logprobs": chat("Hi", logprobs=True, top_logprobs=1),
    "newer limit": chat("Hi", max_tokens=None, max_completion_tokens=9),
    "default limit": {"prompt": "Hi", "seed": 1},
    "running usage": chat("Hi", stream_options={"include_usage": True, "continuous_usage_stats": True}),
    "hidden reasoning": chat("Hi", include_reasoning=False),
}
SERVERS = {
    "plug-in": ["--plugin=on"],
    "stock": [],
    "plug-in, reasoning": ["--plugin=on", "--reasoning"],
    "stock, reasoning": ["--reasoning"],
    "a plug-in that does nothing": ["--plugin=claimed"],
}


@pytest.fixture(scope="module")
def servers() -> Iterator[dict[str, Server]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(wrapping(fake_vllm("--step=0", *flags))) for name, flags in SERVERS.items()}


def verdicts(first: Server, second: Server, body: Json) -> Counter[str]:
    return Counter(cut_everywhere(first.api, second.api, body))


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("case", FAKE_CASES)
def test_a_seeded_answer_is_equal_at_every_cut(servers: dict[str, Server], server: str, case: str) -> None:
    assert set(verdicts(servers[server], servers[server], FAKE_CASES[case])) == {"equal"}


@pytest.mark.parametrize(("first", "second"), [("plug-in", "stock"), ("stock", "plug-in")])
@pytest.mark.parametrize("case", ["long text", "n=3", "tool call"])
def test_an_answer_moves_between_stock_and_plug_in(
    servers: dict[str, Server], first: str, second: str, case: str
) -> None:
    assert set(verdicts(servers[first], servers[second], FAKE_CASES[case])) == {"equal"}


@pytest.mark.parametrize("server", ["plug-in", "stock, reasoning"])
@pytest.mark.parametrize("case", ["completion", "tool call", "chat logprobs", "ids", "hidden reasoning", "n=3"])
def test_an_uncut_stream_is_the_engines_own(servers: dict[str, Server], start: Start, server: str, case: str) -> None:
    def chunks(text: str) -> list[Json]:
        found = [json.loads(line[6:]) | {"id": 0, "created": 0} for line in text.splitlines() if line[:7] == "data: {"]
        for chunk in found:
            for call in chunk["choices"][0].get("delta", {}).get("tool_calls") or []:
                call["id"] = "id" in call
        return found

    body = FAKE_CASES[case] | {"stream": True, "logprobs": FAKE_CASES[case].get("logprobs")}
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    direct = start(fake_vllm("--step=0", *SERVERS[server])).request("POST", path, body)
    through = servers[server].request("POST", path, body)
    assert '"x_unknown":1.10' in through.text
    assert through.headers["x-engine"] == "fake"
    if server == "plug-in" or case not in ("completion", "ids"):
        assert chunks(through.text) == chunks(direct.text)
    else:
        # On stock vLLM, half a character waits for its other half.
        assert gather(chunks(through.text)) == gather(chunks(direct.text))


@pytest.mark.parametrize(
    ("flags", "case", "expected"),
    [
        (["--plugin=on"], "n=3", "different"),
        (["--plugin=on"], "tool call", "different"),
        ([], "long text", "different"),
        (["--plugin=claimed"], "long text", "different"),
        ([], "penalties", "error"),
        (["--plugin=claimed"], "penalties", "error"),
        (["--plugin=on", "--system-prompt=tomorrow"], "long text", "error"),
        (["--system-prompt=tomorrow"], "long text", "error"),
    ],
)
def test_where_logits_do_not_repeat_a_continuation_is_valid_and_a_replay_is_an_error(
    servers: dict[str, Server], flags: list[str], case: str, expected: str
) -> None:
    with wrapping(fake_vllm("--step=0", "--unrepeatable", *flags)) as other:
        # After the first chunk there is only the role, and so nothing to compare.
        _, *found = cut_everywhere(servers["stock"].api, other.api, FAKE_CASES[case])
    # By chance, a cut may still give the same.
    assert expected in found
    assert set(found) <= {expected, "equal", "different"}


def test_a_seed_is_added_only_where_a_replay_may_need_it(tmp_path: Path) -> None:
    def sent(flag: str, body: Json) -> Json:
        with wrapping(fake_vllm("--step=0", flag, f"--record={tmp_path}/log")) as server:
            assert set(verdicts(server, server, body)) <= {"equal", "different"}
        return json.loads((tmp_path / "log").read_text().splitlines()[-1])["body"]

    unseeded = {"prompt": "Hi", "max_tokens": 4, "x_theirs": {"a": 1}}
    assert "seed" not in sent("--plugin=on", unseeded)
    assert "seed" not in sent("--plugin=off", unseeded | {"x_theirs": None})
    last = sent("--plugin=off", unseeded)
    assert set(last) == {*unseeded, "stream", "stream_options", "seed", "return_token_ids"}


def test_a_string_is_for_one_request_and_one_model(servers: dict[str, Server], sim: Server, front: Front) -> None:
    body, server = FAKE_CASES["completion"], servers["plug-in"]
    string = "".join(piece for piece, _ in stream(server.api, body)[:5])

    def code(at: Server, **changes: object) -> str:
        return gather(chunks_of(stream(at.api, body | {"resume": string} | changes)))["error"]["code"]

    assert code(server, prompt="Another") == code(server, resume=string[:-3]) == "invalid_resume"
    assert code(sim) == code(front(sim)) == "model_mismatch"
    assert code(server, resume="".join(piece for piece, _ in stream(sim.api, body)[:5])) == "model_mismatch"
    for command, flags in [(["serve", "other"], {}), ([], {"model_version": "2"})]:
        with wrapping(fake_vllm(*command, "--plugin=on"), **flags) as other:
            assert code(other) == "model_mismatch"


def test_an_adapter_is_told_by_where_it_was_loaded_from() -> None:
    body = chat("Hi", model="tuned")
    with wrapping(fake_vllm("--lora=tuned=/a")) as first, wrapping(fake_vllm("--lora=tuned=/b")) as second:
        assert set(verdicts(first, first, body)) == set(verdicts(first, second, chat("Hi"))) == {"equal"}
        assert all("model_mismatch" in verdict for verdict in verdicts(first, second, body))


def test_stored_strings_still_continue(servers: dict[str, Server]) -> None:
    samples = json.loads((ROOT / "tests/stored/lw2.json").read_text())
    assert len(samples) >= 4
    for sample in samples:
        rest = stream(servers[sample["server"]].api, sample["request"] | {"resume": sample["resume"]})
        assert chunks_of(rest) == sample["rest"]
