"""The differential soak's fleets, and the seeded traffic that each gets on every path."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from lastword_check import PERSON
from support import Json
from support.fakes import odd_streams
from support.fakes.awkward_vllm import SLOW_INTAKE
from support.fakes.fake_vllm import model

# The flags of each fleet's engines.
FLEETS = {
    "stock vLLM": ["--refuse-seed"],
    "vLLM with the plug-in": ["--plugin=on"],
    "another engine": ["--dialect=other", "--odd-streams", "--no-health", "--refuse-seed"],
}
CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
WORDS = [model.VOCABULARY[token].decode() for token in model.WORDS[:40]]
LONG_PROMPT_TOKENS = 100_000
BURST = 250
# A fleet meets a long prompt, a burst, a stall and a pause once in so many requests, and at least once.
ROUND = 11_000
SHORT_PAUSE = 4.0


@dataclass(frozen=True)
class Case:
    body: Json
    """A chat or a completion, as the engine gets it directly."""
    route: str
    """Where it goes through lastword. The engines have neither Messages nor Responses."""


@dataclass(frozen=True)
class Burst:
    """Requests that are sent at once, on top of the steady load."""

    cases: list[Case]


@dataclass(frozen=True)
class Stall:
    """One engine's whole process stands still."""


@dataclass(frozen=True)
class Pause:
    """One engine gives no tokens, says that it is paused, and stays healthy."""

    seconds: float


def traffic(fleet: str, requests: int, seed: int, longest_pause: float) -> Iterator[Case | Burst | Stall | Pause]:
    rng, is_odd = random.Random(f"{seed} {fleet}"), "--odd-streams" in FLEETS[fleet]
    rounds = max(1, requests // ROUND)
    for number in range(rounds):
        count = requests // rounds + (number < requests % rounds)
        burst = min(BURST, count // 2)
        # An engine of no known kind has no way to say that it is paused.
        upsets: list[Case | Burst | Stall | Pause] = [] if is_odd else [Pause(SHORT_PAUSE if number else longest_pause)]
        upsets += [Stall(), Burst([draw_case(rng, is_odd, SLOW_INTAKE) for _ in range(burst)]), long_prompt(rng)]
        rng.shuffle(upsets)
        steady = count - burst - 1
        for at, upset in enumerate([*upsets, None]):
            share = steady // (len(upsets) + 1) + (at < steady % (len(upsets) + 1))
            yield from (draw_case(rng, is_odd) for _ in range(share))
            if upset:
                yield upset


def long_prompt(rng: random.Random) -> Case:
    text = "".join(rng.choices(WORDS, k=LONG_PROMPT_TOKENS))
    return Case(with_usage({"messages": user(text), "max_tokens": 8, "stream": rng.random() < 0.5}), CHAT)


def draw_case(rng: random.Random, is_odd: bool, mark: str = "") -> Case:
    route = rng.choices([CHAT, COMPLETIONS, MESSAGES, RESPONSES], [5, 2, 1.5, 1.5])[0]
    text = mark + "".join(rng.choices(WORDS, k=1 + int(rng.expovariate(1 / 60))))
    # Some answers are long enough to be under way through a whole late probe.
    limit = 800 if rng.random() < 0.001 else rng.randint(1, 10)
    body: Json = {"max_tokens": limit, "stream": rng.random() < 0.7}
    if route in (CHAT, COMPLETIONS):
        body |= {"n": 2} if rng.random() < 0.15 else {}
        body |= {"seed": rng.getrandbits(31)} if rng.random() < 0.02 else {}
    if route == COMPLETIONS:
        return Case(with_usage(body | {"prompt": text}), route)
    has_tools = rng.random() < 0.12
    if is_odd and has_tools:
        text = rng.choice([*odd_streams.CALL_SHAPES]) + text
        body = {"max_tokens": 80, "stream": body["stream"], "tools": [*map(tool, odd_streams.TOOL_NAMES)]}
    elif has_tools:
        body |= {"max_tokens": 80, "tools": [tool("note", PERSON)], "tool_choice": "required"}
    if is_odd:
        text = odd_marks(rng, body) + text
    return Case(with_usage(body | {"messages": user(text)}), route)


def odd_marks(rng: random.Random, body: Json) -> str:
    marks = [odd_streams.EMPTY_FINISH_REASON] if rng.random() < 0.4 else []
    marks += [rng.choice([odd_streams.IGNORES_N, odd_streams.CHOICES_IN_TURN])] if "n" in body else []
    # With a choice missing and no [DONE], nobody could tell the stream from one that was cut.
    marks += [odd_streams.NO_DONE] if odd_streams.IGNORES_N not in marks and rng.random() < 0.2 else []
    return "".join(marks)


def user(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def tool(name: str, parameters: Json | None = None) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": parameters or {"type": "object"}}}


def with_usage(body: Json) -> Json:
    return {"model": "fake"} | body | ({"stream_options": {"include_usage": True}} if body["stream"] else {})


def translated(case: Case) -> Json:
    """The same request, in the API of its route."""
    body = case.body
    if case.route in (CHAT, COMPLETIONS):
        return body
    functions, must_call = [it["function"] for it in body.get("tools", [])], "tool_choice" in body
    asked = {"model": body["model"], "stream": body["stream"]}
    if case.route == MESSAGES:
        asked |= {"messages": body["messages"], "max_tokens": body["max_tokens"]}
        tools = [{"name": it["name"], "input_schema": it["parameters"]} for it in functions]
        asked |= {"tool_choice": {"type": "any"}} if must_call else {}
    else:
        asked |= {"input": body["messages"], "max_output_tokens": body["max_tokens"], "store": False}
        tools = [{"type": "function", "strict": False} | it for it in functions]
        asked |= {"tool_choice": "required"} if must_call else {}
    return asked | ({"tools": tools} if tools else {})
