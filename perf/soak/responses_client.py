"""A client of the Responses API that goes on at any replica, as an application should. Needs only asyncio."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from support import Json

# How long a response may make no progress before it counts as lost.
PATIENCE = 60
ENDS = ("completed", "incomplete", "failed", "cancelled")
LAST_EVENTS = {f"response.{status}" for status in ENDS}


class Lost(Exception):
    pass


class NotFound(Lost):
    pass


class Interrupted(Exception):
    """One call ended early, and another may go on. The message is the cause."""


@dataclass
class Client:
    """The calls about one response."""

    # Chooses the HOST:PORT of each call.
    pick: Callable[[], str]
    key: str
    # How long it waits for a byte before it tries another replica.
    silence: float = PATIENCE / 2
    # The chance that it hangs up after an event.
    hang_up: float = 0
    rng: random.Random = field(default_factory=random.Random)
    # By cause: the times that it went on with a stream, and that it sent a POST again because it had got no id.
    reconnects: Counter[str] = field(default_factory=Counter)
    resends: Counter[str] = field(default_factory=Counter)

    async def ask(self, method: str, path: str, body: Json | None = None) -> Json:
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                answer: Json = json.loads(b"".join([piece async for piece in self._call(method, path, body)]))
                return answer
            except Interrupted as cause:
                if method == "POST":
                    self.resends[str(cause)] += 1
                await self._pause(deadline, f"{method} {path}: {cause}")

    async def poll(self, response: Json) -> Json:
        deadline = time.monotonic() + PATIENCE
        while response["status"] not in ENDS:
            await self._pause(deadline, f"{response['id']} is still {response['status']}")
            response = await self.ask("GET", f"/v1/responses/{response['id']}")
        return response

    async def stream(self, body: Json) -> list[Json]:
        return await self._follow("POST", "/v1/responses", body | {"stream": True})

    async def replay(self, response_id: str) -> list[Json]:
        return await self._follow("GET", f"/v1/responses/{response_id}?stream=true", None)

    async def _follow(self, method: str, path: str, body: Json | None) -> list[Json]:
        """Every event but `keepalive`. It drops no repeat and fills no gap, so that a check can find them."""
        events: list[Json] = []
        deadline = time.monotonic() + PATIENCE
        while True:
            had = len(events)
            try:
                await self._read_events(self._call(method, path, body), events)
                return events
            except Interrupted as cause:
                if events:
                    after = events[-1]["sequence_number"]
                    path = f"/v1/responses/{events[0]['response']['id']}?stream=true&starting_after={after}"
                    method, body = "GET", None
                    deadline = time.monotonic() + PATIENCE if len(events) > had else deadline
                # A replica that was tried in vain is no further break in the stream.
                if len(events) > had:
                    self.reconnects[str(cause)] += 1
                elif method == "POST":
                    self.resends[str(cause)] += 1
                await self._pause(deadline, f"{method} {path}: {cause}")

    async def _read_events(self, call: AsyncGenerator[bytes, None], events: list[Json]) -> None:
        unread = b""
        async with aclosing(call):
            async for piece in call:
                *whole, unread = (unread + piece).split(b"\n\n")
                for line in (line for event in whole for line in event.split(b"\n") if line.startswith(b"data:")):
                    event = json.loads(line.removeprefix(b"data:").decode())
                    if event["type"] == "keepalive":
                        continue
                    if event["type"] == "error":
                        raise Interrupted(event["error"]["code"])
                    events.append(event)
                    if event["type"] not in LAST_EVENTS and self.rng.random() < self.hang_up:
                        raise Interrupted("hung up")
                if events and events[-1]["type"] in LAST_EVENTS:
                    return
        raise Lost(f"a stream ended cleanly, with no last event and no error, after {events[-1:]}")

    async def _call(self, method: str, path: str, body: Json | None) -> AsyncGenerator[bytes, None]:
        """The body of a 200, piece by piece, on a connection of its own."""
        address, payload = self.pick(), json.dumps(body) if body else ""
        request = f"{method} {path} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {self.key}\r\n"
        request += f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n{payload}"
        host, _, port = address.rpartition(":")
        writer = None
        try:
            async with asyncio.timeout(self.silence):
                reader, writer = await asyncio.open_connection(host.strip("[]"), port)
                writer.write(request.encode())
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            status = int(head.split()[1])
            if status != 200:
                error = json.loads(b"".join([piece async for piece in self._body(reader, head)]))["error"]
                if status in (429, 503):
                    raise Interrupted(error["code"])
                raise (NotFound if status == 404 else Lost)(f"{method} {path} got {status}: {error}")
            async for piece in self._body(reader, head):
                yield piece
        except TimeoutError:
            raise Interrupted("silence") from None
        except (OSError, asyncio.IncompleteReadError):
            raise Interrupted("broken") from None
        finally:
            if writer:
                writer.close()

    async def _body(self, reader: asyncio.StreamReader, head: str) -> AsyncIterator[bytes]:
        if length := head.partition("\r\ncontent-length:")[2].split()[:1]:
            async with asyncio.timeout(self.silence):
                whole = await reader.readexactly(int(length[0]))
            yield whole
            return
        # All the chunks that have come are taken at once. A wait for each would make the client the soak's bottleneck.
        unread, has_ended = b"", False
        while not has_ended:
            async with asyncio.timeout(self.silence):
                more = await reader.read(65536)
            if not more:
                raise ConnectionResetError
            piece, unread, has_ended = split_chunks(unread + more)
            yield piece

    async def _pause(self, deadline: float, state: str) -> None:
        if time.monotonic() > deadline:
            raise Lost(f"no progress for {PATIENCE} s: {state}")
        await asyncio.sleep(self.rng.uniform(0, 0.4))


def split_chunks(data: bytes) -> tuple[bytes, bytes, bool]:
    """For HTTP's chunked coding: the content of the whole chunks, what follows them, and whether the last has come."""
    pieces, at = list[bytes](), 0
    while (line_end := data.find(b"\r\n", at)) >= 0:
        start, size = line_end + 2, int(data[at:line_end], 16)
        if size == 0 or start + size + 2 > len(data):
            return b"".join(pieces), data[at:], size == 0
        pieces.append(data[start : start + size])
        at = start + size + 2
    return b"".join(pieces), data[at:], False
