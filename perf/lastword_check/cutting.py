"""Cuts one answer at many tokens, and gives a verdict on each continuation."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from .judging import fault_in, same, without_call_ids
from .reading import Event, Json, chunks_of, gather, stream

# Finds a fault that only somebody who knows the model can see.
Oracle = Callable[[Json, Json], str | None]


class UncutRunFailed(Exception):
    """The server refuses this request, or answers it wrongly even when nothing is cut."""


def cut_everywhere(
    first: str, second: str, body: Json, most: int = 1000, key: str | None = None, oracle: Oracle = fault_in
) -> Iterator[str]:
    """For each cut: `equal` to the uncut run, `different` and valid, a plain `error`, or `wrong` with the cause."""
    whole = stream(first, body, key)
    expected = gather(chunks_of(whole))
    if fault := expected["error"].get("message") if "error" in expected else oracle(body, expected):
        raise UncutRunFailed(fault)

    def verdict(cut: int) -> str:
        rest = stream(second, body | {"resume": "".join(piece for piece, _ in whole[:cut])}, key)
        return judge(body, whole, whole[:cut] + rest, oracle)

    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(verdict, places(sum(bool(piece) for piece, _ in whole), most))


def judge(body: Json, whole: list[Event], joined: list[Event], oracle: Oracle) -> str:
    expected, answer = gather(chunks_of(whole)), gather(chunks_of(joined))
    if "error" in answer:
        return "error" if answer["error"].get("code") == "cannot_continue" else f"wrong: {answer['error']}"
    fault = oracle(body, answer)
    if not fault and (answer["ids"], answer["usage"][0]) != (expected["ids"], expected["usage"][0]):
        fault = "its id or its count of prompt tokens has changed"
    if fault:
        return f"wrong: {fault}: {answer}"
    return "equal" if same(without_call_ids(answer), without_call_ids(expected)) else "different"


def places(count: int, most: int) -> list[int]:
    """From 1 to `count`, evenly, with both ends."""
    return sorted({1 + round(at * (count - 1) / max(1, most - 1)) for at in range(most)}) if count else []
