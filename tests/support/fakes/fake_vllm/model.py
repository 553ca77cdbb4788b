"""The vocabulary, and two models whose next token depends on all that came before it."""

import hashlib
import random
import re
import zlib
from collections.abc import Iterable

# The first 256 ids are bytes, so that any prompt has ids that give it back. The model never draws them.
VOCABULARY = [bytes([byte]) for byte in range(256)]


def add(*pieces: str | bytes) -> tuple[int, ...]:
    VOCABULARY.extend(piece.encode() if isinstance(piece, str) else piece for piece in pieces)
    return tuple(range(len(VOCABULARY) - len(pieces), len(VOCABULARY)))


TURN, ASSISTANT, EOS, THINK, END_THINK, CALL, CALL_NAME, END_CALL = add(*[""] * 8)
WORDS = add(
    *re.findall(
        r" \w+",
        " the a of and to in was she he it light keeper sea night storm ship rock wind lamp tower old small dark cold"
        " saw kept turned heard came went over under near far wave gull bell door stair rain fog dawn shore boat rope",
    ),
    *["house", "ing", "ed", "ly", "er", "ness", "ward", " café"],
)
PUNCTUATION = add(",", ".", "\n", ' "')
CHARACTERS = [add(b"\xf0\x9f", b"\x90", b"\x88"), add(b"\xe7\x81", b"\xaf")]
NEXT_PART = {parts[at]: parts[at + 1] for parts in CHARACTERS for at in range(len(parts) - 1)}
DRAWN = WORDS + PUNCTUATION + tuple(parts[0] for parts in CHARACTERS) * 2

# The tokens allowed at each position of the output.
Grammar = list[tuple[int, ...]]
DIGITS = add(*"123456789")
OBJECT: Grammar = [add('{"'), add("name"), add('": "'), WORDS, WORDS, add('", "'), add("age"), add('": ')]
OBJECT += [DIGITS, DIGITS, add("}")]
JSON_ANSWER: Grammar = [*OBJECT, (EOS,)]
CALL_OPENING: Grammar = [(CALL,), add('{"name": "'), (CALL_NAME,), add('", "arguments": ')]
TOOL_CALL: Grammar = [*CALL_OPENING, *OBJECT, add("}\n"), (END_CALL,), (EOS,)]

# Only a bias draws these. Stored resume strings have the ids above, so new tokens go here.
SCRIPTED = add(" z", " q")
(TOOLS,) = add("")

NAMES = {TURN: "<|turn|>", ASSISTANT: "<|assistant|>", EOS: "<|eos|>", THINK: "<think>", END_THINK: "</think>"}
NAMES |= {CALL: "<tool_call>", CALL_NAME: "<|name|>", END_CALL: "</tool_call>", TOOLS: "<|tools|>"}
WITH_NAMES = [NAMES.get(token, "").encode() or piece for token, piece in enumerate(VOCABULARY)]
MASK = 2**64 - 1
JITTER = 0.02


class Tokenizer:
    def __init__(self, tokens: Iterable[int]) -> None:
        self.ids = {WITH_NAMES[token]: token for token in tokens}
        self.piece = re.compile(b"|".join([*map(re.escape, sorted(self.ids, key=len, reverse=True)), b"."]), re.DOTALL)

    def __call__(self, text: str) -> list[int]:
        return [self.ids.get(piece, piece[0]) for piece in self.piece.findall(text.encode(errors="replace"))]


def spell(ids: Iterable[int]) -> bytes:
    return b"".join([VOCABULARY[token] for token in ids])


def spell_with_names(ids: Iterable[int]) -> bytes:
    return b"".join([WITH_NAMES[token] for token in ids])


def are_tokens(ids: object) -> bool:
    return isinstance(ids, list) and all(type(token) is int and 0 <= token < len(VOCABULARY) for token in ids)


def digest(*parts: object) -> int:
    """Unlike `hash`, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class Context:
    """All that a model keeps of the ids so far. It cannot tell prompt from output, so ids continue exactly."""

    tokenize: Tokenizer

    def __init__(self, prompt: list[int], reasons: bool, weights: str) -> None:
        self.reasons, self.weights = reasons, weights
        self.hash = 0
        self.last = -1
        self.has_tools = self.is_reasoning = False
        self.length = 0
        """Of the reasoning, or of the prose after it."""
        self.call_position: int | None = None
        for token in prompt:
            self.append(token)

    def append(self, token: int) -> None:
        self.last = token
        self.length += self.take(token)
        if self.call_position is not None:
            self.call_position += 1
        if token in NAMES:
            self.has_tools |= token == TOOLS
            if token in (TURN, ASSISTANT, THINK, END_THINK):
                self.is_reasoning = self.reasons and token in (ASSISTANT, THINK)
                self.length, self.call_position = 0, None
            elif token == CALL:
                self.call_position = 1

    def candidates(self) -> tuple[int, ...]:
        if self.last in NEXT_PART:
            return (NEXT_PART[self.last],)
        if self.is_reasoning:
            return (THINK,) if self.last == ASSISTANT else (END_THINK,) if self.has_said_enough() else WORDS
        if self.call_position is not None:
            return TOOL_CALL[min(self.call_position, len(TOOL_CALL) - 1)]
        return (CALL,) if self.has_tools and self.has_said_enough() else DRAWN

    def score(self, token: int) -> float:
        """The log-probability of a token here."""
        return (
            -0.25
            - zlib.crc32(f"{self.hash} {token}".encode(), zlib.crc32(self.weights.encode())) * 2654435761 % 4093 / 1024
        )

    def take(self, token: int) -> int:
        """Puts the token in the hash, and says how long it is."""
        raise NotImplementedError

    def has_said_enough(self) -> bool:
        raise NotImplementedError

    def draw(self, candidates: tuple[int, ...], key: int) -> tuple[int, float]:
        """A token and its log-probability. The key stands for the seed and the penalties."""
        raise NotImplementedError


class Repeatable(Context):
    """The next token is a hash of the ids so far and of the seed."""

    tokenize = Tokenizer([*WORDS, *SCRIPTED, *NAMES])

    def take(self, token: int) -> int:
        mixed = (self.hash + token + 1) * 0x9E3779B97F4A7C15 & MASK
        self.hash = mixed ^ mixed >> 29
        return 1

    def has_said_enough(self) -> bool:
        return self.length >= 4

    def draw(self, candidates: tuple[int, ...], key: int) -> tuple[int, float]:
        noise = ((self.hash ^ key) * 0xD6E8FEB86659FD93 & MASK) >> 32
        return candidates[noise % len(candidates)], -(noise % 4093 + 1) / 1024


class Unrepeatable(Context):
    """The text so far allows three tokens, however it is split into ids. Which of them comes is left to chance."""

    # It lacks two of the model's tokens, so the model writes some text otherwise than the tokenizer does.
    tokenize = Tokenizer(
        token for token in range(256, len(VOCABULARY)) if token not in (PUNCTUATION[0], *CALL_OPENING[1])
    )

    def take(self, token: int) -> int:
        self.hash = zlib.crc32(WITH_NAMES[token], self.hash)
        return len(VOCABULARY[token])

    def has_said_enough(self) -> bool:
        return self.length >= 30

    def allowed(self, candidates: tuple[int, ...]) -> set[int]:
        mixed = zlib.crc32(self.weights.encode(), self.hash) * 0x9E3779B97F4A7C15
        return {candidates[(mixed >> shift & 0xFFFF) % len(candidates)] for shift in (16, 32, 48)}

    def draw(self, candidates: tuple[int, ...], key: int) -> tuple[int, float]:
        token = random.choice([*self.allowed(candidates)])
        return token, self.score(token)

    def score(self, token: int) -> float:
        return super().score(token) + random.gauss(0, JITTER)
