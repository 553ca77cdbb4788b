"""In the scheduler: the given tokens are output from the start, so penalties, lengths and grammars count them."""

import json
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor

from lastword_patches import Misfit, Patches

from . import TOKENS


def install(patches: Patches) -> None:
    needed = [
        (Scheduler, "_reject_bad_request"),
        (SchedulerBatchResultProcessor, "_maybe_update_reasoning_tokens"),
        (Req, "update_finish_state"),
    ]
    for owner, name in needed:
        if not hasattr(owner, name):
            raise Misfit(f"{owner.__name__} has no {name}")
    patches.wrap(Scheduler, "_add_request_to_queue", begin_with_tokens)


def begin_with_tokens(original: Callable[..., Any], self: Any, req: Any, is_retracted: bool = False) -> Any:
    """The grammar has been compiled by now. The request is left as a retraction would leave it."""
    given = (req.sampling_params.custom_params or {}).get(TOKENS)
    # With several choices, a request for no tokens computes the prompt first.
    if given is None or req.output_ids or req.to_finish or req.finished() or not req.sampling_params.max_new_tokens:
        return original(self, req, is_retracted)
    try:
        add_output(self, req, tokens_of(req, given))
    # Anything that got past here would end the scheduler, and every other request with it.
    except Exception as error:
        del req.output_ids[:]
        return self._reject_bad_request(req, f"{TOKENS} {error}")
    if req.finished():
        self.request_retirer.release(req, checkpoint=False)
        return self.request_retirer.stream_output([req], req.return_logprob)
    return original(self, req, is_retracted)


def tokens_of(req: Any, given: object) -> list[int]:
    """They are a client's. The front end has put this choice's list first."""
    params = req.sampling_params
    try:
        tokens: list[int] = json.loads(given)[0]  # type: ignore[arg-type]
    except (TypeError, ValueError, LookupError, RecursionError):
        raise ValueError("must be JSON text with a list of token ids for each choice") from None
    if not isinstance(tokens, list) or not all(type(it) is int and 0 <= it < req.vocab_size for it in tokens):
        raise ValueError("holds something other than this model's token ids")
    ends = set() if params.ignore_eos else {*(params.stop_token_ids or []), *(req.eos_token_ids or [])}
    # `max_new_tokens` has been cut to fit the context.
    if len(tokens) > params.max_new_tokens or not ends.isdisjoint(tokens[:-1]):
        raise ValueError("goes on past the end of the answer")
    if tokens and req.return_logprob and 0 <= req.logprob_start_len < len(req.origin_input_ids):
        raise ValueError("cannot be given with the prompt's log-probabilities")
    if tokens and req.bootstrap_room is not None:
        raise ValueError("cannot be given where prefill and decoding are split")
    return tokens


def add_output(scheduler: Any, req: Any, tokens: list[int]) -> None:
    if not tokens:
        return
    for token in tokens:
        req.output_ids.append(token)
        scheduler.batch_result_processor._maybe_update_reasoning_tokens(req, token)
        if req.grammar is not None:
            try:
                req.grammar.accept_token(token)
            except ValueError:
                raise ValueError("do not follow the grammar") from None
    # Only for the last token, since it decodes text, and every stream waits meanwhile.
    req.update_finish_state()
    req.is_retracted = req.retracted_stain = True
    if req.return_logprob:
        # Otherwise an assertion about the prompt's log-probabilities ends the scheduler.
        if req.logprob_start_len >= 0:
            req.logprob_start_len += len(tokens)
        # Placeholders. The caller has the true figures.
        req.logprob.output_token_logprobs_idx += tokens
        req.logprob.output_token_logprobs_val += [0.0] * len(tokens)
        req.logprob.output_top_logprobs_idx += [[token] for token in tokens]
        req.logprob.output_top_logprobs_val += [[0.0] for _ in tokens]
