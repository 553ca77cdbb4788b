"""Starts any program, keeps its log and ends it. The tests and `perf` start their servers through this."""

import fcntl
import math
import os
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

from support.checks import PATIENCE, T, require, wait_until
from support.programs import clean_environment


class Log:
    """What a process and its children write. A file, so that a benchmark spends no time or memory on it unasked."""

    def __init__(self) -> None:
        with tempfile.NamedTemporaryFile() as file:
            self._reader = os.open(file.name, os.O_RDONLY)
            self.writer = os.open(file.name, os.O_WRONLY | os.O_APPEND)
        weakref.finalize(self, os.close, self._reader)
        # The lock lasts until the last process that inherited the writer has closed it.
        fcntl.flock(self.writer, fcntl.LOCK_EX)
        self._lines: list[str] = []
        self._read, self._reading = 0, threading.Lock()

    def is_complete(self) -> bool:
        try:
            fcntl.flock(self._reader, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def lines(self) -> list[str]:
        with self._reading:
            is_complete, new = self.is_complete(), self._from(self._read)
            whole = new if is_complete else new[: new.rfind(b"\n") + 1]
            self._read += len(whole)
            self._lines += (line.decode(errors="replace") for line in whole.splitlines(keepends=True))
            return self._lines.copy()

    def tail(self, characters: int) -> str:
        """Without the line of each good request, which would bury the rest."""
        lines = self._from(max(0, os.fstat(self._reader).st_size - (4 << 20))).decode(errors="replace").split("\n")
        return "\n".join(line for line in lines if '"outcome":"completed"' not in line)[-characters:]

    def _from(self, offset: int) -> bytes:
        return os.pread(self._reader, os.fstat(self._reader).st_size - offset, offset)


class Process:
    """A program in a process group of its own. Leaving the `with` block ends it."""

    # So that the report of a failed test can show their logs.
    known: ClassVar[weakref.WeakSet["Process"]] = weakref.WeakSet()

    def __init__(self, line: Sequence[object], env: Mapping[str, str] | None = None, cwd: Path | None = None) -> None:
        self.line, self.log, self.closed_at = [str(word) for word in line], Log(), math.inf
        try:
            self.process = subprocess.Popen(
                self.line,
                env=clean_environment() | dict(env or {}),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=self.log.writer,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        finally:
            os.close(self.log.writer)
        self.known.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            error.add_note(f"The end of the log of {Path(self.line[0]).name}:\n{self.log.tail(3000)}")
        self.close()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.closed_at = time.time()

    @property
    def lines(self) -> list[str]:
        return self.log.lines()

    def children(self) -> list[int]:
        return children_of(self.process.pid) if self.process.poll() is None else []

    def wait_for(self, probe: Callable[[], T | None], what: str, timeout: float = PATIENCE) -> T:
        """As `wait_until`, but it fails as soon as the process has ended."""

        def while_running() -> T | None:
            require(self.process.poll() is None, f"it exited with {self.process.returncode} in the wait for {what}")
            return probe()

        return wait_until(while_running, what, timeout)

    def wait_exit(self) -> int:
        """Returns the exit status. The log is then complete, unless a child has outlived the process."""
        status, deadline = self.process.wait(PATIENCE), time.monotonic() + 5
        wait_until(lambda: self.log.is_complete() or time.monotonic() > deadline, "the end of the log")
        return status


def _parent_of(pid: int) -> int | None:
    """`None` once the process has ended, whether or not it has been reaped."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except (OSError, ValueError):
        return None
    return None if state == "Z" else int(parent)


def is_running(pid: int) -> bool:
    return _parent_of(pid) is not None


def children_of(parent: int) -> list[int]:
    return [pid for pid in (int(entry.name) for entry in Path("/proc").glob("[0-9]*")) if _parent_of(pid) == parent]


def descendants(pid: int) -> list[int]:
    """Each comes before its own."""
    return [it for child in children_of(pid) for it in (child, *descendants(child))]


def wait_gone(pids: Sequence[int]) -> None:
    wait_until(lambda: not any(map(is_running, pids)), f"the processes {pids} to end")


def cpu_seconds(pid: int) -> float:
    """Of all its threads, in user code and in the kernel. The number is that of Linux's clock for a process."""
    return time.clock_gettime((~pid << 3) | 2)


def memory(pid: int, field: str = "VmHWM") -> float:
    """Resident memory in MiB: by default its peak."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
