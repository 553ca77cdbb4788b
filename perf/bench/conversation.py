"""Counts how much of each turn's prompt a coding agent's next turn finds in the cache, over two `sim` pods."""

import argparse
import json
import random
import sys
import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

from bench.figures import Figures
from support import Call, Json, fronting, require, started

TURNS, FIRST_TOKENS, LAST_TOKENS, ANSWER_TOKENS = 30, 20_000, 100_000, 48
TARGET = 0.95
# Each is one token on `sim`.
WORDS = ["river", "stone", "light", "wind", "night", "field", "road", "house", "bird", "tree", "rain", "boat"]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
# Unlike `sim`'s own, it shows reasoning and calls, so a change in either costs the cache. Every answer is reasoning.
TEMPLATE = """\
{% if tools %}tools: {{ tools | tojson }} as <tool_call>{{ eos_token }}{% endif %}\
{% for message in messages %}\
{% if message.role == 'system' and not loop.first %}{{ raise_exception('A system message must be first.') }}{% endif %}\
{{ message.role }}:\
{% if message.role == 'assistant' %}<think>{{ message.reasoning_content or '' }}</think>{% endif %}\
{{ message.content or '' }}\
{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
{{ eos_token }}{% endfor %}\
{% if add_generation_prompt %}assistant:<think>{% endif %}"""


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int


def prose(draws: random.Random, tokens: int) -> str:
    return " ".join(draws.choices(WORDS, k=tokens))


class Agent(ABC):
    """One conversation. The model's reasoning is sent back, but `sim` calls no tool by itself, so calls are made up."""

    NAME: ClassVar[str]
    PATH: ClassVar[str]
    HEADER: ClassVar[str]

    def __init__(self, draws: random.Random, is_named: bool) -> None:
        self.draws = draws
        self.session = f"{draws.getrandbits(128):032x}" if is_named else None
        self.label = self.NAME if is_named else f"{self.NAME}, unnamed"
        # All conversations of one client have the same instructions.
        self.instructions = prose(random.Random(self.NAME), FIRST_TOKENS)
        self.history: list[Json] = [{"role": "user", "content": prose(draws, 100)}]

    def converse(self, address: str) -> list[Usage]:
        usages, headers = [], {self.HEADER: self.session} if self.session else {}
        for turn in range(1, TURNS + 1):
            with closing(Call(address, "POST", self.PATH, self.request() | {"stream": True}, headers)) as call:
                usages.append(self.read([json.loads(data) for data in call.events() if data != "[DONE]"]))
            growth = (LAST_TOKENS - usages[-1].prompt) // max(1, TURNS - turn)
            self.add_call(f"call_{turn}", {"path": f"{turn}.txt"}, prose(self.draws, growth))
            if turn % 4 == 0:
                self.add_instruction(prose(self.draws, 30))
            if turn % 10 == 0:
                self.history += [{"role": role, "content": prose(self.draws, 30)} for role in ("assistant", "user")]
        require(usages[-1].prompt >= LAST_TOKENS, f"{self.label} grew to only {usages[-1].prompt} tokens")
        return usages

    @abstractmethod
    def request(self) -> Json: ...

    @abstractmethod
    def read(self, events: list[Json]) -> Usage:
        """Also adds the answer's reasoning to the history."""

    @abstractmethod
    def add_call(self, call_id: str, arguments: Json, result: str) -> None: ...

    @abstractmethod
    def add_instruction(self, text: str) -> None: ...


class Codex(Agent):
    NAME, PATH, HEADER = "Codex", "/v1/responses", "session-id"

    def request(self) -> Json:
        read = {"type": "function", "name": "read", "parameters": SCHEMA}
        return {
            "instructions": self.instructions,
            "input": [{"role": "developer", "content": "You may only read files."}, *self.history],
            "tools": [{"type": "namespace", "name": "files", "tools": [read]}, {"type": "web_search"}],
            "max_output_tokens": ANSWER_TOKENS,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": self.session,
        }

    def read(self, events: list[Json]) -> Usage:
        output, usage = (events[-1]["response"][name] for name in ("output", "usage"))
        (sealed,) = (item["encrypted_content"] for item in output if item["type"] == "reasoning")
        self.history.append({"type": "reasoning", "summary": [], "encrypted_content": sealed})
        return Usage(usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"])

    def add_call(self, call_id: str, arguments: Json, result: str) -> None:
        call = {"namespace": "files", "name": "read", "arguments": json.dumps(arguments)}
        self.history.append({"type": "function_call", "call_id": call_id} | call)
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})

    def add_instruction(self, text: str) -> None:
        self.history.append({"role": "developer", "content": text})


class ClaudeCode(Agent):
    NAME, PATH, HEADER = "Claude Code", "/v1/messages?beta=true", "x-claude-code-session-id"

    def request(self) -> Json:
        billing = f"x-anthropic-billing-header: cc_version=2.1.{self.draws.getrandbits(32):x}; cc_entrypoint=cli;"
        return {
            "system": [{"type": "text", "text": text} for text in (billing, self.instructions)],
            "messages": [self.history[0], {"role": "system", "content": "The folder is /srv."}, *self.history[1:]],
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "max_tokens": ANSWER_TOKENS,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
        }

    def read(self, events: list[Json]) -> Usage:
        deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        block = {name: "".join(delta.get(name, "") for delta in deltas) for name in ("thinking", "signature")}
        require(block["thinking"], f"there was no thinking: {events}")
        self.history.append({"role": "assistant", "content": [{"type": "thinking"} | block]})
        (usage,) = (event["usage"] for event in events if event["type"] == "message_delta")
        return Usage(usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"])

    def add_call(self, call_id: str, arguments: Json, result: str) -> None:
        self.history[-1]["content"].append({"type": "tool_use", "id": call_id, "name": "read", "input": arguments})
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        self.history.append({"role": "user", "content": [block]})

    def add_instruction(self, text: str) -> None:
        self.history.append({"role": "system", "content": [{"type": "text", "text": text}]})


class Opencode(Agent):
    NAME, PATH, HEADER = "opencode", "/v1/chat/completions", "x-session-affinity"

    def request(self) -> Json:
        return {
            "messages": [{"role": "system", "content": self.instructions}, *self.history],
            "tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
            "max_tokens": ANSWER_TOKENS,
            "stream_options": {"include_usage": True},
        }

    def read(self, events: list[Json]) -> Usage:
        reasoning = "".join(choice["delta"].get("reasoning") or "" for it in events for choice in it["choices"])
        require(reasoning, f"there was no reasoning: {events}")
        self.history.append({"role": "assistant", "content": "", "reasoning_content": reasoning})
        usage = events[-1]["usage"]
        return Usage(usage["prompt_tokens"], (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0))

    def add_call(self, call_id: str, arguments: Json, result: str) -> None:
        function = {"name": "read", "arguments": json.dumps(arguments)}
        self.history[-1]["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def add_instruction(self, text: str) -> None:
        self.history.append({"role": "user", "content": text})


def chat_until(done: threading.Event, address: str, draws: random.Random) -> None:
    """Short chats of other users, which keep changing which pod is the less full."""
    while not done.is_set():
        body = {"messages": [{"role": "user", "content": prose(draws, 50)}], "max_tokens": draws.randint(20, 200)}
        with closing(Call(address, "POST", Opencode.PATH, body, {})) as call:
            reply = call.reply()
        require(reply.status == 200, reply.text)


def measure(args: argparse.Namespace, seed: int, *gateway_flags: str) -> dict[str, list[Usage]]:
    """Each client has two conversations. One is unnamed, as behind a proxy that drops the header."""
    draws, done = random.Random(seed), threading.Event()
    shapes = (Codex, ClaudeCode, Opencode)
    agents = [shape(random.Random(draws.random()), is_named) for is_named in (True, False) for shape in shapes]
    # A `sim` pod caches four contexts. That is room for all six conversations, so a miss is never an eviction.
    flags = ["--devices=sim:10ms", f"--max-model-len={2 * LAST_TOKENS}", f"--chat-template={args.chat_template}"]
    with ExitStack() as stack:
        pods = [stack.enter_context(started("serve", *flags, programs=args.bin)) for _ in range(2)]
        address = stack.enter_context(fronting([pod.api for pod in pods], *gateway_flags, programs=args.bin)).api
        pool = stack.enter_context(ThreadPoolExecutor(len(agents) + args.others))
        stack.callback(done.set)
        others = [pool.submit(chat_until, done, address, random.Random(draws.random())) for _ in range(args.others)]
        usages = dict(pool.map(lambda agent: (agent.label, agent.converse(address)), agents))
        done.set()
        for other in others:
            other.result()
    return usages


def shares(usages: list[Usage]) -> list[float]:
    """For each turn after the first. The last answer may be cached too, which does not count."""
    return [min(usage.cached, last.prompt) / last.prompt for last, usage in pairwise(usages)]


def table_of_turns(usages: dict[str, list[Usage]]) -> str:
    lines = [["Turn", "Tokens", *usages], ["---"] * (len(usages) + 2)]
    for at, row in enumerate(zip(*map(shares, usages.values()), strict=True), 1):
        tokens = max(own[at].prompt for own in usages.values())
        lines.append([str(at + 1), f"{tokens:,}", *(f"{share:.2%}" for share in row)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def add_figures(figures: Figures, gateway: str, usages: dict[str, list[Usage]]) -> None:
    for label, own in usages.items():
        figures.add(f"{label}: most of a prompt that was not found, %", gateway, 100 * (1 - min(shares(own))))
    turns = [pair for own in usages.values() for pair in pairwise(own)]
    missed = sum(share < TARGET for own in usages.values() for share in shares(own))
    figures.add(f"Turns that found under {TARGET:.0%}, of {len(turns)}", gateway, missed)
    figures.add("Tokens prefilled again", gateway, sum(max(0, last.prompt - usage.cached) for last, usage in turns))
    figures.add("Tokens prefilled in all", gateway, sum(it.prompt - it.cached for own in usages.values() for it in own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--others", type=int, default=6, help="how many short chats run beside the conversations")
    parser.add_argument("--chat-template", default=TEMPLATE, help="a file whose prompt ends by opening <think>")
    args, figures, lowest = parser.parse_args(), Figures(), 1.0
    for seed in range(args.repeats):
        for gateway, flags in {"By default": [], "With --no-affinity": ["--no-affinity"]}.items():
            usages = measure(args, seed, *flags)
            print(f"{gateway}, run {seed + 1}: the share of the last turn's prompt that was cached\n")
            print(table_of_turns(usages), end="\n\n", flush=True)
            add_figures(figures, gateway, usages)
            if not flags:
                lowest = min(lowest, *(min(shares(own)) for own in usages.values()))
    print(figures.table())
    print(f"\nBy default, the lowest share was {lowest:.2%}. The target is {TARGET:.0%}.")
    sys.exit(lowest < TARGET)


if __name__ == "__main__":
    main()
