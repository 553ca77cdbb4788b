"""Reads an answer of any API as its client would, and judges it by the chat or the completion that it stands for."""

import json

from lastword_check import gather
from soak.differential_traffic import MESSAGES, RESPONSES
from support import Json
from support.fakes import odd_streams
from support.fakes.fake_vllm import oracle
from support.readers import prompt_tokens

FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


class Unfinished(Exception):
    """The answer has an error in it, or lacks its end."""


def fault_of(body: Json, route: str, status: int, reply: bytes) -> str | None:
    """What is wrong with a reply on this route."""
    if status != 200:
        return f"status {status}: {reply[:200].decode(errors='replace')}"
    marks = odd_streams.marks_in(body) if "messages" in body else []
    try:
        answer = gather(chunks_of(reply, route, body["stream"], needs_done=odd_streams.NO_DONE not in marks))
        if "error" in answer:
            raise Unfinished(answer["error"])
        if shape := next((mark for mark in marks if mark in odd_streams.CALL_SHAPES), None):
            return fault_of_two_calls(answer, shape)
        return oracle.fault_of(body | {"n": 1} if odd_streams.IGNORES_N in marks else body, answer)
    except Unfinished as error:
        return f"it is unfinished: {error}"
    except (ValueError, LookupError, TypeError) as error:
        return f"it cannot be read: {error!r}"


def fault_of_two_calls(answer: Json, shape: str) -> str | None:
    (choice,) = answer["choices"].values()
    calls = [call["function"] for call in choice["delta"].get("tool_calls", {}).values()]
    names, text = tuple(call["name"] for call in calls), choice["delta"].get("content", "")
    if names != odd_streams.TOOL_NAMES or not all(odd_streams.is_intact(it["name"], it["arguments"]) for it in calls):
        return f"its calls are wrong: {calls}"
    if text != (odd_streams.TEXT_INSIDE if None in odd_streams.CALL_SHAPES[shape] else ""):
        return f"its text is wrong: {text}"
    return None if choice["finish_reason"] == "tool_calls" else f"its calls end with {choice['finish_reason']}"


def chunks_of(reply: bytes, route: str, is_streamed: bool, needs_done: bool) -> list[Json]:
    data = [line[6:] for line in reply.split(b"\n") if line.startswith(b"data: ")] if is_streamed else [reply]
    has_done = data[-1:] == [b"[DONE]"]
    events: list[Json] = json.loads(b"[%b]" % b",".join(data[:-1] if has_done else data))
    if route == MESSAGES:
        return [chat_of_message(joined_message(events) if is_streamed else events[0])]
    if route == RESPONSES:
        return [chat_of_response(joined_response(events) if is_streamed else events[0])]
    if is_streamed and needs_done and not has_done:
        raise Unfinished(events[-1:])
    return numbered_calls(events) if is_streamed and b'"tool_calls"' in reply else events


def numbered_calls(chunks: list[Json]) -> list[Json]:
    """Gives each call an index of its own. A name begins a call, and other parts go to the last call of their index."""
    latest, count = dict[tuple[int, int | None], int](), 0
    for choice in (choice for chunk in chunks for choice in chunk.get("choices", [])):
        for call in choice["delta"].get("tool_calls") or []:
            key = choice["index"], call.get("index")
            if call["function"].get("name"):
                latest[key], count = count, count + 1
            call["index"] = latest[key]
    return chunks


def joined_message(events: list[Json]) -> Json:
    if events[-1]["type"] != "message_stop":
        raise Unfinished(events[-1])
    message: Json = next(event["message"] for event in events if event["type"] == "message_start")
    open_blocks: dict[int, Json] = {}
    for event in events:
        match event["type"]:
            case "content_block_start":
                open_blocks[event["index"]] = event["content_block"]
                message["content"].append(event["content_block"])
            case "content_block_delta":
                block, field = open_blocks[event["index"]], "text" if "text" in event["delta"] else "partial_json"
                block[field] = block.get(field, "") + event["delta"][field]
            case "content_block_stop":
                del open_blocks[event["index"]]
            case "message_delta":
                message |= event["delta"] | {"usage": message["usage"] | event["usage"]}
    return message


def joined_response(events: list[Json]) -> Json:
    if events[-1]["type"] not in ("response.completed", "response.incomplete"):
        raise Unfinished(events[-1].get("response", events[-1]).get("error"))
    response: Json = events[-1]["response"]
    for index, item in enumerate(response["output"]):
        deltas = "".join(event["delta"] for event in events if "delta" in event and event["output_index"] == index)
        if deltas != (item["arguments"] if item["type"] == "function_call" else text_of(item)):
            raise ValueError(f"the deltas {deltas} do not make {item}")
    return response


def chat_of_message(message: Json) -> Json:
    blocks = message["content"]
    calls = [(it["name"], it.get("partial_json") or arguments_of(it)) for it in blocks if it["type"] == "tool_use"]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    return chat_of(text, calls, FINISH_REASONS[message["stop_reason"]], message["usage"])


def chat_of_response(response: Json) -> Json:
    items = response["output"]
    calls = [(item["name"], item["arguments"]) for item in items if item["type"] == "function_call"]
    text = "".join(text_of(item) for item in items if item["type"] == "message")
    reason = {"incomplete": "length", "completed": "tool_calls" if calls else "stop"}[response["status"]]
    return chat_of(text, calls, reason, response["usage"])


def arguments_of(block: Json) -> str:
    """Python's spacing is the fake model's too."""
    return json.dumps(block["input"], ensure_ascii=False)


def text_of(item: Json) -> str:
    return "".join(part["text"] for part in item["content"])


def chat_of(text: str, calls: list[tuple[str, str]], finish_reason: str, usage: Json) -> Json:
    functions = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    message = {"role": "assistant", "content": text, "tool_calls": functions}
    given, made = prompt_tokens(usage), usage["output_tokens"]
    return {
        "id": "",
        "created": 0,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made},
    }
