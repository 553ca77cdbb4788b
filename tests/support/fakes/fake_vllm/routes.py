"""Sends each request to its route."""

import argparse
import json
import os
import time
from collections.abc import Callable
from functools import partial

from support.fakes.fake_vllm import dialects, lookups, model, params, template
from support.fakes.fake_vllm.answer import TextAnswer
from support.fakes.fake_vllm.chat import ChatAnswer
from support.fakes.fake_vllm.engine import Engine
from support.fakes.fake_vllm.faults import Faults
from support.fakes.fake_vllm.jobs import Embedding, Generation, NamedEvents
from support.fakes.fake_vllm.scoring import Scoring
from support.fakes.fake_vllm.shapes import (
    DONE,
    SERVER_ERROR,
    VERSION,
    Json,
    LateRefusal,
    Refusal,
    compact,
    marked,
    random_id,
)
from support.fakes.fake_vllm.wire import Connection, Request

BAD_KERNEL = Refusal(500, "CUDA error: no kernel image is available for execution on the device")
PROMETHEUS = "text/plain; version=1.0.0; charset=utf-8"
ALLOWED = {"create_engine": False, "sampling": True, "logprobs": True, "search_indices": False, "view": True}


class Routes:
    def __init__(self, flags: argparse.Namespace, engine: Engine, faults: Faults) -> None:
        self.flags, self.engine, self.faults = flags, engine, faults
        self.names: list[str] = flags.served_model_name
        self.loras: dict[str, str] = dict(lora.split("=", 1) for lora in flags.lora)
        self.tokenizer = template.context_type(flags).tokenize
        self.gets: dict[str, Callable[[Connection], None]] = {
            "/health": lambda connection: connection.respond(faults.health),
            "/version": lambda connection: connection.respond(200, compact({"version": VERSION})),
            "/v1/models": self.models,
            "/metrics": self.metrics,
        }
        self.posts: dict[str, Callable[[Connection, Json], None]] = {
            "/v1/completions": partial(self.generate, chat=False),
            "/v1/chat/completions": partial(self.generate, chat=True),
            "/v1/embeddings": self.embed,
            "/v1/responses": self.responses,
            "/tokenize": self.tokenize,
            "/detokenize": self.detokenize,
            "/flaw": self.set_flaw,
            "/sleep": lambda connection, _: connection.respond(200),
            "/v1/load_lora_adapter": lambda connection, _: connection.respond(200),
        }
        if flags.dialect != "vllm":
            del self.gets["/metrics"], self.posts["/tokenize"], self.posts["/detokenize"]
            own = {"sglang": dialects.sglang(flags, engine, faults), "llama": dialects.llama(flags)}
            gets, posts = own.get(flags.dialect, ({}, {}))
            self.gets, self.posts = self.gets | gets, self.posts | posts

    def handle(self, request: Request, connection: Connection) -> None:
        if request.method == "POST" and self.flags.record:
            self.record(request)
        guarded = self.flags.api_key and request.path.startswith(("/v1", "/v2"))
        if guarded and request.headers.get("authorization") != f"Bearer {self.flags.api_key}":
            connection.respond(401, '{"error":"Unauthorized"}')
        elif request.method == "GET" and request.path in self.gets:
            self.gets[request.path](connection)
        elif request.method == "POST" and request.path in self.posts:
            self.post(request, connection)
        elif request.path in self.gets or request.path in self.posts:
            connection.respond(405, '{"detail":"Method Not Allowed"}')
        else:
            connection.respond(404, '{"detail":"Not Found"}')

    def record(self, request: Request) -> None:
        try:
            body = json.loads(request.body)
        except ValueError:
            body = request.body.decode(errors="replace")
        with self.flags.record.open("a") as file:
            file.write(json.dumps({"path": request.path, "headers": request.headers, "body": body}) + "\n")

    def post(self, request: Request, connection: Connection) -> None:
        if self.faults.refusal:
            refuse(connection, self.faults.refusal, stream=False)
            return
        try:
            body = json.loads(request.body or b"{}")
            self.posts[request.path](connection, body)
        except Refusal as refusal:
            refuse(connection, refusal, stream=isinstance(refusal, LateRefusal) and bool(body.get("stream")))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            refuse(connection, Refusal(400, f"1 validation error: {error!r}", "body"), stream=False)

    def generate(self, connection: Connection, body: Json, chat: bool) -> None:
        if self.flags.is_embedding:
            self.faults.exit(1)
        if self.flags.flaw == "unavailable":
            raise Refusal(503, "The scheduler is not running")
        name, weights = self.find_model(body)
        is_vllm, has_plugin = self.flags.dialect == "vllm", self.flags.plugin == "on"
        if not is_vllm and self.flags.plugin == "off" and body.get("return_token_ids"):
            raise Refusal(400, "return_token_ids is not supported with streaming")
        if is_vllm and (choice := lookups.answer(body, chat, self.flags.reasoning)):
            connection.respond(200, marked({"choices": [{"index": 0} | choice]}))
            return
        asked = params.parse(body, chat, weights, self.flags)
        # Read from the ids, so that a continuation by ids fails as its original did.
        text = b"".join(map(model.spell, asked.prompts))
        if b"!error!" in text or self.flags.flaw == "errors":
            refuse(connection, SERVER_ERROR if b"!error!" in text else BAD_KERNEL, asked.stream)
            return
        if not chat and not asked.stream and body.get("echo") and asked.top_logprobs is not None:
            if self.flags.flaw == "no-scores":
                raise SERVER_ERROR
            if self.flags.flaw == "nan":
                raise Refusal(400, "Out of range float values are not JSON compliant: nan")
            echoes = self.flags.dialect != "llama"
            self.engine.add(Scoring(connection, TextAnswer(asked, name), self.flags.flaw == "shuffled", echoes))
            return
        extra = (body.get("vllm_xargs" if is_vllm else "custom_params") or {}) if has_plugin else {}
        given = params.given_tokens(extra, len(asked.prompts) * asked.n)
        answer = ((ChatAnswer if is_vllm else dialects.OtherChat) if chat else TextAnswer)(asked, name)
        job = Generation(connection, answer, given, self.flags.prefill, bool(extra.get("lastword_warm_up")))
        if asked.stream:
            connection.start_stream(self.stamp() if has_plugin else "")
        job.replay()
        if job.sequences:
            self.engine.add(job)
            if b"!poison!" in text:
                self.faults.kill_core()

    def stamp(self) -> str:
        """The plug-in's header."""
        files, version = (
            f"{model.digest(self.flags.weights or self.flags.root):024x}",
            os.environ.get("LASTWORD_MODEL_VERSION", ""),
        )
        said = {"files": files, "model_version": version, "protocol": "1", "engine": self.flags.dialect}
        return f"lastword-plugin: {json.dumps(said)}\r\n"

    def set_flaw(self, connection: Connection, body: Json) -> None:
        """No real engine has this route. Its GPU goes bad by itself."""
        self.flags.flaw = body["flaw"]
        connection.respond(200)

    def embed(self, connection: Connection, body: Json) -> None:
        if self.flags.flaw == "errors":
            raise BAD_KERNEL
        if self.flags.dialect == "sglang" and not self.flags.is_embedding:
            raise Refusal(400, "This model does not appear to be an embedding model by default.")
        inputs = [body["input"]] if isinstance(body["input"], str) else body["input"]
        self.engine.add(Embedding(connection, inputs, *self.find_model(body)))

    def responses(self, connection: Connection, body: Json) -> None:
        name, _ = self.find_model(body)
        if not body.get("stream"):
            raise Refusal(400, "The fake only streams this route.", "stream")
        job = NamedEvents(connection, self.tokenizer(str(body["input"])), name, body.get("max_output_tokens") or 4)
        connection.start_stream()
        self.engine.add(job)

    def tokenize(self, connection: Connection, body: Json) -> None:
        self.find_model(body)
        ids = template.render(body, self.flags) if "messages" in body else self.tokenizer(body["prompt"])
        answer = {"count": len(ids), "max_model_len": self.flags.max_model_len, "tokens": ids, "token_strs": None}
        connection.respond(200, marked(answer))

    def detokenize(self, connection: Connection, body: Json) -> None:
        text = model.spell_with_names(body["tokens"]).decode(errors="replace")
        connection.respond(200, marked({"prompt": text}))

    def find_model(self, body: Json) -> tuple[str, str]:
        """The name to answer with, and what stands for the weights."""
        name = body.get("model") or self.names[0]
        if name in self.loras:
            return name, self.loras[name]
        if name not in self.names and self.flags.dialect == "vllm":
            raise Refusal(404, f"The model `{name}` does not exist. Valid aliases: {', '.join(self.names)}.", "model")
        return self.names[0], (self.flags.weights or self.flags.root) + self.flags.flaw

    def models(self, connection: Connection) -> None:
        is_vllm = self.flags.dialect == "vllm"
        cards = [
            card(name, self.flags.root if is_vllm else name, None, self.flags.max_model_len) for name in self.names
        ]
        cards += [card(name, path, self.names[0], None) for name, path in self.loras.items()]
        cards = [it | {"owned_by": dialects.OWNERS[self.flags.dialect]} for it in cards]
        connection.respond(200, marked({"object": "list", "data": cards}))

    def metrics(self, connection: Connection) -> None:
        text = self.engine.metrics(self.names[0])
        if self.flags.plugin != "off":
            version = os.environ.get("LASTWORD_MODEL_VERSION", "")
            text += "# HELP lastword_plugin_info The plug-in is loaded.\n# TYPE lastword_plugin_info gauge\n"
            text += f'lastword_plugin_info{{model_version={compact(version)},protocol="1"}} 1.0\n'
        connection.respond(200, text, PROMETHEUS)


def refuse(connection: Connection, refusal: Refusal, stream: bool) -> None:
    if stream:
        connection.start_stream()
        connection.end_stream(refusal.event() + DONE)
    else:
        connection.respond(refusal.status, refusal.body())


def card(name: str, root: str, parent: str | None, max_model_len: int | None) -> Json:
    now = int(time.time())
    permission: Json = {"id": random_id("modelperm-"), "object": "model_permission", "created": now}
    permission |= {f"allow_{what}": allowed for what, allowed in ALLOWED.items()}
    permission |= {"allow_fine_tuning": False, "organization": "*", "group": None, "is_blocking": False}
    identity = {"id": name, "object": "model", "created": now, "owned_by": "vllm", "root": root, "parent": parent}
    return identity | {"max_model_len": max_model_len, "permission": [permission]}
