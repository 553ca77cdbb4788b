"""Requests in the shapes that Codex and Claude Code send. `./dev agent-drill` runs the clients themselves."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from agents.clients import SAMPLES, ask, gathered, read_until
from agents.engines import SYSTEM_FIRST
from support import Front, Json, Serve, Server, holder, serving
from support.readers import MESSAGES, named_events

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda it: it.stem)


def read(sample: Path, tokens: int) -> tuple[str, Json]:
    """With a limit, since `sim` never stops, and for whichever model the server has."""
    given = json.loads(sample.read_text())
    path = given["path"].partition("?")[0]
    limit = "max_tokens" if path == MESSAGES else "max_output_tokens"
    return path, given["body"] | {"model": None, limit: tokens, "seed": 7}


@pytest.fixture(scope="module")
def strict() -> Iterator[Server]:
    with serving(chat_template=SYSTEM_FIRST) as server:
        yield server


@each_sample
def test_every_command_serves_it(any_command: Server, sample: Path) -> None:
    assert ask(any_command, *read(sample, 4)).output_tokens == 4


@each_sample
def test_so_does_a_template_that_takes_a_system_message_only_first(strict: Server, sample: Path) -> None:
    assert ask(strict, *read(sample, 4)).output_tokens == 4


@each_sample
def test_its_answer_survives_a_kill(serve: Serve, front: Front, sim: Server, sample: Path) -> None:
    pods, (path, body) = [serve(devices="sim:5ms") for _ in range(2)], read(sample, 200)
    events = named_events(front(*pods).send(path, body | {"stream": True}))
    had = read_until(events, "text_delta" if path == MESSAGES else "response.output_text.delta")
    holder(pods).process.kill()
    assert gathered([*had, *events]).text == ask(sim, path, body).text
