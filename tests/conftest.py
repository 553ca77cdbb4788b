from collections.abc import Iterator
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("harness")

from harness import BIN, Serve, Server, serving  # noqa: E402


def pytest_sessionstart() -> None:
    if not (BIN / "lastword").exists():
        raise pytest.UsageError(f"there is no lastword in {BIN}: run `./dev build`, or set LASTWORD_BIN")


@pytest.fixture
def serve() -> Iterator[Serve]:
    """Starts ready servers that last until the test ends. Takes the arguments of `serving`."""
    with ExitStack() as stack:
        yield lambda **flags: stack.enter_context(serving(**flags))


@pytest.fixture(scope="module")
def sim() -> Iterator[Server]:
    """A quick stand-in server, shared by tests that leave it as they found it."""
    with serving() as server:
        yield server
