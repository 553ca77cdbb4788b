"""What the scripted engine is to answer."""

import re
from dataclasses import dataclass, field

from support import Json

WORD, STOP = "~", " q"
"""In a script's texts, `WORD` stands for a random word. The engine that writes `STOP` then waits to be killed."""
WORDS = WORD * 12
STOPPING = WORD * 8 + STOP + WORD * 8
AT_A_RESULT = r"(?:(?!<\|turn\|>).)*<\|assistant\|>\Z"
"""Ends a pattern that must match in the prompt's last message."""


@dataclass(frozen=True)
class Turn:
    after: str
    """A pattern. Of the turns whose patterns are in the prompt, the engine takes the last."""
    reasoning: str = WORDS
    text: str = ""
    tool: str = ""
    arguments: Json = field(default_factory=dict)
    needs_tools: bool = True
    """It answers only a prompt that has tools. A client asks for its conversation's title with none."""
    is_too_long: bool = False
    """The engine refuses the prompt, as vLLM does when the context is full."""

    def follows(self, prompt: str) -> bool:
        return re.search(self.after, prompt, re.DOTALL) is not None
