"""Two scripted engines behind a gateway, with a tap in front, and the faults that befall them."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from drills.agents.script import STOP, Turn
from drills.agents.tap import tapping
from support import ROOT, Engine, Json, free_port, fronting, require, running, wait_until

MODEL = "m"
ENGINE = [sys.executable, "-P", "-m", "drills.agents.engine", f"--served-model-name={MODEL}", "--port={port}"]
PARTS = ("reasoning", "content", "arguments")


class Fleet:
    def __init__(self, stack: ExitStack, folder: Path, script: list[Turn], **flags: object) -> None:
        self._stack, self._journal = stack, folder / "journal"
        self._journal.write_text("")
        self._environment = {"SCRIPT": json.dumps([asdict(it) for it in script]), "JOURNAL": str(self._journal)}
        self._environment["PYTHONPATH"] = f"{ROOT / 'perf'}:{ROOT / 'tests'}"
        self.engines = [self._start(free_port()) for _ in range(2)]
        self.gateway = stack.enter_context(fronting([it.api for it in self.engines], ready=2, **flags))
        self.tap = stack.enter_context(tapping(self.gateway.api))
        self.kills = self._stops_seen = 0

    def _start(self, port: int) -> Engine:
        return self._stack.enter_context(running([*ENGINE, "--step=0.002"], port, self._environment))

    def answers(self, event: str) -> list[Json]:
        """Those that the engines have `stopped` in, or `completed`."""
        lines = self._journal.read_text().split("\n")[:-1]
        return [answer for answer in map(json.loads, lines) if answer["event"] == event]

    def kill_at_each_stop(self, has_ended: Callable[[], bool]) -> None:
        while True:
            wait_until(lambda: self.answers("stopped")[self.kills :] or has_ended(), "the client to end")
            if not (stopped := self.answers("stopped")[self.kills :]):
                return
            # An answer of which the client has nothing yet could simply start again.
            wait_until(lambda: self.tap.count(f'"{STOP}"') > self._stops_seen, "the client to get the last word")
            (engine,) = (it for it in self.engines if it.process.pid == stopped[0]["pid"])
            self._stops_seen = self.tap.count(f'"{STOP}"')
            self.kills += 1
            engine.close()
            self.restart()

    def stop_all(self) -> None:
        for engine in self.engines:
            engine.close()
        self.gateway.wait_for_metric("lastword_gateway_pods_ready", 0)

    def restart(self) -> None:
        self.engines = [it if it.process.poll() is None else self._start(it.port) for it in self.engines]

    def require_continued(self) -> None:
        """The words are random, so an answer that started again would not begin with those from before a kill."""
        for cut in self.answers("stopped"):
            wholes = [it for it in self.answers("completed") if all(it[part].startswith(cut[part]) for part in PARTS)]
            require(len(wholes) == 1, f"{len(wholes)} answers continued {cut}")


@contextmanager
def following(script: list[Turn], folder: Path, **flags: object) -> Iterator[Fleet]:
    """The flags are the gateway's."""
    with ExitStack() as stack:
        yield Fleet(stack, folder, script, **flags)
