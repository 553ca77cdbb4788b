"""Starts and steers `fakes/steered_vllm.py`, and reads what a gateway or `wrap` has made of it."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from support.calls import request
from support.checks import Json, require, wait_until
from support.launcher import Engine, Server
from support.processes import Process
from support.programs import ROOT


def steered(*flags: str, **habits: object) -> list[str]:
    """A command for `running` or `wrapping`. `Habits` lists what it takes."""
    program = [sys.executable, str(ROOT / "tests/support/fakes/steered_vllm.py")]
    return ["env", f"HABITS={json.dumps(habits)}", *program, *flags, "--port={port}"]


def _api_of(engine: Engine | Server) -> str:
    """`wrap` stands for its one engine."""
    return engine.api if isinstance(engine, Engine) else str(engine.status()["pods"][0]["url"]).removeprefix("http://")


def steer(engine: Engine | Server, **habits: object) -> None:
    reply = request(_api_of(engine), "POST", "/habits", habits)
    require(reply.status == 200, reply.text)


def spoil(engine: Engine | Server, flaw: str) -> None:
    """Any fake vLLM takes this. `flaw` is one of its `--flaw`, or empty."""
    require(request(_api_of(engine), "POST", "/flaw", {"flaw": flaw}).status == 200, "it took no flaw")


def runs(engine: Engine | Server) -> list[Json]:
    """The `user`, `fields` and `connection` of each generation that it has taken in, in order, apart from trials."""
    return list(request(_api_of(engine), "GET", "/seen").json()["runs"])


def refused(engine: Engine | Server) -> list[str]:
    """The field for which it refused each request, apart from trials."""
    return list(request(_api_of(engine), "GET", "/seen").json()["refused"])


@contextmanager
def frozen(process: Process) -> Iterator[None]:
    process.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.process.send_signal(signal.SIGCONT)


def wait_for_pod(server: Server, api: str = "", **fields: object) -> Json:
    """A pod in the status with these fields: the one at `api`, if that is given."""

    def find() -> Json | None:
        pods = (pod for pod in server.status()["pods"] if pod["url"].endswith(api))
        return next((pod for pod in pods if fields.items() <= pod.items()), None)

    return wait_until(find, f"a pod {api} with {fields}")


def healths(server: Server, api: str = "") -> list[str]:
    """Each health of the pod at `api`, or of the only one, since it was ready. A status would miss the brief ones."""
    changes = [line["health"] for line in server.logs("Pod changed") if line["pod"].endswith(api)]
    return changes[changes.index("Ready") :]
