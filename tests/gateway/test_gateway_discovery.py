"""The gateway reads EndpointSlices from an API server that the test runs, and only from one that it trusts."""

import base64
import json
import ssl
import subprocess
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support import Server, completion, undisturbed, wait_until
from support.needs import tool
from support.threads import in_thread


def authority(path: Path) -> Path:
    """A CA's certificate that also names a server, as small clusters use."""
    line = [tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=cluster"]
    line += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", str(path.with_suffix(".key")), "-out", str(path)]
    subprocess.run(line, check=True, capture_output=True)
    return path


@pytest.fixture
def cluster(sim: Server, tmp_path: Path) -> Iterator[tuple[str, Path]]:
    over = threading.Event()
    pod = {"targetRef": {"uid": "one pod"}}
    endpoints = [pod | {"addresses": ["127.0.0.1"]}, {"addresses": ["127.0.0.2"], "conditions": {"terminating": True}}]
    ports = [{"name": "other", "port": 1}, {"name": "http", "port": int(sim.api.rpartition(":")[2])}]

    def made(name: str, family: str, endpoints: object, ports: object = ports) -> dict[str, object]:
        return {"metadata": {"name": name}, "addressType": family, "endpoints": endpoints, "ports": ports}

    twin = made("twin", "IPv6", [pod | {"addresses": ["::1"]}])
    services = {
        "llm": [twin, made("pods", "IPv4", endpoints), made("empty", "IPv4", None, None)],
        "six": [made("six", "IPv6", [{"addresses": ["::1"]}])],
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            slices = next((it for name, it in services.items() if f"service-name%3D{name}" in self.path), None)
            self.send_response(200 if slices and "/namespaces/ours/endpointslices" in self.path else 404)
            body = json.dumps({"metadata": {"resourceVersion": "1"}, "items": slices}).encode()
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if "watch=true" in self.path:
                over.wait()
            self.wfile.write(body)

    certificate, tls = authority(tmp_path / "ca.pem"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        with in_thread(server):
            yield f"https://127.0.0.1:{server.server_port}", certificate
            over.set()


def gateway(url: str, trusted: Path, service: str = "ours/llm") -> Server:
    cluster = {"server": url, "certificate-authority-data": base64.b64encode(trusted.read_bytes()).decode()}
    config = {"clusters": [{"name": "it", "cluster": cluster}], "current-context": "it"}
    config |= {"contexts": [{"name": "it", "context": {"cluster": "it"}}]}
    trusted.with_suffix(".json").write_text(json.dumps(config))
    return Server("gateway", service=service, env={"KUBECONFIG": str(trusted.with_suffix(".json"))})


def test_it_finds_the_pods_of_a_service(cluster: tuple[str, Path], sim: Server) -> None:
    with gateway(*cluster) as front:
        front.wait_ready()
        assert undisturbed(front, completion(5)) == undisturbed(sim, completion(5))
        assert [line["pod"] for line in front.logs("Pod changed")] == [f"http://{sim.api}"]


def test_it_joins_the_pods_of_several_services(cluster: tuple[str, Path], sim: Server) -> None:
    urls = {f"http://{sim.api}", f"http://[::1]:{sim.api.rpartition(':')[2]}"}
    with gateway(*cluster, service="ours/llm, ours/six") as front:
        wait_until(lambda: {pod["url"] for pod in front.status()["pods"]} == urls, "the pods of both")


def test_it_refuses_a_certificate_other_than_the_trusted_one(cluster: tuple[str, Path], tmp_path: Path) -> None:
    with gateway(cluster[0], authority(tmp_path / "other.pem")) as front:
        assert "UnknownIssuer" in front.wait_for_log("The Service's EndpointSlices cannot be watched")["error"]
        assert front.request("GET", "/health").status == 503
