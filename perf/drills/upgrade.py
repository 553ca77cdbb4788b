"""Upgrades two gateways and two pods from one release to another under load, on loopback, and judges each answer.

Each is replaced by SIGTERM, one at a time: gateways first and pods first, with pods of `serve` and of `wrap`. No client
retries. Answers must move both ways while the releases are mixed: between pods, and as background responses between
gateways. It needs redis-server, and exits with 1 if an answer is lost or wrong, or if none moved.
"""

import argparse
import json
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPException
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from lastword_check import fault_in, gather
from soak.responses_check import Corrupt, Repeated, check_events, text_of
from soak.responses_client import ENDS, Lost
from support import Call, CheckFailed, Json, Server, fake_vllm, free_port, require, started, wait_until
from support.calls import request
from support.engines import wait_for_trials
from support.fakes.fake_vllm.oracle import fault_of
from support.readers import CHAT, MESSAGES, RESPONSES, gather_message, named_events, prompt_tokens
from support.redis import running_redis

PODS: dict[str, Json] = {
    "serve": {"model": "sim", "devices": "sim:20ms"},
    "wrap": {"engine": fake_vllm("--plugin=on", "--step=0.02")},
}
# Answers of 2 to 3 s, so that most have time to move. They differ, so that the clients do not end in step.
LENGTHS = (100, 115, 130, 145)
# Longer than an answer, so that a process which has just started has its share of them.
SETTLE_SECONDS = 4
MOVE_PATIENCE = 10
ENOUGH_TO_MOVE = 3
ORDERS = (("gateways", "pods"), ("pods", "gateways"))
MESSAGE = {"role": "user", "content": "Tell me of the old house."}


class Written(NamedTuple):
    """An answer in any API. Each runs to its limit."""

    text: str
    input_tokens: int
    output_tokens: int


class Replica(ExitStack):
    """A process that comes back at the same address."""

    def __init__(self, command: str, **flags: Any) -> None:
        super().__init__()
        port = free_port()
        self.api, self.is_in_service = f"127.0.0.1:{port}", False
        self._gauge = "lastword_responses_held" if command == "gateway" else "lastword_requests_in_flight"
        self._launch = partial(started, command, port=port, withdraw_delay="2s", **flags)

    def start(self, programs: Path) -> None:
        self.close()
        self.server: Server = self.enter_context(self._launch(programs=programs))
        self.is_in_service = True

    def stop(self) -> None:
        """Once it has something to move, which on a crowded machine can take long."""
        wait_until(lambda: self.server.metric(self._gauge) >= ENOUGH_TO_MOVE, "requests to move")
        self.server.process.send_signal(signal.SIGTERM)
        # As a load balancer does, within the withdraw delay.
        self.is_in_service = False
        require(self.server.wait_exit() == 0, "a shutdown dropped requests")


# Gives the address for each call.
Pick = Callable[[], str]


def pick_among(gateways: list[Replica]) -> str:
    return next(it.api for it in gateways if it.is_in_service)


def chat_body(tokens: int) -> Json:
    return {"messages": [MESSAGE], "max_tokens": tokens, "seed": tokens, "temperature": 1}


def ask(pick: Pick, method: str, path: str, body: Json | None = None) -> Json:
    reply = request(pick(), method, path, body)
    require(reply.status == 200, f"{method} {path} got {reply.status}: {reply.text}")
    return reply.json()


def events(pick: Pick, path: str, body: Json) -> list[Json]:
    with closing(Call(pick(), "POST", path, body | {"stream": True}, {})) as call:
        return list(call.chunks() if path == CHAT else (it for it in named_events(call) if it["type"] != "keepalive"))


def chat(pick: Pick, tokens: int, is_streamed: bool) -> Written:
    body, usage = chat_body(tokens), {"stream_options": {"include_usage": True}}
    answer = gather(events(pick, CHAT, body | usage) if is_streamed else [ask(pick, "POST", CHAT, body)])
    if fault := fault_in(body, answer):
        raise Corrupt(f"{fault}: {answer}")
    return Written(answer["choices"][0]["delta"]["content"], *answer["usage"][:2])


def message(pick: Pick, tokens: int, is_streamed: bool) -> Written:
    body = chat_body(tokens)
    whole = gather_message(events(pick, MESSAGES, body)) if is_streamed else ask(pick, "POST", MESSAGES, body)
    text = "".join(block["text"] for block in whole["content"])
    return Written(text, prompt_tokens(whole["usage"]), whole["usage"]["output_tokens"])


def response(pick: Pick, tokens: int, is_streamed: bool, is_background: bool = False) -> Written:
    body = {"input": [MESSAGE], "max_output_tokens": tokens, "seed": tokens, "temperature": 1}
    if is_streamed:
        *_, last = had = events(pick, RESPONSES, body)
        require("response" in last, f"its stream ended with {last}")
        check_events(had)
        whole = last["response"]
    else:
        whole = ask(pick, "POST", RESPONSES, body | {"background": is_background})
    path, deadline = f"{RESPONSES}/{whole['id']}", time.monotonic() + 60
    while whole["status"] not in ENDS and time.monotonic() < deadline:
        time.sleep(0.1)
        whole = ask(pick, "GET", path)
    require(whole["status"] in ENDS[:2], f"it is {whole['status']}: {whole['error']}")
    stored = ask(pick, "GET", path)
    # The other release may be the one that reads it, and only the newer has this field.
    if stored | {"completed_at": None} != whole | {"completed_at": None}:
        raise Corrupt(f"the client got {whole}, and the store has {stored}")
    text = "".join(map(text_of, whole["output"]))
    return Written(text, whole["usage"]["input_tokens"], whole["usage"]["output_tokens"])


Kind = Callable[[Pick, int], Written]
KINDS: list[Kind] = [partial(api, is_streamed=it) for api in (chat, message, response) for it in (True, False)]
# Only these move between gateways, so each gateway must have one running whenever it is stopped.
KINDS += [partial(response, is_streamed=False, is_background=True)] * 3


def check(written: Written, tokens: int, undisturbed: dict[int, Written]) -> None:
    """`sim` repeats itself. The fake vLLM never does, so there each token must follow from the text before it."""
    text, given, made = written
    if undisturbed:
        fault = None if written == undisturbed[tokens] else f"it is not {undisturbed[tokens]}"
    else:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
        usage = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        fault = fault_of(chat_body(tokens), gather([{"id": "", "created": 0, "choices": [choice], "usage": usage}]))
    if fault:
        raise Corrupt(f"{fault}: {written}")


def keep_asking(
    kind: Kind, pick: Pick, turn: int, undisturbed: dict[int, Written], done: threading.Event
) -> Counter[str]:
    verdicts = Counter[str]()
    while not done.is_set():
        tokens = LENGTHS[(turn + verdicts.total()) % len(LENGTHS)]
        try:
            check(kind(pick, tokens), tokens, undisturbed)
            verdicts["whole"] += 1
        except (Corrupt, Repeated, Lost, AssertionError, HTTPException, OSError, json.JSONDecodeError) as failure:
            verdicts["wrong" if isinstance(failure, Corrupt | Repeated) else "lost"] += 1
            print(f"{kind}: {failure!r}", file=sys.stderr)
            done.wait(0.5)
    return verdicts


def roll(pair: list[Replica], new: Path, arrivals: Callable[[Replica], float]) -> Iterator[int]:
    """Upgrades a pair, and gives how many answers moved from old to old, from new to old, and from old to new.

    The first is replaced twice, since an upgrade alone moves nothing off a new process.
    """
    first, second = pair
    for leaving, staying in ((first, second), (first, second), (second, first)):
        time.sleep(SETTLE_SECONDS)
        moved = partial(lambda to, before: int(arrivals(to) - before), staying, arrivals(staying))
        leaving.stop()
        # Counted before it is back, so they can only have gone to the other.
        with suppress(CheckFailed):
            wait_until(moved, "a move", MOVE_PATIENCE)
        yield moved()
        leaving.start(new)


def upgrade(old: Path, new: Path, command: str, order: tuple[str, str]) -> dict[str, int]:
    done, moves = threading.Event(), dict[str, int]()
    with ExitStack() as stack:
        store = stack.enter_context(running_redis()).url
        pods = [stack.enter_context(Replica(command, **PODS[command])) for _ in range(2)]
        flags = {"backends": ",".join(it.api for it in pods), "store": store, "no_affinity": True}
        gateways = [stack.enter_context(Replica("gateway", **flags)) for _ in range(2)]
        for replica in (*pods, *gateways):
            replica.start(old)
        for gateway in gateways:
            gateway.server.wait_for_metric("lastword_gateway_pods_ready", len(pods))
            wait_for_trials(gateway.server)
        undisturbed = {it: chat(lambda: pods[0].api, it, False) for it in LENGTHS if command == "serve"}

        def continued(_: Replica) -> float:
            return sum(it.server.metric("lastword_move_pause_seconds_count") for it in gateways)

        def taken_over(gateway: Replica) -> float:
            return gateway.server.metric("lastword_responses_taken_over_total")

        rolls = {"pods": roll(pods, new, continued), "gateways": roll(gateways, new, taken_over)}
        # Each client has a gateway of its own, and calls the other while that one is out of service.
        picks = [partial(pick_among, gateways), partial(pick_among, gateways[::-1])]
        with ThreadPoolExecutor(len(KINDS) * len(picks)) as pool:
            clients = [
                pool.submit(keep_asking, kind, pick, turn, undisturbed, done)
                for turn, (pick, kind) in enumerate(product(picks, KINDS))
            ]
            try:
                for tier in order:
                    _, moves[f"{tier} new>old"], moves[f"{tier} old>new"] = rolls[tier]
                time.sleep(SETTLE_SECONDS)
            finally:
                done.set()
        verdicts = sum((client.result() for client in clients), Counter[str]())
    return {it: verdicts[it] for it in ("whole", "lost", "wrong")} | dict(sorted(moves.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old", type=Path, required=True, metavar="DIR", help="the programs of the last release")
    parser.add_argument("--new", type=Path, required=True, metavar="DIR", help="those of this one")
    parser.add_argument("--pods", choices=PODS, action="append", help="default: both")
    args, has_failed = parser.parse_args(), False
    for number, (command, order) in enumerate(product(args.pods or PODS, ORDERS)):
        counts = upgrade(args.old, args.new, command, order)
        if number == 0:
            print(f"{'pods':7}{'first':8}", *counts, sep="  ")
        print(f"{command:7}{order[0]:8}", *(f"{it:{len(name)}}" for name, it in counts.items()), sep="  ", flush=True)
        has_failed |= any((count > 0) == (name in ("lost", "wrong")) for name, count in counts.items())
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
