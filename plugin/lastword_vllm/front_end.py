"""In the API server: gives each choice its tokens, and replays them ahead of the engine's."""

import asyncio
import copy
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.outputs import LogprobsLists

from lastword_files import fingerprint
from lastword_patches import Patches, Slice, Stamp, announcement

from . import given, log
from .core import OWN_TOKENS, RECEIPT

# With this, nothing is replayed and one token is made, which leaves the context in the prefix cache.
WARM_UP = "lastword_warm_up"
STAMP = Stamp("vllm")


class Replayed:
    """A request's replayed outputs, which go to its stream before any of the engine's."""

    def __init__(self) -> None:
        self.outputs: deque[Any] = deque()
        self.slice = Slice()


def install(patches: Patches) -> None:
    patches.wrap(AsyncLLM, "__init__", start)
    patches.wrap(OutputProcessor, "add_request", add_request)
    patches.wrap(OutputProcessor, "process_outputs", check_receipts)
    patches.wrap(RequestOutputCollector, "get_nowait", replayed_first)
    patches.wrap(RequestOutputCollector, "get", replayed_after_others)
    STAMP.install(patches)


def start(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    # The tokenizer may know more ids than the model has embeddings for.
    self.output_processor.lastword_limits = given.Limits(
        self.model_config.get_vocab_size(), self.model_config.max_model_len
    )
    send = self.engine_core.add_request_async
    self.engine_core.add_request_async = functools.partial(replay_and_send, self.output_processor, send)
    model, loading = self.model_config, self.vllm_config.load_config
    announce(fingerprint(model.model, model.revision, loading.download_dir, str(loading.load_format)))


@functools.cache
def announce(files: str) -> None:
    """A metric is how lastword finds the plug-in: it needs no API key, and no route of its own."""
    # Not at the top: the library reads at import whether it serves several processes, and vLLM sets that later.
    from prometheus_client import Gauge

    labels = announcement(files)
    gauge = Gauge("lastword_plugin_info", "This vLLM can continue answers.", list(labels), multiprocess_mode="max")
    gauge.labels(**labels).set(1)
    STAMP.set(files)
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
    if WARM_UP in extra:
        # As prompt, because a model with a sliding window keeps cache blocks only at a prompt's end.
        if request.prompt_token_ids is not None and len(tokens) < params.max_tokens:
            request.prompt_token_ids = [*request.prompt_token_ids, *tokens]
        for_core.max_tokens, for_core.min_tokens, for_core.structured_outputs = 1, 0, None
    original(self, request, prompt, parent_req, request_index, queue)
    if tokens and WARM_UP not in extra:
        self.request_states[request.request_id].lastword_given = tokens


async def replay_and_send(processor: Any, send: Callable[..., Awaitable[Any]], request: Any, *args: Any) -> Any:
    try:
        for _ in replay(processor, request):
            await asyncio.sleep(0)
    except BaseException:
        # The core has not heard of it, so nothing else would ever take it out.
        processor.abort_requests([request.request_id], internal=True)
        raise
    return await send(request, *args)


def replay(processor: Any, request: Any) -> Iterator[None]:
    """Feeds the given tokens in as if the core had sent them one by one. It yields when others should have a turn."""
    params, state = request.sampling_params, processor.request_states.get(request.request_id)
    if not (tokens := vars(state).pop("lastword_given", None) if state else None):
        return
    queue = state.queue
    replayed = vars(queue).setdefault("lastword_replayed", Replayed())
    for count, token in enumerate(tokens, 1):
        if not processor.has_request(request.request_id):
            raise given.refuse("goes on past a stop string")
        output = EngineCoreOutput(request.request_id, [token])
        if count == len(tokens):
            output.finish_reason, output.stop_reason = given.ending(params, tokens)
        # The queue would merge the outputs, and vLLM's parsers do not always read a merged one the same way.
        state.queue = None
        try:
            has_logprobs = state.logprobs_processor.logprobs is not None
            replayed.outputs.extend(process_one(processor, output, has_logprobs).request_outputs)
        finally:
            state.queue, state.is_prefilling = queue, True
        if replayed.slice.is_over():
            yield
            replayed.slice.restart()
    if processor.has_request(request.request_id):
        params.extra_args[OWN_TOKENS] = {"ids": tokens}
        state.lastword_awaits_receipt = True
    else:
        # vLLM sends the core every choice. One that has ended makes a token there, which nothing here waits for.
        params.max_tokens, params.min_tokens = 1, 0


def process_one(processor: Any, output: Any, has_logprobs: bool) -> Any:
    """Its log-probability is a placeholder. The caller has the true figure."""
    if not has_logprobs:
        return processor.process_outputs([output])
    placeholder = LogprobsLists(np.array([output.new_token_ids]), np.zeros((1, 1)), np.ones(1, dtype=int), [0])
    if "new_logprobs" not in output.__struct_fields__:
        return processor.process_outputs([output], packed_logprobs=placeholder)
    # Until 0.35.
    output.new_logprobs = placeholder
    return processor.process_outputs([output])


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
    """A stream takes outputs from here with no `await` for as long as it gets any, and only then calls `get`."""
    replayed = getattr(self, "lastword_replayed", None)
    if replayed is None or not replayed.outputs:
        return original(self)
    return None if replayed.slice.is_over() else replayed.outputs.popleft()


async def replayed_after_others(original: Callable[..., Any], self: Any) -> Any:
    replayed = getattr(self, "lastword_replayed", None)
    if replayed is None or not replayed.outputs:
        return await original(self)
    await asyncio.sleep(0)
    replayed.slice.restart()
    return replayed.outputs.popleft()
