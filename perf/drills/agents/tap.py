"""Sits between a client and lastword, passes every byte on unchanged, and keeps what it saw."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from socketserver import BaseRequestHandler, ThreadingTCPServer

from support import Json
from support.fakes.fake_vllm.wire import Request, take_request
from support.threads import in_thread


@dataclass
class Exchange:
    request: Request
    response: bytearray = field(default_factory=bytearray)
    """As it has come so far, with its head."""

    @property
    def body(self) -> Json:
        return dict(json.loads(self.request.body or b"{}"))

    @property
    def status(self) -> int | None:
        return int(self.response[9:12]) if self.response else None


class Tap(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.api = upstream, f"127.0.0.1:{self.server_address[1]}"
        self.exchanges: list[Exchange] = []

    def count(self, text: str) -> int:
        """How often it occurs in the responses."""
        return sum(it.response.count(text.encode()) for it in self.exchanges)


class Handler(BaseRequestHandler):
    server: Tap
    exchange: Exchange

    def handle(self) -> None:
        host, port = self.server.upstream.split(":")
        with socket.create_connection((host, int(port))) as upstream, suppress(OSError):
            threading.Thread(target=self.pass_back, args=(upstream,), daemon=True).start()
            try:
                self.pass_on(upstream)
            finally:
                upstream.shutdown(socket.SHUT_RDWR)

    def pass_on(self, upstream: socket.socket) -> None:
        unsent = bytearray()
        while data := self.request.recv(1 << 16):
            unsent += data
            received = bytes(unsent)
            if request := take_request(unsent):
                self.exchange = Exchange(request)
                self.server.exchanges.append(self.exchange)
                upstream.sendall(received[: len(received) - len(unsent)])

    def pass_back(self, upstream: socket.socket) -> None:
        with suppress(OSError):
            while data := upstream.recv(1 << 16):
                self.exchange.response += data
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


@contextmanager
def tapping(upstream: str) -> Iterator[Tap]:
    with in_thread(Tap(upstream)) as tap:
        yield tap
