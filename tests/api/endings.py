"""Brings each kind of ending about, for every API at once. `test_endings.py` has the table that judges them."""

import json
import re
import shutil
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from support import BIN, ROOT, Call, Engine, Json, Server, free_port, fronting, started, wait_until
from support.fakes import stand_ins
from support.fakes.collector import collecting
from support.faults import signal_worker
from support.readers import CHAT, MESSAGES, RESPONSES

SERVE, WRAP, GATEWAY_SERVE, GATEWAY_VLLM = "serve", "wrap", "gateway to serve", "gateway to vLLM"
OUTCOMES = ("completed", "cancelled", "handed_off", "dropped", "failed", "refused")
# At this pace the longest answer outlasts a test's patience, so it ends only as the scene ends it.
STEP, CONTEXT, ENDLESS = 0.05, 8192, 7000
SMALL_CONTEXT = 96
# A pod that a crowded machine holds up must not pass for a dead one.
PATIENT_GATEWAY = {"silence_timeout": "60s", "token_timeout": "60s"}


class Way(NamedTuple):
    """A way of asking."""

    api: str
    is_streamed: bool

    def __str__(self) -> str:
        return f"{self.api}, {'streamed' if self.is_streamed else 'whole'}"

    def request(self, prompt: str, tokens: int, **fields: object) -> tuple[str, Json, dict[str, str]]:
        body: Json = {"stream": self.is_streamed, **fields}
        headers = {"X-Request-Id": str(self)} | ({"Lastword-Resume": "1"} if self.api == "resumable chat" else {})
        if self.api.endswith("response"):
            body |= {"input": prompt, "max_output_tokens": tokens, "store": self.api == "stored response"}
            return RESPONSES, body, headers
        body |= {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
        return MESSAGES if self.api == "message" else CHAT, body, headers


APIS = ("chat", "resumable chat", "response", "stored response", "message")
WAYS = tuple(Way(api, is_streamed) for api in APIS for is_streamed in (True, False))


class Heard(NamedTuple):
    """What a client got. `error` is its code, or in Anthropic's shape its type."""

    status: int
    error: str | None


@dataclass
class Seen:
    """A client that left has heard nothing. The counts are changes, by outcome, and the metrics also have `lost`."""

    heard: dict[Way, Heard] = field(default_factory=dict)
    lines: dict[Way, list[Json]] = field(default_factory=dict)
    metrics: Counter[str] = field(default_factory=Counter)
    status: Counter[str] = field(default_factory=Counter)


def code_in(error: Json) -> str:
    """vLLM's codes are only numbers, so its errors go by their type."""
    return str(error["code"] if isinstance(error["code"], str) else error["type"])


def hear(way: Way, call: Call) -> Heard:
    """Reads to the end, which must be a whole answer or an error in the shape of that API."""
    status = call.response.status
    data = list(call.events())[-1] if way.is_streamed and status == 200 else call.reply().text
    last = {} if data == "[DONE]" else json.loads(data)
    if way.api == "message":
        assert last["type"] in ("error", "message_stop" if way.is_streamed else "message"), last
        return Heard(status, last["error"]["type"] if last["type"] == "error" else None)
    if last.get("type") == "response.failed":
        ours = re.search(r"\((\w+)\)$", last["response"]["error"]["message"])
        assert ours, last
        # Codex compacts on the one, and tries again on the other.
        wanted = ours[1] if ours[1] == "context_length_exceeded" else "server_error"
        assert last["response"]["error"]["code"] == wanted, last
        return Heard(status, ours[1])
    if last.get("error"):
        assert last.get("type") == ("error" if status == 200 and way.api.endswith("response") else None), last
        return Heard(status, code_in(last["error"]))
    if way.api.endswith("response"):
        assert last.get("response", last)["status"] in ("completed", "incomplete"), last
    else:
        assert data == "[DONE]" if way.is_streamed else last["choices"][0]["finish_reason"], last
    return Heard(status, None)


def prepare_programs(folder: Path) -> None:
    """Before any thread starts a process: a program cannot be run while a child has it open for writing."""
    stand_ins.fragile(folder / "fragile")
    (folder / "breakable").mkdir()
    shutil.copy(BIN / "lastword", folder / "breakable")
    (folder / "breakable/lastword-sim").symlink_to(BIN / "lastword-sim")


class Scene(ExitStack):
    """One command with whatever is behind it. `front` is the process that the clients call."""

    front: Server
    pod: Server | Engine

    def __init__(self, command: str, ways: Sequence[Way], programs: Path, folder: Path) -> None:
        super().__init__()
        self.command, self.ways, self.programs, self._outage = command, ways, programs, folder / "outage"
        self.calls: dict[Way, Call] = {}
        self.seen, self._port = Seen(), free_port()

    def start(self, serve: Json | None = None, vllm: tuple[str, ...] = (), context: int = CONTEXT, **own: Any) -> None:
        """`serve` and `vllm` are flags of those engines, and `own` those of the front."""
        self._serve = {"model": "sim", "devices": f"sim:{STEP * 1000:.0f}ms", "max_model_len": context} | (serve or {})
        self._vllm = [sys.executable, str(ROOT / "tests/support/fakes/moody_vllm.py"), "--port={port}"]
        self._vllm += [f"--step={STEP}", f"--max-model-len={context}", *(vllm or ["--plugin=on"])]
        if self.command == SERVE:
            self.front = self.pod = self.enter_context(started("serve", **self._serve, **own))
            return
        if self.command == WRAP:
            own["env"] = own.get("env", {}) | {"OUTAGE": str(self._outage)}
            self.front = self.pod = self.enter_context(started("wrap", engine=self._vllm, stall_timeout="60s", **own))
        else:
            self.start_pod()
            self.front = self.enter_context(fronting([self.pod.api], **PATIENT_GATEWAY, **own))

    def start_pod(self) -> None:
        if self.command == GATEWAY_SERVE:
            self.pod = self.enter_context(started("serve", port=self._port, **self._serve))
        else:
            self.pod = self.enter_context(Engine(self._vllm, self._port))

    def take_engine_away(self) -> None:
        if self.command in (GATEWAY_SERVE, GATEWAY_VLLM):
            self.pod.close()
        else:
            self._outage.touch()
            assert signal_worker(self.front, 0, signal.SIGKILL, spare_loading=False)

    def bring_engine_back(self) -> None:
        if self.command == WRAP:
            self._outage.unlink()
        else:
            self.start_pod()

    def go_without_engine(self) -> None:
        self.take_engine_away()
        self.front.wait_for_metric("lastword_gateway_pods_ready", 0)

    def occupy(self, server: Server, places: int) -> None:
        for taken in range(1, places + 1):
            server.send("/v1/completions", {"prompt": "the", "max_tokens": ENDLESS})
            server.wait_for_status(in_flight=taken)

    def send(self, prompt: str = "Hi", tokens: int = 3, **fields: object) -> None:
        self._before, self._others = self._counts(), self.front.status()["in_flight"]
        self.calls = {way: self.front.send(*way.request(prompt, tokens, **fields)) for way in self.ways}

    def streams(self) -> list[Call]:
        return [call for way, call in self.calls.items() if way.is_streamed]

    def begin(self, events: int = 6, **sent: Any) -> None:
        """Sends endless requests, and waits until all are in flight and each stream has had tokens."""
        self.send(tokens=ENDLESS, **sent)
        self.front.wait_for_status(in_flight=len(self.calls))
        for call in self.streams():
            said = (data for data in call.events() if json.loads(data).get("type") not in ("keepalive", "ping"))
            assert len(list(islice(said, events))) == events

    def wait_for_early_200(self) -> None:
        self.front.wait_for_metric("lastword_gateway_requests_held", len(self.calls))
        assert [call.response.status for call in self.streams()] == [200] * len(APIS)

    def hear_all(self) -> None:
        self.seen.heard = {way: hear(way, call) for way, call in self.calls.items()}

    def read_log(self) -> None:
        for way in self.calls:
            self.front.wait_for_log("Request ended", request_id=str(way))
        lines = self.front.logs("Request ended")
        self.seen.lines = {way: [it for it in lines if it["request_id"] == str(way)] for way in self.calls}

    def count(self) -> None:
        self.read_log()
        self.front.wait_for_status(in_flight=self._others)
        self.seen.metrics, self.seen.status = (now - was for now, was in zip(self._counts(), self._before, strict=True))

    def finish(self) -> None:
        self.hear_all()
        self.count()

    def _counts(self) -> tuple[Counter[str], Counter[str]]:
        metrics = {it: int(self.front.metric("lastword_requests_total", outcome=it)) for it in OUTCOMES}
        lost = int(self.front.metric("lastword_requests_lost_total"))
        return Counter(metrics, lost=lost), Counter(self.front.status()["outcomes"])


Play = Callable[[Scene], None]


def answered(prompt: str = "Hi", tokens: int = 3, is_held: bool = False) -> Play:
    """The request itself decides how it ends."""

    def play(scene: Scene) -> None:
        scene.start(context=SMALL_CONTEXT, serve={"devices": "sim:1ms"}, vllm=("--plugin=on", "--step=0.001"))
        if is_held:
            scene.go_without_engine()
        scene.send(prompt, tokens)
        if is_held:
            scene.wait_for_early_200()
            scene.bring_engine_back()
        scene.finish()

    return play


def full(is_held: bool = False) -> Play:
    def play(scene: Scene) -> None:
        if scene.command in (WRAP, GATEWAY_VLLM):
            return answered("!full!", is_held=is_held)(scene)
        scene.start(serve={"max_num_seqs": 1, "max_queue": 1})
        assert isinstance(scene.pod, Server)
        scene.occupy(scene.pod, 2)
        if is_held:
            # Unlike a restart, a drain leaves the pod full.
            scene.pod.ask("POST", "/v1/drain", admin=True)
            scene.front.wait_for_metric("lastword_gateway_pods_ready", 0)
        scene.send()
        if is_held:
            scene.wait_for_early_200()
            scene.pod.ask("DELETE", "/v1/drain", admin=True)
        return scene.finish()

    return play


def client_leaves(scene: Scene) -> None:
    scene.start()
    scene.begin()
    for call in scene.calls.values():
        call.close()
    scene.count()


def too_many_held(scene: Scene) -> None:
    scene.start(**{"max_queue" if scene.command == WRAP else "max_held": 1})
    scene.go_without_engine()
    scene.occupy(scene.front, 1)
    scene.front.wait_for_metric("lastword_gateway_requests_held", 1)
    scene.send()
    scene.finish()


def no_engine_comes(scene: Scene) -> None:
    scene.start(hold_timeout="500ms")
    scene.go_without_engine()
    scene.send()
    scene.finish()


def no_engine_comes_back(scene: Scene) -> None:
    if scene.command == SERVE:
        scene.start(programs=scene.programs / "breakable")
        (scene.programs / "breakable/lastword-sim").unlink()
    else:
        scene.start(hold_timeout="2s")
    scene.begin()
    scene.take_engine_away()
    scene.finish()


def poison(scene: Scene) -> None:
    # A pod of ours is left to give the request up itself. A bare engine is slow to start, so it crashes fewer times.
    max_moves = {GATEWAY_SERVE: 100, GATEWAY_VLLM: 1}.get(scene.command)
    scene.start(serve={"programs": scene.programs / "fragile", "devices": "sim:1ms"}, max_moves=max_moves)
    scene.send(stand_ins.POISON)
    is_over = threading.Event()

    def restart() -> None:
        while not is_over.wait(0.02):
            if scene.pod.process.poll() is not None:
                scene.start_pod()

    kubelet = threading.Thread(target=restart)
    kubelet.start()
    try:
        scene.finish()
    finally:
        is_over.set()
        kubelet.join()


def replay_differs(scene: Scene) -> None:
    scene.start(vllm=("--dialect=other",))
    scene.begin(30, presence_penalty=1)
    scene.take_engine_away()
    scene.bring_engine_back()
    scene.finish()


def deadline(scene: Scene) -> None:
    """The process exits, so its counts are those that it pushes and logs as it does."""
    collector = scene.enter_context(collecting())
    scene.start(env=collector.env, grace_period="300s")
    scene.begin()
    scene.front.process.send_signal(signal.SIGINT)
    scene.front.wait_for_log("Phase entered", phase="finish")
    scene.front.process.send_signal(signal.SIGINT)
    scene.hear_all()
    scene.read_log()
    last = scene.front.wait_for_log("Shutdown complete")
    wait_until(lambda: collector.metrics, "the last metrics")
    scene.seen.status = Counter({it: last[it] for it in OUTCOMES})
    for outcome in OUTCOMES:
        scene.seen.metrics[outcome] = int(collector.point("lastword_requests_total", outcome=outcome).as_double)
    scene.seen.metrics["lost"] = int(collector.point("lastword_requests_lost_total").as_double)


def watch(play: Play, command: str, ways: Sequence[Way], programs: Path, folder: Path) -> Seen:
    with Scene(command, ways, programs, folder) as scene:
        play(scene)
        return scene.seen
