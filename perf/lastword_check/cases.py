"""One request for each kind of answer."""

import base64
import struct
import zlib

from .reading import Json

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 10, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "note", "parameters": PERSON, "strict": True}}
LOOSE_TOOL = {"type": "function", "function": {"name": "note", "parameters": PERSON}}
NAMED = {"type": "function", "function": {"name": "note"}}


def chat(content: object, **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 16, "seed": 3} | fields


def picture() -> str:
    """A red square, as a data URL."""

    def part(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head, rows = struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0), (b"\0" + b"\xff\0\0" * 32) * 32
    png = b"\x89PNG\r\n\x1a\n" + part(b"IHDR", head) + part(b"IDAT", zlib.compress(rows)) + part(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()


STORY, NOTE = "Tell me a story about a lighthouse.", "Note that Ann Lee is 30."
CASES = {
    "plain text": chat(STORY),
    "completion": {"prompt": "The keeper of the lighthouse", "max_tokens": 16, "seed": 3},
    "cache key": chat(STORY, prompt_cache_key="a"),
    "not streamed": chat(STORY, max_tokens=20, stream=False),
    "penalties": chat(STORY, frequency_penalty=1, presence_penalty=1, repetition_penalty=1.3),
    # With these stops the choices end at different tokens, so some cuts come after one has ended.
    "n=3": chat(STORY, n=3, stop=[",", " of"]),
    "stop strings": {"prompt": "one two three four five", "max_tokens": 16, "temperature": 0, "stop": ["eight nine"]},
    "split characters": {"prompt": "🐈" * 8, "max_tokens": 12, "temperature": 0},
    # vLLM then sends two tokens in a chunk, as it also does under load.
    "merged chunks": {"prompt": "🐈" * 8, "max_tokens": 14, "temperature": 0, "stream_interval": 2},
    "logprobs": {"prompt": "The keeper of the", "max_tokens": 8, "temperature": 0, "logprobs": 1},
    "chat logprobs": chat(STORY, max_tokens=8, logprobs=True, top_logprobs=1),
    "two prompts": {"prompt": ["The sea", "A stone"], "n": 2, "max_tokens": 5, "seed": 3},
    "schema": chat(
        "Describe a person as JSON.",
        max_tokens=60,
        response_format={"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}},
    ),
    "regex": chat("Give a telephone number.", structured_outputs={"regex": r"\(\d{3}\) \d{3}-\d{4}"}, max_tokens=20),
    "tools on offer": chat(STORY, tools=[LOOSE_TOOL], max_tokens=40),
    "tool call": chat(NOTE, max_tokens=80, tools=[TOOL], tool_choice="required", parallel_tool_calls=False),
    "named tool": chat(NOTE, max_tokens=80, tools=[TOOL], tool_choice=NAMED),
    # A model that reasons does so in every chat above. Here it has room to end its reasoning too.
    "long answer": chat("What is 17 times 23?", max_tokens=1024),
    "image": chat([{"type": "image_url", "image_url": {"url": picture()}}, {"type": "text", "text": "What is this?"}]),
}
NEED_A_SPECIAL_SERVER = ["regex", "long answer", "image"]
