"""Checks at start that this vLLM does what the plug-in counts on."""

import dataclasses
import json

from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.request import StructuredOutputRequest

from lastword_patches import Misfit

from . import front_end, given


def try_out() -> None:
    """Takes a request of two given tokens and one new one through both halves, with no model.

    lastword tries the rest on the running server: choices, stop strings, grammars and a warm-up.
    """
    needed = [
        (NewRequestData, {"prefill_token_ids"}),
        (StructuredOutputRequest, {"_grammar", "reasoning_ended", "reasoner"}),
    ]
    for owner, names in needed:
        if missing := names - {field.name for field in dataclasses.fields(owner)}:
            raise Misfit(f"{owner.__name__} has no {min(missing)}")
    if not hasattr(StructuredOutputManager, "accept_tokens"):
        raise Misfit("StructuredOutputManager has no accept_tokens")

    params = SamplingParams(max_tokens=3, logprobs=0, output_kind=RequestOutputKind.DELTA)
    params.extra_args = {given.TOKENS: json.dumps([[5, 6]])}
    required = EngineCoreRequest.__struct_fields__[: -len(EngineCoreRequest.__struct_defaults__)]
    known = {"request_id": "a", "external_req_id": "a", "prompt_token_ids": [1], "sampling_params": params}
    request = EngineCoreRequest(**dict.fromkeys(required) | known)
    processor, queue = OutputProcessor(None, collect_stats=False), RequestOutputCollector(params.output_kind, "a")
    processor.lastword_limits = given.Limits(vocab_size=8, context=8)
    processor.add_request(request, None, queue=queue)
    for _ in front_end.replay(processor, request):
        pass

    in_core = Request.from_engine_core_request(request, None)
    front_end.process_one(processor, EngineCoreOutput("a", [7], trace_headers=in_core.trace_headers), has_logprobs=True)
    outputs = [*queue.lastword_replayed.outputs, queue.output]
    streamed = [(list(output.outputs[0].token_ids), len(output.outputs[0].logprobs)) for output in outputs]
    if (list(in_core.output_token_ids), streamed) != ([5, 6], [([5], 1), ([6], 1), ([7], 1)]):
        raise Misfit(f"a trial request gave {streamed}")
