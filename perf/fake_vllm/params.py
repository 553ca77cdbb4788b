"""Turns the body of a request into what the model needs, or refuses it."""

import argparse
import json
import random
from dataclasses import dataclass
from typing import Any

from fake_vllm import model
from fake_vllm.shapes import Json, LateRefusal, Refusal


@dataclass
class Params:
    prompts: list[list[int]]
    n: int
    max_tokens: int
    weights: str
    reasons: bool
    seed: int | None
    """None when greedy."""
    penalised: bool
    stops: list[str]
    grammar: model.Grammar | None
    tool: str | None
    tool_is_named: bool
    top_logprobs: int | None
    """None for no logprobs."""
    return_token_ids: bool
    hide_reasoning: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool


def parse(body: Json, chat: bool, weights: str, flags: argparse.Namespace) -> Params:
    prompts = [chat_prompt(body, flags.system_prompt)] if chat else text_prompts(body["prompt"])
    limits = [body.get("max_completion_tokens") if chat else None, body.get("max_tokens"), 64 if chat else 16]
    max_tokens = next(int(limit) for limit in limits if limit is not None)
    n = 1 if body.get("n") is None else int(body["n"])
    for name, value in [("max_tokens", max_tokens), ("n", n)]:
        if value < 1:
            raise Refusal(400, f"{name} must be at least 1, got {value}.", name)
    if n > 1 and body.get("temperature") == 0:
        raise Refusal(400, f"n must be 1 when using greedy sampling, got {n}.")
    if max(map(len, prompts)) + max_tokens > flags.max_model_len:
        raise Refusal(400, f"This model's maximum context length is {flags.max_model_len} tokens.", "input_tokens")
    options = body.get("stream_options") or {}
    if options and not body.get("stream"):
        raise Refusal(400, "Stream options can only be defined when `stream=True`.", "stream_options")

    seed = random.getrandbits(62) if body.get("seed") is None else int(body["seed"])
    stop = body.get("stop") or []
    tool = forced_tool(body) if chat else None
    wants_json = (body.get("response_format") or {}).get("type") in ("json_schema", "json_object")
    chat_logprobs = (body.get("top_logprobs") or 0) if body.get("logprobs") else None
    top_logprobs = chat_logprobs if chat else body.get("logprobs")
    return Params(
        prompts=prompts,
        n=n,
        max_tokens=max_tokens,
        weights=weights,
        reasons=flags.reasoning,
        seed=None if body.get("temperature") == 0 else seed,
        penalised=bool(body.get("frequency_penalty") or body.get("presence_penalty")),
        stops=[stop] if isinstance(stop, str) else [str(each) for each in stop],
        grammar=model.TOOL_CALL if tool else model.JSON_ANSWER if wants_json else None,
        tool=tool,
        tool_is_named=isinstance(body.get("tool_choice"), dict),
        top_logprobs=None if top_logprobs is None else int(top_logprobs),
        return_token_ids=bool(body.get("return_token_ids")),
        hide_reasoning=chat and flags.reasoning and body.get("include_reasoning") is False,
        stream=bool(body.get("stream")),
        include_usage=bool(options.get("include_usage")),
        continuous_usage=bool(options.get("include_usage") and options.get("continuous_usage_stats")),
    )


def text_prompts(prompt: Any) -> list[list[int]]:
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = prompt if several else [prompt]
    return [checked(model.tokenize(each) if isinstance(each, str) else each) for each in prompts]


def chat_prompt(body: Json, system_prompt: str) -> list[int]:
    rendered = render(body, system_prompt)
    ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
    has_image = any("image_url" in part for message in body["messages"] for part in parts(message))
    return rendered if ids is None or has_image else checked(ids)


def render(body: Json, system_prompt: str) -> list[int]:
    """The chat template."""
    turns = [system_prompt] if system_prompt else []
    for message in body["messages"]:
        texts = [part["text"] if "text" in part else f"<{model.digest(part):x}>" for part in parts(message)]
        turns.append(f"{message['role']}\n{''.join(texts)}")
    return [token for turn in turns for token in (model.TURN, *model.tokenize(turn))] + [model.ASSISTANT]


def parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    return [{"text": content}] if isinstance(content, str) else content


def checked(ids: Any) -> list[int]:
    if not ids:
        raise Refusal(400, "The decoder prompt cannot be empty")
    if not model.are_tokens(ids):
        raise LateRefusal(400, "A token id is out of vocabulary")
    return list(ids)


def forced_tool(body: Json) -> str | None:
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        return str(choice["function"]["name"])
    return str(body["tools"][0]["function"]["name"]) if choice == "required" else None


def given_tokens(vllm_xargs: Json, choices: int) -> list[list[int]]:
    """The plug-in's `lastword_tokens`."""
    if "lastword_tokens" not in vllm_xargs:
        return [[] for _ in range(choices)]
    try:
        given = json.loads(vllm_xargs["lastword_tokens"])
    except (TypeError, ValueError):
        given = None
    if not isinstance(given, list) or len(given) != choices or not all(map(model.are_tokens, given)):
        raise LateRefusal(400, "lastword_tokens must hold a list of token ids for each choice")
    return given
