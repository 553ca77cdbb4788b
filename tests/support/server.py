"""Starts a `lastword` server for a benchmark or a check, and watches it. Needs only the standard library."""

import http.client
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]

PATIENCE = 180
FAKE_VLLM = Path(__file__).resolve().parent / "fakes/fake_vllm"
# The caller's own settings must not reach the server.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("LASTWORD_", "OTEL_"))}


class CheckFailed(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


def wait_until(probe: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not probe():
        require(time.monotonic() < deadline, f"waited {PATIENCE} s for {what}")
        time.sleep(0.005)


def spare_address() -> tuple[str, int]:
    """For a server that must come back where it was. A port of 127.0.0.1 could be taken by another in between."""
    return "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3)), 18000


def memory(pid: int, field: str = "VmHWM") -> float:
    """Resident memory in MiB: by default its peak."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def metric(address: str, name: str) -> float:
    """The sum of a metric's series. There must be at least one."""
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET", "/metrics")
        rows = connection.getresponse().read().decode().splitlines()
    values = [float(row.split()[-1]) for row in rows if row.startswith((f"{name} ", f"{name}{{"))]
    require(values, f"{address} has no metric {name}")
    return sum(values)


def load(binaries: Path, url: str, may_fail: bool = False, **flags: object) -> Json:
    """The figures of one run of `lastword-perf load`."""
    line = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    with tempfile.NamedTemporaryFile() as report:
        line = [str(binaries / "lastword-perf"), "load", f"--url={url}", f"--json={report.name}", *line]
        done = subprocess.run(line, capture_output=True, text=True)
        require(done.returncode == 0 or may_fail, done.stderr)
        figures: Json = json.load(report)
    return figures


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self.log = process, log

    def logs(self, message: str) -> list[Json]:
        whole_lines = self.log.read_text(errors="replace").split("\n")[:-1]
        records = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return [record for record in records if record["message"] == message]

    def connect(self, port: str) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.logs("Listening")[0][port], timeout=PATIENCE)

    def admin(self, method: str, path: str) -> Any:
        with closing(self.connect("admin")) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            body = json.load(response)
        require(response.status == 200, f"{method} {path} got {body}")
        return body

    def status(self) -> Any:
        return self.admin("GET", "/v1/status")

    def is_ready(self) -> bool:
        """Whether every worker is."""
        require(self.process.poll() is None, f"the server exited with {self.process.returncode}")
        status: Json = self.status() if self.logs("Listening") else {"ready": False}
        return bool(status["ready"]) and all(worker["state"] == "ready" for worker in status["workers"])

    @property
    def url(self) -> str:
        return f"http://{self.logs('Listening')[0]['api']}"

    def post(self, path: str, body: Json) -> Any:
        with closing(self.connect("api")) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = json.load(response)
        require(response.status == 200, f"{path} gave {reply}")
        return reply

    def stream(self, prompt: list[int], **sampling: object) -> http.client.HTTPConnection:
        body = {"prompt": prompt, "stream": True, "ignore_eos": True, "return_token_ids": True}
        connection = self.connect("api")
        connection.request("POST", "/v1/completions", json.dumps(body | sampling), {"Content-Type": "application/json"})
        return connection


@contextmanager
def serving(
    binaries: Path, *flags: str, env: Mapping[str, str] = ENVIRONMENT, command: str = "serve"
) -> Iterator[Server]:
    """A server with every worker ready, on ports of its own, with no withdraw delay."""
    line = [str(binaries / "lastword"), command]
    line += ["--withdraw-delay", "0", "--port", "0", "--admin-port", "0", "--log-format", "json", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(line, env=env, stdout=log, stderr=log) as process:
        server = Server(process, Path(log.name))
        try:
            wait_until(server.is_ready, "the workers to be ready")
            yield server
        except Exception as error:
            error.add_note(f"The end of the server's log:\n{server.log.read_text(errors='replace')[-3000:]}")
            raise
        finally:
            # The workers exit when their parent goes.
            process.kill()


def address(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
