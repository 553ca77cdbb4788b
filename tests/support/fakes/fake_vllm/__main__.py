"""A fake vLLM: the real wire shapes and shutdown faults, with a stand-in for a model."""

import argparse
import asyncio
import os
import sys
import time
from pathlib import Path

# Running a folder puts the folder itself on the path, and not the package.
sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from support.fakes.fake_vllm.dialects import OWNERS
from support.fakes.fake_vllm.engine import Engine
from support.fakes.fake_vllm.faults import Faults
from support.fakes.fake_vllm.routes import Routes
from support.fakes.fake_vllm.wire import Listener


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="fake_vllm", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("command", nargs="?", choices=["serve"])
    add("root", nargs="?", default="fake", metavar="MODEL", help="stands for the weights: answers depend on it")
    add("--weights", help="stands for them in place of MODEL, and nothing that the server says shows it")
    add("--load-format", help="changes nothing")
    add(
        "--flaw",
        choices=["errors", "unavailable", "nan", "shuffled", "drift", "no-scores"],
        default="",
        help="/health does not show it",
    )
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--served-model-name", nargs="+", default=["fake"])
    add("--max-model-len", type=int, default=131072)
    add("--step", type=float, default=0.01, help="seconds for each token")
    add("--prefill", type=float, default=0, help="seconds for each 1000 tokens of context")
    add("--load-time", type=float, default=0, help="seconds before it listens")
    add("--shutdown-timeout", type=float, default=0, help="seconds that running requests get after SIGTERM")
    add("--api-key", default=os.environ.get("VLLM_API_KEY"))
    add("--plugin", choices=["on", "off", "claimed"], default="off", help="claimed: the gauge, and nothing else")
    add("--reasoning", action="store_true", help="chat answers begin with reasoning")
    add("--system-prompt", default="", help="goes into each chat prompt, as a date in a template would")
    add("--repeatable", action="store_true", help="the same request and seed give the same answer")
    add("--dialect", choices=OWNERS, default="vllm")
    releases = "0.35 takes ids as a chat's prompt, rust passes over a structural tag beside tools, "
    releases += "and closed neither truncates a prompt nor knows such tags"
    add("--release", choices=["0.35", "0.36", "rust", "closed"], default="0.36", help=releases)
    add("--is-embedding", action="store_true", help="SGLang then crashes on a generation")
    add("--warm-up-time", type=float, default=0, help="seconds in which SGLang serves, and is not ready")
    add("--lora", action="append", default=[], metavar="NAME=PATH")
    add("--record", type=Path, help="append each POST to this file as a line of JSON")
    return parser.parse_args()


async def serve(flags: argparse.Namespace) -> int:
    engine = Engine(flags.step)
    listener = Listener()
    faults = Faults(engine, listener, flags.shutdown_timeout, serves_in_drain=flags.dialect == "sglang")
    port = await listener.open(flags.host, flags.port, Routes(flags, engine, faults).handle)
    print(f"Listening on {flags.host}:{port}", flush=True)
    code = await faults.exit_code
    await listener.close()
    return code


if __name__ == "__main__":
    given = parse_flags()
    time.sleep(given.load_time)
    sys.exit(asyncio.run(serve(given)))
