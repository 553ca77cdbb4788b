"""An OpenAI-compatible server in the test's own process, which answers as a function says."""

import json
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from support import Json
from support.threads import in_thread

# Takes a POST's path and body, which is `{"form": bytes}` for a multipart form. A list or an iterator is a stream,
# which ends with its connection. Anything else is sent as JSON.
Script = Callable[[str, Json], tuple[int, object]]


class Scripted(ThreadingHTTPServer):
    def __init__(
        self, script: Script, owner: str = "someone", model: str = "odd", certificate: Path | None = None, port: int = 0
    ) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.script, self.owner, self.model, self.api = script, owner, model, f"127.0.0.1:{self.server_port}"
        self.posts: list[Json] = []
        # As it came, since parsing would round its numbers.
        self.last_body = b""
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
            self.socket = tls.wrap_socket(self.socket, server_side=True)


class Handler(BaseHTTPRequestHandler):
    server: Scripted

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        models = {"data": [{"id": self.server.model, "owned_by": self.server.owner}]}
        self.write(200 if self.path in ("/v1/models", "/health") else 404, models)

    def do_POST(self) -> None:
        data = self.rfile.read(int(self.headers["Content-Length"]))
        body = {"form": data} if self.headers.get_content_maintype() == "multipart" else json.loads(data)
        if self.headers["User-Agent"] == "lastword-trial":
            return self.write(503, {})
        is_canary = "a" in (body.get("prompt"), body.get("input"))
        if not is_canary:
            self.server.posts.append(body)
            self.server.last_body = data
        self.write(*((200, {}) if is_canary else self.server.script(self.path, body)))

    def write(self, status: int, answer: object) -> None:
        with suppress(OSError):
            self.send_response(status)
            if not isinstance(answer, list | Iterator):
                data = json.dumps(answer, separators=(",", ":")).encode()
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)
                return
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in answer:
                self.wfile.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())


@contextmanager
def scripting(*given: Any, **named: Any) -> Iterator[Scripted]:
    with in_thread(Scripted(*given, **named)) as server:
        yield server


def chat_chunk(delta: Json, finish_reason: str | None = None, index: int = 0) -> Json:
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return {"id": "a", "object": "chat.completion.chunk", "created": 1, "model": "odd", "choices": [choice]}
