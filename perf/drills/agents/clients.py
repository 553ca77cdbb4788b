"""The three clients: where they come from, and how each is set up. The settings are those of docs/agents.md."""

import hashlib
import json
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from drills.agents.fleet import MODEL
from support import Json, Process, require

KEY = "dummy"
HOME = "/home/user"
PROJECT = f"{HOME}/project"
# A client sees only /usr, its own files and a throw-away home, so it can read none of this machine's credentials.
CONFINE = ["bwrap", "--unshare-pid", "--die-with-parent", "--clearenv", "--ro-bind", "/usr", "/usr"]
CONFINE += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--chdir", PROJECT]
CONFINE += [word for name in ("bin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}")]


@dataclass
class Client:
    """One user's set-up: a home folder with an empty project in it."""

    name: ClassVar[str]
    package: ClassVar[str]
    sha256: ClassVar[str]
    path: ClassVar[str]
    """The route that it generates with."""
    conversation_header: ClassVar[str]

    cache: Path
    home: Path
    api: str

    def __post_init__(self) -> None:
        self.project = self.home / "project"
        self.project.mkdir(parents=True)

    @classmethod
    def folder(cls, cache: Path) -> Path:
        return cache / f"{cls.name}-{cls.sha256[:12]}"

    @classmethod
    def fetch(cls, cache: Path) -> None:
        if cls.folder(cache).exists():
            return
        print(f"Fetching {cls.package} into {cache}", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            subprocess.run(["npm", "pack", "--silent", cls.package], cwd=work, check=True)
            (archive,) = Path(work).glob("*.tgz")
            with archive.open("rb") as file:
                require(hashlib.file_digest(file, "sha256").hexdigest() == cls.sha256, f"{cls.package} has changed")
            subprocess.run(["tar", "--no-same-owner", "-xzf", archive], cwd=work, check=True)
            Path(work, "package").rename(cls.folder(cache))

    def start(self, task: str, *words: str, **variables: str) -> Process:
        """A run with no questions. The words and variables are a scenario's own."""
        own, command = self.set_up()
        given = [f"{name}={value}" for name, value in (own | variables).items()]
        folders = ["--bind", self.home, HOME, "--ro-bind", self.folder(self.cache), "/client"]
        return Process(
            [*CONFINE, *folders, "/usr/bin/env", f"HOME={HOME}", "PATH=/usr/bin", *given, *command, *words, task]
        )

    def write(self, name: str, text: str) -> None:
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)

    def set_up(self) -> tuple[dict[str, str], Sequence[str]]:
        """Writes its settings, and returns its environment and its command."""
        raise NotImplementedError

    @staticmethod
    def shell(command: str) -> Json:
        """The `tool` and `arguments` of a turn that runs this."""
        raise NotImplementedError


class Codex(Client):
    name, package = "codex", "@openai/codex@0.177.4-linux-x64"
    sha256 = "59e1a39c26fefa79dc757aaaa0bdcb5416d68b0cb27f0f810b63f653c3709182"
    path, conversation_header = "/v1/responses", "session-id"

    def set_up(self) -> tuple[dict[str, str], Sequence[str]]:
        settings = f'model = "{MODEL}"\nmodel_provider = "lastword"\n[model_providers.lastword]\n'
        settings += f'name = "lastword"\nbase_url = "http://{self.api}/v1"\nenv_key = "LASTWORD_API_KEY"\n'
        self.write(".codex/config.toml", settings)
        program = "/client/vendor/x86_64-unknown-linux-musl/bin/codex"
        return {"LASTWORD_API_KEY": KEY}, [program, "exec", "--skip-git-repo-check", "--sandbox=workspace-write"]

    @staticmethod
    def shell(command: str) -> Json:
        return {"tool": "exec_command", "arguments": {"cmd": command}}


class ClaudeCode(Client):
    name, package = "claude-code", "@anthropic-ai/claude-code-linux-x64@2.1.358"
    sha256 = "2da49c7c61ec87f27789f9f2e0cbd40b39a1dffa156f10df74c3e674cd83368a"
    path, conversation_header = "/v1/messages", "x-claude-code-session-id"

    def set_up(self) -> tuple[dict[str, str], Sequence[str]]:
        variables = {"ANTHROPIC_BASE_URL": f"http://{self.api}", "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_MODEL": MODEL}
        variables |= {f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("HAIKU", "SONNET", "OPUS")}
        return variables, ["/client/claude", "--allowedTools=Bash", "--print"]

    @staticmethod
    def shell(command: str) -> Json:
        return {"tool": "Bash", "arguments": {"command": command}}


class Opencode(Client):
    name, package = "opencode", "opencode-linux-x64@1.19.5"
    sha256 = "2d7cfc303decc6cbbcdb22ff1be258b03ce2b5eae57583545afc8f12c01dd5e0"
    path, conversation_header = "/v1/chat/completions", "x-session-affinity"

    def set_up(self) -> tuple[dict[str, str], Sequence[str]]:
        options = {"baseURL": f"http://{self.api}/v1", "apiKey": "{env:LASTWORD_API_KEY}"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {MODEL: {}}}
        settings = {"model": f"lastword/{MODEL}", "provider": {"lastword": provider}}
        self.write(".config/opencode/opencode.json", json.dumps(settings))
        return {"LASTWORD_API_KEY": KEY}, ["/client/bin/opencode", "run"]

    @staticmethod
    def shell(command: str) -> Json:
        return {"tool": "bash", "arguments": {"command": command, "description": "Runs a command"}}


CLIENTS = (Codex, ClaudeCode, Opencode)
