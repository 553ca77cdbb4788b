"""In the engine core: the given tokens are output from the start, so penalties, lengths and grammars count them."""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from lastword_patches import Patches

# The front end puts one choice's checked tokens here, in a dict, which no client's `vllm_xargs` can hold.
OWN_TOKENS = "lastword_own_tokens"
# A request's trace headers come back with each of its outputs, which lets the core say that it has the plug-in too.
RECEIPT = "lastword-continued"


def install(patches: Patches) -> None:
    patches.wrap(Request, "__init__", start_with_tokens)
    patches.wrap(StructuredOutputManager, "grammar_init", advance_grammar)


def own_tokens(request: Any) -> list[int]:
    extra = request.sampling_params.extra_args if request.sampling_params else None
    checked = (extra or {}).get(OWN_TOKENS)
    tokens: list[int] = checked["ids"] if isinstance(checked, dict) else []
    return tokens


def start_with_tokens(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if tokens := own_tokens(self):
        self.append_output_token_ids(tokens)
        # As for a preempted request. With them, the scheduler asserts that a cache hit ends within the prompt.
        self.prefill_stats = None
        self.trace_headers = {**(self.trace_headers or {}), RECEIPT: "1"}


def advance_grammar(original: Callable[..., None], self: Any, request: Any) -> None:
    """Makes the tokens part of compiling. The request then waits for it, and a failure is that request's 400."""
    original(self, request)
    structured = request.structured_output_request
    if structured is None or not own_tokens(request):
        return
    compiled = structured._grammar
    if isinstance(compiled, Future):
        structured.grammar = self.executor.submit(lambda: advanced(self, request, compiled.result()))
        return
    # Under an external launcher every rank must see the grammar at the same step, so nothing runs on a thread.
    try:
        advanced(self, request, compiled)
    except Exception as error:
        structured.grammar = error


def advanced(manager: Any, request: Any, grammar: Any) -> Any:
    # On a copy, because the scheduler would start the request as soon as it saw a grammar on the real one.
    structured, twin = request.structured_output_request, copy.copy(request)
    twin.structured_output_request = copy.copy(structured)
    twin.structured_output_request.grammar = grammar
    if not manager.accept_tokens(twin, own_tokens(request)):
        raise ValueError("lastword_tokens do not follow the grammar")
    structured.reasoning_ended = twin.structured_output_request.reasoning_ended
    structured.reasoner = twin.structured_output_request.reasoner
    return grammar
