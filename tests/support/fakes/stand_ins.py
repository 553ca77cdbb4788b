"""Copies of the programs whose `sim` worker has the faults of a real one."""

import shutil
import sys
from pathlib import Path

from support import BIN

# `sim` gives each of these letters the token of its byte, so they show as they are in the frame that starts a sequence.
POISON, POD_POISON = "!poison!", "!kills-pods!"

PASSES_FRAMES = f"""#!{sys.executable} -S
import os, socket, subprocess, threading

def carry(source, sink, look):
    while data := source.recv(1 << 20):
        look(data)
        sink.sendall(data)
    os._exit(0)

def look(data):
    if {POD_POISON.encode()!r} in data:
        os.kill(os.getppid(), 9)
    if {POD_POISON.encode()!r} in data or {POISON.encode()!r} in data:
        os._exit(1)
    if os.path.exists(f"{{os.path.dirname(__file__)}}/deaf-{{os.getpid()}}"):
        threading.Event().wait()

runtime, (ours, theirs) = socket.socket(fileno=0), socket.socketpair()
subprocess.Popen([{str(BIN / "lastword-sim")!r}], stdin=theirs)
theirs.close()
threading.Thread(target=carry, args=(ours, runtime, len), daemon=True).start()
carry(runtime, ours, look)
"""


def _with_worker(folder: Path, script: str) -> str:
    """The path of a `lastword` that starts this script as its worker."""
    folder.mkdir(exist_ok=True)
    (folder / "lastword-sim").write_text(script)
    (folder / "lastword-sim").chmod(0o755)
    return str(shutil.copy(BIN / "lastword", folder))


def slow_to_load(folder: Path, seconds: float) -> str:
    """The time is read at each start, from the file `seconds`."""
    program = _with_worker(folder, f'#!/bin/sh\nsleep "$(cat {folder}/seconds)" <&- 2>&-\nexec {BIN}/lastword-sim\n')
    (folder / "seconds").write_text(str(seconds))
    return program


def fragile(folder: Path) -> str:
    """A prompt with `POISON` kills the worker, and one with `POD_POISON` the server too.

    Once the folder has a file `deaf-PID`, that worker reads no more messages, and goes on sending.
    """
    return _with_worker(folder, PASSES_FRAMES)
