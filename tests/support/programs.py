"""Where lastword's programs are, and how they are called."""

import os
import subprocess
from pathlib import Path

from support.checks import PATIENCE

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("LASTWORD_BIN", ROOT / "target/release")).resolve()
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def clean_environment() -> dict[str, str]:
    """The binaries must work with nothing set, and a developer's own settings must not reach a test."""
    unwanted = ("LASTWORD_", "LIBTORCH", "LD_LIBRARY_PATH", "OTEL_", "RUST_LOG")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


def command_line(program: str | Path, *words: str, **flags: object) -> list[str]:
    """`max_queue=2` gives `--max-queue 2`, `True` gives the bare flag, and `None` leaves it out.

    The program is one in `BIN`, unless its path is absolute.
    """
    line = [str(BIN / program), *words]
    for name, value in flags.items():
        if value is not None:
            line += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return line


def run(program: str, *words: str, stdin: str = "", **flags: object) -> subprocess.CompletedProcess[str]:
    line = command_line(program, *words, **flags)
    return subprocess.run(line, input=stdin, capture_output=True, text=True, env=clean_environment(), timeout=PATIENCE)
