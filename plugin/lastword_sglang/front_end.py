"""In the API server: gives each choice its tokens, passes them to the parsers one by one, and tells their ids."""

import asyncio
import copy
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.managers.incremental_detokenize import DetokenizeState
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.sampling.sampling_params import SamplingParams

from lastword_files import fingerprint
from lastword_patches import Patches, Slice, Stamp, announcement

from . import TOKENS

Output = dict[str, Any]
Events = AsyncGenerator[str, None]

# How much of the prompt SGLang's detokenizer looks back at.
PROMPT_TAIL = 5
LOGPROBS = ("output_token_logprobs", "output_top_logprobs")
STAMP = Stamp("sglang")


@dataclass
class Ids:
    """What a chat's stream has yet to tell."""

    prompt: list[int] | None = None
    unsent: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))


def install(patches: Patches) -> None:
    patches.wrap(GenerateReqInput, "__getitem__", for_prompt)
    patches.wrap(SamplingParams, "for_sample", for_sample)
    patches.wrap(TokenizerManager, "generate_request", generate)
    patches.wrap(OpenAIServingChat, "_convert_to_internal_request", allow_ids)
    patches.wrap(OpenAIServingChat, "_generate_chat_stream", chat_stream)
    patches.wrap(OpenAIServingChat, "_generate_stream_content", chunks_of_token)
    patches.wrap(http_server, "build_model_info_fields", announce)
    patches.wrap(TokenizerManager, "__init__", start)
    STAMP.install(patches)


def start(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    STAMP.set(files_of(self.model_config, self.server_args))


def files_of(model_config: Any, server_args: Any) -> str:
    return fingerprint(
        model_config.model_path, server_args.revision, server_args.download_dir, str(server_args.load_format)
    )


def announce(original: Callable[..., Output], model_config: Any, server_args: Any) -> Output:
    """`/model_info` is how lastword finds the plug-in, since SGLang's metrics are off by default."""
    return original(model_config, server_args) | {"lastword_plugin": announcement(files_of(model_config, server_args))}


def without_first(custom: Any, count: int) -> Any:
    """Each choice's own list comes to be the first. The scheduler refuses what is not JSON."""
    try:
        return custom | {TOKENS: json.dumps(json.loads(custom[TOKENS])[count:])}
    except (TypeError, ValueError, LookupError, RecursionError):
        return custom


def for_prompt(original: Callable[..., Any], self: Any, i: int) -> Any:
    one = original(self, i)
    custom = one.sampling_params.get("custom_params") if isinstance(one.sampling_params, dict) else None
    # SGLang gives the same object each time that it is asked, and its prompts may share their parameters.
    if isinstance(custom, dict) and TOKENS in custom and not vars(one).get("lastword_has_own"):
        one.sampling_params = one.sampling_params | {
            "custom_params": without_first(custom, i * self.parallel_sample_num)
        }
        one.lastword_has_own = True
    return one


def for_sample(original: Callable[..., Any], self: Any, sample_index: int) -> Any:
    params = original(self, sample_index)
    if TOKENS in (params.custom_params or {}):
        params = copy.copy(params)
        params.custom_params = without_first(params.custom_params, sample_index)
    return params


def generate(original: Callable[..., Any], self: Any, obj: Any, request: Any = None) -> Any:
    outputs = original(self, obj, request)
    wants_ids = getattr(obj, "stream", False) and getattr(obj, "return_prompt_token_ids", False)
    return token_by_token(self, obj, outputs) if wants_ids else outputs


async def token_by_token(manager: Any, obj: Any, outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
    """The given tokens come in one output, and SGLang's parsers do not read a long piece as they read short ones."""
    ids, counts, turn = vars(obj).get("lastword_ids", Ids()), dict[int, int](), Slice()
    async with aclosing(outputs):
        async for output in outputs:
            index, meta = output.get("index", 0), output["meta_info"]
            if (meta["finish_reason"] or {}).get("type") == "abort":
                yield output
                continue
            ids.prompt = output.get("prompt_token_ids", ids.prompt)
            turn.restart()
            for step in split(manager, obj, output) if index not in counts else [output]:
                had, counts[index] = counts.get(index, 0), step["meta_info"]["completion_tokens"]
                # When it is cumulative the list is shared, and can be ahead of the text.
                is_delta = manager.incremental_streaming_output
                own = step["output_ids"] if is_delta else step["output_ids"][: counts[index]]
                if "lastword_ids" in vars(obj):
                    ids.unsent[index] += own if is_delta else own[had:]
                yield step | {"output_ids": own, "lastword_has_ids": "lastword_ids" in vars(obj)}
                if turn.is_over():
                    await asyncio.sleep(0)
                    turn.restart()


def split(manager: Any, obj: Any, output: Output) -> Iterator[Output]:
    """A choice's first output, as one for each token. SGLang's own detokenizer says how much of the text each gives."""
    meta, tokenizer, is_delta = output["meta_info"], manager.tokenizer, manager.incremental_streaming_output
    total, ids, params = meta["completion_tokens"], output["output_ids"], obj.sampling_params
    skip = (params if isinstance(params, dict) else params[0]).get("skip_special_tokens", True)
    # An image's placeholders lie outside the vocabulary.
    tail = [max(0, min(it, len(tokenizer) - 1)) for it in output["prompt_token_ids"][-PROMPT_TAIL:]]
    state, shown = DetokenizeState(tail, 0, len(tail), None), 0
    for count in range(min(1, total), total + 1):
        if count < total:
            state.decode_ids.append(ids[count - 1])
            spans = (state.decode_ids[state.surr_offset : stop] for stop in (None, state.read_offset))
            read, surr = (tokenizer.decode(it, skip_special_tokens=skip) for it in spans)
            state.step(read_text=read, surr_text=surr, finished_reason=None, trim_matched_stop=None)
        end, start = state.sent_offset if count < total else None, max(0, count - 1) if is_delta else 0
        step = meta | {"completion_tokens": count, "output_token_logprobs_length": count}
        step["finish_reason"] = meta["finish_reason"] if count == total else None
        step |= {name: meta[name][start:count] for name in LOGPROBS if name in meta}
        yield output | {"text": output["text"][shown:end], "output_ids": ids[start:count], "meta_info": step}
        shown = (end or 0) if is_delta else 0


def allow_ids(original: Callable[..., Any], self: Any, request: Any, raw_request: Any = None) -> Any:
    if not (request.stream and request.return_token_ids):
        return original(self, request, raw_request)
    request.return_token_ids = False
    adapted, request = original(self, request, raw_request)
    adapted.return_prompt_token_ids, adapted.lastword_ids = True, Ids()
    return adapted, request


def chat_stream(original: Callable[..., Events], self: Any, adapted_request: Any, *args: Any, **kwargs: Any) -> Events:
    events, ids = original(self, adapted_request, *args, **kwargs), vars(adapted_request).get("lastword_ids")
    return with_ids(ids, events) if ids else events


async def with_ids(ids: Ids, events: Events) -> Events:
    begun = set()
    async with aclosing(events):
        async for event in events:
            if event.startswith("data: {") and (chunk := json.loads(event[6:])).get("choices"):
                choice = chunk["choices"][0]
                if choice["index"] in begun:
                    choice["token_ids"] = ids.unsent.pop(choice["index"], [])
                else:
                    begun.add(choice["index"])
                    choice["token_ids"], chunk["prompt_token_ids"] = [], ids.prompt
                event = as_event(chunk)
            yield event


async def chunks_of_token(
    original: Callable[..., Events], self: Any, content: Output, index: int, request: Any, created: int, **kwargs: Any
) -> Events:
    """A token that a parser holds back gets an empty chunk, so that its id goes out and the stream is seen to live."""
    is_silent = True
    async with aclosing(original(self, content, index, request, created, **kwargs)) as events:
        async for event in events:
            is_silent = False
            yield event
    if is_silent and content.get("lastword_has_ids") and not content["meta_info"]["finish_reason"]:
        head = {"id": content["meta_info"]["id"], "object": "chat.completion.chunk", "created": created}
        choice = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        yield as_event(head | {"model": request.model, "choices": [choice]})


def as_event(chunk: Output) -> str:
    return f"data: {json.dumps(chunk, ensure_ascii=False, separators=(',', ':'))}\n\n"
