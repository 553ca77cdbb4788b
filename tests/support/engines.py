"""Other engines for tests: fakes, and real ones where the machine gives them."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import pytest

from lastword_check import chat, gather, path_of, same, without_call_ids
from support.fakes.fake_vllm.oracle import fault_of
from support.harness import ROOT, Call, Json, Reply, Server, clean_environment, descendants, is_running, wait_until

FAKE_VLLM = [sys.executable, str(ROOT / "tests/support/fakes/fake_vllm")]
FAKES = [sys.executable, str(ROOT / "tests/support/fakes/fake_tensorflow.py")]
# As the fake's `faults.py` has them.
VLLM_FAULTS = {
    "SIGTERM": signal.SIGTERM,
    "kill -9": signal.SIGKILL,
    "core killed": signal.SIGUSR1,
    "abort": signal.SIGUSR2,
    "core hangs": signal.SIGHUP,
    "silence": signal.SIGQUIT,
}
CHAT = "/v1/chat/completions"
LONG = chat("Hi", max_tokens=150)


def real(engine: str, *flags: str) -> list[str]:
    """The command of `vllm`, `sglang`, `llama` or `triton`, with `{port}` in it.

    `REAL_ENGINES` names a program that takes the engine, a port and more flags. It serves SmolLM2-135M-Instruct as
    `smol`, or the model in `MODEL`, with noise of the spread `JITTER` in its logits. vLLM's Python is
    `$LOCAL_ENGINES_DIR/vllm/bin/python`. Its Triton has a model `slow`, which sleeps for its input `SECONDS`.
    """
    if not (launcher := os.environ.get("REAL_ENGINES")):
        pytest.skip("no real engines are given: REAL_ENGINES is not set")
    return [launcher, engine, "{port}", *flags]


def vllm_core(ancestor: int) -> int:
    (core,) = (pid for pid in descendants(ancestor) if b"EngineCore" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return core


def generated_by(address: str) -> float:
    """How many tokens a vLLM has made."""
    with closing(Call(address, "GET", "/metrics", None, {})) as call:
        lines = call.reply().text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:generation_tokens_total"))


class Engine:
    """A server that lastword does not own."""

    def __init__(self, command: Sequence[str], port: int, env: Mapping[str, str]) -> None:
        self.api, self.port = f"127.0.0.1:{port}", port
        line = [word.replace("{port}", str(port)) for word in command]
        self.process = subprocess.Popen(
            line, env=clean_environment() | dict(env), stdout=subprocess.DEVNULL, process_group=0
        )

    def request(self, method: str, path: str, body: Json | None = None) -> Reply:
        with closing(self.send(path, body, method)) as call:
            return call.reply()

    def send(self, path: str, body: Json | None, method: str = "POST") -> Call:
        return Call(self.api, method, path, body, {})

    def generated(self) -> float:
        return generated_by(self.api)

    def is_ready(self) -> bool:
        assert self.process.poll() is None, "the engine ended before it was ready"
        with suppress(OSError):
            return self.request("GET", "/v1/models").status < 500
        return False


@contextmanager
def running(command: Sequence[str], port: int = 0, env: Mapping[str, str] | None = None) -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", port)) as listener:
        port = listener.getsockname()[1]
    engine = Engine(command, port, env or {})
    try:
        wait_until(engine.is_ready, "the engine", 600)
        yield engine
    finally:
        with suppress(ProcessLookupError):
            os.killpg(engine.process.pid, signal.SIGKILL)
        engine.process.wait()


def fake_vllm(*flags: str) -> list[str]:
    return [*FAKE_VLLM, *flags, "--port={port}"]


@contextmanager
def wrapping(command: Sequence[object], **flags: Any) -> Iterator[Server]:
    """A `lastword wrap` whose engines are all ready."""
    with Server("wrap", engine=command, **flags) as server:

        def is_ready() -> bool:
            assert server.process.poll() is None, f"wrap ended before it was ready:\n{''.join(server.lines)}"
            return {worker["state"] for worker in server.status()["workers"]} == {"ready"}

        wait_until(is_ready, "the engines", 600)
        yield server


def busy(gateway: Server, *engines: Engine) -> Engine:
    def find() -> Engine | None:
        running = {pod["url"] for pod in gateway.status()["pods"] if pod["running"]}
        return next((engine for engine in engines if f"http://{engine.api}" in running), None)

    return wait_until(find, "an engine to take the request")


def wait_gone(pids: Sequence[int]) -> None:
    wait_until(lambda: not any(map(is_running, pids)), "every process of the engine to end")


class Answer:
    """A stream of which the first chunks have come."""

    def __init__(self, server: Server | Engine, body: Json, chunks: int = 4) -> None:
        body = {"stream": True, "stream_options": {"include_usage": True}} | body
        self.body = body
        self._events = server.send(path_of(body), body).events()
        self.chunks = [json.loads(next(self._events)) for _ in range(chunks)]

    def joined(self) -> Json:
        """As `gather` gives it."""
        *rest, last = self._events
        answer = gather([*self.chunks, *map(json.loads, rest), *([] if last == "[DONE]" else [json.loads(last)])])
        assert last == "[DONE]" or "error" in answer, "the stream just stopped"
        return answer

    def finish(self) -> Json:
        """The same, with how many response ids it had in place of them."""
        answer = self.joined()
        return without_call_ids(answer) | {"ids": len(answer["ids"])}


def assert_follows(answer: Answer) -> None:
    """For a fake that never repeats itself."""
    joined = answer.joined()
    assert "error" not in joined, joined["error"]
    assert fault_of(answer.body, joined) is None, joined


def assert_reply_follows(reply: Reply, body: Json) -> None:
    assert reply.status == 200, reply.text
    assert fault_of(body, gather([reply.json()])) is None, reply.text


def wait_for_trials(server: Server) -> list[Json]:
    """The pods of a gateway or of `wrap`, once those that are ready have been tried."""

    def tried() -> list[Json] | None:
        pods = [pod for pod in server.status()["pods"] if pod["health"] == "ready"]
        return pods if all(pod["promise"] != "untried" for pod in pods) else None

    return wait_until(tried, "the trials", 600)


def assert_undisturbed(answer: Answer, reference: Server | Engine, body: Json) -> None:
    got, expected = answer.finish(), Answer(reference, body, 0).finish()
    assert same(got, expected), f"{got}\nis not\n{expected}"
