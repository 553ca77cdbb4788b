"""The fake vLLM, with a model that follows the script in `$SCRIPT` and never writes the same words twice.

Like a real model it knows only its prompt, and like stock vLLM it has no plug-in. It appends to the file `$JOURNAL`
each answer that it has stopped in or completed, with the part that its prompt held.
"""

import asyncio
import json
import os
import random
import sys
from pathlib import Path

from drills.agents.script import STOP, WORD, WORDS, Turn
from support.fakes.fake_vllm import __main__ as fake
from support.fakes.fake_vllm import jobs, model, routes
from support.fakes.fake_vllm.choice import Choice, Kind, Piece
from support.fakes.fake_vllm.params import Params
from support.fakes.fake_vllm.shapes import Json, Refusal
from support.fakes.fake_vllm.wire import Connection

SCRIPT = [Turn(**turn) for turn in json.loads(os.environ["SCRIPT"])]
CONTEXT = 1_000_000
tokenize = model.Unrepeatable.tokenize
(STOP_TOKEN,) = tokenize(STOP)
PLAIN_WORDS = tuple(token for token in model.WORDS if model.VOCABULARY[token].startswith(b" "))

# For each token of an answer, those that may be drawn, and how vLLM's parsers read it.
Outline = list[tuple[tuple[int, ...], Kind]]


def outline_of(turn: Turn) -> Outline:
    parts = [("<think>", Kind.MARKUP), (turn.reasoning, Kind.REASONING), ("</think>", Kind.MARKUP)]
    parts += [(turn.text, Kind.CONTENT)]
    if turn.tool:
        parts += [(f'<tool_call>{{"name": "{turn.tool}', Kind.MARKUP), ('", "arguments": ', Kind.TOOL_NAME)]
        parts += [(json.dumps(turn.arguments), Kind.ARGUMENTS), ("}\n</tool_call>", Kind.MARKUP)]
    tokens = [(token, kind) for text, kind in [*parts, ("<|eos|>", Kind.MARKUP)] for token in tokenize(text)]
    return [(PLAIN_WORDS if token == ord(WORD) else (token,), kind) for token, kind in tokens]


class ScriptedChoice(Choice):
    def __init__(self, params: Params, turn: Turn, written: list[int]) -> None:
        super().__init__(params, 0)
        self.outline, self.written, self.is_stopped = outline_of(turn), written, False
        # A parser sees only the output, so a call that began in the prompt comes out as content.
        self.misses_call = model.CALL in written
        params.tool = turn.tool

    def generate(self, end: str | None = None) -> Piece:
        allowed, kind = self.outline[min(len(self.written), len(self.outline) - 1)]
        is_forced = bool(self.forced) and not self.context.is_reasoning
        token = self.forced.pop() if is_forced else random.choice(allowed)
        self.context.append(token)
        self.written.append(token)
        self.length += 1
        if kind is Kind.TOOL_NAME:
            self.call_position = 0
        if token == model.EOS:
            self.finish_reason = "stop"
            self.note("completed")
        elif token == STOP_TOKEN and not is_forced:
            self.is_stopped = True
            self.note("stopped")
        self.finish_reason = end or self.finish_reason or ("length" if self.length >= self.params.max_tokens else None)
        text = model.spell([token]).decode()
        return Piece(token, text, Kind.CONTENT if self.misses_call else kind, 0, self.length - 1, self.finish_reason)

    def note(self, event: str) -> None:
        texts = dict.fromkeys(["reasoning", "content", "arguments"], "")
        for token, (_, kind) in zip(self.written, self.outline, strict=False):
            if kind.name.lower() in texts:
                texts[kind.name.lower()] += model.spell([token]).decode()
        with Path(os.environ["JOURNAL"]).open("a") as journal:
            journal.write(json.dumps({"event": event, "pid": os.getpid(), **texts}) + "\n")


def choose(params: Params, index: int) -> Choice:
    """A prompt that the script does not know, such as the gateway's trial, gets the fake's own model."""
    ids = params.prompts[0]
    start = len(ids) - ids[::-1].index(model.ASSISTANT) if model.ASSISTANT in ids else 0
    prompt = model.spell_with_names(ids[:start]).decode(errors="replace")
    turn = next((turn for turn in reversed(SCRIPT) if turn.follows(prompt)), None)
    if turn is None:
        return Choice(params, index)
    if turn.is_too_long:
        said = f"This model's maximum context length is {len(ids) - 1} tokens. However, you requested 0 output tokens "
        said += f"and your prompt contains {len(ids)} input tokens, for a total of {len(ids)} tokens."
        raise Refusal(400, said, "input_tokens")
    if turn.needs_tools and model.TOOLS not in ids:
        turn = Turn("", text=WORDS)
    return ScriptedChoice(params, turn, ids[start:])


class Generation(jobs.Generation):
    def step(self) -> int:
        return 0 if any(isinstance(it, ScriptedChoice) and it.is_stopped for it in self.choices) else super().step()


class Routes(routes.Routes):
    def generate(self, connection: Connection, body: Json, chat: bool) -> None:
        if '"type": "image_url"' in json.dumps(body.get("messages")):
            raise Refusal(400, "m is not a multimodal model", None)
        # The fake's own limit would cut a script short.
        super().generate(connection, body | {"max_tokens": body.get("max_tokens") or 1000}, chat)


if __name__ == "__main__":
    vars(jobs).update(Choice=choose)
    vars(routes).update(Generation=Generation)
    vars(fake).update(Routes=Routes)
    flags = fake.parse_flags()
    flags.reasoning, flags.max_model_len = True, CONTEXT
    sys.exit(asyncio.run(fake.serve(flags)))
