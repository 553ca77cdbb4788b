"""The Responses and Messages APIs through the gateway on real vLLM, beside vLLM's own routes.

The model is scripted, so an answer takes a moment. All the rest is vLLM's own: its checks, templates and parsers.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from agents.clients import SAMPLES, log_line, named_request
from agents.varied_requests import COUNT, MESSAGES, RESPONSES, VARIATIONS, mixtures, request_with
from engines import scripted_formats
from support import Engine, Json, Reply, Server, fronting, running
from support.engines import CHAT, SMOL, wait_for_trials
from support.fakes.scripted_vllm.scripts import PROSE, THOUGHT

pytestmark = pytest.mark.real_engines

# For a longer search, set these two.
SEED, MIXTURES = int(os.environ.get("AGENT_SEED", 1)), int(os.environ.get("AGENT_MIXTURES", 40))
# The scripted model follows the first word in brackets, from the first turn that is called the assistant's.
TEMPLATE = """\
[prose]{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}\
{% for message in messages %}<|im_start|>{{ message.role | upper }}\n\
{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}{{ message.content or '' }}\
{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
# As Qwen3.5's does.
SYSTEM_FIRST = """\
{% for message in messages %}{% if message.role == 'developer' or (message.role == 'system' and not loop.first) %}\
{{ raise_exception('A system message must be first.') }}{% endif %}{% endfor %}"""
# What the gateway leaves to vLLM's own route. Such an answer cannot move, so this list should only shrink.
IN_BOTH = {"n=2", "echo=True", "logprobs=True", "max_completion_tokens=3", "stream as a number", "stream as a string"}
IN_RESPONSES = IN_BOTH | {
    *("names that meet", "an output with no id", "top_logprobs=50", "conversation=conv_a"),
    *("choosing allowed tools", "choosing required tools", "choosing no allowed tools", "choosing a hosted tool"),
    *("enable_response_messages=True", "previous_input_messages=[{'role': 'user', 'content': 'Go on.'}]"),
    "context_management=[{'type': 'compaction'}]",
}
IN_MESSAGES = IN_BOTH | {
    *("an image with no source", "an image in system", "a call with no name", "tool_choice={'type': 'any'}"),
    *("output_config={'format': {'type': 'json_schema'}}", "container=a"),
    "mcp_servers=[{'type': 'url', 'name': 'docs'}]",
}
UNTRANSLATED = {RESPONSES: IN_RESPONSES, MESSAGES: IN_MESSAGES, COUNT: IN_MESSAGES}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    """It takes too long to start to have one for each template, so a request may bring its own."""
    command, env = scripted_formats.server("qwen3", tmp_path_factory.mktemp("model"))
    flags = [f"--chat-template={TEMPLATE}", "--trust-request-chat-template", "--enable-prompt-tokens-details"]
    with running([*command, *flags], env=env) as engine:
        yield engine


@pytest.fixture(scope="module")
def gateway(vllm: Engine) -> Iterator[Server]:
    with fronting([vllm.api]) as server:
        wait_for_trials(server)
        yield server


def events_in(reply: Reply) -> list[Json]:
    """A reply that is not streamed counts as one event."""
    if reply.headers.get_content_type() != "text/event-stream":
        return [reply.json()]
    lines = (line.removeprefix("data: ") for line in reply.text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def is_served(reply: Reply) -> bool:
    events = events_in(reply) if reply.status == 200 else []
    return bool(events) and not any(it.get("error") or it.get("type") in ("error", "response.failed") for it in events)


def ask(gateway: Server, path: str, body: Json) -> tuple[Reply, str | None]:
    """Also returns the field for which it went untranslated, if it did."""
    reply = gateway.request("POST", path, body, headers := named_request())
    return reply, log_line(gateway, headers).get("untranslated")


def said_in(reply: Reply) -> tuple[str, str]:
    """The reasoning and the text of either API's answer."""
    *events, last = events_in(reply)
    if last.get("type") == "message_stop":
        parts = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    else:
        parts = last.get("content") or [
            part for item in last.get("response", last)["output"] for part in item["content"]
        ]
    reasoning = "".join(it["text"] if it["type"] == "reasoning_text" else it.get("thinking", "") for it in parts)
    return reasoning, "".join(it.get("text", "") for it in parts if it["type"] != "reasoning_text")


@pytest.mark.parametrize("template", [None, SYSTEM_FIRST + TEMPLATE], ids=["any order", "system first"])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda it: it.stem)
def test_an_agents_request_is_translated_and_answered(gateway: Server, sample: Path, template: str | None) -> None:
    given = json.loads(sample.read_text())
    reply, untranslated = ask(gateway, given["path"], given["body"] | SMOL | {"chat_template": template})
    assert (is_served(reply), untranslated) == (True, None), reply.text
    if "max_tokens" not in given["body"] or given["body"]["max_tokens"] > 100:
        reasoning, text = said_in(reply)
        assert scripted_formats.is_written_by(THOUGHT, reasoning), reply.text
        assert scripted_formats.is_written_by(PROSE, text), reply.text


def test_a_requests_own_template_is_the_one_that_is_used(gateway: Server) -> None:
    messages = [{"role": role, "content": "Hi"} for role in ("user", "system")]
    chat = gateway.request("POST", CHAT, SMOL | {"messages": messages, "chat_template": SYSTEM_FIRST + TEMPLATE})
    assert (chat.status, "must be first" in chat.text) == (400, True), chat.text
    for path, fields in {RESPONSES: {"input": messages}, MESSAGES: {"messages": messages, "max_tokens": 1}}.items():
        body = SMOL | fields | {"chat_template": "{{ raise_exception('It was used.') }}"}
        reply, untranslated = ask(gateway, path, body)
        # vLLM's own routes have no such field.
        assert untranslated if is_served(reply) else "It was used." in reply.text, reply.text


@pytest.mark.parametrize("path", VARIATIONS)
def test_the_gateway_serves_whatever_vllms_own_route_does(vllm: Engine, gateway: Server, path: str) -> None:
    """`pytest -rP` shows what vLLM refused, and what went untranslated."""
    refused, untranslated, taken = {}, {}, []

    def compare(*names: str) -> None:
        body = request_with(path, SMOL["model"], names)
        if not is_served(own := vllm.request("POST", path, body)):
            print(f"vLLM refuses {names}: {own.text[-200:]!r}")
            return
        taken.append(names)
        reply, field = ask(gateway, path, body)
        if not is_served(reply):
            refused[names] = reply.text[-300:]
        elif field:
            untranslated[names] = field
            print(f"Untranslated for {field}: {names}")

    for name in VARIATIONS[path]:
        compare(name)
    # One that fails alone would hide the others in its mixture.
    plain = [names[0] for names in taken if names not in refused and names not in untranslated]
    for names in mixtures(plain, MIXTURES, SEED):
        compare(*names)
    sent = len(VARIATIONS[path]) + MIXTURES
    print(f"Of {sent}, vLLM served {len(taken)}. Of those, {len(untranslated)} went untranslated.")
    assert not refused, "\n".join(f"{names}: {text}" for names, text in refused.items())
    assert len(taken) > 0.8 * sent
    assert {names[0] for names in untranslated if len(names) == 1} <= UNTRANSLATED[path]
