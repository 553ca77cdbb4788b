"""Strikes servers with faults, for the chaos schedules and the soaks. Each comes back at the same address."""

import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Generic, Self, TypeVar

from support.checks import PATIENCE
from support.launcher import Engine, Server
from support.ports import address, free_port, spare_host

S = TypeVar("S", bound=Server | Engine)

# As the fake's own `faults.py` has them.
VLLM_FAULTS = {
    "SIGTERM": signal.SIGTERM,
    "kill -9": signal.SIGKILL,
    "core killed": signal.SIGUSR1,
    "abort": signal.SIGUSR2,
    "core hangs": signal.SIGHUP,
    "silence": signal.SIGQUIT,
}
ENDINGS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM}
# An engine under `wrap` is a worker too.
WORKER_FAULTS = VLLM_FAULTS | {"kill worker": signal.SIGKILL, "freeze worker": signal.SIGSTOP}
# A fake engine with nothing around it has no workers and no drain, so it gets the nearest fault of its own.
BARE_FAULTS = VLLM_FAULTS | ENDINGS | {"kill worker": signal.SIGUSR1, "freeze worker": signal.SIGHUP}
BARE_FAULTS |= {"drain worker": signal.SIGUSR2, "drain": signal.SIGQUIT}


class Victim(ABC, Generic[S]):
    """`launch` takes `host` and `port`, and is called again after each fault that ends the process."""

    server: S

    def __init__(self, launch: Callable[..., AbstractContextManager[S]]) -> None:
        self._launch, self._life = launch, ExitStack()
        self._host, self._port = spare_host(), free_port()
        self.api = address(self._host, self._port)
        self.fault: Future[None] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._life.close()

    def start(self) -> None:
        self._life.close()
        self.server = self._life.enter_context(self._launch(host=self._host, port=self._port))

    def is_free(self) -> bool:
        """Whether the `fault` that it was last given is over. Raises whatever went wrong in it."""
        return self.fault is None or (self.fault.done() and self.fault.result() is None)

    def suffer(self, fault: str, lasts: float, worker: int = 0) -> None:
        """Undoes the fault once it has lasted so many seconds. A worker is left for its server to bring back."""
        if fault == "freeze":
            self.server.process.send_signal(signal.SIGSTOP)
            time.sleep(lasts)
            self.server.process.send_signal(signal.SIGCONT)
        else:
            self._suffer(fault, lasts, worker)

    @abstractmethod
    def _suffer(self, fault: str, lasts: float, worker: int) -> None: ...


class OwnPod(Victim[Server]):
    """`lastword serve`, `wrap` or `gateway`."""

    def _suffer(self, fault: str, lasts: float, worker: int) -> None:
        # One that has just been started may not be listening yet, nor handling signals.
        assert self.server.admin
        if fault in ENDINGS:
            self.server.process.send_signal(ENDINGS[fault])
            self.server.process.wait(PATIENCE)
            time.sleep(lasts)
            self.start()
        elif fault in ("drain", "drain worker"):
            path = f"/v1/drain?worker={worker}" if fault == "drain worker" else "/v1/drain"
            # This is refused for the last ready worker.
            self.server.request("POST", path, admin=True)
            time.sleep(lasts)
            self.server.ask("DELETE", path, admin=True)
        else:
            # One that is loading is spared, because a server whose workers all fail to start exits for good.
            signal_worker(self.server, worker, WORKER_FAULTS[fault], spare_loading=True)


class BareEngine(Victim[Engine]):
    def _suffer(self, fault: str, lasts: float, worker: int) -> None:
        self.server.process.send_signal(BARE_FAULTS[fault])
        time.sleep(lasts)
        self.start()


def signal_worker(server: Server, worker: int, number: int, spare_loading: bool) -> bool:
    """Returns whether there was a process to signal."""
    state = server.status()["workers"][worker]
    if not state["pid"] or (spare_loading and state["state"] != "ready"):
        return False
    with suppress(ProcessLookupError):
        os.kill(state["pid"], number)
    return True


def kill_newest_worker(server: Server) -> None:
    """Goes by the log, so it works on a server that is frozen or ending too. It spares a worker that is loading."""
    starts = server.logs("Worker starting")
    if starts and len(server.logs("Worker ready")) == len(starts) and starts[-1]["pid"] in server.children():
        with suppress(ProcessLookupError):
            os.kill(starts[-1]["pid"], signal.SIGKILL)
