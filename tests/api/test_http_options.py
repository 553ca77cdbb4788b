"""HTTPS, CORS and compressed bodies."""

import gzip
import http.client
import json
import shutil
import signal
import ssl
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from playwright.sync_api import Page

from conftest import Start
from support import PATIENCE, Front, Serve, Server, completion, fake_vllm, text_of, undisturbed, wait_until
from support.needs import tool

PATH, BODY = "/v1/completions", completion(4, stream=False)


def certify(folder: Path, name: str) -> tuple[Path, Path]:
    """A certificate for 127.0.0.1 that signs itself, and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    line = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    line += f" -out {certificate} -keyout {key}"
    line += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([tool("openssl"), *line.split()], check=True, capture_output=True)
    return certificate, key


@contextmanager
def secure(**flags: object) -> Iterator[Server]:
    with Server(model="sim", devices="sim:5ms", **flags) as server:
        wait_until(lambda: server.request("GET", "/health", admin=True).status == 200, "readiness")
        yield server


def connect(server: Server, trusted: Path, own: tuple[Path, Path] | None = None) -> http.client.HTTPSConnection:
    context = ssl.create_default_context(cafile=trusted)
    if own:
        context.load_cert_chain(*own)
    return http.client.HTTPSConnection(server.api, context=context, timeout=PATIENCE)


def answers(server: Server, trusted: Path, own: tuple[Path, Path] | None = None) -> bool:
    with closing(connect(server, trusted, own)) as connection, suppress(OSError):
        connection.request("POST", PATH, json.dumps(BODY))
        return connection.getresponse().status == 200
    return False


@pytest.mark.slow
def test_a_stream_over_https_outlives_a_renewal_and_a_sigterm(tmp_path: Path) -> None:
    first, second = certify(tmp_path, "first"), certify(tmp_path, "second")
    live = [Path(shutil.copy(path, tmp_path / f"live{path.suffix}")) for path in first]
    with secure(ssl_certfile=live[0], ssl_keyfile=live[1], enable_ssl_refresh=True) as server:
        assert (answers(server, first[0]), answers(server, second[0])) == (True, False)
        with closing(connect(server, first[0])) as connection:
            connection.request("POST", PATH, json.dumps(completion(1200, ignore_eos=True)))
            stream = connection.getresponse()
            shutil.copy(second[0], live[0])
            server.wait_for_log("The certificate cannot be renewed, so the last one stays")
            assert answers(server, first[0])
            shutil.copy(second[1], live[1])
            server.wait_for_log("Certificate renewed")
            assert answers(server, second[0])
            server.process.send_signal(signal.SIGTERM)
            assert stream.read().endswith(b"data: [DONE]\n\n")
        assert server.wait_exit() == 0


def test_a_gateway_calls_a_pod_over_https(tmp_path: Path) -> None:
    certificate, key = certify(tmp_path, "pod")
    with (
        secure(ssl_certfile=certificate, ssl_keyfile=key) as pod,
        Server("gateway", backends=f"https://{pod.api}", env={"SSL_CERT_FILE": str(certificate)}) as gateway,
    ):
        gateway.wait_ready()
        assert undisturbed(gateway, BODY)


@pytest.mark.parametrize(("level", "expected"), [(0, [True] * 3), (1, [True, True, False]), (2, [False, True, False])])
def test_clients_certificates_are_checked_as_asked(tmp_path: Path, level: int, expected: list[bool]) -> None:
    own, known, stranger = (certify(tmp_path, name) for name in ("own", "known", "stranger"))
    (tmp_path / "both.pem").write_text(own[0].read_text() + own[1].read_text())
    with secure(ssl_certfile=tmp_path / "both.pem", ssl_ca_certs=known[0], ssl_cert_reqs=level) as server:
        assert [answers(server, own[0], client) for client in (None, known, stranger)] == expected


def test_a_key_that_does_not_fit_ends_the_start(tmp_path: Path) -> None:
    with Server(devices="sim", ssl_certfile=certify(tmp_path, "a")[0], ssl_keyfile=certify(tmp_path, "b")[1]) as server:
        assert server.wait_exit() == 1
        assert any("b.key does not go with" in line for line in server.lines)


FETCH = """async ([url, method, key]) => {
    const headers = {"Authorization": `Bearer ${key}`, "Content-Type": "application/json"};
    const body = method == "POST" ? JSON.stringify({prompt: "the", stream: true}) : undefined;
    try {
        const response = await fetch(url, {method, headers, body});
        await response.text();
        return [response.status, response.headers.has("x-request-id")];
    } catch { return "blocked"; }
}"""


def test_a_browser_calls_the_api_only_from_an_allowed_page_and_never_an_admin_route(
    sim: Server, serve: Serve, front: Front, page: Page
) -> None:
    site, keys = f"http://{sim.api}", {"api_key": "key", "admin_token": "key"}
    pod = serve(allowed_origins=json.dumps([f"{site.upper()}/", "https://other.test"]), **keys)
    servers = {
        "listed": pod,
        "any": front(pod, allowed_origins="*", allow_credentials=True, **keys),
        "not listed": front(pod, allowed_origins="https://other.test"),
        "other methods": front(pod, allowed_origins=site, allowed_methods='["GET"]'),
        "other headers": front(pod, allowed_origins=site, allowed_headers="x-trace"),
        "off": front(pod),
    }
    page.goto(f"{site}/version")
    for name, server in servers.items():
        saw = [page.evaluate(FETCH, [f"http://{server.api}{PATH}", "POST", key]) for key in ("key", "wrong")]
        assert saw == ([[200, True], [401, True]] if name in ("listed", "any") else ["blocked"] * 2), name
        for address in (server.api, server.admin):
            for method, path in [("GET", "/v1/status"), ("POST", "/shutdown")]:
                assert page.evaluate(FETCH, [f"http://{address}{path}", method, "key"]) == "blocked"
        assert server.status()["phase"] == "serving"


def test_a_compressed_body_is_read_by_a_pod_and_for_another_engine(sim: Server, front: Front, start: Start) -> None:
    plain = json.dumps(BODY).encode()
    encoded = {
        "GZip": gzip.compress(plain[:9]) + gzip.compress(plain[9:]),
        "deflate": zlib.compress(plain),
        "identity": plain,
    }
    for server in (sim, front(sim), front(start(fake_vllm("--repeatable")))):
        for encoding, body in encoded.items():
            reply = server.request("POST", PATH, body, {"Content-Encoding": encoding})
            assert text_of([reply.json()]) == undisturbed(server, BODY)
    message = gzip.compress(json.dumps({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}).encode())
    assert front(sim).request("POST", "/v1/messages", message, {"Content-Encoding": "gzip"}).status == 200


def test_a_compressed_body_that_cannot_be_read_is_refused_with_the_cause(sim: Server) -> None:
    good = gzip.compress(json.dumps(BODY).encode())
    # A gibibyte, were it all read.
    bomb = gzip.compress(b" " * (16 << 20)) * 64
    for encoding, body, status in [
        ("br", good, 415),
        ("gzip, gzip", good, 415),
        ("gzip", good[:-5], 400),
        ("gzip", bomb, 413),
    ]:
        reply = sim.request("POST", PATH, body, {"Content-Encoding": encoding})
        assert (reply.status, reply.headers["Accept-Encoding"]) == (status, "gzip, deflate" if status == 415 else None)
