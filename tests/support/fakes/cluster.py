"""A Kubernetes API server with one Service, `ours/llm`, whose EndpointSlices a test changes."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from support import Json
from support.threads import in_thread


def endpoint_slice(pod: str, ports: Mapping[str, int], **conditions: bool) -> Json:
    """One pod on loopback. A port whose name begins with `udp` is of that protocol."""
    whereabouts = {"targetRef": {"uid": pod, "name": pod}, "nodeName": f"node-of-{pod}"}
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": pod, "namespace": "ours"},
        "addressType": "IPv4",
        "ports": [
            {"name": name, "port": port, "protocol": "UDP" if name.startswith("udp") else "TCP"}
            for name, port in ports.items()
        ],
        "endpoints": [{"addresses": ["127.0.0.1"], "conditions": conditions} | whereabouts],
    }


def failure(code: int, reason: str) -> Json:
    return {
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": reason,
    }


class Cluster(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.service_ports: dict[str, int] | None = None
        """In the Service's own order. With `None`, the Service may not be read."""
        self.slices: dict[str, Json] = {}
        self.version = 900
        self.refusal: tuple[int, object] = (200, {})
        """The status and the line for a watch from a version that this server has not reached."""
        self.changed = threading.Condition()
        self.is_over = False
        cluster = {"name": "it", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}
        context = {"name": "it", "context": {"cluster": "it"}}
        config = folder / "kubeconfig"
        config.write_text(json.dumps({"clusters": [cluster], "contexts": [context], "current-context": "it"}))
        self.env = {"KUBECONFIG": str(config)}

    def put(self, made: Json) -> None:
        with self.changed:
            self.version += 1
            made["metadata"]["resourceVersion"] = str(self.version)
            # A watch gives its events in the order of their versions.
            self.slices.pop(made["metadata"]["name"], None)
            self.slices[made["metadata"]["name"]] = made
            self.changed.notify_all()

    def restore(self, made: Json, refusal: tuple[int, object]) -> None:
        """As from a backup: the version goes back, the open watches end, and this is the only slice."""
        with self.changed:
            self.slices, self.version, self.refusal = {}, 1, refusal
            self.put(made)


class Handler(BaseHTTPRequestHandler):
    server: Cluster

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        cluster, url = self.server, urlsplit(self.path)
        query = parse_qs(url.query)
        with suppress(OSError), cluster.changed:
            if url.path.endswith("/namespaces/ours/endpointslices") and "watch" in query:
                self.watch(int(query["resourceVersion"][0]))
            elif url.path.endswith("/namespaces/ours/endpointslices"):
                items = list(cluster.slices.values())
                self.reply(200, {"metadata": {"resourceVersion": str(cluster.version)}, "items": items})
            elif url.path.endswith("/namespaces/ours/services/llm") and cluster.service_ports is not None:
                ports = [{"name": name, "port": port} for name, port in cluster.service_ports.items()]
                self.reply(200, {"metadata": {"name": "llm"}, "spec": {"ports": ports}})
            else:
                self.reply(403, failure(403, "Forbidden"))

    def watch(self, version: int) -> None:
        cluster = self.server
        if version > cluster.version:
            return self.reply(*cluster.refusal)
        self.reply(200)
        while version <= cluster.version and not cluster.is_over:
            for made in cluster.slices.values():
                if int(made["metadata"]["resourceVersion"]) > version:
                    self.write({"type": "MODIFIED", "object": made})
            version = cluster.version
            cluster.changed.wait()

    def reply(self, status: int, *lines: object) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        for line in lines:
            self.write(line)

    def write(self, line: object) -> None:
        self.wfile.write(json.dumps(line).encode() + b"\n")


@contextmanager
def running_cluster(folder: Path) -> Iterator[Cluster]:
    with in_thread(Cluster(folder)) as cluster:
        try:
            yield cluster
        finally:
            with cluster.changed:
                cluster.is_over = True
                cluster.changed.notify_all()
