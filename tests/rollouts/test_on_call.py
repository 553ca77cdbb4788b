"""What the person on call sees at the gateway, and how they take a pod out."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Page, expect

from conftest import Wrap
from lastword_check import chat
from support import PATIENCE, Serve, Server, fake_vllm, started
from support.calls import request
from support.engines import CHAT, Answer, assert_follows
from support.fakes.cluster import endpoint_slice, running_cluster
from support.steering import wait_for_pod

MARKUP = "<b>week 2</b>\x1b[31m"


@pytest.fixture
def gateway(wrap: Wrap, tmp_path: Path) -> Iterator[Server]:
    with running_cluster(tmp_path) as cluster:
        for name, label in {"llm-0": "week 1", "llm-1": MARKUP}.items():
            pod = wrap(fake_vllm("--step=0.02"), model_label=label)
            cluster.put(endpoint_slice(name, {"http": int(pod.api.rpartition(":")[2])}))
        with started("gateway", service="ours/llm", env=cluster.env) as gateway:
            gateway.wait_for_metric("lastword_gateway_pods_ready", 2)
            yield gateway


def test_a_pod_is_taken_out_and_put_back_by_name_or_address(gateway: Server) -> None:
    answer = Answer(gateway, chat("Hi", max_tokens=200))
    (running,) = gateway.status()["requests"]
    assert (running["route"], running["waits_for"]) == (CHAT, "its next token")
    name = running["place"]
    assert gateway.control("drain", "--wait", pod=name).stdout.endswith(f"{name}: taken out\n")
    pod = wait_for_pod(
        gateway, name=name, health="leaving", node=f"node-of-{name}", reason="it has been taken out by hand"
    )
    shown = gateway.control("status").stdout
    assert all(text in shown for text in (f"node-of-{name}", "week 1", running["id"], "1 moves and 0 losses")), shown
    assert "\x1b" not in shown
    assert_follows(answer)
    assert "put back" in gateway.control("undrain", pod=pod["url"].removeprefix("http://")).stdout
    wait_for_pod(gateway, name=name, health="ready", taken_out=False)
    assert "no pod has that name" in gateway.control("drain", pod="llm-7").stderr
    assert gateway.status()["phase"] == "serving"


def test_only_a_gateway_has_pods_to_take_out(serve: Serve) -> None:
    server = serve(model_label="week 1")
    assert "only a gateway" in server.control("drain", pod="a").stderr
    assert "The model is week 1." in server.control("status").stdout


def test_the_page_shows_pods_errors_and_requests_and_takes_a_pod_out(gateway: Server, page: Page) -> None:
    expect.set_options(timeout=1000 * PATIENCE)
    page.goto(f"http://{gateway.admin}/")
    first, second = (page.locator("#pods tr", has_text=f"on node-of-llm-{at}") for at in range(2))
    expect(second).to_contain_text("<b>week 2</b>")
    second.get_by_role("button", name="Take out").click()
    expect(second).to_contain_text("taken out by hand")
    assert request(gateway.api, "POST", CHAT, chat("!error!")).status == 500
    expect(first).to_contain_text("s ago: 500: The server had an error")
    expect(page.locator("#lost")).to_have_text("1")

    first.get_by_role("button", name="Take out").click()
    expect(page.locator("#pods-ready")).to_have_text("0 of 2")
    gateway.send(CHAT, chat("Hi", max_tokens=2000, stream=True))
    expect(page.locator("#requests tr")).to_contain_text("a ready pod")
    second.get_by_role("button", name="Put back").click()
    expect(page.locator("#requests tr")).to_contain_text("llm-1its next token")
