"""Cuts answers at many tokens, continues each from its resume string, and compares it with the uncut run.

Give it the URL of `lastword wrap`, or of a gateway in front of an engine. It needs only the standard library.
"""

import argparse
import base64
import http.client
import json
import struct
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from server import PATIENCE, Json, require

Event = tuple[str, Json | None]

PERSON = {
    "type": "object",
    "properties": {"name": {"enum": ["Ann Lee", "Bo"]}, "age": {"enum": [30, 41]}, "ok": {"type": "boolean"}},
    "required": ["name", "age", "ok"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "note", "parameters": PERSON, "strict": True}}


def chat(content: object, **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 16, "seed": 3} | fields


def picture() -> str:
    """A red square, as a data URL."""

    def part(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head, rows = struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0), (b"\0" + b"\xff\0\0" * 32) * 32
    png = b"\x89PNG\r\n\x1a\n" + part(b"IHDR", head) + part(b"IDAT", zlib.compress(rows)) + part(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()


STORY = "Tell me a story about a lighthouse."
CASES = {
    "plain text": chat(STORY),
    "completion": {"prompt": "The keeper of the lighthouse", "max_tokens": 16, "seed": 3},
    "penalties": chat(STORY, frequency_penalty=1, presence_penalty=1, repetition_penalty=1.3),
    # With these stops the choices end at different tokens, so some cuts come after one has ended.
    "n=3": chat(STORY, n=3, stop=[",", " of"]),
    "stop strings": {"prompt": "one two three four five", "max_tokens": 16, "temperature": 0, "stop": ["eight nine"]},
    "split characters": {"prompt": "🐈" * 8, "max_tokens": 12, "temperature": 0},
    # vLLM then sends two tokens in a chunk, as it also does under load.
    "merged chunks": {"prompt": "🐈" * 8, "max_tokens": 14, "temperature": 0, "stream_interval": 2},
    "logprobs": {"prompt": "The keeper of the", "max_tokens": 8, "temperature": 0, "logprobs": 1},
    "two prompts": {"prompt": ["The sea", "A stone"], "n": 2, "max_tokens": 5, "seed": 3},
    "schema": chat(
        "Describe a person as JSON.",
        max_tokens=60,
        response_format={"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}},
    ),
    "tool call": chat(
        "Note that Ann Lee is 30.", max_tokens=80, tools=[TOOL], tool_choice="required", parallel_tool_calls=False
    ),
    # For a server with a reasoning parser. The pattern makes a small model end its reasoning.
    "reasoning": chat(STORY, max_tokens=40, structured_outputs={"regex": "[a-z ]{20}</think>[A-Za-z ]{20}"}),
    "image": chat([{"type": "image_url", "image_url": {"url": picture()}}, {"type": "text", "text": "What is this?"}]),
}
NEED_A_SPECIAL_SERVER = ["reasoning", "image"]


def path_of(body: Json) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def stream(address: str, body: Json) -> list[Event]:
    """Each event's part of the resume string, and its data. An error is the last one's data."""
    body = {"stream": True, "stream_options": {"include_usage": True}} | body
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE * 3)) as connection:
        connection.request("POST", path_of(body), json.dumps(body), {"Lastword-Resume": "1"})
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        return [("", json.loads(text))]
    blocks = [dict(line.split(": ", 1) for line in it.split("\n")) for it in text.split("\n\n") if it[:1].isalpha()]
    require(blocks[-1]["data"] == "[DONE]" or "status" in blocks[-1], f"a stream just stopped: {text[-300:]}")
    return [(it.get("resume", ""), json.loads(it.get("data", "null"))) for it in blocks if it.get("data") != "[DONE]"]


def add(total: Any, part: Any) -> Any:
    """Joins deltas as OpenAI's SDK does, so whatever is sent twice shows twice."""
    if isinstance(total, dict) and isinstance(part, dict):
        return total | {name: add(total.get(name), value) for name, value in part.items()}
    if isinstance(total, str | list) and part is not None:
        return total + part
    return total if part is None else part


def gather(chunks: Iterable[Json]) -> Json:
    """What a client makes of a stream. Tool calls are keyed by their index."""
    answer: Json = {"ids": set(), "choices": {}, "usage": None}
    for chunk in chunks:
        if "error" in chunk:
            return answer | {"error": chunk["error"]}
        answer["ids"].add((chunk["id"], chunk["created"]))
        if usage := chunk.get("usage"):
            answer["usage"] = [usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")]
        for choice in chunk["choices"]:
            delta = dict(choice.get("delta", {}))
            delta["tool_calls"] = {call["index"]: call for call in delta.get("tool_calls") or []}
            parts = {name: value for name, value in delta.items() if value}
            answer["choices"] = add(answer["choices"], {choice["index"]: choice | {"delta": parts}})
    return answer


def same(one: Any, other: Any) -> bool:
    """Log-probabilities from a prefill and from decoding may differ in their last digits."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other) < 1e-3
    return bool(one == other)


def without_call_ids(answer: Json) -> Json:
    """Each run draws its own. Their lengths stay, so that one which was sent twice shows."""
    for choice in answer["choices"].values():
        for call in choice["delta"].get("tool_calls", {}).values():
            call["id"] = len(call["id"]) > 48
    return answer


def chunks_of(events: Iterable[Event]) -> list[Json]:
    return [data for _, data in events if data]


def keeps_json(expected: Json, answer: Json) -> bool:
    """Whether the content and the arguments of tool calls are JSON wherever the uncut run's are."""

    def parses(whole: Json) -> bool:
        try:
            for delta in (choice["delta"] for choice in whole["choices"].values()):
                calls = delta.get("tool_calls", {}).values()
                for text in [call["function"]["arguments"] for call in calls] or [delta.get("content", "")]:
                    json.loads(text)
        except ValueError:
            return False
        return True

    is_cut_by_length = any(choice["finish_reason"] == "length" for choice in answer["choices"].values())
    return is_cut_by_length or parses(answer) or not parses(expected)


def judge(whole: list[Event], cut: int, rest: list[Event]) -> str:
    expected, answer = gather(chunks_of(whole)), gather(chunks_of(whole[:cut] + rest))
    if "error" in answer:
        return "error" if answer["error"].get("code") == "cannot_continue" else f"wrong: {answer['error']}"
    if same(without_call_ids(answer), without_call_ids(expected)):
        return "equal"
    is_finished = all(
        choice["finish_reason"] in ("stop", "length", "tool_calls") for choice in answer["choices"].values()
    )
    is_one = answer["ids"] == expected["ids"] and answer["usage"][0] == expected["usage"][0]
    return "different" if is_finished and is_one and keeps_json(expected, answer) else f"wrong: {answer}"


def places(count: int, most: int) -> list[int]:
    """From 1 to `count`, evenly, with both ends."""
    return sorted({1 + round(at * (count - 1) / max(1, most - 1)) for at in range(most)})


def cut_everywhere(first: str, second: str, body: Json, most: int = 1000) -> Iterator[str]:
    """The verdict for each cut: equal, different, error (a plain one), or wrong with the cause."""
    whole = stream(first, body)
    require("error" not in gather(chunks_of(whole)), f"the uncut run failed: {whole[-1]}")

    def verdict(cut: int) -> str:
        return judge(whole, cut, stream(second, body | {"resume": "".join(piece for piece, _ in whole[:cut])}))

    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(verdict, places(sum(bool(piece) for piece, _ in whole), most))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--url", default="127.0.0.1:8000")
    parser.add_argument("--model", required=True, help="the served name, or a LoRA's")
    parser.add_argument("--cuts", type=int, default=12, help="the most for each case")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    address, is_sound = args.url.removeprefix("http://").rstrip("/").removesuffix("/v1"), True
    for name in args.cases or [name for name in CASES if name not in NEED_A_SPECIAL_SERVER]:
        verdicts = Counter(cut_everywhere(address, address, CASES[name] | {"model": args.model}, args.cuts))
        print(f"{name}: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())}", flush=True)
        is_sound &= not any(verdict.startswith("wrong") for verdict in verdicts)
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
