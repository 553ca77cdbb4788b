"""The exporter's variables and the request's span are as OpenTelemetry specifies them."""

import signal
import subprocess
from pathlib import Path

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from support import Front, Serve, Server, completion
from support.fakes.collector import PROTOCOLS, Collector, Tls, attributes, collecting
from support.needs import tool

OTLP = "OTEL_EXPORTER_OTLP_"


@pytest.fixture(scope="module")
def tls(tmp_path_factory: pytest.TempPathFactory) -> Tls:
    folder = tmp_path_factory.mktemp("tls")

    def make(name: str, *more: object) -> tuple[Path, Path]:
        certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
        line = [tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", *more]
        subprocess.run([*map(str, line), "-keyout", key, "-out", certificate], check=True, capture_output=True)
        return certificate, key

    authority, key = make("authority")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    return Tls(authority, *make("either-end", "-CA", authority, "-CAkey", key, *extensions))


def one_request_and_exit(server: Server) -> None:
    assert list(server.send("/v1/completions", completion(2)).chunks())
    server.process.send_signal(signal.SIGTERM)
    assert server.wait_exit() == 0


@pytest.mark.parametrize("protocol", [*PROTOCOLS, "http/json"])
def test_each_protocol_works_with_certificates_headers_and_gzip(serve: Serve, tls: Tls, protocol: str) -> None:
    settings = {"CERTIFICATE": tls.authority, "CLIENT_CERTIFICATE": tls.certificate, "CLIENT_KEY": tls.key}
    settings |= {"COMPRESSION": "gzip", "HEADERS": "tenant=a%20b", "METRICS_HEADERS": "tenant=c"}
    with collecting(protocol, tls=tls) as collector:
        server = serve(env=collector.env | {OTLP + name: str(value) for name, value in settings.items()})
        one_request_and_exit(server)
    assert [len(collector.spans(name)) for name in ("request", "shutdown")] == [1, 1]
    assert collector.point("lastword_requests_total", outcome="completed").as_double == 1
    assert {name: headers["tenant"] for name, headers in collector.headers.items()} == {"traces": "a b", "metrics": "c"}
    if protocol != "grpc":
        assert collector.headers["traces"]["content-encoding"] == "gzip"
        assert ("json" in collector.headers["traces"]["content-type"]) == (protocol == "http/json")
    assert server.logs("An OTLP export failed") == []


def test_the_default_protocol_is_protobuf(serve: Serve, collector: Collector) -> None:
    one_request_and_exit(serve(env=collector.env | {OTLP + "PROTOCOL": ""}))
    assert collector.headers["traces"]["content-type"] == "application/x-protobuf"


@pytest.mark.parametrize("insecure", [False, True])
def test_a_grpc_endpoint_with_no_scheme_is_secure_unless_told(serve: Serve, tls: Tls, insecure: bool) -> None:
    with collecting("grpc", tls=None if insecure else tls) as collector:
        settings = {"ENDPOINT": collector.env[OTLP + "ENDPOINT"].partition("://")[2], "INSECURE": insecure}
        settings |= {"CERTIFICATE": tls.authority, "CLIENT_CERTIFICATE": tls.certificate, "CLIENT_KEY": tls.key}
        one_request_and_exit(serve(env=collector.env | {OTLP + name: str(it) for name, it in settings.items()}))
    assert collector.spans("request")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_export_that_fails_is_logged_while_the_server_runs(serve: Serve, tls: Tls, protocol: str) -> None:
    with collecting(protocol, tls=tls) as collector:
        secret = {OTLP + "HEADERS": "key=hush", OTLP + "TIMEOUT": "500", "OTEL_BSP_SCHEDULE_DELAY": "50"}
        server = serve(env=collector.env | secret)
        assert server.request("GET", "/v1/models").status == 200
        assert server.wait_for_log("An OTLP export failed", level="WARN", signal="traces", spans=1)["error"]
    assert "hush" not in "".join(server.lines)


def test_a_certificate_that_cannot_be_read_is_named(serve: Serve, collector: Collector, tmp_path: Path) -> None:
    server = serve(env=collector.env | {OTLP + "TRACES_CERTIFICATE": str(tmp_path / "absent.pem")})
    assert "absent.pem" in server.wait_for_log("OTLP export is off, because its settings are not valid")["error"]


def test_the_span_is_an_http_servers(serve: Serve, front: Front, collector: Collector, vacant: int) -> None:
    server, gateway = serve(env=collector.env), front(f"127.0.0.1:{vacant}", hold_timeout=0, env=collector.env)
    headers = {"User-Agent": "a client", "Host": "llm.example:8080", "X-Request-Id": "mine"}
    assert server.request("GET", "/v1/models/sim?hush", headers=headers).status == 200
    assert server.request("BREW", "/nothing").status == 404
    assert gateway.request("POST", "/v1/completions", completion(2)).status == 503
    for process in (server, gateway):
        process.process.terminate()
        assert process.wait_exit() == 0

    found, absent, failed = spans = collector.spans("request")
    assert attributes(found.attributes).items() >= {
        ("http.request.method", "GET"),
        ("http.route", "/v1/models/{name:.+}"),
        ("http.response.status_code", 200),
        ("url.path", "/v1/models/sim"),
        ("url.scheme", "http"),
        ("network.protocol.version", "1.1"),
        ("server.address", "llm.example"),
        ("server.port", 8080),
        ("client.address", "127.0.0.1"),
        ("user_agent.original", "a client"),
        ("lastword.request_id", "mine"),
    }
    assert "hush" not in str(found)
    assert server.wait_for_log("Request ended", request_id="mine")["trace_id"] == found.trace_id.hex()
    assert attributes(absent.attributes)["http.request.method"] == "_OTHER"
    assert not attributes(absent.attributes).keys() & {"http.route", "error.type"}
    assert attributes(failed.attributes)["error.type"] == "503"
    assert [span.status.code for span in spans] == [Status.STATUS_CODE_UNSET] * 2 + [Status.STATUS_CODE_ERROR]
    assert {span.kind for span in spans} == {Span.SPAN_KIND_SERVER}
    assert all(len(span.attributes) == len(attributes(span.attributes)) for span in spans)


def test_a_pod_behind_a_gateway_knows_that_its_client_used_tls(
    serve: Serve, front: Front, collector: Collector
) -> None:
    pod = serve(env=collector.env)
    reply = front(pod).send("/v1/completions", completion(1), {"X-Forwarded-Proto": "https"}).reply()
    assert reply.status == 200
    pod.process.terminate()
    pod.wait_exit()
    spans = [attributes(span.attributes) for span in collector.spans("request")]
    assert [it["url.scheme"] for it in spans if it["url.path"] == "/v1/completions"] == ["https"]


def test_a_generation_has_a_span_by_the_conventions_for_generative_ai(
    serve: Serve, front: Front, collector: Collector
) -> None:
    gateway = front(serve(), env=collector.env)
    assert gateway.request("GET", "/v1/models", headers={"X-Forwarded-Proto": "https"}).status == 200
    one_request_and_exit(gateway)
    (listing, request), (inference,) = collector.spans("request"), collector.spans("text_completion sim")
    assert [attributes(span.attributes)["url.scheme"] for span in (listing, request)] == ["https", "http"]
    assert (inference.parent_span_id, inference.kind) == (request.span_id, Span.SPAN_KIND_CLIENT)
    wanted = {"operation.name": "text_completion", "provider.name": "lastword", "request.model": "sim"}
    wanted |= {"response.model": "sim", "usage.output_tokens": 2}
    assert {name: attributes(inference.attributes)[f"gen_ai.{name}"] for name in wanted} == wanted
