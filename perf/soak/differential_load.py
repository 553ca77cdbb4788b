"""Sends a fleet's traffic down one path. The client is lean, since it shares two cores with all that it loads."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, cycle

from soak.differential_check import fault_of
from soak.differential_traffic import CHAT, COMPLETIONS, Burst, Case, Pause, Stall, traffic, translated
from support import Json

CLIENTS = 48
# Beyond the longest pause. Directly, no request needs a third of it.
PATIENCE = 90.0


@dataclass(frozen=True)
class Lane:
    """One fleet on one path."""

    fleet: str
    path: str
    api: str
    engines: list[str]


@dataclass(frozen=True)
class Sent:
    requests: int
    """Fewer than were asked for, if one of them never ended."""
    faults: dict[int, str]
    """By the request's place in the traffic."""


class Connection:
    """Kept alive from one request to the next."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def post(self, route: str, body: Json) -> tuple[int, bytes]:
        if not self.streams or self.streams[0].at_eof():
            self.close()
            host, _, port = self.address.rpartition(":")
            self.streams = await asyncio.open_connection(host, int(port), limit=1 << 24)
        reader, writer = self.streams
        data = json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nhost: {self.address}\r\ncontent-type: application/json\r\n"
        writer.write(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
        fields = (await reader.readuntil(b"\r\n\r\n")).lower()
        if length := fields.partition(b"\r\ncontent-length:")[2].partition(b"\r")[0]:
            reply = await reader.readexactly(int(length))
        else:
            # Neither events nor JSON have a carriage return in them.
            reply = b"".join((await reader.readuntil(b"\r\n0\r\n\r\n")).split(b"\r\n")[1::2])
        if b"\r\nconnection: close" in fields:
            self.close()
        return int(fields[9:12]), reply

    def close(self) -> None:
        if self.streams:
            self.streams[1].close()
        self.streams = None


class Load:
    def __init__(self, lane: Lane, patience: float) -> None:
        self.lane, self.patience = lane, patience
        self.faults: dict[int, str] = {}
        self.numbers, self.victims = count(), cycle(lane.engines)
        self.is_stuck = False

    async def run(self, steps: Iterator[Case | Burst | Stall | Pause]) -> Sent:
        async with asyncio.TaskGroup() as self.tasks:
            for _ in range(CLIENTS):
                self.tasks.create_task(self.client(steps))
        return Sent(next(self.numbers), self.faults)

    async def client(self, steps: Iterator[Case | Burst | Stall | Pause]) -> None:
        with closing(Connection(self.lane.api)) as connection:
            while not self.is_stuck and (step := next(steps, None)):
                match step:
                    case Case():
                        await self.send(connection, next(self.numbers), step)
                    case Burst(cases):
                        for case in cases:
                            self.tasks.create_task(self.send_alone(next(self.numbers), case))
                    case _:
                        self.tasks.create_task(upset(next(self.victims), step))

    async def send_alone(self, number: int, case: Case) -> None:
        with closing(Connection(self.lane.api)) as connection:
            await self.send(connection, number, case)

    async def send(self, connection: Connection, number: int, case: Case) -> None:
        if self.lane.path == "direct":
            case = Case(case.body, CHAT if "messages" in case.body else COMPLETIONS)
        try:
            async with asyncio.timeout(self.patience):
                status, reply = await connection.post(case.route, translated(case))
            fault = fault_of(case.body, case.route, status, reply)
        except (OSError, asyncio.IncompleteReadError) as error:
            connection.close()
            # Otherwise a run that has failed could take hours to say so.
            self.is_stuck |= isinstance(error, TimeoutError)
            fault = f"it has no whole reply: {type(error).__name__}"
        if fault:
            self.faults[number] = f"{fault}, for {case.route} {json.dumps(translated(case))[:300]}"


async def upset(engine: str, step: Stall | Pause) -> None:
    with closing(Connection(engine)) as connection:
        await connection.post("/pause" if isinstance(step, Pause) else "/stall", {})
        if isinstance(step, Pause):
            await asyncio.sleep(step.seconds)
            await connection.post("/resume", {})


def send_traffic(lane: Lane, requests: int, seed: int, longest_pause: float) -> Sent:
    return asyncio.run(Load(lane, longest_pause + PATIENCE).run(traffic(lane.fleet, requests, seed, longest_pause)))
