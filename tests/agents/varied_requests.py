"""Requests to the Responses and Messages APIs, varied in each way for which vLLM's own routes have code.

A variation is a few fields. Its lists are added to the request's, so that variations can be combined.
"""

import random
from collections.abc import Iterator

from support import Json

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91JpzAAAAEElEQVR4nGNQaDgARAwQCgAkDgWBfAdHdAAAAABJRU5ErkJggg=="
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def each(field: str, *values: object) -> dict[str, Json]:
    return {f"{field}={value}": {field: value} for value in values}


def say(role: str, *parts: Json, **more: object) -> Json:
    return {"role": role, "content": list(parts) or "Go on."} | more


def text(words: str | None = "Go on.", kind: str = "text", **more: object) -> Json:
    return {"type": kind, "text": words} | more


ASK, ANSWER = say("user"), say("assistant")

IN_BOTH = {
    **each("stream", True, False, None),
    **each("temperature", 0, 1.5, None, "0.5"),
    # With any that leaves tokens out, the build of vLLM for these tests crashes.
    **each("top_p", 1, None),
    **each("top_k", -1, 0),
    **each("min_tokens", 0, 2),
    **each("cache_salt", "salt", None),
    **each("watermarking", False),
    **each("mm_payload", "none"),
    **each("return_mm_kwargs", False),
    **each("vllm_xargs", {"a": [1, "b"]}),
    **each("kv_transfer_params", {}),
    **each("ec_transfer_params", {}),
    **each("chat_template_kwargs", {}, {"enable_thinking": False}, {"other": 1}),
    **each("metadata", {"user_id": "a"}, None),
    # Neither API has these, so vLLM passes over them.
    **each("unknown", {"a": 1}),
    **each("n", 1, 2),
    **each("echo", True),
    **each("logprobs", True),
    **each("max_completion_tokens", 3),
    **each("stream_options", {"include_usage": True}),
    **each("response_format", {"type": "text"}),
    "stream as a number": {"stream": 1},
    "stream as a string": {"stream": "true"},
}

FUNCTION = {"type": "function", "name": "read", "parameters": SCHEMA}
CUSTOM = {"type": "custom", "name": "patch"}
NAMESPACE = {"type": "namespace", "name": "files", "description": "Files.", "tools": [FUNCTION, CUSTOM]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}
CALL = {"type": "function_call", "call_id": "c", "name": "read", "arguments": '{"path": "a"}'}
CUSTOM_CALL = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "a\nb"}
CUSTOM_OUTPUT = {"type": "custom_tool_call_output", "call_id": "c", "output": "Done."}
SEARCH_CALL = {"type": "tool_search_call", "arguments": {"path": "a"}}
INPUT_TEXT, OUTPUT_TEXT = text(kind="input_text"), text(kind="output_text")
INPUT_IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}


def output(value: object = "Done.", **more: object) -> Json:
    return {"type": "function_call_output", "call_id": "c", "output": value} | more


def found(*tools: Json, **more: object) -> Json:
    return {"type": "tool_search_output", "tools": list(tools)} | more


def reasoning(**more: object) -> Json:
    return {"type": "reasoning"} | more


def allowed(mode: str, *tools: Json) -> Json:
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


ITEMS = {
    "parts": [say("user", INPUT_TEXT, INPUT_TEXT, type="message", status="completed")],
    "no parts": [{"role": "user", "content": []}],
    "empty text": [{"role": "user", "content": ""}],
    "chat's parts": [say("user", text())],
    "an image": [say("user", INPUT_IMAGE)],
    "a file": [say("user", {"type": "input_file", "file_id": "f"})],
    "a later system message": [ANSWER, say("system"), ASK],
    "a later developer message": [ANSWER, say("developer", INPUT_TEXT), ASK],
    "a last developer message": [say("developer")],
    "an answer in parts": [say("assistant", OUTPUT_TEXT, OUTPUT_TEXT), ASK],
    "an answer as input": [say("assistant", INPUT_TEXT), ASK],
    "an answer with no parts": [{"role": "assistant", "content": []}, ASK],
    "an answer with a phase": [say("assistant", OUTPUT_TEXT, phase="commentary", id=""), ANSWER, ASK],
    "a refusal": [say("assistant", {"type": "refusal", "refusal": "No."}), ASK],
    "a last answer": [ANSWER],
    "an unfinished answer": [say("assistant", OUTPUT_TEXT, type="message", status="incomplete")],
    "reasoning": [reasoning(content=[text(kind="reasoning_text")]), ANSWER, ASK],
    "a summary": [reasoning(id="r", summary=[text(kind="summary_text")]), CALL, output()],
    "empty reasoning": [reasoning(summary=None, encrypted_content=None), ASK],
    "another's reasoning": [reasoning(summary=[], encrypted_content="abc"), ANSWER, ASK],
    "unfinished reasoning": [reasoning(content=[text(kind="reasoning_text")], status="in_progress")],
    "a call": [CALL, output()],
    "two calls": [ANSWER, CALL, CALL | {"call_id": "d"}, output(call_id="d"), output()],
    "a call with no output": [CALL, ASK],
    "a last call": [CALL],
    "an output with no call": [output()],
    "an output with no id": [CALL, {"type": "function_call_output", "output": "Done."}],
    "an output in parts": [CALL, output([INPUT_TEXT, INPUT_TEXT])],
    "an empty output": [CALL, output(""), CALL, output([])],
    "an image as output": [CALL, output([INPUT_IMAGE])],
    "a file as output": [CALL, output([{"type": "input_file", "file_id": "f"}])],
    "no arguments": [CALL | {"arguments": ""}, output()],
    "cut arguments": [CALL | {"arguments": '{"path": "a', "status": "incomplete"}, output()],
    "a list as arguments": [CALL | {"arguments": "[1]"}, output()],
    "a call in a namespace": [CALL | {"namespace": "files"}, output()],
    "a call in no namespace": [CALL | {"namespace": "", "id": None, "status": None}, output()],
    "a custom call": [CUSTOM_CALL, CUSTOM_OUTPUT],
    "a custom call in a namespace": [CUSTOM_CALL | {"namespace": "files"}, CUSTOM_OUTPUT | {"output": [INPUT_TEXT]}],
    "a search": [SEARCH_CALL | {"call_id": "s"}, found(FUNCTION, NAMESPACE, call_id="s")],
    "a search with no ids": [SEARCH_CALL | {"arguments": "files"}, found()],
    "a search that finds a hosted tool": [SEARCH_CALL, found({"type": "web_search"}, execution="server")],
    "more tools": [{"type": "additional_tools", "role": "developer", "tools": [FUNCTION, NAMESPACE]}],
    "no more tools": [{"type": "additional_tools", "tools": []}],
    "another agent's message": [
        {"type": "agent_message", "content": [INPUT_TEXT, {"type": "encrypted_content", "encrypted_content": "a"}]}
    ],
    "a hosted call": [{"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search"}}],
}
OFFERS = {
    "a function": [FUNCTION],
    "a strict function": [FUNCTION | {"strict": True, "description": "Reads."}],
    "a deferred function": [FUNCTION | {"defer_loading": True}, SEARCH],
    "a function with no schema": [{"type": "function", "name": "wait"}],
    "a function with nulls": [{"type": "function", "name": "rest", "parameters": None, "strict": None}],
    "a function with an odd name": [FUNCTION | {"name": "a.b c/" + "d" * 70}],
    "a function twice": [FUNCTION, FUNCTION],
    "a custom tool": [CUSTOM | {"format": {"type": "text"}}],
    "a grammar": [CUSTOM | {"format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}],
    "a namespace": [NAMESPACE],
    "an empty namespace": [NAMESPACE | {"tools": []}],
    "names that meet": [NAMESPACE, FUNCTION | {"name": "files__read"}],
    "a hosted search for tools": [{"type": "tool_search"}],
    "hosted tools": [{"type": kind} for kind in ("web_search", "web_search_preview", "image_generation")],
    "tools for a shell": [{"type": kind} for kind in ("local_shell", "shell", "apply_patch")],
    "an interpreter": [{"type": "code_interpreter", "container": {"type": "auto"}}],
    "a search of files": [{"type": "file_search", "vector_store_ids": ["v"]}],
    "an MCP server": [{"type": "mcp", "server_label": "docs"}],
}
CHOICES = {
    "required": ([FUNCTION], "required"),
    "none": ([FUNCTION], "none"),
    "a function": ([FUNCTION], {"type": "function", "name": "read"}),
    "a custom tool": ([CUSTOM], CUSTOM),
    "a short name": ([NAMESPACE], {"type": "function", "name": "read"}),
    "a long name": ([NAMESPACE], {"type": "function", "name": "files__read"}),
    "a dotted name": ([NAMESPACE], {"type": "function", "name": "files.read"}),
    "allowed tools": ([FUNCTION, CUSTOM], allowed("auto", CUSTOM)),
    "required tools": ([FUNCTION, CUSTOM], allowed("required", {"type": "function", "name": "read"})),
    "no allowed tools": ([FUNCTION], allowed("auto")),
    "a hosted tool": ([{"type": "web_search_preview"}], {"type": "web_search_preview"}),
    "required of hosted tools": ([{"type": "web_search"}], "required"),
}
IN_RESPONSES = {
    **IN_BOTH,
    **{name: {"input": items} for name, items in ITEMS.items()},
    **{name: {"tools": tools} for name, tools in OFFERS.items()},
    **{f"choosing {name}": {"tools": tools, "tool_choice": choice} for name, (tools, choice) in CHOICES.items()},
    **each("input", "Go on.", ""),
    **each("model", None, ""),
    **each("instructions", "Be brief.", "", None),
    **each("max_output_tokens", 1, "3", 3.0),
    **each("tool_choice", "auto", "none"),
    **each("parallel_tool_calls", False, None),
    **each("max_tool_calls", 1),
    **each("store", False, None),
    **each("background", False, None),
    **each("truncation", "auto", "disabled", None),
    **each("include", ["reasoning.encrypted_content", "file_search_call.results"], ["message.output_text.logprobs"]),
    **each("top_logprobs", 0, 2, 50),
    **each("reasoning", {}, {"summary": "auto"}, {"generate_summary": "concise"}),
    **each("reasoning", *({"effort": effort} for effort in ("none", "minimal", "high", "xhigh", "max"))),
    **each("include_reasoning", False),
    **each("thinking_token_budget", 0, 2, -1),
    **each("text", {}, {"verbosity": "low"}, {"format": {"type": "text"}}, {"format": {"type": "json_object"}}),
    "a schema": {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA, "strict": True}}},
    "an empty schema": {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}},
    **each("structured_outputs", {"regex": "a+"}, {"choice": ["a", "b"]}),
    **each("stop", "x", ["x", "y"], [], None),
    **each("stop_token_ids", [5], None),
    **each("logit_bias", {"100": 1.5}),
    **each("seed", -1, 2**63 - 1),
    **each("min_p", 0.1),
    **each("presence_penalty", 1),
    **each("frequency_penalty", -1),
    **each("repetition_penalty", 1.1),
    **each("ignore_eos", True),
    **each("skip_special_tokens", False, None),
    **each("spaces_between_special_tokens", False),
    **each("include_stop_str_in_output", True),
    **each("service_tier", "flex"),
    **each("user", "a"),
    **each("safety_identifier", "a"),
    **each("session_id", "a"),
    **each("request_id", "resp_a"),
    **each("priority", 0),
    **each("prompt_cache_key", "a"),
    **each("prompt_cache_retention", "in-memory", "24h"),
    **each("prompt_cache_options", {}),
    **each("media_io_kwargs", {}),
    **each("mm_processor_kwargs", {}),
    **each("enable_response_messages", True),
    **each("previous_input_messages", [], [ASK]),
    **each("conversation", "conv_a"),
    **each("context_management", [{"type": "compaction"}]),
    **each("client_metadata", {"a": "b"}),
}

TOOL = {"name": "read", "input_schema": SCHEMA}
USE = {"type": "tool_use", "id": "t", "name": "read", "input": {"path": "a"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
THINKING = {"type": "thinking", "thinking": "Hmm.", "signature": "abc"}
REFERENCE = {"type": "tool_reference", "name": "read"}
BILLING = "x-anthropic-billing-header: cc_version=1;"


def result(content: object = "Done.", **more: object) -> Json:
    return {"type": "tool_result", "tool_use_id": "t", "content": content} | more


def used(content: object, **more: object) -> list[Json]:
    return [say("assistant", USE), say("user", result(content, **more))]


def change(kind: str, tool: Json) -> Json:
    return say("system", {"type": f"tool_{kind}", "tool": tool})


TURNS = {
    "blocks": [say("user", text(), text(cache_control={"type": "ephemeral"}))],
    "no blocks": [ANSWER, {"role": "user", "content": []}],
    "empty text": [say("user", text(""), text(None))],
    "an image": [say("user", IMAGE)],
    "an image with no source": [say("user", text(), {"type": "image"})],
    "a later system message": [ANSWER, say("system"), ASK],
    "a last system message": [say("system", text(), text())],
    "a later billing line": [{"role": "system", "content": BILLING}],
    "thinking in a system message": [say("system", THINKING)],
    "a last answer": [ANSWER],
    "a last answer that ends in a space": [say("assistant", text("It is "))],
    "a last answer that is empty": [{"role": "assistant", "content": ""}],
    "an answer with no blocks": [{"role": "assistant", "content": []}, ASK],
    "thinking": [say("assistant", THINKING, THINKING, text()), ASK],
    "a last thought": [say("assistant", THINKING)],
    "redacted thinking": [say("assistant", {"type": "redacted_thinking", "data": "abc"}), ASK],
    "the user's thinking": [say("user", THINKING, text())],
    "a call": used("Done."),
    "two calls": [say("assistant", text(), USE, USE | {"id": "u"}), say("user", result(), result(tool_use_id="u"))],
    "a bare call": [say("assistant", {"type": "tool_use", "name": "read"}), say("user", {"type": "tool_result"})],
    "a call with no name": [say("assistant", USE | {"name": None}), say("user", result())],
    "a last call": [say("assistant", USE)],
    "the user's call": [say("user", text(), USE)],
    "a result with no call": [say("user", result())],
    "the assistant's result": [say("assistant", result()), ASK],
    "text before a result": [say("assistant", USE), say("user", text(), result())],
    "a failure": used(None, is_error=True),
    "a result in blocks": used([text(), text()]),
    "an empty result": used([]),
    "an image as a result": used([IMAGE]),
    "an empty address as a result": used([{"type": "image", "source": {"type": "url"}}]),
    "a PDF as a result": used([PDF]),
    "unknown blocks as a result": used([{"type": "other"}, {"a": 1}, {"type": "text"}]),
    "a bare search as a result": used([{"type": "search_result", "title": "a"}]),
    "a bare document as a result": used([{"type": "document", "source": {"type": "text"}}]),
    "references as a result": used([REFERENCE, {"type": "tool_reference", "tool_name": "read"}, text()]),
    "a reference": [say("user", text(), {"type": "tool_reference", "tool_name": "read"})],
    "a tool by value": [change("addition", {"type": "tool_definition", "definition": TOOL})],
}
IN_MESSAGES = {
    **IN_BOTH,
    **{name: {"messages": turns} for name, turns in TURNS.items()},
    "a tool by name": {"tools": [TOOL | {"defer_loading": True}], "messages": [change("addition", REFERENCE)]},
    "a tool removed": {"tools": [TOOL], "messages": [change("removal", REFERENCE)]},
    "a tool": {"tools": [TOOL | {"type": "custom", "description": "Reads.", "cache_control": {"type": "ephemeral"}}]},
    "a strict tool": {"tools": [TOOL | {"strict": True}]},
    "a tool with an empty schema": {"tools": [{"name": "wait", "input_schema": {}, "type": None}]},
    "a tool with an odd name": {"tools": [TOOL | {"name": "a.b c/" + "d" * 70}]},
    "a hosted tool": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    **each("tools", [], None),
    **{f"choosing {kind}": {"tools": [TOOL], "tool_choice": {"type": kind}} for kind in ("auto", "any", "none")},
    "choosing a tool": {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "read"}},
    **each("tool_choice", {"type": "auto", "disable_parallel_tool_use": True}, {"type": "any"}, None),
    **each("system", "Be brief.", "", [], None, BILLING, [text(BILLING), text()], [text(None)], [THINKING]),
    "an image in system": {"system": [text(), IMAGE]},
    **each("max_tokens", 1, "3", 3.0),
    **each("stop_sequences", ["x"], [], None),
    **each("thinking", *({"type": kind} for kind in ("disabled", "between_tools")), None),
    **each("thinking", {"type": "adaptive", "display": "omitted"}),
    "a budget": {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 1025},
    **each("output_config", {}, *({"effort": effort} for effort in ("low", "high", "xhigh", "max"))),
    **each("output_config", {"format": {}}, {"format": {"type": "json_schema"}}, {"format": {"schema": {}}}),
    "a schema": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    **each("context_management", {"edits": []}),
    **each("service_tier", "auto"),
    **each("container", "a"),
    **each("mcp_servers", [], [{"type": "url", "name": "docs"}]),
    **each("seed", 1),
}
VARIATIONS = {RESPONSES: IN_RESPONSES, MESSAGES: IN_MESSAGES, COUNT: IN_MESSAGES}
PLAIN: dict[str, Json] = {
    RESPONSES: {"input": [ASK], "max_output_tokens": 3},
    MESSAGES: {"messages": [ASK], "max_tokens": 3},
    COUNT: {"messages": [ASK]},
}


def request_with(path: str, model: str, names: tuple[str, ...]) -> Json:
    body = PLAIN[path] | {"model": model}
    for field, value in (pair for name in names for pair in VARIATIONS[path][name].items()):
        is_added = isinstance(value, list) and isinstance(body.get(field), list)
        body[field] = body[field] + value if is_added else value
    return body


def mixtures(names: list[str], count: int, seed: int) -> Iterator[tuple[str, ...]]:
    """Half of them are streamed."""
    draws = random.Random(seed)
    for at in range(count):
        yield (*draws.sample(names, draws.randint(2, 6)), *(["stream=True"] if at % 2 else []))
