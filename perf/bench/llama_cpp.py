"""llama.cpp as a peer: SmolLM2 in each of its usual number formats, served and scored."""

import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from support import Process, free_port

THREADS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Peer:
    programs: Path
    model: Path

    @contextmanager
    def serving(self, slots: int) -> Iterator[tuple[str, int]]:
        """Its URL and its process id."""
        port = free_port()
        url = f"http://127.0.0.1:{port}"

        def is_up() -> bool:
            with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health"):
                return True
            return False

        # The least context that holds the work (it rounds up to 256), and no store of old prompts, to spare memory.
        flags = f"--port {port} --parallel {slots} --ctx-size {slots * 512} --threads {THREADS} --cache-ram 0"
        with Process(self._line("llama-server", flags)) as server:
            server.wait_for(is_up, "llama-server")
            yield url, server.process.pid

    def perplexity(self, text: str, chunk: int, chunks: int) -> float:
        line = self._line("llama-perplexity", f"--ctx-size {chunk} --chunks {chunks} --threads {THREADS} --no-escape")
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_text(text, encoding="utf-8")
            done = subprocess.run([*line, "--file", file.name], capture_output=True, errors="replace", check=True)
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])

    def _line(self, program: str, flags: str) -> list[str]:
        return [str(self.programs / program), "--model", str(self.model), *flags.split()]


def peers(programs: Path, checkpoint: Path, scratch: Path) -> dict[str, Peer]:
    """By their names in the figures. Their files go into `scratch`."""
    scratch.mkdir()
    files = {kind: scratch / f"{kind}.gguf" for kind in ("f16", "Q8_0", "Q4_0")}
    subprocess.run([sys.executable, Path(__file__).parent / "peers/to_gguf.py", checkpoint, files["f16"]], check=True)
    for kind in ("Q8_0", "Q4_0"):
        subprocess.run([programs / "llama-quantize", files["f16"], files[kind], kind], capture_output=True, check=True)
    return {f"llama.cpp {kind}": Peer(programs, file) for kind, file in files.items()}
