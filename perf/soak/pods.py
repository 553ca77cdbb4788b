"""The pods of a soak. Each comes back at the same address after a fault."""

import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path

from support.server import FAKE_VLLM, CheckFailed, Server, serving, spare_address

FAULTS = {"kill worker": 3, "freeze worker": 1, "drain worker": 2, "drain": 1, "freeze": 1, "kill": 2, "terminate": 2}
# What each is on a fake engine with nothing around it. Its `faults.py` says what the signals stand for.
BARE_FAULTS = {
    "kill worker": signal.SIGUSR1,
    "freeze worker": signal.SIGHUP,
    "drain worker": signal.SIGUSR2,
    "drain": signal.SIGQUIT,
    "freeze": signal.SIGSTOP,
    "kill": signal.SIGKILL,
    "terminate": signal.SIGTERM,
}


class Pod(ABC):
    def __init__(self, flags: list[str]) -> None:
        host, port = spare_address()
        self.url, self.life, self.flags = f"{host}:{port}", ExitStack(), [f"--host={host}", f"--port={port}", *flags]
        self.fault: Future[None] | None = None
        self.start()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def suffer(self, fault: str, worker: int, lasts: float) -> None: ...

    def is_free(self) -> bool:
        """Raises whatever went wrong in its last fault."""
        return self.fault is None or (self.fault.done() and self.fault.result() is None)


class Ours(Pod):
    """`lastword serve` or `lastword wrap`."""

    server: Server

    def __init__(self, binaries: Path, command: str, flags: list[str]) -> None:
        self.binaries, self.command = binaries, command
        super().__init__(["--grace-period=3s", *flags])

    def start(self) -> None:
        self.life.close()
        self.server = self.life.enter_context(serving(self.binaries, *self.flags, command=self.command))

    def suffer(self, fault: str, worker: int, lasts: float) -> None:
        process = self.server.process
        if fault in ("kill", "terminate"):
            process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            process.wait()
            time.sleep(lasts)
            self.start()
        elif fault == "freeze":
            process.send_signal(signal.SIGSTOP)
            time.sleep(2 * lasts)
            process.send_signal(signal.SIGCONT)
        elif fault.startswith("drain"):
            path = f"/v1/drain?worker={worker}" if fault == "drain worker" else "/v1/drain"
            # The last ready worker cannot be drained.
            with suppress(CheckFailed):
                self.server.admin("POST", path)
            time.sleep(lasts)
            self.server.admin("DELETE", path)
        elif (state := self.server.status()["workers"][worker])["state"] == "ready" and state["pid"]:
            with suppress(ProcessLookupError):
                os.kill(state["pid"], signal.SIGKILL if fault == "kill worker" else signal.SIGSTOP)


class BareEngine(Pod):
    def start(self) -> None:
        self.life.close()
        line = [sys.executable, str(FAKE_VLLM), *self.flags]
        self.process = self.life.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE))
        self.life.callback(self.process.kill)
        assert self.process.stdout is not None
        # It says when it listens.
        self.process.stdout.readline()

    def suffer(self, fault: str, worker: int, lasts: float) -> None:
        self.process.send_signal(BARE_FAULTS[fault])
        time.sleep(2 * lasts)
        if fault == "freeze":
            self.process.send_signal(signal.SIGCONT)
        else:
            self.start()
