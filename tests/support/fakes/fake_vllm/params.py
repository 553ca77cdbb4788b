"""Turns the body of a request into what the model needs, or refuses it."""

import argparse
import json
import random
from dataclasses import dataclass
from typing import Any

from support.fakes.fake_vllm import grammars, model, template
from support.fakes.fake_vllm.shapes import Json, LateRefusal, Refusal


@dataclass
class Params:
    prompts: list[list[int]]
    n: int
    max_tokens: int
    context: type[model.Context]
    weights: str
    reasons: bool
    seed: int | None
    """None when greedy."""
    penalised: bool
    stops: list[str]
    holds_always: bool
    """As vLLM does, it holds back as many characters as the longest stop has, less one."""
    biased: list[int]
    """Tokens with a large bias, which come first and in this order."""
    forced: list[int]
    grammar: model.Grammar | None
    rest: str | None
    """A pattern, if the grammar goes on from the prompt."""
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
    context = template.context_type(flags)
    prompts = [chat_prompt(body, flags)] if chat else text_prompts(body["prompt"], context.tokenize)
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
    tools = [tool["function"] for tool in body.get("tools") or [] if chat and body.get("tool_choice") != "none"]
    named = body["tool_choice"]["function"]["name"] if isinstance(body.get("tool_choice"), dict) else None
    must_call = chat and (named or body.get("tool_choice") == "required")
    wants_json = (body.get("response_format") or {}).get("type") in ("json_schema", "json_object")
    # The grammar of the tools displaces any other.
    forced, rest = ([], None) if must_call or any(it.get("strict") for it in tools) else structural_tag(body, flags)
    if wants_json and flags.dialect == "llama" and chat and template.is_left_open(body, flags):
        rest = f"{grammars.ANY}?"
    bias = {int(token): size for token, size in (body.get("logit_bias") or {}).items() if size >= 40}
    chat_logprobs = (body.get("top_logprobs") or 0) if body.get("logprobs") else None
    top_logprobs = chat_logprobs if chat else body.get("logprobs")
    return Params(
        prompts=prompts,
        n=n,
        max_tokens=max_tokens,
        context=context,
        weights=weights,
        reasons=flags.reasoning,
        seed=None if body.get("temperature") == 0 else seed,
        penalised=bool(body.get("frequency_penalty") or body.get("presence_penalty")),
        stops=[stop] if isinstance(stop, str) else [str(each) for each in stop],
        holds_always=flags.dialect == "vllm",
        biased=sorted(bias, key=bias.__getitem__, reverse=True),
        forced=forced,
        grammar=model.TOOL_CALL if must_call else model.JSON_ANSWER if wants_json or rest else None,
        rest=rest,
        tool=named or (tools[0]["name"] if tools else None),
        tool_is_named=named is not None,
        top_logprobs=None if top_logprobs is None else int(top_logprobs),
        return_token_ids=bool(body.get("return_token_ids")),
        hide_reasoning=chat and flags.reasoning and flags.dialect == "vllm" and body.get("include_reasoning") is False,
        stream=bool(body.get("stream")),
        include_usage=bool(options.get("include_usage")),
        continuous_usage=bool(options.get("include_usage") and options.get("continuous_usage_stats")),
    )


def text_prompts(prompt: Any, tokenize: model.Tokenizer) -> list[list[int]]:
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = prompt if several else [prompt]
    return [checked(tokenize(each) if isinstance(each, str) else each) for each in prompts]


def chat_prompt(body: Json, flags: argparse.Namespace) -> list[int]:
    ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
    has_image = any("image_url" in part for message in body["messages"] for part in template.parts(message))
    if ids is not None and not has_image and flags.release == "0.35":
        return checked(ids)
    rendered = template.render(body, flags)
    count = body.get("truncate_prompt_tokens") if flags.release != "closed" else None
    return rendered[-count:] if count else rendered


def structural_tag(body: Json, flags: argparse.Namespace) -> tuple[list[int], str | None]:
    text, given = (body.get("structured_outputs") or {}).get("structural_tag"), body.get("response_format") or {}
    if (not text and given.get("type") != "structural_tag") or (flags.release == "rust" and body.get("tools")):
        return [], None
    if flags.release == "closed":
        raise Refusal(400, "Invalid structural tag specification.")
    return grammars.read(json.loads(text) if text else given)


def checked(ids: Any) -> list[int]:
    if not ids:
        raise Refusal(400, "The decoder prompt cannot be empty")
    if not model.are_tokens(ids):
        raise LateRefusal(400, "A token id is out of vocabulary")
    return list(ids)


def given_tokens(fields: Json, choices: int) -> list[list[int]]:
    """The plug-in's `lastword_tokens`."""
    if "lastword_tokens" not in fields:
        return [[] for _ in range(choices)]
    try:
        given = json.loads(fields["lastword_tokens"])
    except (TypeError, ValueError):
        given = None
    if not isinstance(given, list) or len(given) != choices or not all(map(model.are_tokens, given)):
        raise LateRefusal(400, "lastword_tokens must hold a list of token ids for each choice")
    return given
