"""A self-signed certificate in SSL_CERT_FILE is trusted for a pod and for Redis, if its name and dates are right."""

import time
from collections.abc import Callable
from pathlib import Path

import pytest

from support import Front, Serve, wait_until
from support.certificates import expiring_now, self_signed
from support.fakes.scripted_server import Scripted
from support.readers import RESPONSES, asking
from support.redis import running_redis

FLAWS = ["another name", "another key", pytest.param("expired", marks=pytest.mark.slow)]


def certificates(folder: Path, flaw: str | None) -> tuple[Path, dict[str, str]]:
    """The server's, and the environment of a client that was told to trust it."""
    served = folder / "served.pem"
    if flaw == "expired":
        expiring_now(served)
        time.sleep(1.1)
    else:
        self_signed(served, "DNS:elsewhere.test" if flaw == "another name" else "IP:127.0.0.1")
    trusted = self_signed(folder / "other.pem") if flaw == "another key" else served
    # As a system's bundle has, the file has others too.
    bundle = folder / "bundle.pem"
    bundle.write_text(self_signed(folder / "unrelated.pem").read_text() + trusted.read_text())
    return served, {"SSL_CERT_FILE": str(bundle)}


@pytest.mark.parametrize("flaw", [None, *FLAWS])
def test_a_pod(scripted: Callable[..., Scripted], front: Front, tmp_path: Path, flaw: str | None) -> None:
    served, env = certificates(tmp_path, flaw)
    pod = scripted(lambda *_: (200, {"data": []}), certificate=served)
    if flaw is None:
        pod.api = f"https://{pod.api}"
        assert front(pod, env=env).ask("POST", "/v1/embeddings", {"input": "Hi"}) == {"data": []}
        return
    gateway = front(f"https://{pod.api}", env=env, hold_timeout="200ms")
    wait_until(lambda: any("certificate" in pod["reason"] for pod in gateway.status()["pods"]), "the refusal")
    assert (gateway.request("POST", "/v1/embeddings", {"input": "Hi"}).status, pod.posts) == (503, [])


@pytest.mark.redis
@pytest.mark.parametrize("flaw", [None, *FLAWS])
def test_redis(serve: Serve, tmp_path: Path, vacant: int, flaw: str | None) -> None:
    served, env = certificates(tmp_path, flaw)
    tls = ["--tls-port", vacant, "--tls-cert-file", served, "--tls-key-file", served.with_suffix(".key")]
    with running_redis(*map(str, tls), "--tls-auth-clients", "no"):
        server = serve(env=env, store=f"rediss://127.0.0.1:{vacant}")
        assert server.request("POST", RESPONSES, asking(4)).status == (503 if flaw else 200)
        assert not flaw or "certificate" in server.wait_for_log("Store unavailable")["cause"].lower()
