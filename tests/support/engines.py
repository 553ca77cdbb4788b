"""Real engines, where the machine gives them, and how to read and judge any other engine's answers."""

import json
import os
import sys
from pathlib import Path

import pytest

from lastword_check import chat, gather, path_of, same, without_call_ids
from support import ROOT, Engine, Json, Reply, Server, descendants, fronting, wait_until
from support.fakes.fake_vllm.oracle import fault_of
from support.routers import routing

FAKE_TENSORFLOW = [sys.executable, str(ROOT / "tests/support/fakes/fake_tensorflow.py"), "tensorflow"]
CHAT = "/v1/chat/completions"
LONG = chat("Hi", max_tokens=150)
SMOL = {"model": "smol"}
# A step on a crowded CPU can take seconds.
PATIENT = {"stall_timeout": "2m"}
# A case, tokens that cannot be its answer on SmolLM2, and what each plug-in says of them.
BAD_TOKENS = [
    ("schema", "[[504, 504]]", "do not follow the grammar"),
    ("plain text", "[[49152]]", "this model's token ids"),
    ("plain text", "[[2, 504]]", "past the end"),
    ("plain text", json.dumps([[504] * 17]), "past the end"),
    ("plain text", "{", "for each choice"),
]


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


def busy(gateway: Server, *engines: Engine) -> Engine:
    def find() -> Engine | None:
        running = {pod["url"] for pod in gateway.status()["pods"] if pod["running"]}
        return next((engine for engine in engines if f"http://{engine.api}" in running), None)

    return wait_until(find, "an engine to take the request")


class Answer:
    """A stream of which the first chunks have come."""

    def __init__(self, server: Server | Engine, body: Json, chunks: int = 4) -> None:
        body = {"stream": True, "stream_options": {"include_usage": True}} | body
        self.body = body
        self._events = server.send(path_of(body), body).events()
        self.chunks = [json.loads(next(self._events)) for _ in range(chunks)]

    def read_until(self, text: str) -> None:
        while text not in json.dumps(self.chunks[-1]):
            self.chunks.append(json.loads(next(self._events)))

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


def wait_for_trials(server: Server, patience: float = 600) -> list[Json]:
    """The pods of a gateway or of `wrap`, once those that are ready have been tried."""

    def tried() -> list[Json] | None:
        pods = [pod for pod in server.status()["pods"] if pod["health"] == "ready"]
        return pods if all(pod["promise"] != "untried" for pod in pods) else None

    return wait_until(tried, "the trials", patience)


def assert_undisturbed(answer: Answer, reference: Server | Engine, body: Json) -> None:
    got, expected = answer.finish(), Answer(reference, body, 0).finish()
    assert same(got, expected), f"{got}\nis not\n{expected}"


def assert_known_through_routers(wrapped: Server, engine: str) -> None:
    """The engine itself is called, and only its plug-in's header says what it is and which files it has."""
    address, files = wrapped.status()["pods"][0]["url"].removeprefix("http://"), wrapped.status()["pods"][0]["files"]
    with routing("smg", [address]) as smg, fronting([smg.api]) as gateway:
        (pool,) = wait_for_trials(gateway)
        assert (pool["engine"], pool["promise"], pool["passed"][0]) == (f"{engine} (pool)", "continue", "output")
        headers = smg.request("POST", CHAT, chat("Hi", max_tokens=1, stream=True, **SMOL)).headers
        assert json.loads(headers["lastword-plugin"])["files"] == files
        assert [it for it in gateway.logs() if "`strict`" in it["message"]] == []


def assert_weights_are_known(wrapped: Server) -> None:
    """For SmolLM2-135M-Instruct. A gateway that calls the engine itself has only the plug-in's word for the files."""
    own = wrapped.ask("GET", "/health/ready")["trial"]["weights"]
    assert len(own["signature"]["surprises"]) == 22
    with fronting([wrapped.status()["pods"][0]["url"]]) as gateway:
        assert wait_until(lambda: gateway.status()["pods"][0]["files"], "a fingerprint") == bytes(own["files"]).hex()
