"""The pods of a soak, and the faults that it deals them."""

import random
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from support import fake_vllm, running, started
from support.faults import BareEngine, OwnPod

Pod = OwnPod | BareEngine
P = TypeVar("P", bound=OwnPod)

FAULTS = {"kill worker": 3, "freeze worker": 1, "drain worker": 2, "drain": 1, "freeze": 1, "kill": 2, "terminate": 2}


def own_pod(kind: type[P], binaries: Path, command: str, *words: str, **flags: Any) -> P:
    return kind(partial(started, command, *words, programs=binaries, grace_period="3s", **flags))


def bare_engine(*flags: str) -> BareEngine:
    return BareEngine(lambda host, port: running(fake_vllm(*flags, f"--host={host}"), port, host=host))


def draw_fault(rng: random.Random) -> str:
    return rng.choices(list(FAULTS), list(FAULTS.values()))[0]


def scaled(seconds: float, fault: str, pod: Pod) -> float:
    """A fault that may show only as silence lasts twice as long, so that it often outlasts the gateway's timeout."""
    return 2 * seconds if fault == "freeze" or isinstance(pod, BareEngine) else seconds
