#!/usr/bin/env python3
"""Checks that answers survive a cut on your own engine and model. The wheel installs this as `lastword-check`.

It cuts answers of each kind at many tokens, continues each, and judges the result. The URL may be the engine's own,
a gateway's or `lastword wrap`'s. No process is disturbed, so it is safe on a server that is in use.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lastword_check import CASES, NEED_A_SPECIAL_SERVER, UncutRunFailed, cut_everywhere

TRIAL_SECONDS = 300
LEGEND = """
equal: the same as the uncut run. different: valid, and another draw after the cut, as is usual on a GPU.
error: lost, and the client was told. wrong: a fault in lastword. Please report it."""


def get(url: str, key: str | None = None) -> Any:
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    with urllib.request.urlopen(request, timeout=30) as reply:
        return json.load(reply)


def is_lastword(url: str) -> bool:
    try:
        return "capacity" in get(f"{url}/health/ready")
    except (urllib.error.HTTPError, ValueError):
        return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def gateway_before(url: str, key: str | None) -> Iterator[str]:
    """A gateway of our own on loopback, once it has tried the engine."""
    program = shutil.which("lastword", path=f"{Path(__file__).parent}:{os.environ.get('PATH', '')}")
    if program is None:
        sys.exit("error: this is an engine's own URL, so the program lastword is needed, and it is not on the PATH")
    port, admin_port = free_port(), free_port()
    line = [program, "gateway", f"--backends={url}", "--host=127.0.0.1", f"--port={port}", f"--admin-port={admin_port}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("LASTWORD_")}
    env |= {"LASTWORD_API_KEY": key} if key else {}
    with subprocess.Popen([*line, "--silence-timeout=30s"], env=env, stderr=subprocess.DEVNULL) as gateway:
        try:
            pod = tried_pod(f"http://127.0.0.1:{admin_port}/v1/status")
            print(f"{pod['engine']} promises {pod['promise']}. It passed: {', '.join(pod['passed']) or 'nothing'}")
            yield f"http://127.0.0.1:{port}"
        finally:
            gateway.kill()


def tried_pod(status_url: str) -> Any:
    deadline, reason = time.monotonic() + TRIAL_SECONDS, "the gateway did not start"
    while time.monotonic() < deadline:
        with suppress(OSError, IndexError):
            pod = get(status_url)["pods"][0]
            if pod["promise"] not in (None, "untried"):
                return pod
            reason = pod["reason"]
        time.sleep(0.2)
    sys.exit(f"error: the engine did not finish its trial within {TRIAL_SECONDS} s. Its state: {reason}")


def check(url: str, model: str, key: str | None, cases: list[str], cuts: int) -> bool:
    is_sound, has_checked = True, False
    for name in cases:
        try:
            verdicts = Counter(cut_everywhere(url, url, CASES[name] | {"model": model}, cuts, key))
        except UncutRunFailed as failure:
            print(f"{name}: not checked, since it fails with no cut too: {failure}", flush=True)
            continue
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        print(f"{name}: {counts or 'it would start over'}", flush=True)
        is_sound, has_checked = is_sound and set(verdicts) <= {"equal", "different"}, True
    print(LEGEND)
    return is_sound and has_checked


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="It exits with 1 if any answer was lost or wrong.")
    all_but = ", ".join(NEED_A_SPECIAL_SERVER)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)}. Default: all but {all_but}")
    parser.add_argument("--url", default="127.0.0.1:8000")
    parser.add_argument("--model", help="the served name, or a LoRA's. Default: the first that the server lists")
    parser.add_argument("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="default: OPENAI_API_KEY")
    parser.add_argument("--cuts", type=int, default=12, help="the most for each case")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    url = (args.url if "://" in args.url else f"http://{args.url}").rstrip("/").removesuffix("/v1")
    cases = args.cases or [name for name in CASES if name not in NEED_A_SPECIAL_SERVER]
    try:
        listed = get(f"{url}/v1/models", args.api_key)["data"]
        model = args.model or listed[0]["id"]
        if is_lastword(url):
            return int(not check(url, model, args.api_key, cases, args.cuts))
        with gateway_before(url, args.api_key) as gateway:
            return int(not check(gateway, model, args.api_key, cases, args.cuts))
    except (OSError, ValueError, LookupError) as error:
        hint = ". Give its key as --api-key" if getattr(error, "code", 0) in (401, 403) else ""
        sys.exit(f"error: {url} cannot be checked: {error}{hint}")


if __name__ == "__main__":
    sys.exit(main())
