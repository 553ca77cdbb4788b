"""A model hub on loopback, whose faults a test chooses."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.threads import in_thread

MODEL, WEIGHTS, LISTING = "our/model", "model.safetensors", "listing"


class Exchange(BaseHTTPRequestHandler):
    hub: "Hub"

    def log_message(self, *_: object) -> None:
        pass

    def answer(self, status: int, headers: Mapping[str, object], body: bytes = b"") -> bool:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)
        return True

    def do_HEAD(self) -> None:
        """As the real hub does, it describes a large file in a redirect, and names a small one by git's hash."""
        data = self.hub.files[self.path.split("/", 5)[5]]
        if self.path.endswith(".safetensors"):
            linked = {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
            self.answer(302, linked | {"Location": "/storage", "Content-Length": 0})
        else:
            etag = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
            self.answer(200, {"ETag": f'W/"{etag}"', "Content-Length": len(data)})

    def do_GET(self) -> None:
        if not self.path.startswith((f"/api/models/{MODEL}/", f"/{MODEL}/")):
            return self.send_error(404)
        self.name = LISTING if self.path.startswith("/api/") else self.path.split("/", 5)[5]
        listing = {"sha": self.hub.commit, "siblings": [{"rfilename": name} for name in self.hub.files]}
        self.start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.data = (self.hub.files | {LISTING: json.dumps(listing).encode()})[self.name][self.start :]
        self.hub.asked.append((self.name, self.start))
        self.hub.tokens.add(self.headers["Authorization"])
        if not self.hub.fault(self):
            self.give(self.data)

    def give(self, body: bytes) -> bool:
        """Promises all that was asked for, whatever it sends."""
        return self.answer(206 if self.start else 200, {"Content-Length": len(self.data)}, body)


class Hub:
    def __init__(self, files: dict[str, bytes]) -> None:
        self.files, self.commit, self.url = files, "1" * 40, ""
        # Returns whether it has answered a GET itself.
        self.fault: Callable[[Exchange], bool] = lambda _: False
        self.asked: list[tuple[str, int]] = []
        self.tokens: set[str | None] = set()

    def fail(self, name: str, *faults: Callable[[Exchange], bool]) -> None:
        """The next requests for this file get one each."""
        left = list(faults)
        self.fault = lambda exchange: exchange.name == name and bool(left) and left.pop(0)(exchange)


@contextmanager
def hosting(files: dict[str, bytes]) -> Iterator[Hub]:
    hub = Hub(files)
    with in_thread(ThreadingHTTPServer(("127.0.0.1", 0), type("Bound", (Exchange,), {"hub": hub}))) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        yield hub
