"""A plug-in for tests that replaces each sampled token with the next of a script. The rest of vLLM is its own.

The script is followed from the text so far, prompt included, so a continuation that has lost its place shows.
"""

import os
import random
import re
from collections.abc import Iterator
from typing import Any

from scripts import SCRIPTS, Script

MARKER = re.compile(rb"<\||</?think>|</?tool_call>")
DRAWS = 12


def endings(script: Script, written: bytes) -> Iterator[bytes]:
    """What may follow, as far as the end of the next choice."""
    if not script:
        return
    for option in [script[0]] if isinstance(script[0], str) else script[0]:
        piece = option.encode()
        if written.startswith(piece):
            yield from endings(script[1:], written[len(piece) :])
        elif piece.startswith(written):
            yield (
                piece[len(written) :]
                + "".join(it if isinstance(it, str) else random.choice(it) for it in script[1:]).encode()
            )


def register() -> None:
    from tokenizers import Tokenizer
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from vllm.v1.core.sched.scheduler import Scheduler

    name, tokenizer = os.environ["SCRIPT"], Tokenizer.from_file(f"{os.environ['MODEL']}/tokenizer.json")
    as_byte = {letter: byte for byte, letter in bytes_to_unicode().items()}
    spelled = {token: bytes(as_byte.get(it, 32) for it in text) for text, token in tokenizer.get_vocab().items()}
    by_bytes = {text: token for token, text in spelled.items()}
    update = Scheduler.update_from_output

    def next_token(request: Any) -> int:
        text = b"".join(spelled.get(token, b"") for token in request.all_token_ids).decode("latin-1")
        found = re.search(r"\[(\w+)\]", text)
        opening = {
            "qwen3": "<|im_start|>assistant\n",
            "qwen3.5": "assistant\n<think>\n",
            "gpt-oss": "<|start|>assistant",
        }
        written = text.partition(opening[name])[2].encode("latin-1")
        rest = random.choice([*endings(SCRIPTS[name].get(found[1] if found else "prose", []), written)] or [b" LOST"])
        # A marker is one token, so none reaches into it.
        rest = MARKER.split(rest)[0] or rest
        return next(by_bytes[rest[:end]] for end in range(min(len(rest), 24), 0, -1) if rest[:end] in by_bytes)

    def scripted(self: Any, scheduled: Any, output: Any) -> Any:
        for request_id, sampled in zip(output.req_ids, output.sampled_token_ids, strict=False):
            request = self.requests.get(request_id)
            if request is None or not sampled or request.sampling_params.logit_bias:
                continue
            structured = request.structured_output_request
            is_free = structured is None or structured.reasoning_ended is False
            drawn = (next_token(request) for _ in range(DRAWS))
            # If the grammar allows none, the token that was sampled under it stands.
            sampled[0] = next((it for it in drawn if is_free or structured.grammar.validate_tokens([it])), sampled[0])
        return update(self, scheduled, output)

    Scheduler.update_from_output = scripted
