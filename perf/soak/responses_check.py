"""Judges responses: against their own events, against what the store kept, and against an undisturbed server's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from soak.responses_client import ENDS, Client, Lost
from support import Json

# The `essence` of an undisturbed run. Where no run repeats, it is a function that says what is wrong with a response.
Expected = Json | Callable[[Json], str | None]


class Repeated(Exception):
    pass


class Corrupt(Exception):
    pass


class Verdicts:
    def __init__(self) -> None:
        self.counts = Counter({"whole": 0, "lost": 0, "repeated": 0, "corrupt": 0})
        self.examples: list[str] = []

    @contextmanager
    def judging(self, what: str, is_last_check: bool = True) -> Iterator[None]:
        try:
            yield
        except (Lost, Repeated, Corrupt) as failure:
            verdict = "lost" if isinstance(failure, Lost) else type(failure).__name__.lower()
            self.counts[verdict] += 1
            if len(self.examples) < 5:
                self.examples.append(f"{what} is {verdict}: {failure}")
        else:
            self.counts["whole"] += is_last_check


def essence(response: Json) -> Json:
    """What every run of a seeded request must agree on. Ids, times and the use of the prefix cache differ."""
    output = [{name: it for name, it in item.items() if name not in ("id", "call_id")} for item in response["output"]]
    tokens = [response["usage"][name] for name in ("input_tokens", "output_tokens")]
    return {"status": response["status"], "why": response["incomplete_details"], "output": output, "tokens": tokens}


def check_events(events: list[Json]) -> None:
    """The numbers run from 0 with no gap or repeat, and the events add up to the response in the last of them."""
    numbers = [event["sequence_number"] for event in events]
    if len(set(numbers)) < len(numbers):
        raise Repeated(numbers)
    if numbers != list(range(len(events))):
        raise Lost(f"its events are {numbers}")
    response = events[-1]["response"]
    joined = defaultdict[str, str](str)
    for event in events:
        if event["type"].endswith(".delta"):
            joined[event["item_id"]] += event["delta"]
    final = {item["id"]: text for item in response["output"] if (text := text_of(item))}
    if {item: text for item, text in joined.items() if text} != final:
        raise Corrupt(f"its deltas make {dict(joined)}, and its output is {final}")
    added = [event["item"] for event in events if event["type"] == "response.output_item.added"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    ids = [[(item["id"], item.get("call_id")) for item in items] for items in (added, done)]
    if done != response["output"] or ids[0] != ids[1]:
        raise Corrupt(f"the items {added} were added and {done} done, and its output is {response['output']}")


def text_of(item: Json) -> str:
    return str(item["arguments"]) if "arguments" in item else "".join(part["text"] for part in item["content"])


async def check(client: Client, response: Json, events: list[Json] | None, expected: Expected) -> None:
    """Checks what the client got, with its events if it streamed, and then that the store holds just that."""
    if response["status"] not in ENDS[:2]:
        raise Lost(f"{response['id']} is {response['status']}: {response['error']}")
    if events:
        check_events(events)
    if callable(expected):
        if fault := expected(response):
            raise Corrupt(f"{fault}: {response}")
    elif essence(response) != expected:
        raise Corrupt(f"{response['id']} is {essence(response)}, and undisturbed it is {expected}")
    # An old holder that could still write, or that sent an event which the store refused, would show here.
    stored = await client.replay(response["id"])
    check_events(stored)
    if stored[-1]["response"] != response or (events and stored != events):
        raise Corrupt(f"the client got {events or response}, and the store has {stored}")
