"""Each family's tool calls and reasoning, and their moves, on checkpoints with random weights and the family's markers.

Grammars put the words in the model's mouth. The templates are ours, with each family's form.
"""

import json
import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer

from lastword_check import gather
from support import Json, Server, serving
from support.cuts import assert_resumes_at_every_token
from support.fakes import checkpoints
from support.readers import RESPONSES, assert_whole, events_of, message_of, outline
from support.schemas import check_input_items

CHAT = "/v1/chat/completions"
TURNS = "{{ bos_token }}{{ tools | tojson }}{% for it in messages %}{{ it.role }}: {{ it.content.strip() }}"
JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'


def calls(written: str) -> str:
    """Each id follows its call, for a test to find."""
    each = "{% for call in it.tool_calls or [] %}{% set f = call.function %}"
    return each + written + "({{ call.id }}){% endfor %}{% endfor %}"


FAMILIES = {
    "qwen3": (
        calls(f"<tool_call>{JSON_CALL}</tool_call>")
        + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        [AddedToken(it, special=False) for it in ("<think>", "</think>", "<tool_call>", "</tool_call>")],
    ),
    "llama": (calls(JSON_CALL), []),
    "mistral": (calls(f"[TOOL_CALLS][{JSON_CALL}]"), [AddedToken("[TOOL_CALLS]", special=True)]),
    "mistral-args": (
        calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        [AddedToken(it, special=True) for it in ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")],
    ),
    "llama-functionary": (
        calls("<function={{ f.name }}>{{ f.arguments | tojson }}</function>"),
        [AddedToken("<function=", special=False)],
    ),
    "qwen3-coder": (
        calls(
            "<tool_call><function={{ f.name }}>{% for name, value in f.arguments.items() %}"
            "<parameter={{ name }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
        ),
        [AddedToken(it, special=False) for it in ("<tool_call>", "</tool_call>")],
    ),
}
PARAMETERS = {"properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"], "additionalProperties": False}
PARAMETERS |= {"type": "object", "$defs": {"city": {"const": "Zürich"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": PARAMETERS}}]
ASK: Json = {"messages": [{"role": "user", "content": "Well?"}], "max_tokens": 120, "seed": 1}


def start(family: str, folder: Path) -> Iterator[Server]:
    template, markers = FAMILIES[family]
    checkpoints.generate(folder, family.split("-")[0], head_dim=16)
    checkpoints.edit_config(folder, max_position_embeddings=2048)
    # The last words of the vocabulary give up their ids to the markers.
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] = dict(list(spec["model"]["vocab"].items())[:-4])
    spec["model"]["merges"] = spec["model"]["merges"][:-4]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TURNS + template)
    settings = {"bos_token": {"__type": "AddedToken", "content": checkpoints.BEGIN}, "eos_token": checkpoints.END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with serving(model=folder, devices="cpu", trial="lenient", threads=1, served_model_name=family) as server:
        assert not [record for record in server.logs() if record["level"] == "WARN"]
        yield server


@pytest.fixture(scope="module", params=FAMILIES)
def server(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    yield from start(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    yield from start("qwen3", tmp_path_factory.mktemp("model"))


def bias(server: Server, **weights: int) -> Json:
    return {
        server.request("POST", "/tokenize", {"prompt": text}).json()["tokens"][0]: it for text, it in weights.items()
    }


@pytest.mark.parametrize("stream", [False, True])
def test_a_required_call_comes_whole_wherever_the_answer_is_cut(server: Server, stream: bool) -> None:
    body = ASK | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    chunks = assert_resumes_at_every_token(server, server, CHAT, body | {"stream": stream})
    (choice,) = chunks[-1]["choices"]
    message = gather(chunks)["choices"][0]["delta"] if stream else choice["message"]
    if stream:
        assert len(chunks) > 5, "the arguments come as they are generated"
        message["tool_calls"] = list(message["tool_calls"].values())
    (call,) = message["tool_calls"]
    assert (choice["finish_reason"], message.get("content"), call["function"]["name"]) == ("tool_calls", None, "look")
    assert json.loads(call["function"]["arguments"]) == {"city": "Zürich"}

    again = {"messages": [*ASK["messages"], message | {"role": "assistant"}], "tools": TOOLS}
    tokens = server.request("POST", "/tokenize", again).json()["tokens"]
    prompt = server.request("POST", "/detokenize", {"tokens": tokens}).json()["prompt"]
    assert re.search(rf"assistant: .*Zürich.*\({call['id']}\)", prompt)
    assert (tokens[0], tokens.count(0)) == (0, 1), "there is exactly one BOS"


def test_under_auto_a_strict_tool_is_called_rightly_once_the_model_begins_a_call(server: Server) -> None:
    family = server.client.models.list().data[0].id
    opening = next((str(marker) for marker in FAMILIES[family][1] if "think" not in str(marker)), "{")
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    body = ASK | {"tools": tools, "parallel_tool_calls": False, "logit_bias": bias(server, **{opening: 100})}
    (call,) = server.request("POST", CHAT, body).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Zürich"}


def test_under_auto_only_the_allowed_tools_can_be_called(qwen: Server) -> None:
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}
    body = ASK | {
        "tools": [{"function": {"name": "other"}}, *TOOLS],
        "tool_choice": choice,
        "parallel_tool_calls": False,
    }
    reply = qwen.request("POST", CHAT, body | {"logit_bias": bias(qwen, **{"<tool_call>": 100, "o": 50})})
    assert [it["function"]["name"] for it in reply.json()["choices"][0]["message"]["tool_calls"]] == ["look"]


def test_under_auto_parallel_calls_follow_the_text(qwen: Server) -> None:
    call = '<tool_call>\n{"name": "look", "arguments": {"city": "X"}}\n</tool_call>'
    body = ASK | {"tools": TOOLS, "guided_choice": [f"Both.\n{call}\n{call}"], "max_tokens": 200}
    body |= {"logit_bias": bias(qwen, B=100), "chat_template_kwargs": {"enable_thinking": False}}
    message = qwen.request("POST", CHAT, body).json()["choices"][0]["message"]
    assert (message["content"], len({it["id"] for it in message["tool_calls"]})) == ("Both.", 2)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_has_its_own_field_and_the_grammar_waits_for_its_end(qwen: Server, stream: bool) -> None:
    # The penalty wears the biases down in turn: it thinks of an "a", stops, and only then must choose.
    body = ASK | {"stream": stream, "guided_choice": ["yes"], "temperature": 0, "repetition_penalty": 50}
    body |= {"logit_bias": bias(qwen, **{"<think>": 100, "~": 80, "</think>": 60})}
    chunks = assert_resumes_at_every_token(qwen, qwen, CHAT, body)
    messages = [chunk["choices"][0]["delta" if stream else "message"] for chunk in chunks]
    joined = [
        "".join(it.get(field) or "" for it in messages) for field in ("reasoning", "reasoning_content", "content")
    ]
    assert joined == ["~", "~", "yes"]


def test_a_grammar_survives_its_workers_death(qwen: Server) -> None:
    body = ASK | {
        "guided_regex": "([a-f]{3}-é){250}",
        "max_tokens": 2000 - 50,
        "stream": True,
        "reasoning_effort": "none",
    }

    def answer(kill: bool) -> str:
        chunks = qwen.send(CHAT, body).chunks()
        first = next(chunks)
        if kill:
            os.kill(qwen.children()[0], signal.SIGKILL)
        return "".join(chunk["choices"][0]["delta"]["content"] for chunk in [first, *chunks])

    assert answer(kill=True) == answer(kill=False)
    assert qwen.metric("lastword_moves_total") == 1


def thinker(qwen: Server) -> Json:
    """Thinks of a "~", and answers "yes"."""
    body = {"guided_choice": ["yes"], "temperature": 0, "repetition_penalty": 50}
    return body | {"logit_bias": bias(qwen, **{"<think>": 100, "~": 80, "</think>": 60})}


def test_reasoning_is_an_item_of_a_response_and_of_its_history(qwen: Server) -> None:
    response = assert_whole(list(events_of(qwen.send(RESPONSES, thinker(qwen) | {"input": "Well?", "stream": True}))))
    assert outline(response) == [("reasoning", "~"), ("message", "yes")]
    body = {"input": "So?", "previous_response_id": response["id"], "reasoning": {"effort": "none"}}
    following = qwen.request("POST", RESPONSES, thinker(qwen) | body).json()
    assert outline(following) == [("message", "yes")]
    listed = qwen.request("GET", f"{RESPONSES}/{following['id']}/input_items?order=asc").json()
    check_input_items(listed)
    assert listed["data"][1:3] == response["output"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_has_the_models_thinking_unless_it_turns_that_off(qwen: Server, stream: bool) -> None:
    def blocks(**fields: object) -> list[tuple[str, str]]:
        message = message_of(qwen, ASK | thinker(qwen) | {"stream": stream} | fields)
        return [(block["type"], block[block["type"]]) for block in message["content"]]

    enabled, disabled = {"type": "enabled", "budget_tokens": 1024}, {"type": "disabled"}
    assert blocks() == blocks(thinking=enabled) == [("thinking", "~"), ("text", "yes")]
    assert blocks(thinking=disabled) == [("text", "yes")]
    assert blocks(thinking=disabled, chat_template_kwargs={"enable_thinking": True}) == [("text", "yes")]
