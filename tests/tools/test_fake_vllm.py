"""The fake vLLM against recordings of a real one, and the promises that other tests rest on."""

import http.client
import json
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from typing import Any

import pytest

from lastword_check import gather
from support import ROOT, Engine, fake_vllm, running
from support.fakes.fake_vllm.oracle import fault_of

pytestmark = pytest.mark.slow

Json = dict[str, Any]

# From SmolLM2-135M-Instruct, served as `smol` with `--enable-auto-tool-choice --tool-call-parser hermes`.
RECORDED = json.loads((ROOT / "tests/support/fakes/recorded/vllm-0.35.0.json").read_text())
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 40}
ENDLESS = {"prompt": "Hi", "stream": True, "max_tokens": 100_000}


class Fake:
    def __init__(self, engine: Engine, connections: ExitStack) -> None:
        self.process, self.address, self.connections = engine.process, engine.api, connections

    def open(self, path: str, body: Json | None = None) -> http.client.HTTPResponse:
        connection = self.connections.enter_context(closing(http.client.HTTPConnection(self.address, timeout=30)))
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        return connection.getresponse()

    def stream(self, path: str, body: Json) -> list[Json]:
        return events(self.open(path, body | {"stream": True, "return_token_ids": True}).read().decode())


@contextmanager
def faking(*flags: str) -> Iterator[Fake]:
    with running(fake_vllm("--step=0", *flags)) as engine, ExitStack() as stack:
        yield Fake(engine, stack)


@pytest.fixture
def start() -> Iterator[Callable[..., Fake]]:
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(faking("--repeatable", "--release=0.35", *flags))


def events(text: str) -> list[Json]:
    *chunks, last = text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def shape(value: Any) -> Any:
    """Keys in order, and types. A run of like items counts as one."""
    if isinstance(value, list):
        return [item for item, _ in groupby(map(shape, value))]
    if not isinstance(value, dict):
        return type(value).__name__
    if value and all(isinstance(each, float) for each in value.values()):
        return "logprobs by token"
    return [(key, shape(each)) for key, each in value.items() if key != "x_unknown"]


def choices(chunks: list[Json], index: int = 0) -> list[Json]:
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def ids(chunks: list[Json], index: int = 0) -> list[int]:
    return [token for choice in choices(chunks, index) for token in choice.get("token_ids") or []]


def text(chunks: list[Json]) -> str:
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices(chunks))


def given(*tokens: list[int], **more: int) -> Json:
    return {"vllm_xargs": {"lastword_tokens": json.dumps(tokens), **more}}


@pytest.mark.parametrize("name", RECORDED)
def test_shapes_are_the_real_servers(start: Callable[..., Fake], name: str) -> None:
    real = RECORDED[name]
    response = start("--served-model-name", "smol").open(real["path"], real["request"])
    assert (response.status, response.getheader("content-type")) == (real["status"], real["content_type"])
    body = response.read().decode()
    if "event-stream" not in real["content_type"]:
        assert shape(json.loads(body)) == shape(json.loads(real["response"]))
        return
    ours, theirs = events(body), events(real["response"])
    # The two models differ in how many chunks of each kind they give.
    assert {repr(shape(chunk)) for chunk in ours} == {repr(shape(chunk)) for chunk in theirs}
    assert [shape(ours[0]), shape(ours[-1])] == [shape(theirs[0]), shape(theirs[-1])]
    assert choices(ours)[-1]["finish_reason"] == choices(theirs)[-1]["finish_reason"]


def test_unasked_it_never_repeats_itself_and_its_oracle_finds_any_splice() -> None:
    body = HI | {"max_tokens": 60, "stream_options": {"include_usage": True}}
    with faking("--reasoning") as fake:
        one, other = fake.stream(CHAT, body), fake.stream(CHAT, body)
    assert ids(one) != ids(other)
    assert fault_of(body, gather(one)) is None
    at = next(at for at in range(20, 50) if all(choices(it)[at]["delta"].get("content") for it in (one, other)))
    same_id = [chunk | {"id": one[0]["id"], "created": one[0]["created"]} for chunk in other]
    for damaged in (one[:at] + same_id[at:], one[:at] + one[at + 1 :], one[: at + 1] + one[at:]):
        assert "does not follow" in fault_of(body, gather(damaged))


def test_ids_continue_exactly_but_text_is_wrong_inside_a_character(start: Callable[..., Fake]) -> None:
    uncut, other = start().stream(CHAT, HI | {"max_tokens": 80}), start()
    assert not text(uncut).isascii()
    for cut in range(1, 80):
        prompt = uncut[0]["prompt_token_ids"] + ids(uncut)[:cut]
        rest = other.stream(TEXT, {"prompt": prompt, "seed": 1, "max_tokens": 80 - cut})
        by_chat = other.stream(CHAT, HI | {"max_tokens": 80 - cut, "kv_transfer_params": {"prompt_token_ids": prompt}})
        assert ids(rest) == ids(by_chat) == ids(uncut)[cut:]
        inside_a_character = not choices(uncut)[cut]["delta"]
        assert (text(uncut[: cut + 1]) + text(rest) != text(uncut)) == inside_a_character


JSON_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": {}}}}
TOOL = {"tools": [{"type": "function", "function": {"name": "weather"}}], "tool_choice": "required"}


@pytest.mark.parametrize("more", [{"frequency_penalty": 1}, JSON_SCHEMA])
def test_ids_do_not_continue_what_counts_output(start: Callable[..., Fake], more: Json) -> None:
    fake = start()
    uncut = fake.stream(CHAT, HI | more)
    prompt = uncut[0]["prompt_token_ids"] + ids(uncut)[:5]
    assert ids(fake.stream(TEXT, {"prompt": prompt, "seed": 1, "max_tokens": 35} | more)) != ids(uncut)[5:]


@pytest.mark.parametrize("flags", [[], ["--reasoning"]])
@pytest.mark.parametrize(
    "more", [{}, {"n": 2}, {"presence_penalty": 1}, {"stop": ["r ", "no such"]}, JSON_SCHEMA, TOOL]
)
def test_the_plugin_continues_from_any_cut(start: Callable[..., Fake], flags: list[str], more: Json) -> None:
    def outline(chunks: list[Json]) -> list[Any]:
        for choice in choices(chunks):
            for call in choice["delta"].get("tool_calls", []):
                call.pop("id", None)
        return [choices(chunks), choices(chunks, 1), chunks[-1]["usage"]]

    body = HI | more | {"stream_options": {"include_usage": True}}
    uncut, other = start(*flags).stream(CHAT, body), start("--plugin=on", *flags)
    for cut in range(len(ids(uncut)) + 1):
        tokens = [ids(uncut, index)[: cut >> index] for index in range(body.get("n", 1))]
        assert outline(other.stream(CHAT, body | given(*tokens))) == outline(uncut)


@pytest.mark.parametrize(("plugin", "takes_them"), [("on", True), ("claimed", False), ("off", False)])
def test_only_the_plugin_takes_given_tokens(start: Callable[..., Fake], plugin: str, takes_them: bool) -> None:
    fake = start("--plugin", plugin)
    assert text(fake.stream(CHAT, HI | given(list(b"xyz")))).startswith("xyz") == takes_them
    assert (b"lastword_plugin_info{" in fake.open("/metrics").read()) == (plugin != "off")


def test_the_plugin_refuses_bad_tokens_and_warms_up(start: Callable[..., Fake]) -> None:
    fake = start("--plugin=on")
    for bad in [given([10**6]), given([1] * 41), given([], []), JSON_SCHEMA | given([1])]:
        assert [chunk["error"]["code"] for chunk in fake.stream(CHAT, HI | bad)] == [400]
    uncut = ids(fake.stream(CHAT, HI))
    warmed = fake.stream(CHAT, HI | given(uncut[:9], lastword_warm_up=1))
    assert (ids(warmed), choices(warmed)[-1]["finish_reason"]) == ([uncut[9]], "length")


@pytest.mark.parametrize(
    ("fault", "last_words", "code"),
    [(signal.SIGTERM, '"code":500', 0), (signal.SIGUSR1, '"code":500', 1), (signal.SIGUSR2, '"abort"', 0)],
)
def test_a_fault_cuts_streams(start: Callable[..., Fake], fault: int, last_words: str, code: int) -> None:
    fake = start("--step=0.01")
    response = fake.open(TEXT, ENDLESS)
    fake.process.send_signal(fault)
    assert last_words in json.dumps(events(response.read().decode())[-1], separators=(",", ":"))
    assert fake.process.wait(30) == code


def test_a_drain_looks_healthy_and_ends_with_its_last_client(start: Callable[..., Fake]) -> None:
    fake = start("--step=0.01", "--shutdown-timeout=600")
    fake.open(TEXT, ENDLESS)
    fake.process.terminate()
    assert fake.open("/health").status == 200
    assert b"cannot schedule new futures" in fake.open("/tokenize", {"prompt": "Hi"}).read()
    fake.connections.close()
    assert fake.process.wait(30) == 0


def test_a_hung_core_looks_healthy_and_counts_nothing(start: Callable[..., Fake]) -> None:
    fake = start("--step=0.001")
    fake.open(TEXT, ENDLESS).readline()
    fake.process.send_signal(signal.SIGHUP)
    assert fake.open("/health").status == 200
    before = fake.open("/metrics").read()
    assert fake.open(TEXT, ENDLESS).status == 200
    assert fake.open("/metrics").read() == before


def test_prompts_can_ask_for_an_error_or_a_crash(start: Callable[..., Fake]) -> None:
    fake = start()
    assert fake.open(TEXT, {"prompt": "an !error!"}).status == 500
    assert fake.stream(TEXT, {"prompt": "an !error!"})[0]["error"]["code"] == 500
    assert fake.open("/health").status == 200
    assert fake.stream(TEXT, {"prompt": "some !poison!"})[0]["error"]["code"] == 500
    assert fake.process.wait(30) == 1
