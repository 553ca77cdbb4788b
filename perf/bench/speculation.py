"""Times the same chats on a server with speculation and on one without."""

import time

from support import Json, Server, require

# The default on a CPU.
ON = "--speculative-tokens=11"
PROSE = (
    "The lighthouse stood at the end of a long spit of shingle, two miles from the nearest village. Its keeper rose "
    "before dawn each day, climbed the hundred and twelve steps to the lamp room, and wrote the weather in a book with "
    "a green cover. In winter the road was often under water, and then the baker's boy came by boat with bread, oil "
    "and the week's letters. Few ships passed that way any more, since the new harbour had opened further down the "
    "coast, but the keeper polished the lens as carefully as ever. When the company finally sent an engineer to fit an "
    "automatic lamp, he made the man tea, showed him where the roof leaked, and asked only whether he might keep the "
    "book."
)
CODE = '''def summarise(orders):
    """Return the total and the largest order for each customer."""
    result = {}
    for order in orders:
        name = order["customer"].strip().lower()
        amount = order["quantity"] * order["unit_price"]
        if order.get("refunded"):
            continue
        entry = result.setdefault(name, {"total": 0, "largest": 0})
        entry["total"] += amount
        entry["largest"] = max(entry["largest"], amount)
    return result
'''
TOPICS = ["Write a story about a fox who learns to sail.", "Explain why the sky is blue.", "Give advice on gardening."]


def chat(text: str, temperature: float = 0) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 160, "temperature": temperature, "seed": 1}


TASKS = {
    "quoting": [chat(f"Repeat this text exactly, word for word:\n\n{PROSE}")],
    "editing": [chat(f"Add type hints to this function:\n\n```python\n{CODE}```")],
    "free writing": [chat(topic, temperature) for topic in TOPICS for temperature in (0, 0.8)],
}


def compare(off: Server, on: Server, task: str) -> dict[str, float]:
    """Times are of whole requests, prefill included. The servers take turns, and turns at going first."""
    seconds, tokens = {off: 0.0, on: 0.0}, 0
    for at, body in enumerate(TASKS[task]):
        replies = []
        for server in (off, on) if at % 2 else (on, off):
            began = time.perf_counter()
            replies.append(server.ask("POST", "/v1/chat/completions", body))
            seconds[server] += time.perf_counter() - began
        require(replies[0]["choices"] == replies[1]["choices"], "speculation changed an answer")
        tokens += replies[0]["usage"]["completion_tokens"]
    return {
        "tokens/s without speculation": tokens / seconds[off],
        "tokens/s with speculation": tokens / seconds[on],
        "times as fast with speculation": seconds[off] / seconds[on],
    }
