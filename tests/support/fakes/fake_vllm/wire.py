"""HTTP/1.1 with keep-alive and chunked encoding. `http.server` is too slow to load a gateway."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import cast

EVENT_STREAM = "text/event-stream; charset=utf-8"


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


Handler = Callable[[Request, "Connection"], None]


class Listener:
    def __init__(self) -> None:
        self.connections: set[Connection] = set()

    async def open(self, host: str, port: int, handler: Handler) -> int:
        loop = asyncio.get_running_loop()
        self.server = await loop.create_server(lambda: Connection(self, handler), host, port, backlog=4096)
        return int(self.server.sockets[0].getsockname()[1])

    def stop_accepting(self) -> None:
        """Closes idle connections as well, as uvicorn does."""
        self.server.close()
        for connection in self.connections:
            if not connection.busy:
                connection.transport.close()

    async def close(self) -> None:
        """Gives slow readers a second to take what was written."""
        self.stop_accepting()
        for _ in range(200):
            if not self.connections:
                return
            await asyncio.sleep(0.005)


class Connection(asyncio.Protocol):
    """Answers one request at a time, by `respond`, or by `start_stream`, `send` and `end_stream`."""

    def __init__(self, listener: Listener, handler: Handler) -> None:
        self.listener, self.handler = listener, handler
        self.buffer = bytearray()
        self.busy = False
        self.keep_alive = True
        self.on_hang_up: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.listener.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.listener.connections.discard(self)
        if self.on_hang_up:
            self.on_hang_up()

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        if self.busy or self.transport.is_closing():
            return
        try:
            request = take_request(self.buffer)
        except ValueError:
            self.keep_alive = False
            self.respond(400, "Invalid HTTP request received.", "text/plain; charset=utf-8")
            return
        if request:
            self.busy = True
            self.keep_alive = request.headers.get("connection", "").lower() != "close"
            self.handler(request, self)

    def respond(self, status: int, body: str = "", content_type: str = "application/json") -> None:
        data = body.encode()
        fields = f"content-length: {len(data)}\r\n" + (f"content-type: {content_type}\r\n" if data else "")
        self.transport.write(self.head(status, fields) + data)
        self.finish()

    def start_stream(self, fields: str = "") -> None:
        self.transport.write(self.head(200, f"content-type: {EVENT_STREAM}\r\ntransfer-encoding: chunked\r\n{fields}"))

    def send(self, text: str) -> None:
        # An empty chunk would end the body.
        if text:
            data = text.encode()
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self, text: str = "") -> None:
        self.send(text)
        self.transport.write(b"0\r\n\r\n")
        self.finish()

    def head(self, status: int, fields: str) -> bytes:
        closing = "" if self.keep_alive else "connection: close\r\n"
        line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
        return f"{line}\r\nserver: uvicorn\r\nx-engine: fake\r\n{fields}{closing}\r\n".encode()

    def finish(self) -> None:
        self.busy, self.on_hang_up = False, None
        if not self.keep_alive or not self.listener.server.is_serving():
            self.transport.close()
        elif self.buffer:
            asyncio.get_running_loop().call_soon(self.data_received, b"")


def take_request(buffer: bytearray) -> Request | None:
    """Removes the first request from the buffer, if all of it is there."""
    head_end = buffer.find(b"\r\n\r\n")
    if head_end < 0:
        return None
    first, *lines = buffer[:head_end].decode("latin-1").split("\r\n")
    method, target, _ = first.split(" ")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    end = head_end + 4
    if headers.get("transfer-encoding") == "chunked":
        body, size = b"", None
        while size != 0:
            line_end = buffer.find(b"\r\n", end)
            if line_end < 0:
                return None
            size = int(buffer[end:line_end], 16)
            end = line_end + size + 4
            body += buffer[line_end + 2 : end - 2]
    else:
        size = int(headers.get("content-length", 0))
        body = bytes(buffer[end : end + size])
        end += size
    if len(buffer) < end:
        return None
    del buffer[:end]
    return Request(method, target.partition("?")[0], headers, body)
