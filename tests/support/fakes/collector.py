"""An OTLP receiver on loopback, over HTTP or gRPC, that keeps what it decodes."""

import base64
import gzip
import json
import ssl
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf import json_format
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from support.threads import in_thread

PROTOCOLS = ["http/protobuf", "grpc"]


def attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


class Tls(NamedTuple):
    """The collector shows the certificate, and asks its clients for one from the same authority."""

    authority: Path
    certificate: Path
    key: Path


def _with_base64_ids(fields: dict[str, Any]) -> dict[str, Any]:
    """OTLP's JSON has ids in hex, where protobuf's own has them in base64."""
    ids = fields.keys() & {"traceId", "spanId", "parentSpanId"}
    return fields | {name: base64.b64encode(bytes.fromhex(fields[name])).decode() for name in ids}


class Collector:
    """`env` points a server at it. A silent one takes each export and never answers."""

    def __init__(self, silent: bool) -> None:
        self.env: dict[str, str] = {}
        self.traces: list[ExportTraceServiceRequest] = []
        self.metrics: list[ExportMetricsServiceRequest] = []
        self.headers: dict[str, Mapping[str, str]] = {}
        self.may_answer = threading.Event()
        if not silent:
            self.may_answer.set()

    def receive(self, signal: str, body: bytes, headers: Mapping[str, str]) -> bytes:
        kind = ExportTraceServiceRequest if signal == "traces" else ExportMetricsServiceRequest
        if headers.get("content-type") == "application/json":
            export = json_format.ParseDict(json.loads(body, object_hook=_with_base64_ids), kind())
        else:
            export = kind.FromString(body)
        self.headers[signal] = headers
        getattr(self, signal).append(export)
        self.may_answer.wait()
        # A response that reports no rejection encodes to nothing.
        return b""

    def spans(self, name: str | None = None) -> list[Span]:
        """In the order of their starts."""
        scopes = [scope for export in self.traces for it in export.resource_spans for scope in it.scope_spans]
        spans = [span for scope in scopes for span in scope.spans if name in (None, span.name)]
        return sorted(spans, key=lambda span: (span.start_time_unix_nano, span.end_time_unix_nano))

    def children(self, parent: Span) -> list[Span]:
        return [it for it in self.spans() if (it.trace_id, it.parent_span_id) == (parent.trace_id, parent.span_id)]

    def point(self, name: str, **labels: str) -> Any:
        """The one data point with this name and these labels in the last export."""
        scopes = [scope for it in self.metrics[-1].resource_metrics for scope in it.scope_metrics]
        [metric] = [metric for scope in scopes for metric in scope.metrics if metric.name == name]
        points = getattr(metric, metric.WhichOneof("data")).data_points
        [point] = [point for point in points if labels.items() <= attributes(point.attributes).items()]
        return point


@contextmanager
def _over_http(collector: Collector, tls: Tls | None) -> Iterator[int]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            signal = {"/v1/traces": "traces", "/v1/metrics": "metrics"}[self.path]
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            collector.receive(signal, body, {name.lower(): value for name, value in self.headers.items()})
            self.send_response(200)
            self.send_header("Content-Type", "application/x-protobuf")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.authority)
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_cert_chain(tls.certificate, tls.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        with in_thread(server):
            yield server.server_port


@contextmanager
def _over_grpc(collector: Collector, tls: Tls | None) -> Iterator[int]:
    def service(name: str, signal: str) -> grpc.GenericRpcHandler:
        export = grpc.unary_unary_rpc_method_handler(
            lambda body, call: collector.receive(signal, body, dict(call.invocation_metadata()))
        )
        return grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{name}", {"Export": export})

    with ThreadPoolExecutor(8) as pool:
        services = [service("trace.v1.TraceService", "traces"), service("metrics.v1.MetricsService", "metrics")]
        server = grpc.server(pool, services)
        if tls:
            authority, certificate, key = (path.read_bytes() for path in tls)
            credentials = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(None).wait()


@contextmanager
def collecting(protocol: str = "http/protobuf", silent: bool = False, tls: Tls | None = None) -> Iterator[Collector]:
    collector = Collector(silent)
    with (_over_grpc if protocol == "grpc" else _over_http)(collector, tls) as port:
        collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        collector.env["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
        try:
            yield collector
        finally:
            collector.may_answer.set()
