"""Runs the real binaries as a user would, and watches them through their ports and logs."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("LASTWORD_BIN", ROOT / "target/release")).resolve()
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Only a failing test waits this long, so it is generous enough for a crowded machine.
PATIENCE = 120.0

Json = dict[str, Any]
Serve = Front = Callable[..., "Server"]
T = TypeVar("T")


def clean_environment() -> dict[str, str]:
    """The binaries must work with nothing set, and a developer's own settings must not reach a test."""
    unwanted = ("LASTWORD_", "LIBTORCH", "LD_LIBRARY_PATH", "OTEL_", "RUST_LOG")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


def tool(name: str) -> str:
    """The path of a system program. A test that lacks one is skipped, except in CI, which installs them all."""
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if found is None:
        assert not os.environ.get("CI"), f"{name} is not installed"
        pytest.skip(f"{name} is not installed")
    return found


def command_line(program: str, *words: str, **flags: object) -> list[str]:
    """`max_queue=2` gives `--max-queue 2`, `True` gives the bare flag, and `None` leaves it out."""
    line = [str(BIN / program), *words]
    for name, value in flags.items():
        if value is not None:
            line += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return line


def run(program: str, *words: str, stdin: str = "", **flags: object) -> subprocess.CompletedProcess[str]:
    line = command_line(program, *words, **flags)
    return subprocess.run(line, input=stdin, capture_output=True, text=True, env=clean_environment(), timeout=PATIENCE)


def wait_until(probe: Callable[[], T | None], what: str, timeout: float = PATIENCE) -> T:
    """Returns the probe's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return result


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


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self) -> Json:
        return json.loads(self.text)


class Call:
    """A request that has been sent on a connection of its own. Nothing is read until a test asks."""

    def __init__(
        self, address: str, method: str, path: str, body: Json | bytes | None, headers: Mapping[str, str]
    ) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=PATIENCE)
        payload = json.dumps(body).encode() if isinstance(body, dict) else body
        self._connection.request(method, path, payload, {"Content-Type": "application/json", **headers})
        # http.client forgets its socket when a response says `Connection: close`.
        self._socket = self._connection.sock
        self._response: http.client.HTTPResponse | None = None

    # Before Python 3.12 a `cached_property` has one lock for all instances, so one call's wait would be every call's.
    @property
    def response(self) -> http.client.HTTPResponse:
        if self._response is None:
            self._response = self._connection.getresponse()
        return self._response

    def reply(self) -> Reply:
        return Reply(self.response.status, self.response.headers, self.response.read().decode())

    def events(self) -> Iterator[str]:
        """The data of each server-sent event not yet read, `[DONE]` included."""
        assert self.response.status == 200, self.reply()
        while line := self.response.readline().decode():
            if line.startswith("data:"):
                yield line.removeprefix("data:").strip()

    def chunks(self) -> Iterator[Json]:
        for data in self.events():
            if data == "[DONE]":
                return
            yield json.loads(data)
        raise AssertionError("the stream ended without [DONE]")

    def close(self) -> None:
        """Hangs up, however much of the answer has come."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._connection.close()


class Server:
    """A `lastword` process on ports of its own. Leaving the `with` block ends it and its workers."""

    def __init__(
        self,
        command: str = "serve",
        *,
        env: Mapping[str, str] | None = None,
        program: str = "lastword",
        through: Sequence[str] = (),
        engine: Sequence[object] = (),
        **flags: object,
    ) -> None:
        flags = {"port": 0, "admin_port": 0, "log_format": "json", "withdraw_delay": 0} | flags
        self.lines: list[str] = []
        self._has_keepers = bool(engine)
        self._opened = ExitStack()
        self.process = subprocess.Popen(
            [*through, *command_line(program, command, **flags), *(["--", *map(str, engine)] if engine else [])],
            env=clean_environment() | dict(env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        workers = self.children()
        self.process.kill()
        self.process.wait()
        if self._has_keepers:
            wait_until(lambda: not any(map(is_running, workers)), "the keepers to end their engines")
        for pid in filter(is_running, workers):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._reader.join(PATIENCE)
        self._opened.close()

    def _read_log(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as log:
            for line in log:
                self.lines.append(line)
                # pytest shows this when a test fails. A line for each good request would bury the rest.
                if '"outcome":"completed"' not in line:
                    print(line, end="")

    def logs(self, message: str | None = None) -> list[Json]:
        """The JSON lines so far. Workers may write other lines between them."""
        records = [json.loads(line) for line in self.lines if line.startswith("{")]
        return [record for record in records if message in (None, record["message"])]

    def wait_for_log(self, message: str, **fields: object) -> Json:
        def find() -> Json | None:
            ended = not self._reader.is_alive()
            found = next((record for record in self.logs(message) if fields.items() <= record.items()), None)
            assert found or not ended, f"the server ended without logging {message!r} {fields}:\n{''.join(self.lines)}"
            return found

        return wait_until(find, f"the log line {message!r} {fields}")

    def wait_ready(self) -> None:
        def ready() -> bool:
            assert self.process.poll() is None, f"the server ended before it was ready:\n{''.join(self.lines)}"
            with suppress(ConnectionError):
                return self.request("GET", "/health/ready").status == 200
            return False

        wait_until(ready, "readiness")

    def wait_exit(self) -> int:
        """Returns the exit status. The log is then complete, unless a worker has outlived the server."""
        status = self.process.wait(PATIENCE)
        self._reader.join(5)
        return status

    def children(self) -> list[int]:
        return children_of(self.process.pid) if self.process.poll() is None else []

    @cached_property
    def api(self) -> str:
        return self.wait_for_log("Listening")["api"]

    @cached_property
    def admin(self) -> str:
        return self.wait_for_log("Listening")["admin"]

    @cached_property
    def client(self) -> openai.OpenAI:
        client = openai.OpenAI(base_url=f"http://{self.api}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)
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
        with closing(Call(self.admin if admin else self.api, method, path, body, headers or {})) as call:
            return call.reply()

    def status(self) -> Json:
        return self.request("GET", "/v1/status", admin=True).json()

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

    def control(self, *words: str, **flags: object) -> subprocess.CompletedProcess[str]:
        """Runs an admin command against this server."""
        return run("lastword", *words, admin_port=self.admin.rpartition(":")[2], **flags)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series with this name and these labels. There must be at least one."""
        text = self.request("GET", "/metrics").text
        series = re.findall(rf"^{re.escape(name)}(?:{{(.*)}})? (\S+)$", text, re.MULTILINE)
        values = [
            float(value)
            for found, value in series
            if labels.items() <= dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', found)).items()
        ]
        assert values, f"no series {name} {labels} in:\n{text}"
        return sum(values)

    def wait_for_metric(self, name: str, value: float) -> None:
        wait_until(lambda: self.metric(name) == value, f"{name} to be {value}")


@contextmanager
def serving(model: object = "sim", devices: str = "sim:1ms", **flags: Any) -> Iterator[Server]:
    """A server that is ready."""
    with Server(model=model, devices=devices, **flags) as server:
        server.wait_ready()
        yield server


def completion(tokens: int, **fields: object) -> Json:
    """A seeded, streamed request for `sim`."""
    return {"prompt": "the last word", "max_tokens": tokens, "seed": 7, "stream": True} | fields


def text_of(chunks: Iterable[Json]) -> str:
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def undisturbed(server: Server, body: Json) -> str:
    return text_of([server.request("POST", "/v1/completions", body | {"stream": False}).json()])


def holder(pods: list[Server]) -> Server:
    def find() -> Server | None:
        return next((pod for pod in pods if pod.process.poll() is None and pod.status()["in_flight"]), None)

    return wait_until(find, "a pod to take the request")


def last_error(call: Call) -> dict[str, str]:
    return json.loads(list(call.events())[-1])["error"]


def without_cached(usage: Json | None) -> Json | None:
    """The part of a usage that is the same in every run of a request."""
    return usage and {name: usage[name] for name in usage.keys() - {"prompt_tokens_details", "input_tokens_details"}}
