from collections.abc import Iterator

import pytest

from agents.clients import ask, request
from agents.engines import Pair, chats_only, paired
from support import Server, fake_vllm, fronting, serving, wrapping
from support.readers import MESSAGES


@pytest.fixture(scope="package")
def shared_pair() -> Iterator[Pair]:
    with paired() as pair:
        # Until an engine has taken the fields that the gateway adds, a refused request is also tried without them.
        for stream in (False, True):
            ask(pair.gateway, MESSAGES, request(MESSAGES, stream=stream))
        yield pair


@pytest.fixture
def pair(shared_pair: Pair) -> Pair:
    """A gateway whose engine says "fine" until a test gives it another script."""
    shared_pair.answers(chats_only())
    return shared_pair


@pytest.fixture(scope="package")
def commands() -> Iterator[dict[str, Server]]:
    with (
        serving() as pod,
        fronting([pod.api]) as gateway,
        wrapping(fake_vllm("--step=0", "--repeatable", "--max-model-len=8192")) as wrapped,
    ):
        yield {"serve": pod, "gateway": gateway, "wrap": wrapped}


@pytest.fixture(params=["serve", "gateway", "wrap"])
def any_command(request: pytest.FixtureRequest, commands: dict[str, Server]) -> Server:
    """`serve` on `sim`, a gateway before that, or `wrap` around the fake vLLM. Each has a context of 8,192 tokens."""
    return commands[request.param]
