"""The chat template."""

import argparse

from support.fakes.fake_vllm import model
from support.fakes.fake_vllm.shapes import Json

TURN, ASSISTANT, TOOLS = (model.NAMES[token] for token in (model.TURN, model.ASSISTANT, model.TOOLS))


def context_type(flags: argparse.Namespace) -> type[model.Context]:
    return model.Repeatable if flags.repeatable else model.Unrepeatable


def render(body: Json, flags: argparse.Namespace) -> list[int]:
    return context_type(flags).tokenize(as_text(body, flags))


def as_text(body: Json, flags: argparse.Namespace) -> str:
    messages, is_open = body["messages"], is_left_open(body, flags)
    turns = [flags.system_prompt] if flags.system_prompt else []
    turns += [f"{message['role']}\n{text_of(message)}" for message in messages]
    # The model that repeats itself calls a tool only when it must.
    has_tools = body.get("tools") and body.get("tool_choice") != "none" and not flags.repeatable
    head, last = TOOLS if has_tools else "", messages[-1]
    if not is_open:
        return head + "".join(TURN + turn for turn in turns) + ASSISTANT
    if last["role"] != "assistant":
        return head + "".join(TURN + turn for turn in turns)
    reasoning = ""
    if flags.dialect == "llama" and flags.reasoning:
        reasoning = f"<think>{last.get('reasoning_content', '')}{'</think>' if last['content'] else ''}"
    return head + "".join(TURN + turn for turn in turns[:-1]) + ASSISTANT + reasoning + text_of(last)


def is_left_open(body: Json, flags: argparse.Namespace) -> bool:
    if flags.dialect == "llama":
        return bool(body["messages"][-1]["role"] == "assistant")
    return bool(body.get("continue_final_message"))


def text_of(message: Json) -> str:
    """An image is a few letters that depend on it."""
    return "".join(part["text"] if "text" in part else f"<{model.digest(part):x}>" for part in parts(message))


def parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    return [{"text": content}] if isinstance(content, str) else content
