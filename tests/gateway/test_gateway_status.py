"""What the gateway's status, command, page and log say of its pods."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import pytest
from playwright.sync_api import Page, expect

from support import PATIENCE, Front, Json, Serve, Server, completion, wait_until
from support.steering import frozen

MARKUP = "<img src=x onerror=document.title=1>\x1b[31m"


def pod_in(gateway: Server, pod: Server, **fields: object) -> Json:
    def find() -> Json | None:
        wanted = fields | {"url": f"http://{pod.api}"}
        return next((it for it in gateway.status()["pods"] if wanted.items() <= it.items()), None)

    return wait_until(find, f"a pod with {fields}")


def ask_back_to_back(address: str, path: str) -> set[bytes]:
    """The statuses of 50,000 requests. A connection has many of them waiting, so that its thread never rests."""
    (host, _, port), statuses = address.rpartition(":"), list[bytes]()
    while len(statuses) < 50_000:
        # A busy thread may close its connections, so that their clients come back on another.
        with (
            socket.create_connection((host, int(port)), 20) as connection,
            connection.makefile("rb") as replies,
            suppress(ConnectionError),
        ):
            connection.sendall(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode() * 500)
            statuses += islice((line.split(b"HTTP/1.1 ")[1][:3] for line in replies if b"HTTP/1.1 " in line), 500)
    return set(statuses)


@pytest.mark.busy
def test_status_and_readiness_can_be_read_at_the_same_moment(sim: Server, front: Front) -> None:
    gateway = front(sim)
    with ThreadPoolExecutor() as pool:
        statuses = pool.map(ask_back_to_back, [gateway.admin, gateway.api], ["/v1/status", "/health/ready"])
        assert list(statuses) == [{b"200"}] * 2


def test_the_requests_on_a_pod_that_hangs_are_counted_at_once(serve: Serve, front: Front) -> None:
    gateway = front(pod := serve(), silence_timeout="1m")
    with frozen(pod):
        calls = [gateway.send("/v1/completions", completion(1)) for _ in range(3)]
        wait_until(lambda: [it["place"] for it in gateway.status()["requests"]] == [f"http://{pod.api}"] * 3, "them")
        assert gateway.status()["pods"][0]["running"] == 3
    assert [len(list(call.chunks())) for call in calls] == [1] * 3


def test_each_change_of_a_pod_has_its_cause(serve: Serve, front: Front) -> None:
    pod = serve(devices="sim:20ms")
    gateway = front(pod, silence_timeout="500ms")
    pod.send("/v1/completions", completion(8000))
    pod_in(gateway, pod, health="ready", engine="lastword", names=["sim"], load=1, running=0)
    assert "1 of 1 pods ready" in gateway.control("status").stdout
    pod.control("drain")
    pod_in(gateway, pod, health="leaving", reason="it is draining or shutting down")
    gateway.wait_for_log("Pod changed", health="Leaving", reason="it is draining or shutting down")
    pod.process.send_signal(signal.SIGSTOP)
    gateway.wait_for_log("Pod changed", health="Silent", reason="a probe got no answer in time")
    pod.process.kill()
    wait_until(lambda: "Connection refused" in pod_in(gateway, pod, load=0)["reason"], "the refusal")

    gateway.send("/v1/completions", completion(5))
    gateway.wait_for_status(held=1)
    summary, _, _, header, row, *_ = gateway.control("status").stdout.splitlines()
    assert summary.endswith("1 held. NO POD IS READY")
    assert row[header.index("REASON") :].startswith("a probe failed: Connection refused")


def test_the_page_follows_pods_as_they_come_and_go(serve: Serve, front: Front, vacant: int, page: Page) -> None:
    first = serve(devices="sim:20ms", served_model_name=MARKUP)
    gateway = front(first, f"127.0.0.1:{vacant}")
    assert "\x1b" not in gateway.control("status").stdout
    expect.set_options(timeout=1000 * PATIENCE)
    page.goto(f"http://{gateway.admin}/")
    rows = [page.locator("#pods tr", has_text=f"127.0.0.1:{port}") for port in (first.api.split(":")[1], vacant)]
    expect(page.locator("#pods-ready")).to_have_text("1 of 2")
    expect(rows[0]).to_contain_text("<img src=x")
    expect(rows[1]).to_contain_text("Connection refused")
    expect(page.locator("#worker-table")).to_be_hidden()

    first.process.kill()
    call = gateway.send("/v1/completions", completion(100))
    expect(page.locator("#outage")).to_have_text("No pod is ready, so requests are held.")
    expect(page.locator("#held")).to_have_text("1")
    expect(rows[0]).to_contain_text("Connection refused")

    serve(devices="sim:20ms", port=vacant)
    expect(rows[1]).to_contain_text("it passes its probes")
    expect(page.locator("#held")).to_have_text("0")
    expect(page.locator("#outage")).to_contain_text("No ready pod has <img src=x")
    assert len(list(call.chunks())) == 100
    expect(page.locator("#completed")).to_have_text("1")
    assert (page.title(), page.locator("img").count()) == ("lastword", 0)
