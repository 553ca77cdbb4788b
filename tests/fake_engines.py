"""Fakes of SGLang and TensorFlow Serving: `python tests/fake_engines.py sglang|tensorflow FLAGS`.

Both were written from their makers' source, and neither was compared with a running server.

- SGLang 1.0.1, under `sglang/srt`: `entrypoints/http_server.py`, `managers/tokenizer_manager.py`, and `protocol.py`,
  `serving_base.py`, `serving_chat.py`, `serving_completions.py` and `sse_utils.py` in `entrypoints/openai`.
- TensorFlow Serving at 9d981c5c, under `tensorflow_serving/model_servers`: `server.cc`, `http_server.cc`,
  `http_rest_api_handler.cc`, `http_rest_api_util.cc` and `get_model_status_impl.cc`.
"""

import argparse
import hashlib
import json
import random
import re
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

WORDS = re.findall(r" \w+", " the keeper lit a lamp and saw one ship far out on cold dark water at dawn")


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, flags: argparse.Namespace, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__((flags.host, flags.port), handler)
        self.flags = flags
        self.loaded_at = time.monotonic() + flags.load_time
        self.running: set[BaseHTTPRequestHandler] = set()
        self.draining = False
        self.aborted = threading.Event()
        self.abort_is_an_error = False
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


class Sglang(Handler):
    """`--load-time` is the warm-up, in which the real one listens and serves, but is not ready."""

    def route(self, body: bytes) -> None:
        server, name = self.server, self.server.flags.served_model_name
        healthy = server.is_loaded() and not server.draining
        match self.command, self.path.partition("?")[0]:
            case "GET", "/ready":
                self.respond(200 if healthy else 503)
            case "GET", "/health" | "/health_generate":
                # The real one generates a token, and first looks for it after a second.
                time.sleep(1 if healthy else 0)
                self.respond(200 if healthy else 503)
            case "GET", "/v1/models":
                card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sglang", "root": name}
                self.respond(200, {"object": "list", "data": [card | {"parent": None, "max_model_len": 131072}]})
            case _, "/flush_cache":
                self.respond(*((400, "Flush cache failed.\n") if server.running else (200, "Cache flushed.\n")))
            case "POST", "/v1/completions" | "/v1/chat/completions":
                server.running.add(self)
                try:
                    self.generate(json.loads(body), chat="chat" in self.path)
                except (KeyError, ValueError) as error:
                    self.respond(400, sglang_error(400, "BadRequestError", str(error)))
                finally:
                    server.running.discard(self)
            case _:
                self.respond(404, {"detail": "Not Found"})

    def generate(self, request: Json, chat: bool) -> None:
        if chat and request.get("stream") and request.get("return_token_ids"):
            raise ValueError("return_token_ids is not supported with streaming on /v1/chat/completions.")
        answer = SglangAnswer(self.server, request, chat)
        if not request.get("stream"):
            self.respond(*answer.whole())
            return
        for number, event in enumerate(answer.events()):
            # The headers wait for the first token, so that a bad request can still get its 400.
            if number == 0:
                self.send_response(200)
                self.send_header("content-type", "text/event-stream; charset=utf-8")
                self.send_header("transfer-encoding", "chunked")
                self.end_headers()
            data = f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


class SglangAnswer:
    def __init__(self, server: Server, request: Json, chat: bool) -> None:
        self.server, self.request, self.chat = server, request, chat
        self.prompt = json.dumps(request["messages" if chat else "prompt"], sort_keys=True)
        self.limit = request.get("max_completion_tokens") or request.get("max_tokens") or (64 if chat else 16)
        seed = random.getrandbits(62) if request.get("seed") is None else request["seed"]
        self.seed = None if request.get("temperature") == 0 else seed
        kind = ("chat.completion" + (".chunk" if request.get("stream") else "")) if chat else "text_completion"
        self.head = {"id": uuid.uuid4().hex, "object": kind, "created": int(time.time())}
        self.head["model"] = request.get("model", "default")
        self.generated = 0

    def pieces(self) -> Iterator[tuple[str, str | None]]:
        """Each word, with the finish reason on the last."""
        while self.generated < self.limit:
            if self.server.aborted.wait(self.server.flags.step):
                yield "", "abort"
                return
            noise = hashlib.sha256(repr((self.prompt, self.seed, self.generated)).encode()).digest()
            self.generated += 1
            yield WORDS[noise[0] % len(WORDS)], "length" if self.generated == self.limit else None

    def events(self) -> Iterator[Json]:
        def delta(reason: str | None = None, **fields: str) -> Json:
            return self.head | {"choices": [choice({"delta": {"reasoning_content": None, **fields}}, reason)]}

        for number, (word, reason) in enumerate(self.pieces()):
            if reason == "abort" and self.server.abort_is_an_error:
                yield {"error": sglang_error(503, "SERVICE_UNAVAILABLE", "Generation aborted.")}
                return
            if not self.chat:
                yield self.head | {"choices": [choice({"text": word}, reason)], "usage": None}
                continue
            if number == 0:
                yield delta(role="assistant", content="")
            if word:
                yield delta(content=word)
            if reason:
                yield delta(reason)
        if (self.request.get("stream_options") or {}).get("include_usage"):
            yield self.head | {"choices": [], "usage": self.usage()}

    def whole(self) -> tuple[int, Json]:
        words, reasons = zip(*self.pieces(), strict=True)
        if reasons[-1] == "abort" and self.server.abort_is_an_error:
            return 503, sglang_error(503, "503", "Generation aborted.")
        message = {"role": "assistant", "content": "".join(words), "reasoning_content": None}
        only = choice({"message": message} if self.chat else {"text": "".join(words)}, reasons[-1])
        return 200, self.head | {"choices": [only], "usage": self.usage(), "metadata": {"weight_version": "default"}}

    def usage(self) -> Json:
        prompt = len(self.prompt.split())
        counts = {"prompt_tokens": prompt, "total_tokens": prompt + self.generated, "completion_tokens": self.generated}
        return counts | {"reasoning_tokens": 0, "completion_tokens_details": {"reasoning_tokens": 0}}


def choice(fields: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason, "matched_stop": None}


def sglang_error(code: int, kind: str, message: str) -> Json:
    return {"object": "error", "message": message, "type": kind, "param": None, "code": code}


def serve_sglang(flags: argparse.Namespace) -> None:
    """SIGTERM drains with no deadline, and still takes requests. The other two abort them, and then it exits.

    SIGUSR1 gives the finish reason `abort`, as /abort_request does. SIGUSR2 is an abort with a status: an error.
    """
    signals = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    server = Server(flags, Sglang)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while not server.draining or server.running:
        if received := signal.sigtimedwait(signals, 0.05):
            server.draining = True
            if received.si_signo != signal.SIGTERM:
                server.abort_is_an_error = received.si_signo == signal.SIGUSR2
                server.aborted.set()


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
    engines = parser.add_subparsers(required=True)
    sglang, tensorflow = engines.add_parser("sglang"), engines.add_parser("tensorflow")
    for engine, serve in [(sglang, serve_sglang), (tensorflow, serve_tensorflow)]:
        engine.set_defaults(serve=serve)
        engine.add_argument("--host", default="127.0.0.1")
        engine.add_argument("--load-time", type=float, default=0)
    sglang.add_argument("--port", type=int, default=30000)
    sglang.add_argument("--served-model-name", default="fake")
    sglang.add_argument("--step", type=float, default=0.01)
    tensorflow.add_argument("--rest_api_port", dest="port", type=int, required=True)
    tensorflow.add_argument("--port", dest="grpc_port", help="ignored")
    tensorflow.add_argument("--model_base_path", help="ignored")
    tensorflow.add_argument("--model_name", default="default")
    tensorflow.add_argument("--model_config_file", type=Path)
    flags = parser.parse_args()
    flags.serve(flags)


if __name__ == "__main__":
    main()
