"""Tells which ways of asking raise the error on which LangChain's agents shorten a conversation."""

import json
import sys

from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError

model, question = sys.argv[1:]
chat = ChatAnthropic(model=model, max_tokens=80)

overflows = []
for way, ask in {"whole": chat.invoke, "streamed": lambda text: list(chat.stream(text))}.items():
    try:
        ask(question)
    except ContextOverflowError:
        overflows.append(way)

print(json.dumps({"overflows": overflows}))
