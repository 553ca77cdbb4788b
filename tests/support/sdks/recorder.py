"""Stands between an SDK and a server, passes everything on as it comes, and checks what the server said."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import Call, Json, Server, schemas
from support.threads import in_thread


@dataclass
class Exchange:
    method: str
    path: str
    status: int
    is_stream: bool
    answer: bytes = b""

    def events(self) -> list[Json]:
        """Only whole ones, since the client may have hung up in the middle of the last."""
        events = []
        for block in self.answer.split(b"\n\n")[:-1]:
            fields = dict(line.split(": ", 1) for line in block.decode().split("\n") if not line.startswith(":"))
            if fields:
                events.append(json.loads(fields["data"]))
                assert fields["event"] == events[-1]["type"]
        return events

    def is_kept_alive(self) -> bool:
        return any(event["type"] in ("keepalive", "ping") for event in self.events())

    def check(self) -> None:
        assert self.status == 200, self
        route = self.path.partition("?")[0]
        if self.is_stream:
            assert self.events(), self
            for event in self.events():
                (schemas.check_message_event if route == "/v1/messages" else schemas.check_response_event)(event)
        elif route.endswith("/input_items"):
            schemas.check_input_items(json.loads(self.answer))
        elif route.endswith("/count_tokens"):
            schemas.check_token_count(json.loads(self.answer))
        else:
            (schemas.check_message if route == "/v1/messages" else schemas.check_response)(json.loads(self.answer))


class Recorder(ThreadingHTTPServer):
    # So that closing waits for every exchange to end.
    daemon_threads = False

    def __init__(self, server: Server, fields: Json) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.fields = server.api, fields
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exchanges: list[Exchange] = []


class Handler(BaseHTTPRequestHandler):
    server: Recorder

    def log_message(self, *_: object) -> None:
        pass

    def relay(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if body and self.server.fields:
            body = json.dumps(json.loads(body) | self.server.fields).encode()
        headers = {name.title(): value for name, value in self.headers.items() if name.lower() != "content-length"}
        with closing(Call(self.server.upstream, self.command, self.path, body or None, headers)) as call:
            response = call.response
            kind = response.headers.get("Content-Type", "")
            exchange = Exchange(self.command, self.path, response.status, kind.startswith("text/event-stream"))
            self.server.exchanges.append(exchange)
            with suppress(ConnectionError):
                self.send_response_only(response.status)
                for name, value in response.headers.items():
                    if name.lower() not in ("connection", "transfer-encoding"):
                        self.send_header(name, value)
                self.end_headers()
                while part := response.read1():
                    exchange.answer += part
                    self.wfile.write(part)

    def do_GET(self) -> None:
        self.relay()

    def do_POST(self) -> None:
        self.relay()


@contextmanager
def recording(server: Server, **fields: object) -> Iterator[Recorder]:
    """At the end, every answer must be a 200 that fits its schema. `fields` are added to each request's body."""
    with in_thread(Recorder(server, fields)) as recorder:
        yield recorder
    assert recorder.exchanges
    for exchange in recorder.exchanges:
        exchange.check()
