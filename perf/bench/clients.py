"""How the benchmarks send their requests."""

import http.client
import json
import subprocess
import tempfile
from pathlib import Path

from support import PATIENCE, Json, require


def load(binaries: Path, url: str, may_fail: bool = False, **flags: object) -> Json:
    """The figures of one run of `lastword-perf load`."""
    line = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    with tempfile.NamedTemporaryFile() as report:
        line = [str(binaries / "lastword-perf"), "load", f"--url={url}", f"--json={report.name}", *line]
        done = subprocess.run(line, capture_output=True, text=True)
        require(done.returncode == 0 or may_fail, done.stderr)
        figures: Json = json.load(report)
    return figures


def connect(address: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(address, timeout=PATIENCE)


def stream(address: str, prompt: list[int], **sampling: object) -> http.client.HTTPConnection:
    """Sends a request for token ids, and reads nothing."""
    body = {"prompt": prompt, "stream": True, "ignore_eos": True, "return_token_ids": True}
    connection = connect(address)
    connection.request("POST", "/v1/completions", json.dumps(body | sampling), {"Content-Type": "application/json"})
    return connection
