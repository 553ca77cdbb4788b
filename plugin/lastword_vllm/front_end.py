"""In the API server: gives each choice its tokens, and replays them ahead of the engine's."""

import copy
import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.outputs import LogprobsLists

from . import given, log
from .core import OWN_TOKENS, RECEIPT
from .patches import Patches

# With this, nothing is replayed and one token is made, which leaves the context in the prefix cache.
WARM_UP = "lastword_warm_up"


def install(patches: Patches) -> None:
    patches.wrap(AsyncLLM, "__init__", start)
    patches.wrap(OutputProcessor, "add_request", add_request)
    patches.wrap(OutputProcessor, "process_outputs", check_receipts)
    patches.wrap(RequestOutputCollector, "get_nowait", replayed_first)


def start(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    # The tokenizer may know more ids than the model has embeddings for.
    self.output_processor.lastword_limits = given.Limits(
        self.model_config.get_vocab_size(), self.model_config.max_model_len
    )
    announce()


@functools.cache
def announce() -> None:
    """A metric is how lastword finds the plug-in: it needs no API key, and no route of its own."""
    # Not at the top: the library reads at import whether it serves several processes, and vLLM sets that later.
    from prometheus_client import Gauge

    labels = {"model_version": os.environ.get("LASTWORD_MODEL_VERSION", "").strip(), "protocol": "1"}
    gauge = Gauge("lastword_plugin_info", "This vLLM can continue answers.", list(labels), multiprocess_mode="max")
    gauge.labels(**labels).set(1)
    log.info("The lastword plug-in is on")


def add_request(
    original: Callable[..., None],
    self: Any,
    request: Any,
    prompt: str | None,
    parent_req: Any = None,
    request_index: int = 0,
    queue: Any = None,
) -> None:
    params = request.sampling_params
    extra = (params.extra_args if params else None) or {}
    # Offline, there is no stream to continue.
    if given.TOKENS not in extra or queue is None:
        return original(self, request, prompt, parent_req, request_index, queue)
    tokens = given.tokens_of(request, request_index, parent_req.n if parent_req else 1, self.lastword_limits)
    # A copy, because the choices of one request may share theirs.
    request.sampling_params = for_core = copy.copy(params)
    for_core.extra_args = {name: value for name, value in extra.items() if name != given.TOKENS}
    original(self, request, prompt, parent_req, request_index, queue)

    if WARM_UP in extra:
        has_ended = bool(tokens) and given.ending(params, tokens)[0] is not None
    else:
        has_ended = replay(self, request, tokens, queue)
    if tokens and not has_ended:
        for_core.extra_args[OWN_TOKENS] = {"ids": tokens}
        self.request_states[request.request_id].lastword_awaits_receipt = True
    if has_ended or WARM_UP in extra:
        # vLLM sends the core every choice. One that has ended makes a token there, which nothing here waits for.
        for_core.max_tokens, for_core.min_tokens = 1 if has_ended else len(tokens) + 1, 0


def replay(processor: Any, request: Any, tokens: list[int], queue: Any) -> bool:
    """Feeds the tokens in as if the core had sent them one by one. Returns whether the last one ends the choice."""
    params, state = request.sampling_params, processor.request_states[request.request_id]
    outputs = vars(queue).setdefault("lastword_replayed", deque())
    # The queue would merge the outputs, and vLLM's parsers do not always read a merged one the same way.
    state.queue = None
    for count, token in enumerate(tokens, 1):
        if not processor.has_request(request.request_id):
            raise given.refuse("goes on past a stop string")
        output = EngineCoreOutput(request.request_id, [token])
        if count == len(tokens):
            output.finish_reason, output.stop_reason = given.ending(params, tokens)
        if state.logprobs_processor.logprobs is not None:
            # A placeholder. The caller has the true figures.
            output.new_logprobs = LogprobsLists(np.array([[token]]), np.zeros((1, 1)), np.ones(1, dtype=int))
        outputs.extend(processor.process_outputs([output]).request_outputs)
    state.queue, state.is_prefilling = queue, True
    return not processor.has_request(request.request_id)


def check_receipts(original: Callable[..., Any], self: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """A core on another node may lack the plug-in. It would start over, behind a replay that looks right."""
    refused = []
    for output in engine_core_outputs:
        state = self.request_states.get(output.request_id)
        if state is not None and output.new_token_ids and hasattr(state, "lastword_awaits_receipt"):
            del state.lastword_awaits_receipt
            if RECEIPT not in (output.trace_headers or {}):
                output.error = RequestError("validation_error", "the engine core lacks the lastword plug-in")
                refused.append(output.request_id)
    processed = original(self, engine_core_outputs, *args, **kwargs)
    processed.reqs_to_abort.extend(refused)
    return processed


def replayed_first(original: Callable[..., Any], self: Any) -> Any:
    replayed = getattr(self, "lastword_replayed", None)
    return replayed.popleft() if replayed else original(self)
