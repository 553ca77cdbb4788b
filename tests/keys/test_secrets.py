"""Whatever goes wrong, no secret is in a log, a page, an error or an admin command's output."""

import base64
import subprocess
from pathlib import Path

import pytest

from conftest import Start, Wrap
from keys.holders import COMPLETIONS, bearer, key_file
from support import (
    BIN,
    PATIENCE,
    Serve,
    Server,
    clean_environment,
    completion,
    fake_vllm,
    fronting,
    run,
)
from support.fakes.proxy import proxy
from support.readers import RESPONSES, asking

SECRET = "hunter2"
PAGES = ["/v1/status", "/metrics", "/health/ready", "/health/live", "/version", "/v1/models", "/"]


def all_output(server: Server) -> str:
    """It ends the server."""
    replies = [server.request("GET", path, admin=admin) for path in PAGES for admin in (False, True)]
    for key in (f"{SECRET}-key", f"{SECRET}-wrong"):
        replies += [server.request("POST", COMPLETIONS, completion(2), bearer(key))]
        replies += [server.request("POST", RESPONSES, asking(2), bearer(key))]
    shown = [server.control("status", *words) for words in ([], ["--json"])]
    server.process.terminate()
    server.wait_exit()
    texts = [*(f"{it.headers}{it.text}" for it in replies), *(it.stdout + it.stderr for it in shown), *server.lines]
    return "\n".join(texts)


@pytest.mark.parametrize("command", ["serve", "gateway", "wrap"])
def test_a_server_that_has_every_secret_shows_none(
    serve: Serve, wrap: Wrap, start: Start, vacant: int, tmp_path: Path, command: str
) -> None:
    away = f"user:{SECRET}@127.0.0.1:{vacant}"
    env = {"RUST_LOG": "lastword=trace,info", "HF_TOKEN": SECRET, "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{away}"}
    env["OTEL_EXPORTER_OTLP_HEADERS"] = f"authorization={SECRET}"
    flags = {"api_key": f"{SECRET}-key", "admin_token": f"{SECRET}-admin", "gateway_token": f"{SECRET}-gateway"}
    flags |= {"api_key_file": str(key_file(tmp_path, f"ann {SECRET}-ann")), "store": f"redis://{away}"}
    if command == "gateway":
        backends = [f"http://user:{SECRET}@{start(fake_vllm()).api}", away]
        with fronting(backends, ready=1, env=env, **flags) as gateway:
            output = all_output(gateway)
    elif command == "wrap":
        output = all_output(wrap(fake_vllm(f"--api-key={SECRET}-key"), env=env, **flags))
    else:
        output = all_output(serve(env=env, **flags))
    assert "Request ended" in output
    assert [line for line in output.splitlines() if SECRET in line] == []


def test_a_backends_password_is_sent_to_it(serve: Serve) -> None:
    with (
        proxy(serve(), lambda _, answer: answer) as between,
        fronting([f"http://user:{SECRET}%2F^ä@{between.api}"]) as gateway,
    ):
        assert gateway.request("POST", COMPLETIONS, completion(2)).status == 200
        assert gateway.status()["pods"][0]["url"] == f"http://{between.api}"
    assert between.logins == {"Basic " + base64.b64encode(f"user:{SECRET}/^ä".encode()).decode()}


@pytest.mark.parametrize(
    "line",
    [
        f"gateway --backends ftp://user:{SECRET}@host",
        f"gateway --backends http://user:{SECRET}/@host",
        f"gateway --backends http://user:1/{SECRET}@host",
        f"gateway --backends http://user:{SECRET},a@host",
        f"gateway --backends a, http://user:{SECRET}@host",
        f"gateway --backends a --admin-token a {SECRET}",
        f"gateway --backends a --store redis+sentinel://:{SECRET}@host",
        f"serve --backends http://user:{SECRET}@host",
        f"serve --devices sim --api-key a {SECRET}",
        f"serve --api-key a org/{SECRET}",
        f"serve --gateway-token {SECRET} --enable-lora",
        f"status --url http://user:{SECRET}@127.0.0.1:1",
        f"status --url user:{SECRET}/@127.0.0.1:1",
    ],
)
def test_a_line_that_is_refused_is_not_quoted(line: str) -> None:
    refused = run("lastword", *line.split())
    assert (refused.returncode in (1, 2), SECRET in refused.stdout + refused.stderr) == (True, False), refused.stderr


@pytest.mark.parametrize("command", ["serve", "gateway", "wrap", "status"])
def test_help_shows_no_variable_that_may_hold_one(command: str) -> None:
    names = ("API_KEY", "API_KEY_FILE", "ADMIN_TOKEN", "GATEWAY_TOKEN", "STORE", "BACKENDS", "URL")
    env = clean_environment() | {f"LASTWORD_{name}": SECRET for name in names}
    shown = subprocess.check_output([BIN / "lastword", command, "--help"], env=env, text=True, timeout=PATIENCE)
    assert ("LASTWORD_ADMIN_TOKEN" in shown, SECRET in shown) == (True, False)
