"""The requests of a chaos schedule: how they are drawn, sent and judged."""

import json
import math
import random
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field

from lastword_check import gather
from support import Call, Json, Server, without_cached
from support.fakes.fake_vllm.oracle import fault_of


@dataclass(frozen=True)
class Step:
    at: float
    action: str
    worker: int = 0
    body: Json = field(default_factory=dict)
    hang_up_after: float | None = None


def draw_request(rng: random.Random, at: float, endless: bool) -> Step:
    body: Json = {"seed": rng.getrandbits(32), "max_tokens": 400 if endless else rng.randint(1, 70)}
    prompt = rng.choice(["the last word", "a stone", "slow river " * 20])
    body |= rng.choice([{"prompt": prompt}, {"messages": [{"role": "user", "content": prompt}]}])
    # Part of a stop string is held back often, and a move must neither lose it nor send it twice.
    options: list[Json] = [{"stop": [" the last", "ver ", "ld st"]}, {"n": rng.randint(2, 3)}, {"top_k": 5}]
    options += [{"frequency_penalty": 1.5, "presence_penalty": 0.5}, {"repetition_penalty": 1.3}]
    for option in options:
        body |= option if rng.random() < 0.3 else {}
    body["stream"] = rng.random() < 0.7
    return Step(at, "request", body=body, hang_up_after=rng.randint(0, 30) / 100 if rng.random() < 0.15 else None)


@dataclass
class Seen:
    """One request as its client saw it. The end is `whole`, `hung up`, `unanswered`, or an error's code."""

    step: Step
    sent: float
    ended: float = math.inf
    end: str = "unanswered"
    texts: dict[int, str] = field(default_factory=dict)
    finishes: dict[int, str] = field(default_factory=dict)
    usage: Json | None = None
    chunks: list[Json] = field(default_factory=list)

    def add(self, chunk: Json) -> None:
        assert self.end == "unanswered", f"{chunk} came after the end"
        self.chunks.append(chunk)
        # vLLM leaves out null fields in a stream, and not in a whole response.
        usage = without_cached(chunk.get("usage")) or {}
        self.usage = {name: value for name, value in usage.items() if value is not None} or None
        if "error" in chunk:
            self.end = chunk["error"]["code"]
        for choice in chunk.get("choices", []):
            index, said = choice["index"], choice.get("delta") or choice.get("message") or {}
            assert index not in self.finishes, f"{chunk} came after its finish_reason"
            self.texts[index] = self.texts.get(index, "") + (choice.get("text") or said.get("content") or "")
            self.finishes |= {index: choice["finish_reason"]} if choice["finish_reason"] else {}


def ask(address: str, step: Step) -> Seen:
    seen, streamed = Seen(step, time.time()), step.body["stream"]
    path = "/v1/completions" if "prompt" in step.body else "/v1/chat/completions"
    body = step.body | ({"stream_options": {"include_usage": True}} if streamed else {})
    with suppress(ConnectionError), closing(Call(address, "POST", path, body, {})) as call:
        if step.hang_up_after is not None:
            time.sleep(step.hang_up_after)
            seen.end = "hung up"
        elif call.response.status == 200 and streamed:
            for data in call.events():
                assert seen.end == "unanswered", f"{data} came after the end"
                if data == "[DONE]":
                    seen.end = "whole"
                else:
                    seen.add(json.loads(data))
            assert seen.end != "unanswered", f"a stream broke off with no error: {seen}"
        else:
            seen.add(call.reply().json())
            seen.end = "whole" if call.response.status == 200 else seen.end
    assert seen.end != "unanswered" or not seen.texts, f"a stream was reset: {seen}"
    seen.ended = time.time()
    return seen


def check_unrepeatable(seen: Seen) -> None:
    if seen.end == "whole":
        fault = fault_of(seen.step.body, gather(seen.chunks))
        assert fault is None, f"{fault}: {seen}"


def check_answer(seen: Seen, reference: Server) -> None:
    if not seen.texts and seen.end != "whole":
        return
    calm = ask(reference.api, Step(0, "request", body=seen.step.body | {"stream": False}))
    assert calm.end == "whole", calm
    difference = f"{seen}\nis not its undisturbed run\n{calm}"
    if seen.end == "whole":
        assert (seen.texts, seen.finishes, seen.usage) == (calm.texts, calm.finishes, calm.usage), difference
    assert all(calm.texts[index].startswith(text) for index, text in seen.texts.items()), difference
    assert all((calm.texts[at], calm.finishes[at]) == (seen.texts[at], why) for at, why in seen.finishes.items())
    assert seen.end == "whole" or seen.finishes != calm.finishes, f"{seen} looks finished, and yet failed"
