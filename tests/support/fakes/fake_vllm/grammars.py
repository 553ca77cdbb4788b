"""Structural tags: ids that are forced, and a grammar for the rest of the one JSON object that the models write."""

import re

from support.fakes.fake_vllm import model
from support.fakes.fake_vllm.shapes import Json, LateRefusal

ANY = "(?s:.+)"


def read(tag: Json) -> tuple[list[int], str | None]:
    """The forced ids, and a pattern for what follows them unless that is free."""
    parts = tag["format"]["elements"] if tag["format"]["type"] == "sequence" else [tag["format"]]
    forced = [part["token"] for part in parts if part["type"] == "token"]
    rest = parts[len(forced) :]
    return forced, None if rest == [{"type": "any_tokens"}] else f"(?:{''.join(map(as_pattern, rest))})"


def as_pattern(part: Json) -> str:
    match part["type"]:
        case "const_string":
            return re.escape(str(part["value"]))
        case "regex":
            return f"(?:{part['pattern']})"
        case "sequence" | "or":
            return f"(?:{('|' if part['type'] == 'or' else '').join(map(as_pattern, part['elements']))})"
        case "optional" | "repeat":
            return f"(?:{as_pattern(part['content'])}){'?' if part['type'] == 'optional' else '*'}"
    return ANY


def position(ids: list[int], rest: str) -> int:
    """How far the ids have got in the object. The grammar must allow the model to finish it."""
    text = model.spell(ids)
    left, at = text[text.rfind(b"{") :] if b"{" in text else b"", 0
    while left and at < len(model.OBJECT):
        pieces = [model.VOCABULARY[token] for token in model.OBJECT[at]]
        left, at = left[max((len(it) for it in pieces if left.startswith(it)), default=0) :], at + 1
    ending = model.spell(tokens[0] for tokens in model.OBJECT[at:]).decode()
    if left or not re.fullmatch(rest, ending):
        raise LateRefusal(400, "The fake's model cannot follow this grammar")
    return at
