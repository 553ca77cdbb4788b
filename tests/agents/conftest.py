from collections.abc import Iterator

import pytest

from agents.engines import Pair, chats_only, paired
from support import Server, fake_vllm, fronting, serving, wrapping


@pytest.fixture(scope="package")
def shared_pair() -> Iterator[Pair]:
    with paired() as pair:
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
