"""Requests as clients really send them are taken, and those past a limit are refused by name."""

import itertools
import json
import re
import resource
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import pytest

from support import ROOT, Json, Serve, Server, completion, serving
from support.needs import tool

CHAT = "/v1/chat/completions"
ASK: Json = {"messages": [{"role": "user", "content": "the"}], "max_tokens": 2, "seed": 1}
MANUAL = (ROOT / "docs/configuration.md").read_text()


def nested(depth: int) -> object:
    return json.loads("[" * depth + "]" * depth)


def tools(count: int) -> list[Json]:
    return [{"function": {"name": ""}}] * count


# By the row of the manual: a body that has this much of it.
LIMITS: dict[str, Callable[[int], Json]] = {
    "Body": lambda size: {"user": "a" * (size - len(json.dumps(ASK | {"user": ""})))},
    "Nesting": lambda depth: {"metadata": nested(depth - 1)},
    "JSON values": lambda count: {"metadata": [0] * (count - 7)},
    "Choices": lambda count: {"n": count},
    "Stop strings": lambda count: {"stop": ["x"] * count},
    "Stop string": lambda size: {"stop": "x" * size},
    "Stop tokens": lambda count: {"stop_token_ids": [1] * count},
    "Alternatives": lambda count: {"logprobs": True, "top_logprobs": count},
    "Tools": lambda count: {"tools": tools(count)},
}
FIGURES = {name: re.findall(rf"^\| {name} \| ([\d,]+)( MiB)?", MANUAL, re.MULTILINE)[0] for name in LIMITS}


@pytest.fixture(scope="module")
def capped() -> Iterator[Server]:
    """It is killed if all these tests together take it a minute of CPU, or if it asks for a gigabyte."""
    with serving() as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_CPU, (60, 60))
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        yield server
        assert server.status()["workers"][0]["restarts"] == 0


def refusal(server: Server, fields: Json) -> str:
    reply = server.request("POST", CHAT, ASK | fields)
    assert 400 <= reply.status < 500, reply.text
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_where_the_manual_says(capped: Server, name: str) -> None:
    digits, unit = FIGURES[name]
    figure = int(digits.replace(",", ""))
    limit = figure << 20 if unit else figure
    at_the_limit = capped.request("POST", CHAT, ASK | LIMITS[name](limit))
    # That many tools are more than sim's context holds.
    assert at_the_limit.status == 200 or at_the_limit.json()["error"]["code"] == "context_length_exceeded"
    assert str(figure) in refusal(capped, LIMITS[name](limit + 1))


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(7000)}}
FANOUT = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(60)} | {"60": {"type": "null"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": "the " * 4_000_000}]}, "maximum context length"),
        ({"messages": [{"role": "user", "content": ""}] * 400_000}, "over the limit"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "limit of 1024"),
        ({"guided_json": {"description": "a" * (256 << 10)}}, "limit of 262144"),
        ({"guided_json": CHAIN}, "guided_json cannot be followed"),
        ({"guided_json": {"$ref": "#/$defs/0", "$defs": FANOUT, "type": "string"}}, "guided_json cannot be followed"),
        ({"guided_json": {"$ref": "file:///schema.json"}}, "guided_json cannot be followed"),
        ({"guided_json": {"type": "array", "minItems": 4_000_000_000, "uniqueItems": True}}, "uniqueItems"),
        ({"guided_regex": "(" * 100_000 + "a" + ")" * 100_000}, "guided_regex cannot be followed"),
        ({"guided_regex": "a(?=b)"}, "guided_regex cannot be followed"),
        ({"guided_choice": []}, "nothing to choose"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "only one"),
        ({"guided_choice": ["a"], "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "structured_outputs.grammar"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": tools(1), "tool_choice": {"function": {"name": "other"}}}, "not in tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"n": 128, "max_tokens": 8000, "logprobs": True, "top_logprobs": 1}, "limit of 1048576"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "null"}}}, "missing field `schema`"),
        ({"best_of": 3}, "best_of"),
        ({"echo": True}, "echo"),
    ],
    ids=itertools.count(),
)
def test_what_cannot_be_honoured_is_refused_by_name(capped: Server, fields: Json, cause: str) -> None:
    assert cause in refusal(capped, fields)


@pytest.mark.busy
def test_the_largest_response_that_is_allowed_fits_under_the_cap(capped: Server) -> None:
    body = {"messages": ASK["messages"], "n": 128, "logprobs": True, "top_logprobs": 20}
    assert f'"completion_tokens":{(1 << 20) // (128 * 21) * 128},' in capped.request("POST", CHAT, body).text[-100:]


def test_null_for_every_optional_field_and_fields_that_change_nothing(sim: Server) -> None:
    schemas = sim.request("GET", "/openapi.json").json()["components"]["schemas"]
    nulls = dict.fromkeys([*schemas["Options"]["properties"], *schemas["Chat"]["properties"], "audio", "best_of"])
    harmless = {"user": "a", "metadata": {"a": "b"}, "store": True, "never_heard_of": 1, "tools": [], "best_of": 1}
    harmless |= {"response_format": {"type": "text"}, "tool_choice": "auto", "max_tokens": "2", "seed": 1.0}
    parts = {"messages": [{"role": "user", "name": None, "content": [{"type": "text", "text": "the"}]}]}
    answers = [
        sim.request("POST", CHAT, it).json()["choices"] for it in (ASK, nulls | ASK, ASK | harmless, ASK | parts)
    ]
    assert answers == answers[:1] * 4


def test_the_developer_role_and_any_64_bit_seed(sim: Server) -> None:
    def tokens(role: str) -> Json:
        return sim.request("POST", "/tokenize", {"messages": [{"role": role, "content": "the"}]}).json()

    assert tokens("developer") == tokens("system") != tokens("user")
    assert [sim.request("POST", CHAT, ASK | {"seed": it}).status for it in (-(2**63), 2**64 - 1, 2**64)] == [
        200,
        200,
        400,
    ]


@pytest.mark.slow
def test_a_slow_sender_holds_no_place_and_a_stalled_reader_gives_up_its_own(serve: Serve) -> None:
    server = serve(devices="sim:0ms", max_num_seqs=1, max_queue=0)
    host, _, port = server.api.rpartition(":")
    with socket.create_connection((host, int(port))) as slow:
        slow.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n{")
        server.send("/v1/completions", completion(8000, n=4, logprobs=20))
        server.wait_for_metric("vllm:generation_tokens_total", 32_000)
        assert server.request("POST", CHAT, ASK).status == 200
        assert server.wait_for_status(in_flight=0)["outcomes"]["cancelled"] == 1
        assert b" 408 " in slow.recv(100)


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory, checkpoints: ModuleType) -> Path:
    return checkpoints.generate(tmp_path_factory.mktemp("model"), "llama", sharded=True)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "generation_config.json", "*index.json", "*02-of-*"])
def test_a_damaged_file_is_named(model: Path, tmp_path: Path, name: str) -> None:
    (file,) = shutil.copytree(model, tmp_path / "model").glob(name)
    file.write_bytes(file.read_bytes()[:-20])
    with Server(model=file.parent, devices="cpu") as server:
        assert server.wait_exit() == 1
        assert any(file.name in line for line in server.lines)


def test_a_template_that_would_never_end_is_stopped(model: Path, tmp_path: Path, serve: Serve) -> None:
    folder = shutil.copytree(model, tmp_path / "model")
    loops = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}{% endfor %}"
    (folder / "chat_template.jinja").write_text(loops)
    assert "template's work" in refusal(
        serve(model=folder, devices="cpu", trial="lenient"), {"messages": ASK["messages"] * 5000}
    )


@pytest.mark.busy
def test_schemathesis_finds_no_server_error(serve: Serve, tmp_path: Path) -> None:
    server = serve(devices="sim:0ms", max_model_len=512)
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    line = [tool("schemathesis"), "run", f"http://{server.api}/openapi.json", f"--checks={checks}", "--seed=1"]
    line += ["--max-examples=40", "--phases=coverage,fuzzing", "--suppress-health-check=all"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert server.status()["outcomes"]["completed"] > 0
