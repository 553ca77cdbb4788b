"""Draining by hand: the routes, the commands, the page and their guards."""

import json

import openai
import pytest
from playwright.sync_api import Page, expect

from support import Serve, Server, completion, is_running, run, text_of, undisturbed

ADMIN_ROUTES = [
    ("GET", "/v1/status"),
    ("POST", "/v1/drain"),
    ("DELETE", "/v1/drain"),
    ("GET", "/shutdown"),
    ("POST", "/shutdown"),
    ("POST", "/v1/shutdown"),
]


def test_a_drain_waits_with_progress_rests_with_the_model_loaded_and_is_undone(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:10ms", grace_period=3)
    workers = server.children()
    # Longer than the grace, which a drain does not count against.
    call = server.send("/v1/completions", completion(320))
    server.wait_for_status(in_flight=1)
    progress = server.control("drain", wait=True).stdout.splitlines()
    assert progress == ["finish: not ready, 1 in flight, 0 queued", "drained: not ready, 0 in flight, 0 queued"]
    assert text_of(call.chunks()) == undisturbed(sim, completion(320))
    assert server.request("POST", "/v1/completions", completion(1)).status == 503
    assert server.metric("requests_refused_total", reason="admission_closed") == 1

    assert server.control("undrain").stdout.startswith("serving: ready")
    assert undisturbed(server, completion(1))
    assert server.children() == workers


def test_one_worker_is_drained_and_brought_back_while_the_server_stays_ready(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:5ms,sim:5ms")
    first, _ = server.wait_for_workers("ready", "ready")
    chunks = server.send("/v1/completions", completion(200)).chunks()
    begun = next(chunks)
    assert server.control("drain", worker=0, wait=True).stdout.endswith("drained\n")
    assert not is_running(first["pid"])
    assert server.status()["ready"]
    assert "no other worker" in server.control("drain", worker=1).stderr
    assert text_of([begun, *chunks]) == undisturbed(sim, completion(200))
    assert server.metric("lastword_moves_total", cause="worker_drained") == 1
    assert server.control("undrain", worker=0).returncode == 0
    server.wait_for_workers("ready", "ready")


@pytest.mark.parametrize(("query", "status"), [("worker=9", 404), ("worker=x", 400), ("wroker=0", 400)])
def test_a_mistaken_worker_drains_nothing(sim: Server, query: str, status: int) -> None:
    assert sim.request("POST", f"/v1/drain?{query}", admin=True).status == status
    assert sim.status()["phase"] == "serving"


def test_status_is_shown_as_a_table_or_as_json(sim: Server) -> None:
    *_, heading, row = sim.control("status").stdout.splitlines()
    assert dict(zip(heading.split(), row.split(), strict=True))["PID"] == str(sim.children()[0])
    assert json.loads(sim.control("status", json=True).stdout) == sim.status()


@pytest.mark.parametrize(("method", "path"), ADMIN_ROUTES[3:])
def test_a_shutdown_by_hand_is_final(serve: Serve, method: str, path: str) -> None:
    server = serve(withdraw_delay="2s")
    assert server.request(method, path, admin=True).json()["phase"] == "withdraw"
    assert server.request("DELETE", "/v1/drain", admin=True).status == 409


def test_the_shutdown_command_ends_the_server_and_a_later_command_says_so(serve: Serve) -> None:
    server = serve()
    assert server.control("shutdown").returncode == 0
    assert server.wait_exit() == 0
    assert "no lastword answers" in server.control("status").stderr


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://other.example"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "other.example"}],
    ids=str,
)
def test_the_admin_port_refuses_other_sites(sim: Server, headers: dict[str, str]) -> None:
    assert {sim.request(*route, headers=headers, admin=True).status for route in ADMIN_ROUTES} == {403}
    assert sim.status()["phase"] == "serving"


def test_the_api_port_needs_the_admin_token_and_logs_the_way_in(serve: Serve) -> None:
    server = serve(host="0.0.0.0", api_key="key", admin_token="token")
    assert server.admin.startswith("127.0.0.1:")
    for headers in ({}, {"Authorization": "Bearer key"}):
        assert {server.request(*route, headers=headers).status for route in ADMIN_ROUTES} == {401}
    assert "--admin-token" in server.wait_for_log("Admin request refused on the API port")["way_in"]
    assert run("lastword", "drain", url=server.api, admin_token="token").stdout.startswith("drained")


def test_loopback_is_trusted_only_when_asked(serve: Serve, sim: Server) -> None:
    assert sim.request("POST", "/v1/drain").status == 403
    assert serve(trust_loopback=True).request("POST", "/v1/drain").json()["phase"] == "drained"


def test_the_api_key_guards_the_model_and_not_the_probes(serve: Serve) -> None:
    # A Secret that was made from a file ends in a newline.
    server = serve(env={"LASTWORD_API_KEY": "key\n"})
    with pytest.raises(openai.AuthenticationError):
        server.client.models.list()
    for path in ("/v1/completions", "/v1/chat/completions", "/generate"):
        assert server.request("POST", path, completion(1)).status == 401
    assert server.client.with_options(api_key="key").completions.create(model="sim", prompt="the").choices
    assert [server.request("GET", path).status for path in ("/health", "/health/live", "/metrics")] == [200] * 3


def test_the_page_shows_the_status_and_drains_and_undrains(serve: Serve, page: Page) -> None:
    server = serve(devices="sim:100ms,sim:100ms")
    server.wait_for_workers("ready", "ready")
    expect.set_options(timeout=60_000)
    page.goto(f"http://{server.admin}/")
    call = server.send("/v1/completions", completion(8000))
    expect(page.locator("#in-flight")).to_have_text("1")

    def click(name: str) -> None:
        page.get_by_role("button", name=name, exact=True).click()

    click("Drain worker 0")
    expect(page.locator("#workers tr").first).to_contain_text("drained")
    click("Drain worker 1")
    expect(page.locator("#error")).to_contain_text("no other worker")
    click("Undrain worker 0")
    server.wait_for_workers("ready", "ready")

    click("Drain")
    expect(page.locator("#phase")).to_have_text("finish")
    call.close()
    expect(page.locator("#phase")).to_have_text("drained")
    click("Undrain")
    expect(page.locator("#ready")).to_have_text("yes")
    server.process.terminate()
    expect(page.locator("#offline")).to_be_visible()
