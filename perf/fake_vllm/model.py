"""The vocabulary, and a model whose next token is a hash of all the ids before it."""

import hashlib
import re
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
REASONING_LENGTH = 4

# The tokens allowed at each position of the output.
Grammar = list[tuple[int, ...]]
DIGITS = add(*"123456789")
OBJECT: Grammar = [add('{"'), add("name"), add('": "'), WORDS, WORDS, add('", "'), add("age"), add('": ')]
OBJECT += [DIGITS, DIGITS, add("}")]
JSON_ANSWER: Grammar = [*OBJECT, (EOS,)]
CALL_OPENING: Grammar = [(CALL,), add('{"name": "'), (CALL_NAME,), add('", "arguments": ')]
TOOL_CALL: Grammar = [*CALL_OPENING, *OBJECT, add("}\n"), (END_CALL,), (EOS,)]

WORD_IDS = {VOCABULARY[token]: token for token in WORDS}
LONGEST_FIRST = sorted(WORD_IDS, key=len, reverse=True)
PIECE = re.compile(b"|".join([*LONGEST_FIRST, b"."]), re.DOTALL)
MASK = 2**64 - 1


def tokenize(text: str) -> list[int]:
    return [WORD_IDS.get(piece, piece[0]) for piece in PIECE.findall(text.encode(errors="replace"))]


def spell(ids: Iterable[int]) -> bytes:
    return b"".join([VOCABULARY[token] for token in ids])


def are_tokens(ids: object) -> bool:
    return isinstance(ids, list) and all(type(token) is int and 0 <= token < len(VOCABULARY) for token in ids)


def digest(*parts: object) -> int:
    """Unlike `hash`, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class Context:
    """All that the model keeps of the ids so far. It cannot tell prompt from output, so ids continue exactly."""

    def __init__(self, prompt: list[int], reasons: bool) -> None:
        self.reasons = reasons
        self.hash = 0
        self.last = -1
        self.reasoning_tokens: int | None = None
        """How many tokens the open reasoning block has, if one is open."""
        for token in prompt:
            self.append(token)

    def append(self, token: int) -> None:
        mixed = (self.hash + token + 1) * 0x9E3779B97F4A7C15 & MASK
        self.hash, self.last = mixed ^ mixed >> 29, token
        if token == THINK:
            self.reasoning_tokens = 0
        elif self.reasoning_tokens is not None:
            self.reasoning_tokens = None if token == END_THINK else self.reasoning_tokens + 1

    def is_reasoning(self) -> bool:
        """Whether the next token belongs to a reasoning block, markers included."""
        return self.reasoning_tokens is not None or (self.reasons and self.last == ASSISTANT)

    def candidates(self) -> tuple[int, ...]:
        if self.last in NEXT_PART:
            return (NEXT_PART[self.last],)
        if self.reasoning_tokens is not None:
            return (END_THINK,) if self.reasoning_tokens >= REASONING_LENGTH else WORDS
        return (THINK,) if self.is_reasoning() else DRAWN

    def noise(self, key: int) -> int:
        return ((self.hash ^ key) * 0xD6E8FEB86659FD93 & MASK) >> 32
