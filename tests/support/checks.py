"""Checks and waits that work the same in a test, a benchmark and a drill."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

# Only a run that fails waits this long, so it is generous enough for a crowded machine.
PATIENCE = float(os.environ.get("TEST_PATIENCE", 180))

Json = dict[str, Any]
T = TypeVar("T")


class CheckFailed(AssertionError):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


def wait_until(probe: Callable[[], T | None], what: str, timeout: float = PATIENCE) -> T:
    """Returns the probe's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        require(time.monotonic() < deadline, f"waited {timeout} s for {what}")
        time.sleep(0.01)
    return result
