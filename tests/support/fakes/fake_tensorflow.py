"""A fake of TensorFlow Serving: `python fake_tensorflow.py tensorflow FLAGS`.

It was written from the source at 9d981c5c, and was not compared with a running server. See, under
`tensorflow_serving/model_servers`: `server.cc`, `http_server.cc`, `http_rest_api_handler.cc`, `http_rest_api_util.cc`
and `get_model_status_impl.cc`.
"""

import argparse
import json
import re
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, flags: argparse.Namespace, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__((flags.host, flags.port), handler)
        self.flags = flags
        self.loaded_at = time.monotonic() + flags.load_time
        print(f"Listening on {flags.host}:{self.server_port}", flush=True)

    def is_loaded(self) -> bool:
        return time.monotonic() >= self.loaded_at


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        self.route(self.read_body())

    do_POST = do_GET

    def route(self, body: bytes) -> None:
        raise NotImplementedError

    def read_body(self) -> bytes:
        if self.headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(self.headers["content-length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def respond(self, status: int, body: Json | str = "", content_type: str = "") -> None:
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        if content_type or isinstance(body, dict):
            self.send_header("content-type", content_type or "application/json")
        if self.close_connection:
            self.send_header("connection", "close")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


class Tensorflow(Handler):
    """Listens during `--load-time`. The real one does so only for models that are added after it has started."""

    def route(self, body: bytes) -> None:
        pattern = r"(:predict)" if self.command == "POST" else r"(/metadata)?"
        found = re.fullmatch(rf"/v1/models(?:/([^/:]+))?(?:/versions/1)?{pattern}", self.path)
        if not self.path.startswith("/v1/"):
            # This page comes from libevent.
            page = "<HTML><HEAD>\n<TITLE>404 Not Found</TITLE>\n</HEAD><BODY>\n<H1>Not Found</H1>\n</BODY></HTML>\n"
            self.close_connection = True
            self.respond(404, page, "text/html")
        elif not found or (self.command == "POST" and not found[1]):
            self.respond(400, {"error": f"Malformed request: {self.command} {self.path}"})
        elif not found[1]:
            self.respond(400, {"error": "Missing model name in request."})
        else:
            self.respond(*self.answer(found[1], found[2], body))

    def answer(self, name: str, action: str | None, body: bytes) -> tuple[int, Json]:
        known, loaded = name in self.server.flags.models, self.server.is_loaded()
        if not action:
            if not known:
                return 404, {"error": f"Could not find any versions of model {name}"}
            version = {"version": "1", "state": "AVAILABLE" if loaded else "LOADING"}
            return 200, {"model_version_status": [version | {"status": {"error_code": "OK", "error_message": ""}}]}
        if not (known and loaded):
            return 404, {"error": f"Servable not found for request: Latest({name})"}
        if action == "/metadata":
            signatures = {"signature_def": {"serving_default": {"method_name": "tensorflow/serving/predict"}}}
            spec = {"name": name, "signature_name": "", "version": "1"}
            return 200, {"model_spec": spec, "metadata": {"signature_def": signatures}}
        try:
            seconds = json.loads(body)["instances"]
            time.sleep(sum(seconds))
        except (KeyError, TypeError, ValueError):
            return 400, {"error": "Missing 'inputs' or 'instances' key"}
        return 200, {"predictions": seconds}


def serve_tensorflow(flags: argparse.Namespace) -> None:
    """It has no handler for SIGTERM, so the signal cuts every request."""
    config = flags.model_config_file
    flags.models = re.findall(r"""\bname:\s*["'](.+?)["']""", config.read_text()) if config else [flags.model_name]
    Server(flags, Tensorflow).serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("engine", choices=["tensorflow"])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--load-time", type=float, default=0)
    parser.add_argument("--rest_api_port", dest="port", type=int, required=True)
    parser.add_argument("--port", dest="grpc_port", help="ignored")
    parser.add_argument("--model_base_path", help="ignored")
    parser.add_argument("--model_name", default="default")
    parser.add_argument("--model_config_file", type=Path)
    serve_tensorflow(parser.parse_args())


if __name__ == "__main__":
    main()
