"""Cuts an answer at every token, and continues it from there."""

import json
from collections.abc import Iterator

from support import Json, Server, without_cached

RESUMABLE = {"Lastword-Resume": "1", "Accept": "text/event-stream"}


def events(server: Server, path: str, body: Json) -> list[tuple[str, Json | None]]:
    """Each event's part of the resume string, and its data."""
    reply = server.request("POST", path, body, RESUMABLE)
    assert reply.status == 200, reply.text
    assert reply.text.endswith("data: [DONE]\n\n"), reply.text[-500:]
    fields = (dict(line.split(": ", 1) for line in event.split("\n")) for event in reply.text.split("\n\n")[:-2])
    return [(it.get("resume", ""), json.loads(it["data"]) if "data" in it else None) for it in fields if "" not in it]


def cuts(whole: list[tuple[str, Json | None]]) -> Iterator[tuple[str, list[Json]]]:
    """The resume string after each token, with the chunks that a client then has."""
    string, had = "", []
    for part, data in whole:
        first, *records = part.split(".")
        string += first
        for at, record in enumerate(records, 1):
            string += "." + record
            had = [*had, data] if data and at == len(records) else had
            yield string, had


def by_choice(chunks: list[Json]) -> list[Json]:
    """From run to run, only how the choices interleave and how much was cached may differ."""
    chunks = [chunk | {"usage": without_cached(chunk["usage"])} if "usage" in chunk else chunk for chunk in chunks]
    return sorted(chunks, key=lambda chunk: chunk["choices"][0]["index"] if chunk["choices"] else 999)


def assert_resumes_at_every_token(first: Server, second: Server, path: str, body: Json) -> list[Json]:
    """Returns the chunks of the uncut run, or its one response."""
    whole = events(first, path, body)
    expected = [data for _, data in whole if data]
    for string, had in cuts(whole):
        rest = [data for _, data in events(second, path, body | {"resume": string}) if data]
        assert by_choice(had + rest) == by_choice(expected), string
    return expected
