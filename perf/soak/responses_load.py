"""The mix of responses in a soak, and the ways in which its clients ask for them."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from soak.responses_check import Expected, Verdicts, check, essence, text_of
from soak.responses_client import Client, NotFound
from support import Json
from support.fakes.fake_vllm.oracle import fault_of

KEY = "soak"
CLIENTS = 320
WAYS = {"streamed": 35, "whole": 15, "background streamed": 25, "background polled": 15, "background unasked": 10}
FIELDS = {"n": {"enum": [1, 22]}, "ok": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


@dataclass(frozen=True)
class Turn:
    body: Json
    expected: Json | None
    """`None` on an engine that never repeats itself."""


def draw_body(rng: random.Random) -> Json:
    prompt = rng.choice(["the last word", "a stone in the river", "Tell me of the old house.", "slow rain " * 30])
    # A few outlast a shutdown's deadline, so that they are handed over with their client attached.
    tokens = 120 if rng.random() < 0.01 else rng.randint(4, 20)
    body: Json = {"input": prompt, "seed": rng.getrandbits(32), "max_output_tokens": tokens}
    if (shape := rng.random()) < 0.12:
        body |= {"tools": [{"type": "function", "name": "note", "parameters": SCHEMA}], "tool_choice": "required"}
        body |= {"parallel_tool_calls": False, "max_output_tokens": 150}
    elif shape < 0.18:
        body |= {"text": {"format": {"type": "json_schema", "name": "note", "schema": SCHEMA}}, "max_output_tokens": 60}
    elif shape < 0.3:
        body |= {"instructions": "Be brief.", "temperature": 0.7, "top_p": 0.9}
    return body


def following(previous: Json | None, body: Json) -> Json:
    """The request as the next turn of a conversation. It answers the calls of the turn before."""
    if previous is None:
        return body
    calls = [item["call_id"] for item in previous["output"] if item["type"] == "function_call"]
    results = [{"type": "function_call_output", "call_id": call, "output": "noted"} for call in calls]
    return body | {"previous_response_id": previous["id"], "input": results or body["input"]}


def fault_on_a_fake(messages: list[Json], limit: int, response: Json) -> str | None:
    """Each token must follow from the whole conversation before it."""
    delta = {"role": "assistant", "content": "".join(map(text_of, response["output"]))}
    choice = {"delta": delta, "finish_reason": "stop" if response["status"] == "completed" else "length"}
    usage = [response["usage"][f"{name}_tokens"] for name in ("input", "output", "total")]
    return fault_of({"messages": messages, "max_tokens": limit}, {"ids": {"a"}, "choices": {0: choice}, "usage": usage})


async def in_parallel(count: int, job: Callable[[int], Awaitable[None]], clients: int = CLIENTS) -> None:
    """Runs the job for each number below the count, with one at a time for each client."""
    numbers = iter(range(count))

    async def work() -> None:
        for number in numbers:
            await job(number)

    await asyncio.gather(*(work() for _ in range(clients)))


class Load:
    def __init__(self, pick: Callable[[], str], seed: int) -> None:
        self.pick, self.rng = pick, random.Random(seed)
        self.cases: list[list[Turn]] = []
        self.unasked: list[tuple[str, Expected]] = []
        self.verdicts = Verdicts()
        self.ways, self.kinds, self.disturbed = Counter[str](), Counter[str](), Counter[str]()
        self.reconnects, self.resends = Counter[str](), Counter[str]()

    async def draw_cases(self, reference: str, count: int) -> None:
        """Draws conversations, and gets their answers from a server that nothing disturbs."""
        drawn = [[draw_body(self.rng) for _ in range(self.rng.choice([1, 1, 1, 1, 2, 3]))] for _ in range(count)]
        self.cases = [[] for _ in drawn]

        async def answer(at: int) -> None:
            response = None
            for body in drawn[at]:
                response = await Client(lambda: reference, KEY).ask("POST", "/v1/responses", following(response, body))
                self.cases[at].append(Turn(body, essence(response)))

        await in_parallel(count, answer)

    def draw_cases_for_fakes(self, count: int) -> None:
        def turn() -> Turn:
            body = draw_body(self.rng)
            return Turn({"input": body["input"], "max_output_tokens": min(body["max_output_tokens"], 60)}, None)

        self.cases = [[turn() for _ in range(self.rng.choice([1, 1, 2, 3]))] for _ in range(count)]

    async def send(self, responses: int, until: Callable[[], bool]) -> None:
        async def converse(at: int) -> None:
            made: list[Json] = []
            messages: list[Json] = []
            turns = self.cases[at % len(self.cases)]
            for turn in turns:
                if self.ways.total() >= responses or until():
                    break
                # The next turn would have to ask whether this one has finished.
                ways = [way for way in WAYS if way != "background unasked" or turn is turns[-1]]
                [way] = self.rng.choices(ways, [WAYS[way] for way in ways])
                messages = [*messages, {"role": "user", "content": turn.body["input"]}]
                expected = turn.expected or partial(fault_on_a_fake, messages, turn.body["max_output_tokens"])
                response = await self.take_turn(way, following(made[-1] if made else None, turn.body), expected)
                if response is None:
                    break
                messages = [*messages, *({"role": "assistant", "content": text_of(it)} for it in response["output"])]
                made.append(response)
            for response in made:
                await self.delete(response["id"])

        # A short run has fewer clients, or it could be over before the first fault.
        await in_parallel(responses, converse, clients=min(CLIENTS, responses // 10 + 1))

    async def take_turn(self, way: str, body: Json, expected: Expected) -> Json | None:
        """Gives the response if it has finished and is whole."""
        self.ways[way] += 1
        self.kinds.update(name for name in ("tools", "text", "previous_response_id") if name in body)
        # The patient ones are still there when a frozen gateway wakes, and see whatever it sends then.
        silence = self.rng.choice([1.5, 30]) if way != "whole" else 30
        client = Client(self.pick, KEY, silence, hang_up=self.rng.choice([0, 0, 0, 0.05]), rng=self.rng)
        body = body | {"background": way.startswith("background")}
        with self.verdicts.judging(f"{way} {body}", is_last_check=way != "background unasked"):
            events = await client.stream(body) if way.endswith("streamed") else None
            response = events[-1]["response"] if events else await client.ask("POST", "/v1/responses", body)
            self.count_breaks(client)
            if way == "background unasked":
                self.unasked.append((response["id"], expected))
                return None
            if way == "background polled":
                response = await client.poll(response)
            await check(Client(self.pick, KEY, rng=self.rng), response, events, expected)
            return response
        return None

    def count_breaks(self, client: Client) -> None:
        self.reconnects += client.reconnects
        self.resends += client.resends
        self.disturbed["reconnected"] += bool(client.reconnects)
        self.disturbed["reconnected after a fault"] += bool(client.reconnects.keys() - {"hung up"})
        self.disturbed["sent again"] += bool(client.resends)

    async def delete(self, response_id: str) -> None:
        """Keeps the store small. A second try gets 404 if only the answer to the first was lost."""
        with self.verdicts.judging("a deletion", is_last_check=False), suppress(NotFound):
            await Client(self.pick, KEY).ask("DELETE", f"/v1/responses/{response_id}")

    async def check_unasked(self) -> None:
        """Each must have finished before this first question, which could otherwise be what made it go on."""

        async def check_one(at: int) -> None:
            (response_id, expected), client = self.unasked[at], Client(self.pick, KEY)
            with self.verdicts.judging("background unasked"):
                await check(client, await client.ask("GET", f"/v1/responses/{response_id}"), None, expected)

        await in_parallel(len(self.unasked), check_one)

    def report(self) -> Json:
        counts = {"ways": self.ways, "with": self.kinds, "disturbed": self.disturbed}
        counts |= {"reconnects": self.reconnects, "resends": self.resends}
        report: Json = {"requests": self.ways.total(), **self.verdicts.counts, "failures": self.verdicts.examples}
        return report | {name: dict(sorted(it.items())) for name, it in counts.items()}
