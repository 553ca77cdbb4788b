"""Cuts answers at many tokens, continues each from its resume string, and judges the result.

It is the library of `lastword-check`, and of the tests. It needs only the standard library.
"""

from .cases import CASES, NEED_A_SPECIAL_SERVER, PERSON, TOOL, chat
from .cutting import UncutRunFailed, cut_everywhere
from .judging import fault_in, same, without_call_ids
from .reading import Event, Json, chunks_of, gather, path_of, stream

__all__ = [
    "CASES",
    "NEED_A_SPECIAL_SERVER",
    "PERSON",
    "TOOL",
    "Event",
    "Json",
    "UncutRunFailed",
    "chat",
    "chunks_of",
    "cut_everywhere",
    "fault_in",
    "gather",
    "path_of",
    "same",
    "stream",
    "without_call_ids",
]
