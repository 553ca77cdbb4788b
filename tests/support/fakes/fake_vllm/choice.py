"""One choice of an answer: draws its tokens, and runs them through the detokeniser, the stops and the parsers."""

import codecs
from dataclasses import dataclass
from enum import Enum, auto

from support.fakes.fake_vllm import grammars, model
from support.fakes.fake_vllm.params import Params
from support.fakes.fake_vllm.shapes import LateRefusal


class Kind(Enum):
    CONTENT = auto()
    REASONING = auto()
    MARKUP = auto()
    """A parser swallows it."""
    TOOL_NAME = auto()
    ARGUMENTS = auto()


CALL_KINDS = [Kind.MARKUP] * (len(model.CALL_OPENING) - 1) + [Kind.TOOL_NAME]
CALL_KINDS += [Kind.ARGUMENTS] * len(model.OBJECT) + [Kind.MARKUP] * 3


@dataclass(slots=True)
class Piece:
    """What one token adds to a choice."""

    token: int
    text: str
    kind: Kind
    logprob: float
    position: int
    finish_reason: str | None


class Choice:
    def __init__(self, params: Params, index: int) -> None:
        self.params, self.index = params, index
        self.prompt = params.prompts[index // params.n]
        self.context = params.context(self.prompt, params.reasons, params.weights)
        # As in vLLM, the seeds of each prompt's choices count up from the request's.
        self.key = model.digest(params.weights, None if params.seed is None else params.seed + index % params.n)
        self.length = 0
        self.forced, self.biased = params.forced[::-1], params.biased[::-1]
        self.grammar_position = grammars.position(self.prompt + params.forced, params.rest) if params.rest else 0
        self.call_position: int | None = None
        """The parser's. It sees only the output, so a call that began in the prompt comes out as content."""
        # It does not see the prompt, so a prompt that ends inside a character gives wrong text.
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held = ""
        self.hold = max(map(len, params.stops), default=1) - 1
        self.finish_reason: str | None = None
        self.stop_reason: str | None = None

    def generate(self, end: str | None = None) -> Piece:
        """The next token. `end` is a finish reason to force on it."""
        key = self.key + self.length if self.params.penalised else self.key
        candidates = self.allowed() or ((self.biased.pop(),) if self.biased else self.context.candidates())
        return self.accept(*self.context.draw(candidates, key), end)

    def replay(self, token: int) -> Piece:
        if self.finish_reason:
            raise LateRefusal(400, "lastword_tokens goes on after the end of a choice")
        allowed = self.allowed()
        if allowed and token not in allowed:
            raise LateRefusal(400, "lastword_tokens breaks the grammar")
        return self.accept(token, 0.0, None)

    def allowed(self) -> tuple[int, ...] | None:
        """What the grammar allows next, if it has a say. It counts output only, so by ids it starts again."""
        grammar = self.params.grammar
        if self.context.is_reasoning:
            return None
        if self.forced:
            return (self.forced[-1],)
        return grammar[self.grammar_position] if grammar and self.grammar_position < len(grammar) else None

    def accept(self, token: int, logprob: float, end: str | None) -> Piece:
        kind = Kind.CONTENT
        if self.context.is_reasoning:
            kind = Kind.MARKUP if token in (model.THINK, model.END_THINK) else Kind.REASONING
        elif self.forced:
            self.forced.pop()
        elif self.allowed():
            self.grammar_position += 1
        if self.params.tool and (token == model.CALL or self.call_position is not None):
            self.call_position = 0 if self.call_position is None else self.call_position + 1
            kind = CALL_KINDS[min(self.call_position, len(CALL_KINDS) - 1)]
        self.context.append(token)
        self.length += 1
        if token == model.EOS:
            self.finish_reason = "stop"
        elif self.length >= self.params.max_tokens:
            self.finish_reason = "length"
        text = self.decoder.decode(model.VOCABULARY[token])
        self.finish_reason = end or self.finish_reason
        # Held text would come out under a later token's kind, so only content is searched for stops.
        if self.params.stops and kind is Kind.CONTENT:
            text = self.release(text)
        return Piece(token, text, kind, logprob, self.length - 1, self.finish_reason)

    def release(self, text: str) -> str:
        """The text that can no longer be part of a stop."""
        text = self.held + text
        found = [(text.find(stop), stop) for stop in self.params.stops if stop in text]
        if found:
            at, self.stop_reason = min(found)
            self.finish_reason = "stop"
        else:
            at = len(text) if self.finish_reason else max(len(text) - self.hold, 0)
            if not self.params.holds_always and not self.finish_reason:
                # Other engines hold back whole tokens, and only while a stop may be starting.
                at = 0 if any(self.may_be_stop(text[start:]) for start in range(at, len(text))) else len(text)
        self.held = "" if found else text[at:]
        return text[:at]

    def may_be_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self.params.stops)
