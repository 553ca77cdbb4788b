"""The SDKs that people use, unchanged. Whatever the server tells them must fit its schema.

They run on the real model, and on a scripted engine for what that model does not do: reason, and pause.
"""

import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pytest
from huggingface_hub import snapshot_download
from pydantic import BaseModel, Field

from support import REAL_MODEL, Server, serving, wait_until
from support.sdks.programs import QUESTION, WEATHER, run_program, tool_round
from support.sdks.recorder import recording
from support.sdks.thinking import ANSWER, THOUGHT, Round, thinking_round

STORY = {"model": REAL_MODEL, "input": "Tell me a long story.", "max_output_tokens": 24}
# Each is a program, and any argument of its own.
SHOW_REASONING = [
    ("vercel_ai_reasoning.mjs", "summaries"),
    ("vercel_ai_reasoning.mjs", "anthropic"),
    ("langchain_reasoning.py", "openai"),
    ("langchain_reasoning.py", "anthropic"),
]
THINKERS = [
    *SHOW_REASONING,
    ("vercel_ai_reasoning.mjs", "no store"),
    ("vercel_ai.mjs",),
    ("openai_python.py",),
    ("openai_node.mjs",),
    ("openai_agents.py",),
    ("pydantic_agent.py",),
    ("anthropic_python.py",),
]

Rounds = dict[tuple[str, ...], Future[Round]]


class Trip(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]
    days: int = Field(ge=1, le=9)


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """The model's own default temperature is made 0, so that answers repeat though no SDK asks for that."""
    folder = tmp_path_factory.mktemp("model")
    for file in Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"])).iterdir():
        if file.name == "generation_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"temperature": 0}))
        else:
            (folder / file.name).symlink_to(file)
    with serving(model=folder, devices="cpu", dtype="float32", served_model_name=REAL_MODEL, api_key="key") as server:
        yield server


@pytest.fixture
def client(server: Server) -> Iterator[openai.OpenAI]:
    with recording(server) as recorder, openai.OpenAI(base_url=f"{recorder.url}/v1", api_key="key") as client:
        yield client


@pytest.fixture(scope="module")
def story(server: Server) -> str:
    return as_chat(server, [("user", STORY["input"])], STORY["max_output_tokens"])[0]


def as_chat(server: Server, turns: list[tuple[str, str]], limit: int) -> tuple[str, int]:
    """The text of a chat completion, and how many tokens its prompt had."""
    body = {"messages": [{"role": role, "content": text} for role, text in turns], "max_tokens": limit}
    reply = server.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer key"}).json()
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


@pytest.mark.libtorch
@pytest.mark.parametrize(
    "program",
    [
        "openai_python.py",
        pytest.param("openai_node.mjs", marks=pytest.mark.node),
        "openai_agents.py",
        "pydantic_agent.py",
        pytest.param("vercel_ai.mjs", marks=pytest.mark.node),
        "anthropic_python.py",
    ],
)
def test_a_streamed_tool_round_ends_in_a_text_that_uses_the_result(server: Server, program: str) -> None:
    assert "17" in tool_round(program, server, REAL_MODEL)


@pytest.mark.libtorch
@pytest.mark.node
def test_vercels_sdk_has_a_second_turn_in_which_it_names_the_first_answer_by_its_id(server: Server) -> None:
    with recording(server) as recorder:
        told = run_program("vercel_ai_turns.mjs", recorder.url, REAL_MODEL, QUESTION, "Are you sure?")
    turns = [("user", QUESTION), ("assistant", told["first"]), ("user", "Are you sure?")]
    assert (told["second"], told["input_tokens"]) == as_chat(server, turns, 12)


@pytest.mark.libtorch
def test_parse_gives_a_pydantic_object(client: openai.OpenAI) -> None:
    question = "Plan three days in the capital of France, as JSON."
    response = client.responses.parse(model=REAL_MODEL, input=question, text_format=Trip, max_output_tokens=80)
    assert response.output_parsed.city == "Paris"


@pytest.mark.libtorch
def test_a_background_response_is_polled_until_it_ends(client: openai.OpenAI, story: str) -> None:
    begun = client.responses.create(background=True, **STORY)
    assert begun.status in ("queued", "in_progress")
    wait_until(lambda: client.responses.retrieve(begun.id).status == "incomplete", "the response to meet its limit")
    assert client.responses.retrieve(begun.id).output_text == story
    assert [item.content[0].text for item in client.responses.input_items.list(begun.id)] == [STORY["input"]]


@pytest.mark.libtorch
def test_a_background_response_is_cancelled(client: openai.OpenAI) -> None:
    begun = client.responses.create(
        background=True, extra_body={"ignore_eos": True}, **STORY | {"max_output_tokens": 4000}
    )
    assert client.responses.cancel(begun.id).status == "cancelled"
    assert client.responses.retrieve(begun.id).status == "cancelled"


@pytest.mark.libtorch
@pytest.mark.parametrize("call", ["retrieve", "stream"])
def test_the_python_sdk_resumes_a_background_stream(client: openai.OpenAI, story: str, call: str) -> None:
    with client.responses.create(background=True, stream=True, **STORY) as stream:
        events = [next(stream)]
        while events[-1].type != "response.output_text.delta":
            events.append(next(stream))
    place = {"response_id": events[0].response.id, "starting_after": events[-1].sequence_number}
    with (
        client.responses.stream(**place)
        if call == "stream"
        else client.responses.retrieve(stream=True, **place) as rest
    ):
        events += rest
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == story
    assert events[-1].response.output_text == story


@pytest.mark.libtorch
@pytest.mark.node
def test_the_node_sdk_resumes_a_background_stream(server: Server, story: str) -> None:
    with recording(server) as recorder:
        told = run_program("openai_node_resume.mjs", recorder.url, REAL_MODEL, STORY["input"])
    assert told["numbers"] == list(range(len(told["numbers"])))
    assert "".join(told["pieces"]) == told["text"] == story


@pytest.mark.libtorch
def test_the_anthropic_sdk_counts_the_tokens_that_a_message_then_uses(server: Server) -> None:
    request = {"model": REAL_MODEL, "system": "Be brief.", "messages": [{"role": "user", "content": QUESTION}]}
    with recording(server) as recorder, anthropic.Anthropic(base_url=recorder.url, api_key="key") as client:
        counted, used = client.messages.count_tokens(**request), client.messages.create(max_tokens=2, **request).usage
    assert counted.input_tokens == used.input_tokens + (used.cache_read_input_tokens or 0)


def rounds_of(*programs: tuple[str, ...]) -> pytest.MarkDecorator:
    marks = {True: [pytest.mark.busy, pytest.mark.node], False: [pytest.mark.busy]}
    cases = [pytest.param(it, id=", ".join(it), marks=marks[it[0].endswith(".mjs")]) for it in programs]
    return pytest.mark.parametrize("line", cases)


@pytest.fixture(scope="module")
def rounds(request: pytest.FixtureRequest) -> Iterator[Rounds]:
    """The chosen programs mostly wait, so they run side by side, each once."""
    items = [item for item in request.session.items if isinstance(item, pytest.Function)]
    chosen = {item.callspec.params["line"] for item in items if "rounds" in item.fixturenames}
    with ThreadPoolExecutor(len(chosen)) as pool:
        yield {line: pool.submit(thinking_round, *line) for line in chosen}


@rounds_of(*THINKERS)
def test_reasoning_comes_back_to_the_engine_with_its_call(line: tuple[str, ...], rounds: Rounds) -> None:
    _, second = rounds[line].result().chats
    question, called, result = second["messages"]
    assert (question["content"], result["content"]) == (QUESTION, WEATHER)
    assert (called["reasoning"], called["content"]) == ("".join(THOUGHT), "")
    assert [call["id"] for call in called["tool_calls"]] == [result["tool_call_id"]]


@rounds_of(*SHOW_REASONING)
def test_a_framework_shows_the_reasoning(line: tuple[str, ...], rounds: Rounds) -> None:
    assert rounds[line].result().told["reasoning"] == "".join(THOUGHT)


@rounds_of(*THINKERS)
def test_keepalive_and_ping_events_disturb_no_sdk(line: tuple[str, ...], rounds: Rounds) -> None:
    told, _, exchanges = rounds[line].result()
    assert [it.is_kept_alive() for it in exchanges] == [True, True]
    assert told["text"] == "".join(ANSWER)


@pytest.mark.busy
def test_langchain_knows_a_full_context_in_messages(sim: Server) -> None:
    assert run_program("langchain_overflow.py", sim.url, "sim", "a" * 9000)["overflows"] == ["whole", "streamed"]
