"""Judges an answer of the model that never repeats itself: each token must follow from the whole text before it."""

import argparse
import copy

from lastword_check import fault_in
from support.fakes.fake_vllm import model, params
from support.fakes.fake_vllm.shapes import Json

FLAGS = {"repeatable": False, "dialect": "vllm", "release": "", "system_prompt": "", "max_model_len": 2**30}
# The end token, the markup before a call's name or the parts of a character can come at the end, and show no text.
MOST_UNSEEN = 3


def fault_of(body: Json, answer: Json, weights: str = "fake") -> str | None:
    """Takes an answer as `gather` gives it."""
    if fault := fault_in(body, answer):
        return fault
    reasons = any(reasoning_of(choice) for choice in answer["choices"].values())
    flags = argparse.Namespace(**FLAGS, reasoning=reasons)
    asked, least, unseen = params.parse(body | {"stream_options": None}, "messages" in body, weights, flags), 0, 0
    for index, choice in answer["choices"].items():
        context = model.Unrepeatable(asked.prompts[index // asked.n], reasons, weights)
        was_stopped = bool(asked.stops) and choice["finish_reason"] == "stop"
        count = tokens_in(written(choice, reasons), context, asked.grammar or [], was_stopped)
        if count is None:
            return f"choice {index} has a token that does not follow from the text before it"
        least, unseen = least + count, unseen + MOST_UNSEEN + (max(map(len, asked.stops)) if was_stopped else 0)
    given, made, _ = answer["usage"]
    if given != sum(map(len, asked.prompts)) or not least <= made <= least + unseen:
        return f"its usage is not that of its {least} tokens"
    return None


def reasoning_of(choice: Json) -> str:
    return str(choice["delta"].get("reasoning") or choice["delta"].get("reasoning_content", ""))


def written(choice: Json, reasons: bool) -> bytes:
    """What the model wrote, with its markup."""
    text = choice.get("text") or choice["delta"].get("content", "")
    for call in choice["delta"].get("tool_calls", {}).values():
        text += model.spell_with_names(tokens[0] for tokens in model.CALL_OPENING).decode()
        text += call["function"].get("arguments", "")
    if reasons:
        text = f"<think>{reasoning_of(choice)}{'</think>' if text else ''}{text}"
    return str(text).encode()


def tokens_in(text: bytes, start: model.Unrepeatable, grammar: model.Grammar, was_stopped: bool) -> int | None:
    """The fewest tokens that the model could have written the text in. A stop string may have cut the last one."""
    ways = [(0, 0, 0, start)]
    for at, count, position, context in ways:
        if at >= len(text):
            return count
        is_bound = not context.is_reasoning and position < len(grammar)
        for token in context.allowed(grammar[position] if is_bound else context.candidates()):
            piece = model.WITH_NAMES[token]
            if text.startswith(piece, at) or (was_stopped and piece.startswith(text[at : at + len(piece)])):
                later = copy.copy(context)
                later.append(token)
                ways.append((at + len(piece), count + 1, position + is_bound, later))
    return None
