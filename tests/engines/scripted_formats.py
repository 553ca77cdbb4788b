"""Real vLLM with a scripted model, so that Qwen's and gpt-oss's formats run through its own parsers and grammars."""

import json
import os
import re
import subprocess
from pathlib import Path

from lastword_check import PERSON, TOOL, chat, fault_in
from lastword_check.cases import LOOSE_TOOL, NAMED
from support import ROOT, Json
from support.engines import real
from support.fakes.scripted_vllm.scripts import PROSE, THOUGHT, Script

FOLDER = ROOT / "tests/support/fakes/scripted_vllm"
PARSERS = {"qwen3": ("qwen3", "hermes"), "qwen3.5": ("qwen3", "qwen3_coder"), "gpt-oss": ("openai_gptoss", "openai")}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}


def case(script: str, **fields: object) -> Json:
    return chat(f"[{script}]", model="smol", max_tokens=400, seed=None) | fields


CASES = {
    "reasoning and prose": case("prose"),
    "not streamed": case("prose", stream=False),
    "hidden reasoning": case("prose", include_reasoning=False),
    "stop strings": case("prose", stop=["If not", "\n\n\n"]),
    "logprobs": case("prose", logprobs=True),
    "n=2": case("prose", n=2),
    "schema": case("json", response_format=SCHEMA),
    "prose and calls": case("calls", tools=[LOOSE_TOOL]),
    "strict calls": case("calls", tools=[TOOL]),
    "required call": case("call", tools=[TOOL], tool_choice="required"),
    "named tool": case("call", tools=[TOOL], tool_choice=NAMED),
}
# What these clients have been given, token by token, must be the start of the whole.
WITH_TOKENS = {
    "logprobs": case("prose", logprobs=True),
    "ids and a seed": case("prose", return_token_ids=True, seed=1),
    "logprobs and stop strings": case("prose", logprobs=True, stop=["If not", "\n\n\n"]),
    "ids and a schema": case("json", return_token_ids=True, response_format=SCHEMA),
    "ids and strict calls": case("calls", return_token_ids=True, tools=[TOOL]),
}


def server(name: str, folder: Path) -> tuple[list[str], dict[str, str]]:
    """The command and the environment."""
    reasoning, tools = PARSERS[name]
    command = real(
        "vllm", f"--reasoning-parser={reasoning}", f"--tool-call-parser={tools}", "--enable-auto-tool-choice"
    )
    python = Path(os.environ["LOCAL_ENGINES_DIR"], "vllm/bin/python")
    subprocess.run([python, FOLDER / "make_model.py", name, folder], check=True)
    env = {"SCRIPT": name, "MODEL": str(folder), "PYTHONPATH": str(FOLDER)}
    return [*command, "--load-format=dummy", "--no-async-scheduling", "--kv-cache-memory-bytes=64M"], env


def is_written_by(script: Script, text: str) -> bool:
    """White space aside, which parsers trim, and so do some templates."""
    options = ([part] if isinstance(part, str) else part for part in script)
    pattern = "".join(f"(?:{'|'.join(re.escape(''.join(it.split())) for it in part)})" for part in options)
    return re.fullmatch(pattern, "".join(text.split())) is not None


def fault_of(body: Json, answer: Json) -> str | None:
    if fault := fault_in(body, answer):
        return fault
    script = body["messages"][0]["content"].strip("[]")
    for delta in (choice["delta"] for choice in answer["choices"].values()):
        thought, calls = [] if body.get("include_reasoning") is False else THOUGHT, delta.get("tool_calls", {})
        if not is_written_by(thought, delta.get("reasoning", "")):
            return "its reasoning is not the script's"
        if script != "json" and not is_written_by([] if script == "call" else PROSE, delta.get("content", "")):
            return "its prose is not the script's"
        if script.startswith("call") != bool(calls) or any(
            json.loads(call["function"]["arguments"])["age"] not in (30, 41, 97) for call in calls.values()
        ):
            return "its calls are not the script's"
    return None
