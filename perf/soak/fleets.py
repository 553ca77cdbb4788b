"""The soak's fleets of fake engines, which never repeat themselves: their pods, their requests and their judge."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from lastword_check import CASES, gather
from soak.pods import Pod, bare_engine, own_pod
from support import Json, fake_vllm
from support.fakes.fake_vllm.oracle import fault_of
from support.faults import OwnPod

STEP = "--step=0.001"
FAULTS_SHOWN = 20
# The flags of each pod. One with the plug-in would get every begun answer, so stock pods have fleets of their own.
FLEETS = {
    "fake-vllm": [["wrap", "--plugin=on"], ["wrap", "--plugin=on"], ["--plugin=on"], ["--plugin=off"]],
    "fake-stock-vllm": [["wrap", "--reasoning"], ["--reasoning"], ["--reasoning"], ["--reasoning", "--release=0.35"]],
    "fake-sglang": [[*first, "--dialect=sglang", "--plugin=on", "--reasoning"] for first in (["wrap"], [], [])],
    "fake-stock-sglang": [[*first, "--dialect=sglang", "--reasoning"] for first in (["wrap"], [], [])],
    "fake-llama-server": [[*first, "--dialect=llama", "--reasoning"] for first in (["wrap"], [], [])],
}
# For a pool, whose pods are all of one kind.
POOLS = {
    "fake-vllm": ["--plugin=on", "--reasoning"],
    "fake-stock-vllm": ["--reasoning"],
    "fake-sglang": ["--dialect=sglang", "--plugin=on", "--reasoning"],
}
# These can only replay a tool call that has begun, which fails when no run repeats.
CANNOT_CONTINUE_CALLS = ("fake-stock-sglang", "fake-llama-server")


def fake_pods(binaries: Path, fleet: str, pool: str | None = None) -> Iterator[Pod]:
    """The pods of a `pool` are `bare`, or under `wrap`."""
    for flags in [[*(["wrap"] if pool == "wrap" else []), *POOLS[fleet]]] * 3 if pool else FLEETS[fleet]:
        if flags[0] == "wrap":
            engine = fake_vllm(STEP, *flags[1:])
            yield own_pod(OwnPod, binaries, "wrap", devices="cpu,cpu", stall_timeout="1s", engine=engine)
        else:
            yield bare_engine(STEP, *flags)


def draw_fake_case(rng: random.Random, fleet: str) -> Json:
    prompt = rng.choice(["the last word", "a stone in the river", "Tell me of the old house.", "slow rain " * 30])
    body: Json = {"model": "fake", "max_tokens": rng.randint(1, 32), "stream": rng.random() < 0.7}
    is_chat = rng.random() < 0.7
    body |= {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
    options: list[Json] = [{"n": rng.randint(2, 3)}, {"seed": rng.getrandbits(32)}, {"prompt_cache_key": "a"}]
    options += [{"frequency_penalty": 1.5, "presence_penalty": 0.5}, {"repetition_penalty": 1.3}]
    for option in options:
        body |= option if rng.random() < 0.15 else {}
    kinds = ["schema", *([] if fleet in CANNOT_CONTINUE_CALLS else ["tools on offer", "tool call", "named tool"])]
    if is_chat and rng.random() < 0.4:
        fields = CASES[rng.choice(kinds)]
        body |= {name: fields[name] for name in fields if name not in ("messages", "seed")}
    elif rng.random() < 0.25:
        body["stop"] = [" the last", "ver ", "ld st"]
    elif fleet not in CANNOT_CONTINUE_CALLS and rng.random() < 0.25:
        body["logprobs"] = True if is_chat else 1
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    return {"path": "/v1/chat/completions" if is_chat else "/v1/completions", "body": body}


def judge(cases: list[Json], answers: Path) -> int:
    """How many answers are corrupt."""
    corrupt = 0
    with answers.open() as lines:
        for line in map(json.loads, lines):
            body, answer = cases[line["case"]]["body"], gather(line["chunks"])
            if fault := fault_of(body, answer):
                corrupt += 1
                if corrupt <= FAULTS_SHOWN:
                    print(f"{fault}: {answer}\nfor {body}", file=sys.stderr)
    return corrupt
