"""Chat templates render as transformers renders them, and a chat is fitted to a template that would not take it."""

import json
import random
import struct
from collections.abc import Iterator
from pathlib import Path

import pytest
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from support import Json, Serve, Server, serving
from support.chats import AGAIN, ANSWER, ASK, CLEAN, TOOLS, TWO_CALLS, UNTIDY, lost, on_the_wire
from support.fakes import scripted
from support.fakes.scripted import prompt_of, say

CHAT = "/v1/chat/completions"
TOJSON = [
    "value | tojson",
    "value | tojson(indent=2)",
    "value | tojson(indent=0, sort_keys=true)",
    "value | tojson(indent='\\t', ensure_ascii=true)",
    "value | tojson(separators=(',', ':'))",
    "value | tojson(true, 4, [' ,', ' = '], true)",
    "value",
    "value | string",
]
METHODS = [
    *(
        f"{name}()"
        for name in ["split", "rsplit", "splitlines", "strip", "title", "swapcase", "casefold", "capitalize"]
    ),
    *(f"is{name}()" for name in ["title", "lower", "upper", "space", "digit", "decimal", "alpha", "alnum"]),
    *(
        f"{name}({given})"
        for name in ["split", "rsplit"]
        for given in ["'a'", "none, 1", "sep='ab', maxsplit=1", "' ', -1"]
    ),
    *(f"{name}('a')" for name in ["partition", "rpartition", "removeprefix", "removesuffix", "lstrip", "rstrip"]),
    *(f"{name}({given})" for name in ["find", "rfind", "count"] for given in ["'a'", "'b', 2", "'é', -4, -1", "'', 9"]),
    *(f"{name}({given})" for name in ["startswith", "endswith"] for given in ["('a', 'B')", "'b', 1, 3"]),
    *(f"{name}({given})" for name in ["center", "ljust", "rjust"] for given in ["8", "7, '*'"]),
    "zfill(6)",
    "expandtabs(4)",
    "isprintable()",
    "isidentifier()",
    "replace('a', 'xy', 1)",
]
KINDS = ["iterable", "sequence", "mapping", "string", "number", "integer", "float", "boolean", "none", "defined"]
EXPRESSIONS = {
    "tojson": [f"{{{{ {it} }}}}" for it in TOJSON],
    "methods": [f"{{{{ value.{it} }}}}" for it in METHODS],
    "kinds": [f"{{{{ value is {it} }}}}{{{{ missing is {it} }}}}" for it in KINDS],
    "others": [
        "{%- generation -%} {% set x = 1 %}{{ value }}{% endgeneration %}{{ x }}",
        "{{ '<'|safe + value + '>'|safe + value }}{{ value | tojson | safe ~ '<' }}",
        "{{ missing | length }}{{ documents }}{{ ['a', value].index(value) }}",
        "{{ (value,) }}{{ {'k': value}.items() | list }}",
    ],
}
EVERYTHING = (
    "{% for value in values %}"
    + "".join(
        f"{{% if group == '{group}' %}}" + "␞".join(parts) + "␞{% endif %}" for group, parts in EXPRESSIONS.items()
    )
    + "{% endfor %}"
)


@pytest.fixture(scope="module")
def everything() -> Iterator[Server]:
    with serving(chat_template=EVERYTHING) as server:
        yield server


def random_value(draw: random.Random, depth: int = 0) -> object:
    def text() -> str:
        return "".join(draw.choices("ab \"'\\/<&\n\t\r\x00\x1f\x7f\xa0é\u200b\u2028🌊", k=draw.randrange(5)))

    any_float = struct.unpack("<d", struct.pack("<Q", draw.randrange(0x7FF << 52)))[0]
    scalars = [None, True, False, text(), draw.randrange(-(2**63), 2**64) >> draw.randrange(64), -0.0, any_float]
    scalars += [draw.choice([1, -1.5, 123]) * 10.0 ** draw.randrange(-8, 23), draw.random()]
    if depth == 3 or draw.random() < 0.5:
        return draw.choice(scalars)
    items = [random_value(draw, depth + 1) for _ in range(draw.randrange(4))]
    return items if draw.random() < 0.5 else {text(): item for item in items}


@pytest.mark.parametrize("group", EXPRESSIONS)
def test_seeded_values_render_as_in_python(everything: Server, group: str) -> None:
    draw = random.Random(1)
    for _ in range(300):
        value = (
            random_value(draw)
            if group in ("tojson", "kinds")
            else "".join(draw.choices("aabB é1-'\n\t", k=draw.randrange(8)))
        )
        variables = {"group": group, "values": [value]}
        (expected,), _ = render_jinja_template([[ASK]], chat_template=EVERYTHING, **variables)
        ours = prompt_of(everything, messages=[ASK], chat_template_kwargs=variables)
        parts = zip(EXPRESSIONS[group], ours.split("␞"), expected.split("␞"), strict=False)
        assert [part for part in parts if part[1] != part[2]] == [], value
        assert ours == expected


FOR_TOOLS = "TOOLS {{ tools | length }} " + scripted.PLAIN
LISTED = [{"name": "default", "template": scripted.PLAIN}, {"name": "tool_use", "template": FOR_TOOLS}]
AS_FILES = {
    "chat_template.jinja": scripted.PLAIN.encode(),
    "additional_chat_templates/tool_use.jinja": FOR_TOOLS.encode(),
}


@pytest.mark.parametrize("as_files", [False, True])
def test_a_chat_with_tools_gets_the_tool_use_template(tmp_path: Path, as_files: bool) -> None:
    files = scripted.files("passed over") | AS_FILES if as_files else scripted.files(LISTED)
    with scripted.tokenizing(scripted.write(tmp_path, files)) as server:
        assert prompt_of(server, messages=[ASK]) == "user: ASK1\nassistant:"
        assert prompt_of(server, messages=[ASK], tools=TOOLS) == "TOOLS 2 user: ASK1\nassistant:"


def test_a_token_listed_only_in_the_tokenizers_settings_is_one_token(tmp_path: Path) -> None:
    listed = {"258": {"content": "<|user|>", "special": True}, "259": {"content": "<no row>", "special": False}}
    files = scripted.edited(scripted.files("<|user|>{{ messages[0].content }}"), "config.json", vocab_size=259)
    files = scripted.edited(files, "tokenizer_config.json", added_tokens_decoder=listed)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(scripted.write(tmp_path, files))
    with scripted.tokenizing(tmp_path) as server:
        tokens = server.request("POST", "/tokenize", {"messages": [ASK]}).json()["tokens"]
        assert tokens == tokenizer.apply_chat_template([ASK])["input_ids"] == [258, *b"ASK1"]
        assert "259 is outside" in server.request("POST", "/tokenize", {"prompt": "<no row>"}).text


def test_a_broken_template_and_odd_defaults_get_warnings_and_completions_work(tmp_path: Path, serve: Serve) -> None:
    odd = {"top_k": 20.0, "top_p": 7, "temperature": float("nan"), "max_new_tokens": "1", "eos_token_id": [257.0, "x"]}
    files = scripted.files("{% nonsense %}", ["one", "two"]) | {"special_tokens_map.json": b"[]"}
    server = serve(
        model=scripted.write(tmp_path, files | {"generation_config.json": json.dumps(odd).encode()}),
        devices="cpu",
        trial="lenient",
    )
    warnings = json.dumps([record for record in server.logs() if record["level"] == "WARN"])
    assert [
        name in warnings for name in ("top_k", "top_p", "temperature", "eos_token_id", "special_tokens_map", "nonsense")
    ] == [False, *[True] * 5]
    assert server.client.completions.create(model="", prompt="a", temperature=0).choices[0].text == "one"
    reply = server.request("POST", CHAT, {"messages": [ASK]})
    assert (reply.status, "nonsense" in reply.text, "/v1/completions" in reply.text) == (400, True, True)


@pytest.mark.parametrize(("given", "cause"), [("{% nonsense %}", "is not valid"), ("/no/such.jinja", "cannot read")])
def test_the_operators_own_template_must_be_sound(given: str, cause: str) -> None:
    with Server(devices="sim", chat_template=given) as server:
        assert server.wait_exit() == 1
        assert any("--chat-template" in line and cause in line for line in server.lines)


def test_a_variable_that_a_template_needs_is_named_and_can_be_set(serve: Serve) -> None:
    template = "{{ 'Today is ' + day }}" + scripted.PLAIN
    assert "It reads day" in serve(chat_template=template).request("POST", CHAT, {"messages": [ASK]}).text
    server = serve(
        chat_template=template, **{"default-chat-template-kwargs.day": "Monday", "default-chat-template-kwargs.b": 1}
    )
    assert prompt_of(server, messages=[ASK]).startswith("Today is Monday")
    assert prompt_of(server, messages=[ASK], chat_template_kwargs={"day": "over"}).startswith("Today is over")


def test_only_a_flag_that_changes_answers_changes_the_fingerprint(serve: Serve) -> None:
    def fingerprint(**flags: str) -> str:
        return serve(**flags).wait_for_log("Model found")["fingerprint"]

    assert fingerprint() == fingerprint(tool_call_parser="hermes")
    others = [{"tool_call_parser": "mistral"}, {"reasoning_parser": "qwen3"}, {"chat_template": scripted.PLAIN}]
    assert len({fingerprint(), *(fingerprint(**flags) for flags in others)}) == 4


def refuses(condition: str) -> str:
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


# It has every rule that some published template has, and passes over a role that it does not know.
STRICT = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{{ t | tojson }}{% endfor %}"
    "{% set turn = namespace(of='user') %}{% for m in messages %}"
    + refuses("m.role == 'system' and not loop.first")
    + "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + refuses("m.role != turn.of or not m.content")
    + "{% set turn.of = 'assistant' if m.role == 'user' else 'user' %}{% endif %}"
    + refuses("m.role == 'tool' and m.tool_call_id | length != 9")
    + "{% if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "{{ m.role }}: {{ m.content }}{{ m.tool_call_id }}{% endif %}"
    "{% for c in m.tool_calls or [] %}"
    + refuses("c.id | length != 9 or not loop.first or c.function.arguments is not mapping")
    + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}|{% endfor %}"
)
NO_SYSTEM = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.role }}: {{ m.content }}|{% endfor %}"


@pytest.mark.parametrize("template", [STRICT, NO_SYSTEM], ids=["strict", "no system"])
def test_any_history_is_fitted_to_a_template_and_loses_nothing(serve: Serve, template: str) -> None:
    server = serve(chat_template=template)
    for name, chat in (CLEAN | UNTIDY).items():
        assert lost(chat, prompt_of(server, **on_the_wire(chat))) == [], name
    reply = server.request("POST", CHAT, {"messages": [ASK, say("narrator", "So.")]})
    assert (reply.status, "messages[1]" in reply.text, "`narrator`" in reply.text) == (400, True, True)


def test_each_call_keeps_its_own_result_and_a_longer_chat_keeps_its_start(serve: Serve) -> None:
    server = serve(chat_template=STRICT)
    chat: Json = json.loads(json.dumps(UNTIDY["results out of order"]).replace("aaaaaaaa1", "call_0123456789"))
    prompt = prompt_of(server, **chat)
    _, first, its_result, second, other_result, _ = prompt.split("|")
    assert ("CITY1" in first, its_result) == (True, f"tool: RESULT1{first.split('[CALL_ID]')[1][:9]}")
    assert ("CITY2" in second, other_result) == (True, "tool: RESULT2bbbbbbbb2")
    assert prompt_of(server, **chat | {"messages": [*chat["messages"], ANSWER, AGAIN]}).startswith(prompt)
    assert prompt_of(server, messages=TWO_CALLS[:1]) == "user: ASK1|"


@pytest.mark.parametrize(
    "shown",
    [
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}",
    ],
)
def test_earlier_thinking_reaches_the_template_in_the_form_that_it_reads(serve: Serve, shown: str) -> None:
    server = serve(chat_template=f"{{% for m in messages %}}{shown}{{% endfor %}}")
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "redacted_thinking"}, {"type": "text", "text": "yo"}]
    forms = [
        say("assistant", parts),
        say("assistant", "yo", reasoning="hm"),
        say("assistant", "yo", reasoning_content="hm"),
    ]
    (prompt,) = {prompt_of(server, messages=[ASK, form]) for form in forms}
    assert prompt in ("ASK1<think>hm</think>yo", "ASK1[THINK]hm[/THINK]yo")
