"""What SGLang 1.0.1, llama-server and a server of no known kind have that vLLM does not, or in another shape."""

import argparse
import os
import re
import time
from collections.abc import Callable

from support.fakes.fake_vllm import model, template
from support.fakes.fake_vllm.chat import ChatAnswer
from support.fakes.fake_vllm.choice import Choice, Piece
from support.fakes.fake_vllm.engine import Engine
from support.fakes.fake_vllm.faults import Faults
from support.fakes.fake_vllm.shapes import Json, Refusal, compact
from support.fakes.fake_vllm.wire import Connection

OWNERS = {"vllm": "vllm", "sglang": "sglang", "llama": "llamacpp", "other": "someone"}
PLACES = 48

Gets = dict[str, Callable[[Connection], None]]
Posts = dict[str, Callable[[Connection, Json], None]]


class OtherChat(ChatAnswer):
    """A token that a parser holds back gives no chunk, and the finish reason has a chunk of its own."""

    reasoning_field = "reasoning_content"

    def chunk(self, choice: Choice, piece: Piece) -> str:
        reason, piece.finish_reason = piece.finish_reason, None
        text = super().chunk(choice, piece)
        if reason:
            piece.finish_reason = reason
            ending = (
                f'"finish_reason":{compact(self.finish_reason(choice))},"stop_reason":{compact(choice.stop_reason)}'
            )
            text += self.frame(choice, piece, f'"delta":{{}},"logprobs":null,{ending}')
        return text


def sglang(flags: argparse.Namespace, engine: Engine, faults: Faults) -> tuple[Gets, Posts]:
    ready_at, tokenize = time.monotonic() + flags.warm_up_time, template.context_type(flags).tokenize
    info: Json = {"model_path": flags.root, "weight_version": "default", "is_generation": not flags.is_embedding}
    if flags.plugin != "off":
        info["lastword_plugin"] = {"protocol": "1", "model_version": os.environ.get("LASTWORD_MODEL_VERSION", "")}

    def loads() -> Json:
        rank: Json = {"num_running_reqs": engine.running(), "num_waiting_reqs": 0, "max_running_requests": PLACES}
        return {
            "loads": [
                rank | {"total_prefill_steps": engine.prompt_tokens, "decode_moments": [engine.generation_tokens]}
            ]
        }

    def tokens(body: Json) -> Json:
        if body.get("stream"):
            raise Refusal(400, "OpenAIServingTokenize does not support streaming requests")
        ids = template.render(body, flags) if "messages" in body else tokenize(body["prompt"])
        # As with a tokenizer that is not Hugging Face's.
        return {"tokens": ids, "max_model_len": -1}

    def text(body: Json) -> Json:
        spell = model.spell if body.get("skip_special_tokens", True) else model.spell_with_names
        return {"text": spell(body["tokens"]).decode(errors="replace")}

    gets: Gets = {
        "/ready": lambda it: it.respond(503 if faults.is_draining or time.monotonic() < ready_at else 200),
        "/model_info": lambda it: it.respond(200, compact(info)),
        "/get_model_info": lambda it: it.respond(200, compact(info)),
        "/v1/loads": lambda it: it.respond(200, compact(loads())),
    }
    return gets, {"/tokenize": as_route(tokens), "/detokenize": as_route(text), "/flush_cache": as_route(dict)}


def llama(flags: argparse.Namespace) -> tuple[Gets, Posts]:
    tokenize = template.context_type(flags).tokenize

    def write(body: Json) -> Json:
        """Only for a grammar that is a list of ids."""
        context, scores = template.context_type(flags)(body["prompt"], False, flags.weights or flags.root), []
        for token in map(int, re.findall(r"<\[(\d+)]>", body["grammar"])):
            scores.append({"id": token, "logprob": context.score(token)})
            context.append(token)
        return {"completion_probabilities": scores}

    return {}, {
        "/completion": as_route(write),
        "/tokenize": as_route(lambda body: {"tokens": tokenize(body["content"])}),
        "/apply-template": as_route(lambda body: {"prompt": template.as_text(body, flags)}),
    }


def as_route(answer: Callable[[Json], Json]) -> Callable[[Connection, Json], None]:
    return lambda connection, body: connection.respond(200, compact(answer(body)))
