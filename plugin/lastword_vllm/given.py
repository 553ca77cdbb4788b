"""Reads and checks the tokens that a request gives. They are a client's, and a bad one could crash the engine core."""

import json
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm.exceptions import VLLMValidationError
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.request import RequestStatus

TOKENS = "lastword_tokens"


class Limits(NamedTuple):
    vocab_size: int
    context: int


def refuse(cause: str) -> Exception:
    error: Exception = VLLMValidationError(f"{TOKENS} {cause}", parameter="vllm_xargs")
    return error


def tokens_of(request: Any, choice: int, choices: int, limits: Limits) -> list[int]:
    params = request.sampling_params
    try:
        lists = json.loads(params.extra_args[TOKENS])
        if len(lists) > choices:
            # A completion has a request for each of its prompts, whose id ends in the prompt's number.
            choice += choices * int(request.external_req_id.rpartition("-")[2])
        tokens: list[int] = lists[choice]
    except (TypeError, ValueError, LookupError, RecursionError):
        raise refuse("must be JSON text with a list of token ids for each choice") from None
    if not isinstance(tokens, list) or not all(type(it) is int and 0 <= it < limits.vocab_size for it in tokens):
        raise refuse("holds something other than this model's token ids")
    ends = {params.eos_token_id, *(params.stop_token_ids or [])}
    if len(tokens) > params.max_tokens or not ends.isdisjoint(tokens[:-1]):
        raise refuse("goes on past the end of the answer")
    # The connector would trim the tokens off as if they were the prompt's end.
    if tokens and (params.extra_args.get("kv_transfer_params") or {}).get("do_remote_decode"):
        raise refuse("cannot be given to a request that another server is to decode")
    # Most routes have already cut `max_tokens` to fit. Those for speech have not.
    prompt = request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids
    if tokens and len(prompt) + min(len(tokens) + 1, params.max_tokens) > limits.context:
        raise refuse("does not fit in the context")
    return tokens


def ending(params: Any, tokens: list[int]) -> tuple[Any, Any]:
    """The finish reason and the stop reason that the engine core gave with the last token. Both may be `None`."""
    request = SimpleNamespace(
        pooling_params=None,
        sampling_params=params,
        output_token_ids=tokens,
        num_output_tokens=len(tokens),
        num_tokens=len(tokens),
        max_tokens=params.max_tokens,
        status=RequestStatus.RUNNING,
        stop_reason=None,
    )
    # `tokens_of` has seen to the context, so only `max_tokens` can be the limit here.
    check_stop(request, params.max_tokens)
    return RequestStatus.get_finished_reason(request.status), request.stop_reason
