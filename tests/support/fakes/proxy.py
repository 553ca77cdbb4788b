"""Something between a gateway and a good pod, which passes probes on and meddles with answers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import Engine, Server
from support.calls import request
from support.threads import in_thread


@dataclass
class Answer:
    body: bytes | Iterable[bytes]
    status: int = 200
    content_type: str = "text/event-stream"


# Takes the number of the POST, from 0, and the pod's own answer. With `None`, the connection is just closed.
Meddle = Callable[[int, Answer], Answer | None]


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, pod: Engine | Server, meddle: Meddle) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.pod, self.meddle, self.posts = pod, meddle, 0
        self.bodies: list[bytes] = []
        self.logins: set[str | None] = set()
        self.api = f"127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    server: Proxy

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        reply = self.server.pod.request("GET", self.path)
        self.write(Answer(reply.text.encode(), reply.status, "application/json"))

    def do_POST(self) -> None:
        number = self.server.posts
        self.server.posts += 1
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        self.server.logins.add(self.headers["Authorization"])
        headers = {
            name: value for name, value in self.headers.items() if name.lower().startswith(("lastword", "accept"))
        }
        reply = request(self.server.pod.api, "POST", self.path, body, headers)
        if answer := self.server.meddle(
            number, Answer(reply.text.encode(), reply.status, reply.headers["Content-Type"])
        ):
            self.write(answer)

    def write(self, answer: Answer) -> None:
        with suppress(OSError):
            self.send_response(answer.status)
            self.send_header("Content-Type", answer.content_type)
            self.end_headers()
            for part in [answer.body] if isinstance(answer.body, bytes) else answer.body:
                self.wfile.write(part)


@contextmanager
def proxy(pod: Engine | Server, meddle: Meddle) -> Iterator[Proxy]:
    with in_thread(Proxy(pod, meddle)) as server:
        yield server
