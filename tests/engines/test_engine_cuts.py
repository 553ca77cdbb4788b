"""Another engine's answer goes on from a cut at every token. The engines are fakes, which never repeat themselves."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from conftest import Start
from lastword_check import CASES, TOOL, chat, chunks_of, cut_everywhere, fault_in, gather, path_of, stream
from support import ROOT, Front, Json, Server, fake_vllm, wrapping
from support.engines import wait_for_trials
from support.fakes.fake_vllm.model import SCRIPTED
from support.fakes.fake_vllm.oracle import fault_of

pytestmark = pytest.mark.busy

Servers = Callable[..., Server]

FAKE_CASES = {name: body for name, body in CASES.items() if name not in ("regex", "long answer")} | {
    "long text": chat("Hi", max_tokens=60, seed=None),
    "long with stops": chat("Hi", max_tokens=60, stop=["never said", "r o"]),
    "stops that many words begin": chat("Hi", max_tokens=30, stop=[f"{letter}!" for letter in "adegnrst"]),
    "ids": chat("Hi", max_tokens=40, return_token_ids=True),
    "completion with ids": {"prompt": "Hi", "seed": 1, "max_tokens": 40, "return_token_ids": True},
    "newer limit": chat("Hi", max_tokens=None, max_completion_tokens=9),
    "default limit": {"prompt": "Hi", "seed": 1},
    "running usage": chat("Hi", stream_options={"include_usage": True, "continuous_usage_stats": True}),
    "hidden reasoning": chat("Hi", include_reasoning=False, max_tokens=30),
    "strict tool on offer": chat("Hi", tools=[TOOL], max_tokens=60),
    "schema, not streamed": CASES["schema"] | {"stream": False},
}
CALLS = {"tools on offer", "tool call", "named tool", "strict tool on offer"}
# These have no ids to give, and the fakes give no log-probability for a token that gives no text.
WITH_TOKENS = {"ids", "completion with ids", "logprobs", "chat logprobs"}
VALID = {"equal", "different"}
# Each engine's flags, and the kinds of answer that it is not asked to continue.
ENGINES = {
    "vLLM with the plug-in": (["--plugin=on"], set()),
    "stock vLLM": ([], set()),
    "stock vLLM that takes ids": (["--release=0.35"], set()),
    "a plug-in that does nothing": (["--plugin=claimed"], set()),
    "SGLang with the plug-in": (["--dialect=sglang", "--plugin=on"], set()),
    "stock SGLang": (["--dialect=sglang"], CALLS | WITH_TOKENS),
    "llama-server": (["--dialect=llama"], CALLS | WITH_TOKENS),
}


@pytest.fixture(scope="module")
def servers() -> Iterator[Servers]:
    """A wrapped fake with these flags, once it has been tried."""
    with ExitStack() as stack:

        def start(*flags: str) -> Server:
            server = stack.enter_context(wrapping(fake_vllm("--step=0", *flags)))
            wait_for_trials(server)
            return server

        yield cache(start)


def has_text(choice: Json) -> bool:
    return bool(choice["delta"].get("content"))


def verdicts(first: Server, second: Server, body: Json, is_repeatable: bool = False) -> Counter[str]:
    # Without the reasoning, nobody can tell what the rest should follow from.
    oracle = fault_in if is_repeatable or body.get("include_reasoning") is False else fault_of
    return Counter(cut_everywhere(first.api, second.api, body, oracle=oracle))


@pytest.mark.parametrize("reasons", [[], ["--reasoning"]], ids=["", "reasoning"])
@pytest.mark.parametrize(
    ("engine", "case"), [(engine, case) for engine in ENGINES for case in FAKE_CASES if case not in ENGINES[engine][1]]
)
def test_an_answer_goes_on_from_every_cut(servers: Servers, engine: str, case: str, reasons: list[str]) -> None:
    server = servers(*ENGINES[engine][0], *reasons)
    found = verdicts(server, server, FAKE_CASES[case])
    assert found
    assert set(found) <= VALID


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("choices", [1, 2])
def test_an_answer_that_has_met_its_stop_string_never_goes_on(servers: Servers, engine: str, choices: int) -> None:
    # The fake writes biased tokens first: " z", and then " q", in which the stop string begins.
    body = chat("Hi", n=choices, stop=["q"], logit_bias=dict(zip(SCRIPTED, (90, 80), strict=True)))
    server = servers(*ENGINES[engine][0])
    whole = stream(server.api, body)
    last = max(at for at, (_, data) in enumerate(whole) if data and any(map(has_text, data["choices"])))
    had = whole[: last + 1]
    rest = stream(server.api, body | {"resume": "".join(piece for piece, _ in had)})
    endings = gather(chunks_of(had + rest))["choices"].values()
    assert [(it["delta"]["content"], it["finish_reason"]) for it in endings] == [(" z ", "stop")] * choices


@pytest.mark.parametrize("flags", [["--plugin=on"], ["--plugin=on", "--dialect=sglang"], ["--dialect=other"]])
@pytest.mark.parametrize("case", ["penalties", "n=3", "stop strings", "two prompts", "schema", "tool call"])
def test_where_an_engine_repeats_itself_a_plug_in_or_a_replay_gives_the_uncut_answer(
    servers: Servers, flags: list[str], case: str
) -> None:
    server = servers(*flags, "--repeatable", "--reasoning")
    assert set(verdicts(server, server, FAKE_CASES[case], is_repeatable=True)) == {"equal"}


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
@pytest.mark.parametrize("plugins", [("on", "off"), ("off", "on")])
@pytest.mark.parametrize("case", ["long text", "n=3", "schema"])
def test_an_answer_moves_between_stock_and_plug_in(
    servers: Servers, dialect: str, plugins: list[str], case: str
) -> None:
    first, second = (servers(f"--dialect={dialect}", f"--plugin={plugin}", "--reasoning") for plugin in plugins)
    assert set(verdicts(first, second, FAKE_CASES[case])) <= VALID


def test_choices_that_reach_their_limit_are_counted_in_full_on_an_engine_with_no_ids(servers: Servers) -> None:
    first, second = (servers("--dialect=sglang", f"--plugin={plugin}", "--reasoning") for plugin in ("on", "off"))
    # Only now and then does an answer have tokens that its text does not tell of.
    for _ in range(60):
        assert set(verdicts(first, second, FAKE_CASES["n=3"])) <= VALID


@pytest.mark.parametrize("flags", [[], ["--dialect=sglang"]])
@pytest.mark.parametrize("case", ["long text", "tool call", "schema"])
def test_an_answer_goes_on_through_a_cut_after_every_chunk(servers: Servers, flags: list[str], case: str) -> None:
    server, body = (
        servers(*flags, "--reasoning", *["--plugin=on"] * (case == "tool call" and bool(flags))),
        FAKE_CASES[case],
    )
    had = []
    while len(rest := stream(server.api, body | {"resume": "".join(piece for piece, _ in had)})) > 3:
        had += rest[: 1 + next(at for at, (_, data) in enumerate(rest) if data)]
    assert fault_of(body, gather(chunks_of(had + rest))) is None
    assert len(had) > 10


def test_a_prompt_of_100000_tokens_goes_on(servers: Servers) -> None:
    server, body = servers("--reasoning"), chat(" the sea" * 50_000, tools=[TOOL], max_tokens=60)
    assert set(cut_everywhere(server.api, server.api, body, 4, oracle=fault_of)) <= VALID


@pytest.mark.parametrize(
    ("flags", "body"),
    [
        (["--system-prompt=tomorrow"], FAKE_CASES["long text"]),
        (["--release=closed"], FAKE_CASES["tool call"]),
        (["--dialect=sglang"], FAKE_CASES["tool call"]),
        (["--dialect=other"], FAKE_CASES["long text"]),
    ],
)
def test_what_can_only_be_replayed_ends_in_a_plain_error(servers: Servers, flags: list[str], body: Json) -> None:
    first = servers(*(flag for flag in flags if flag.startswith("--dialect")))
    # At the first cut there is only the role, and so nothing to compare.
    _, *found = cut_everywhere(first.api, servers(*flags).api, body, oracle=fault_in)
    if "--system-prompt=tomorrow" in flags:
        # A few tokens may match by chance, and the answer is then rightly one to the new prompt.
        found[:5] = [it for it in found[:5] if "its count of prompt tokens has changed" not in it]
    assert "error" in found
    assert set(found) <= {"error", *VALID}


def test_text_that_spells_a_special_token_never_becomes_one(start: Start, front: Front, tmp_path: Path) -> None:
    gateway = front(start(fake_vllm("--step=0", f"--record={tmp_path}/log")))
    wait_for_trials(gateway)
    # The fake writes biased tokens first, from the largest bias down. These are single bytes.
    body = chat("Hi", logit_bias={byte: 90 - at for at, byte in enumerate(b"</think>")}, logprobs=True)
    whole = stream(gateway.api, body)
    (tmp_path / "log").write_text("")
    rest = stream(gateway.api, body | {"resume": "".join(piece for piece, _ in whole[:11])})
    assert fault_in(body, gather(chunks_of(whole[:11] + rest))) is None
    sent = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    (asked,) = (it["body"] for it in sent if it["path"] == "/v1/chat/completions")
    assert (asked["messages"], "structural_tag" in asked["structured_outputs"]) == (body["messages"], True)


@pytest.mark.parametrize("flags", [["--plugin=on"], ["--reasoning"]])
@pytest.mark.parametrize("case", ["completion", "tool call", "chat logprobs", "ids", "hidden reasoning", "n=3"])
def test_an_uncut_stream_is_the_engines_own(servers: Servers, start: Start, flags: list[str], case: str) -> None:
    def chunks(text: str) -> list[Json]:
        found = [json.loads(line[6:]) | {"id": 0, "created": 0} for line in text.splitlines() if line[:7] == "data: {"]
        for chunk in found:
            for call in chunk["choices"][0].get("delta", {}).get("tool_calls") or []:
                call["id"] = "id" in call
        return found

    body = FAKE_CASES[case] | {"stream": True, "logprobs": FAKE_CASES[case].get("logprobs")}
    direct = start(fake_vllm("--step=0", "--repeatable", *flags)).request("POST", path_of(body), body)
    through = servers("--repeatable", *flags).request("POST", path_of(body), body)
    assert '"x_unknown":1.10' in through.text
    assert through.headers["x-engine"] == "fake"
    assert chunks(through.text) == chunks(direct.text)


@pytest.mark.parametrize(
    ("flags", "fields", "is_seeded"),
    [
        (["--plugin=on"], {"structured_outputs": {"grammar": "a"}}, False),
        ([], {"tools": [TOOL], "n": 2, "stop": ["a"], "logprobs": True, "x_theirs": 1}, False),
        ([], CASES["schema"], False),
        ([], {"structured_outputs": {"grammar": "a"}}, True),
        (["--release=closed"], {}, False),
        (["--release=closed"], {"tools": [TOOL]}, True),
        (["--dialect=sglang"], {}, False),
        (["--dialect=sglang"], {"tools": [TOOL]}, True),
        (["--dialect=other"], {}, True),
    ],
)
def test_a_seed_is_added_only_where_a_replay_may_need_it(
    tmp_path: Path, flags: list[str], fields: Json, is_seeded: bool
) -> None:
    with wrapping(fake_vllm("--step=0", *flags, f"--record={tmp_path}/log")) as server:
        wait_for_trials(server)
        stream(server.api, chat("Hi") | fields | {"seed": None})
    assert (json.loads((tmp_path / "log").read_text().splitlines()[-1])["body"]["seed"] is not None) == is_seeded


def test_a_string_is_for_one_request_and_one_model(servers: Servers, sim: Server, front: Front) -> None:
    body, server = FAKE_CASES["completion"], servers("--plugin=on")
    string = "".join(piece for piece, _ in stream(server.api, body)[:5])

    def code(at: Server, **changes: object) -> str:
        return gather(chunks_of(stream(at.api, body | {"resume": string} | changes)))["error"]["code"]

    assert code(server, prompt="Another") == code(server, resume=string[:-3]) == "invalid_resume"
    assert code(sim) == code(front(sim)) == "model_mismatch"
    assert code(server, resume="".join(piece for piece, _ in stream(sim.api, body)[:5])) == "model_mismatch"
    for command, flags in [(["serve", "other"], {}), ([], {"model_version": "2"})]:
        with wrapping(fake_vllm(*command, "--plugin=on"), **flags) as other:
            assert code(other) == "model_mismatch"


def test_an_adapter_is_told_by_where_it_was_loaded_from(servers: Servers) -> None:
    first, second = (servers("--repeatable", "--plugin=on", f"--lora=tuned={path}") for path in ("/a", "/b"))
    tuned, base = chat("Hi", model="tuned"), chat("Hi")
    assert set(verdicts(first, first, tuned, True)) == set(verdicts(first, second, base, True)) == {"equal"}
    assert all("model_mismatch" in verdict for verdict in verdicts(first, second, tuned, True))


STORED_FROM = {
    "plug-in": ["--plugin=on"],
    "stock": ["--release=0.35"],
    "plug-in, reasoning": ["--plugin=on", "--reasoning"],
    "stock, reasoning": ["--release=0.35", "--reasoning"],
    "sglang": ["serve", "/weights", "--dialect=sglang"],
}


@pytest.mark.parametrize("sample", json.loads((ROOT / "tests/stored/lw2.json").read_text()))
def test_stored_strings_still_continue(servers: Servers, sample: Json) -> None:
    server = servers(*STORED_FROM[sample["server"]], "--repeatable")
    assert chunks_of(stream(server.api, sample["request"] | {"resume": sample["resume"]})) == sample["rest"]
