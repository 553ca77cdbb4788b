"""Runs the programs in this folder. Each finds the server by its SDK's usual variables, and prints its result."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import PATIENCE, Json, Server
from support.needs import tool
from support.sdks.recorder import recording

HERE = Path(__file__).parent
QUESTION, WEATHER = "What is the weather in Paris?", "It is 17 degrees and foggy in Paris."
# The Agents SDK would send traces to OpenAI, and pydantic-ai would look for a newer version. The others send nothing.
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1", "DO_NOT_TRACK": "1"}


def node_modules() -> Path:
    cache = os.environ.get("DEV_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lastword")
    if not (folder := Path(cache, "sdks/node_modules")).exists():
        assert not os.environ.get("CI"), f"there is no {folder}"
        pytest.skip("the SDKs for Node are not installed: run `./dev pytest`")
    return folder


def run_program(name: str, url: str, *arguments: str) -> Json:
    # Nothing is inherited, so a developer's own keys and proxies play no part.
    env = NO_TELEMETRY | {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "key"}
    env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "key"}
    with tempfile.TemporaryDirectory() as folder:
        interpreter = sys.executable
        if name.endswith(".mjs"):
            interpreter = tool("node")
            # Node looks for packages only beside and above the program.
            Path(folder, "node_modules").symlink_to(node_modules())
        line = [interpreter, shutil.copy(HERE / name, folder), *arguments]
        result = subprocess.run(line, env=env | {"HOME": folder}, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def tool_round(name: str, server: Server, model: str, **fields: object) -> str:
    """Has a program ask for the weather, checks the round, and returns the final text."""
    with recording(server, **fields) as recorder:
        told = run_program(name, recorder.url, model, QUESTION, WEATHER)
    path = "/v1/messages" if name.startswith("anthropic") else "/v1/responses"
    assert [(it.method, it.path, it.is_stream) for it in recorder.exchanges] == [("POST", path, True)] * 2
    assert set(told["cities"]) == {"Paris"}
    assert len(told["pieces"]) > 1
    assert "".join(told["pieces"]) == told["text"]
    return told["text"]
