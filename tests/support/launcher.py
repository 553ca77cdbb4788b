"""Runs `lastword` and other engines as a user would, and watches them through their ports and logs."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from support.calls import Call, Reply, metric, request
from support.checks import PATIENCE, Json, require, wait_until
from support.ports import free_port
from support.processes import Process, is_running, wait_gone
from support.programs import BIN, command_line, run

if TYPE_CHECKING:
    import openai

# A real engine takes minutes to start on a crowded CPU.
LOAD_PATIENCE = 600.0
FAKE_VLLM = [sys.executable, str(Path(__file__).resolve().parent / "fakes/fake_vllm")]

Serve = Front = Callable[..., "Server"]


class Server(Process):
    """A `lastword` process on ports of its own. Leaving the `with` block ends it and its workers.

    `words` come after the flags. `through` goes before the program, and `engine` after a `--`.
    """

    def __init__(
        self,
        command: str = "serve",
        *words: str,
        env: Mapping[str, str] | None = None,
        programs: Path = BIN,
        program: str | Path = "lastword",
        through: Sequence[str] = (),
        engine: Sequence[object] = (),
        **flags: object,
    ) -> None:
        flags = {"port": free_port(), "admin_port": 0, "log_format": "json", "withdraw_delay": 0} | flags
        line = [*through, *command_line(programs.absolute() / program, command, **flags), *words]
        super().__init__([*line, *(["--", *engine] if engine else [])], env)
        self._has_keepers = bool(engine)
        self._opened = ExitStack()

    def close(self) -> None:
        workers = self.children()
        super().close()
        if self._has_keepers:
            wait_gone(workers)
        for pid in filter(is_running, workers):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._opened.close()

    def logs(self, message: str | None = None) -> list[Json]:
        """The JSON lines so far. Workers may write other lines between them."""
        records = [json.loads(line) for line in self.lines if line.startswith("{")]
        return [record for record in records if message in (None, record["message"])]

    def wait_for_log(self, message: str, **fields: object) -> Json:
        def find() -> Json | None:
            ended = self.log.is_complete()
            found = next((record for record in self.logs(message) if fields.items() <= record.items()), None)
            require(found or not ended, f"the server ended without logging {message!r} {fields}")
            return found

        return wait_until(find, f"the log line {message!r} {fields}")

    def wait_ready(self) -> None:
        def is_ready() -> bool:
            with suppress(ConnectionError):
                return self.request("GET", "/health/ready").status == 200
            return False

        self.wait_for(is_ready, "readiness")

    def wait_all_ready(self) -> None:
        """A server is ready with its first worker. This waits for the others too."""

        def are_ready() -> bool:
            with suppress(ConnectionError):
                status = self.status()
                return bool(status["ready"]) and all(worker["state"] == "ready" for worker in status["workers"])
            return False

        self.wait_for(are_ready, "every worker to be ready", LOAD_PATIENCE)

    @cached_property
    def api(self) -> str:
        return str(self.wait_for_log("Listening")["api"])

    @cached_property
    def admin(self) -> str:
        return str(self.wait_for_log("Listening")["admin"])

    @property
    def url(self) -> str:
        return f"http://{self.api}"

    @cached_property
    def client(self) -> "openai.OpenAI":
        # The drills and the GPU check run where it is not installed.
        import openai

        client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)
        return self._opened.enter_context(client)

    def send(self, path: str, body: Json | bytes, headers: Mapping[str, str] | None = None, via: str = "") -> Call:
        """Posts a request and leaves it open, to be read or hung up later."""
        return self._opened.enter_context(closing(Call(via or self.api, "POST", path, body, headers or {})))

    def request(
        self,
        method: str,
        path: str,
        body: Json | bytes | None = None,
        headers: Mapping[str, str] | None = None,
        admin: bool = False,
    ) -> Reply:
        return request(self.admin if admin else self.api, method, path, body, headers)

    def ask(self, method: str, path: str, body: Json | None = None, admin: bool = False) -> Json:
        """The answer to a request that must succeed."""
        reply = self.request(method, path, body, admin=admin)
        require(reply.status == 200, f"{method} {path} got {reply.text}")
        return reply.json()

    def status(self) -> Json:
        return self.ask("GET", "/v1/status", admin=True)

    def wait_for_status(self, **fields: object) -> Json:
        def matching() -> Json | None:
            status = self.status()
            return status if fields.items() <= status.items() else None

        return wait_until(matching, f"the status {fields}")

    def wait_for_workers(self, *states: str) -> list[Json]:
        def matching() -> list[Json] | None:
            workers = self.status()["workers"]
            return workers if tuple(worker["state"] for worker in workers) == states else None

        return wait_until(matching, f"the workers to be {states}")

    def control(self, *words: str, **flags: Any) -> subprocess.CompletedProcess[str]:
        """Runs an admin command against this server."""
        return run("lastword", *words, admin_port=self.admin.rpartition(":")[2], **flags)

    def metric(self, name: str, **labels: str) -> float:
        return metric(self.api, name, **labels)

    def wait_for_metric(self, name: str, value: float) -> None:
        wait_until(lambda: self.metric(name) == value, f"{name} to be {value}")


class Engine(Process):
    """A server that lastword does not own. Its command has `{port}` where the port goes."""

    def __init__(
        self, command: Sequence[object], port: int = 0, env: Mapping[str, str] | None = None, host: str = "127.0.0.1"
    ) -> None:
        self.port = port or free_port()
        self.api = f"{host}:{self.port}"
        super().__init__([str(word).replace("{port}", str(self.port)) for word in command], env)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        super().close()

    def request(self, method: str, path: str, body: Json | None = None) -> Reply:
        return request(self.api, method, path, body)

    def send(self, path: str, body: Json | None) -> Call:
        return Call(self.api, "POST", path, body, {})

    def generated(self) -> float:
        """How many tokens a vLLM has made."""
        return metric(self.api, "vllm:generation_tokens_total")

    def running(self) -> int:
        """How many sequences a vLLM has."""
        return int(metric(self.api, "vllm:num_requests_running"))

    def wait_ready(self) -> None:
        def is_ready() -> bool:
            with suppress(OSError):
                return self.request("GET", "/v1/models").status < 500
            return False

        self.wait_for(is_ready, "the engine", LOAD_PATIENCE)


def fake_vllm(*flags: str) -> list[str]:
    """A command for `running` or `wrapping`."""
    return [*FAKE_VLLM, *flags, "--port={port}"]


@contextmanager
def started(command: str, *words: str, **flags: Any) -> Iterator[Server]:
    """Any command of `lastword`, with every worker or engine ready. Takes the arguments of `Server`."""
    with Server(command, *words, **flags) as server:
        server.wait_all_ready()
        yield server


@contextmanager
def serving(model: object = "sim", devices: str = "sim:1ms", **flags: Any) -> Iterator[Server]:
    """A server that is ready, though only its first worker may be."""
    with Server(model=model, devices=devices, **flags) as server:
        server.wait_ready()
        yield server


def wrapping(command: Sequence[object], **flags: Any) -> AbstractContextManager[Server]:
    return started("wrap", engine=command, **flags)


@contextmanager
def fronting(backends: Sequence[str], *words: str, ready: int | None = None, **flags: Any) -> Iterator[Server]:
    """A gateway that has found so many of its pods ready: by default, all of them."""
    with Server("gateway", *words, backends=", ".join(backends), **flags) as gateway:
        gateway.wait_ready()
        gateway.wait_for_metric("lastword_gateway_pods_ready", len(backends) if ready is None else ready)
        yield gateway


@contextmanager
def running(
    command: Sequence[object], port: int = 0, env: Mapping[str, str] | None = None, host: str = "127.0.0.1"
) -> Iterator[Engine]:
    """Another engine, once it is ready."""
    with Engine(command, port, env, host) as engine:
        engine.wait_ready()
        yield engine
