"""A TCP proxy that makes a server seem far away. It adds delay, and takes nothing from the throughput."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from support.ports import free_port


class Distance:
    """`seconds` is the round trip that it adds, and may be changed at any time."""

    def __init__(self, to_port: int, seconds: float) -> None:
        self.to_port, self.seconds, self.port = to_port, seconds, free_port()

    async def connect(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        is_far = True

        async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            nonlocal is_far
            loop, queue = asyncio.get_running_loop(), asyncio.Queue[tuple[float, bytes]]()

            async def deliver() -> None:
                while True:
                    due, data = await queue.get()
                    await asyncio.sleep(due - loop.time())
                    if not data or sink.is_closing():
                        return sink.close()
                    sink.write(data)

            delivering = asyncio.create_task(deliver())
            with suppress(OSError):
                while data := await source.read(1 << 18):
                    # A Redis's replica finds it at the same address as its clients do, but stands beside it.
                    is_far = is_far and b"PSYNC" not in data[:32]
                    queue.put_nowait((loop.time() + is_far * self.seconds / 2, data))
            queue.put_nowait((0, b""))
            await delivering

        with suppress(OSError, asyncio.CancelledError):
            server, to_server = await asyncio.open_connection("127.0.0.1", self.to_port)
            try:
                await asyncio.gather(carry(client, to_server), carry(server, to_client))
            finally:
                to_server.close()
        to_client.close()


@contextmanager
def distant(port: int, seconds: float = 0) -> Iterator[Distance]:
    distance, listening, done = Distance(port, seconds), threading.Event(), threading.Event()

    async def serve() -> None:
        server = await asyncio.start_server(distance.connect, "127.0.0.1", distance.port)
        listening.set()
        await asyncio.to_thread(done.wait)
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    listening.wait()
    try:
        yield distance
    finally:
        done.set()
        thread.join()
