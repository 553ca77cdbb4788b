"""Builds the wheel, and installs it in an environment outside the checkout."""

import subprocess
import sys
from pathlib import Path

from support import ROOT, clean_environment


def build(programs: Path, folder: Path) -> Path:
    env = clean_environment()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    subprocess.run([ROOT / ".ci/wheel", programs, folder], check=True, env=env)
    (wheel,) = folder.glob("*.whl")
    return wheel


class Environment:
    """A virtual environment that starts with nothing in it, not even pip."""

    def __init__(self, folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        self.bin = folder / "bin"
        self.lastword = str(self.bin / "lastword")
        (self.site_packages,) = folder.glob("lib/python*/site-packages")

    def pip(self, *words: object) -> None:
        subprocess.run([sys.executable, "-m", "pip", "--python", self.bin / "python", *map(str, words)], check=True)

    def install(self, wheel: Path) -> None:
        """With no index, so it fails if the wheel needs any other package."""
        self.pip("--isolated", "install", "--quiet", "--no-index", wheel)

    def python(self, code: str) -> str:
        return subprocess.check_output([self.bin / "python", "-I", "-c", code], text=True).strip()
