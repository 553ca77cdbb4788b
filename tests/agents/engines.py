"""Engines for these tests: one that answers as a test says, and templates for `sim`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from support import Engine, Json, Server, fronting, metric, wait_until
from support.fakes.scripted_server import Script, Scripted, chat_chunk, scripting
from support.readers import CHAT

USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"
# As Qwen3.5's, it takes a system message only at the start.
SYSTEM_FIRST = (
    "{% for m in messages[1:] if m.role in ['system', 'developer'] %}"
    "{{ raise_exception('System message must be at the beginning.') }}{% endfor %}" + TURNS
)
# `sim` never writes `</think>`, so with this template it reasons until its budget or its limit.
THINKS = TURNS + "<think>{% if enable_thinking is false %}</think>{% endif %}"

# Takes a chat, and returns the status and the body with which the engine refuses it, if it does.
Refuses = Callable[[Json], tuple[int, object] | None]


def said(chat: Json, message: Json, usage: Json = USAGE) -> tuple[int, object]:
    """An answer with this message. A stream has a chunk for each character."""
    finish = "tool_calls" if "tool_calls" in message else "stop"
    if not chat.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": finish}
        return 200, chat_chunk({}) | {"object": "chat.completion", "choices": [choice], "usage": usage}
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{name: letter} for name in ("reasoning", "content") for letter in message.get(name, "")]
    for at, call in enumerate(message.get("tool_calls", [])):
        deltas.append({"tool_calls": [call | {"index": at, "function": {"name": call["function"]["name"]}}]})
        deltas += [
            {"tool_calls": [{"index": at, "function": {"arguments": it}}]} for it in call["function"]["arguments"]
        ]
    ending = [chat_chunk({}, finish), chat_chunk({}) | {"choices": [], "usage": usage}, "[DONE]"]
    return 200, [*map(chat_chunk, deltas), *ending]


def calls(**arguments: str) -> Json:
    """A message that calls each of these functions."""
    made = [{"name": name, "arguments": text} for name, text in arguments.items()]
    return {"tool_calls": [{"id": f"c{at}", "type": "function", "function": it} for at, it in enumerate(made)]}


def refusal(message: str, param: str | None = None) -> tuple[int, object]:
    """As vLLM writes it."""
    return 400, {"error": {"message": message, "type": "BadRequestError", "param": param, "code": 400}}


def chats_only(message: Json | None = None, refuses: Refuses = lambda _: None, usage: Json = USAGE) -> Script:
    """The script of an engine that has no other route."""

    def script(path: str, body: Json) -> tuple[int, object]:
        if path != CHAT:
            return 404, {"detail": "Not Found"}
        return refuses(body) or said(body, message or {"content": "fine"}, usage)

    return script


class Pair:
    """A gateway, and the scripted engine behind it."""

    def __init__(self, gateway: Server, engine: Scripted) -> None:
        self.gateway, self.engine = gateway, engine

    def answers(self, script: Script) -> Server:
        self.engine.script = script
        self.engine.posts.clear()
        return self.gateway

    @property
    def chats(self) -> list[Json]:
        return [body for body in self.engine.posts if "messages" in body]


@contextmanager
def paired() -> Iterator[Pair]:
    with scripting(chats_only()) as engine, fronting([engine.api]) as gateway:
        yield Pair(gateway, engine)


def generating(*engines: Engine) -> Engine:
    """Asks the vLLMs themselves, since a gateway counts a request from when it is sent."""

    def find() -> Engine | None:
        return next((it for it in engines if metric(it.api, "vllm:num_requests_running")), None)

    return wait_until(find, "an engine to take the request")
