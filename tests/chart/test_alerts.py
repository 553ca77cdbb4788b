"""The chart's alerts fire for every loss, outage and store that is down, and only when they should."""

import json
from collections.abc import Callable
from pathlib import Path

import pytest

from support import Front, Json, Serve, Server, completion, wait_until
from support.chart import render
from support.prometheus import JOB, Pods, check_with_promtool, scraping
from support.redis import running_redis

pytestmark = pytest.mark.prometheus

ON = {"enabled": True}
LAYOUTS: dict[str, Json] = {"servers": {}, "both": {"gateway": ON}, "gateway": {"gateway": {"service": "models/vllm"}}}
LOST, STARTED = "lastword_requests_lost_total", "lastword_start_time_seconds"
READY, HELD = "lastword_gateway_pods_ready", "lastword_gateway_requests_held"
DRAINING, WORKERS = "lastword_draining", "lastword_workers_ready"
LOSS, NO_POD, DOWN = "LastwordRequestsDropped", "LastwordGatewayHasNoPod", "LastwordDown"
WARNINGS = {"LastwordShutdownNearDeadline", "LastwordDrainTimedOut"}
CLOSED_WAY, UNFIT = "LastwordEngineClosedAWay", "LastwordPodUnfit"
# A start that was a day before the first scrape.
LONG_AGO = -86400
SOUND_SERVER = {DRAINING: "0x900", WORKERS: "1x900"}
SOUND_GATEWAY = {DRAINING: "0x900", READY: "2x900", HELD: "0x900"}


def write_rules(folder: Path, values: Json, wait: str = "") -> Path:
    """`wait` replaces each rule's `for`, which promtool's tests cover and a real clock need not sit through."""
    spec = render(alerts=ON, **values)["PrometheusRule/lastword"]["spec"]
    for rule in spec["groups"][0]["rules"]:
        if wait and "for" in rule:
            rule["for"] = wait
    path = folder / "rules.json"
    path.write_text(json.dumps(spec))
    return path


def check_alerts(folder: Path, values: Json, pods: Pods, firing_at: dict[str, list[tuple[str, str]]]) -> None:
    """At each time, exactly these alerts fire, once each, as (name, pod)."""
    query = 'count by (alertname, severity, pod) (ALERTS{alertstate="firing"})'
    checks = []
    for at, alerts in firing_at.items():
        samples = []
        for name, pod in alerts:
            severity = "warning" if name in (*WARNINGS, CLOSED_WAY, UNFIT) else "critical"
            labels = f'alertname="{name}",severity="{severity}"'
            samples.append({"labels": f'{{{labels},pod="{pod}"}}' if pod else f"{{{labels}}}", "value": 1})
        checks.append({"expr": query, "eval_time": at, "exp_samples": samples})
    check_with_promtool(folder, pods, checks, write_rules(folder, values))


def firing(query: Callable[[str], list[Json]]) -> list[tuple[str, str]]:
    return sorted((it["alertname"], it.get("pod", "")) for it in query('ALERTS{alertstate="firing"}'))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_rules_select_the_job_that_scrapes_every_pod(layout: str) -> None:
    objects = render(alerts=ON, podMonitor=ON, **LAYOUTS[layout])
    monitor = objects["PodMonitor/lastword"]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    # Either would give the series another job than NAMESPACE/NAME.
    assert ("jobLabel" in monitor, "relabelings" in endpoint) == (False, False)
    (valkey,) = objects.pop("Deployment/lastword-store")["spec"]["template"]["spec"]["containers"]
    assert endpoint["port"] not in [port["name"] for port in valkey["ports"]]
    pods = [it["spec"]["template"] for it in objects.values() if it["kind"] == "Deployment"]
    assert len(pods) == (2 if layout == "both" else 1)
    for pod in pods:
        assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert endpoint["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
    for rule in objects["PrometheusRule/lastword"]["spec"]["groups"][0]["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count(f'{{job="{JOB}"}}') > 0


def test_with_promtool_a_slow_shutdown_warns_after_its_pod_has_gone(tmp_path: Path) -> None:
    pods = {
        "quick": {"shutdown_elapsed_seconds": "0 2 30 stale", "shutdown_deadline_seconds": "0 67 67 stale"},
        "slow": {"shutdown_elapsed_seconds": "0 2 54 stale", "shutdown_deadline_seconds": "0 67 67 stale"},
        "serving": SOUND_SERVER | {"shutdown_elapsed_seconds": "0x900", "shutdown_deadline_seconds": "0x900"},
        "clean": {"drain_timeout_total": "0 0 0 stale"},
        "late": {"drain_timeout_total": "0 0 1 stale"},
    }
    alerts = [("LastwordShutdownNearDeadline", "slow"), ("LastwordDrainTimedOut", "late")]
    check_alerts(tmp_path, {}, pods, {"10m": alerts, "20m": []})


def test_with_promtool_every_loss_fires_one_alert_which_ends_again(tmp_path: Path) -> None:
    old, young = f"{LONG_AGO}x900", "0x900"
    restarted = f"{LONG_AGO}x10 21x890"
    lossy = {
        "lives-on": {LOST: "7x10 8x890", STARTED: old},
        "before-its-first-scrape": {LOST: "_ 1x900", STARTED: "_ 0x900"},
        "scraped-once": {LOST: "_ _ 1 stale", STARTED: "_ _ 3 stale"},
        "exits-at-once": {LOST: "0 0 4 stale", STARTED: f"{LONG_AGO}x2 stale"},
        "meets-every-part": {LOST: "0 1 2 stale", STARTED: "0 0 0 stale"},
        "then-restarts": {LOST: "0x9 1 0x890", STARTED: restarted},
        "restarts-to-the-same-count": {LOST: "1x900", STARTED: restarted},
        "between-two-restarts": {LOST: "1x11 0x890", STARTED: f"{LONG_AGO}x10 21 23x890"},
    }
    sound = {
        "young": {LOST: "0x900", STARTED: young},
        "lost-long-ago": {LOST: "5x900", STARTED: old},
        "lost-long-ago-and-restarts": {LOST: "5x10 0x890", STARTED: restarted},
        "lost-long-ago-and-misses-scrapes": {LOST: "5x10 stale _x20 5x870", STARTED: old},
        "stranger": {LOST: "1 2 3", STARTED: young},
    }
    # A few at a time, since promtool lets a query load only 10,000 samples.
    pods = list((lossy | sound).items())
    for at in range(0, len(pods), 3):
        some = dict(pods[at : at + 3])
        alerts = [(LOSS, pod) for pod in some if pod in lossy]
        check_alerts(tmp_path, {}, some | {"serving": SOUND_SERVER}, {"30s": alerts, "14m": alerts, "16m": []})


@pytest.mark.parametrize("layout", ["both", "gateway"])
def test_with_promtool_a_gateway_with_no_pod_for_a_minute_fires(tmp_path: Path, layout: str) -> None:
    pods = {
        "sound": SOUND_GATEWAY,
        "blip": SOUND_GATEWAY | {READY: "2x10 0x20 2x900"},
        "alone": SOUND_GATEWAY | {READY: "2x10 0x100 2x900"},
        "stranger": SOUND_GATEWAY | {READY: "0x900"},
    }
    if layout == "both":
        pods["wrap"] = {DRAINING: "0x900", WORKERS: "0x900", READY: "0x900", HELD: "1x900"}
    check_alerts(tmp_path, LAYOUTS[layout], pods, {"1m": [], "100s": [(NO_POD, "alone")], "4m": []})


def test_with_promtool_scaled_to_zero_only_a_wait_longer_than_a_start_fires(tmp_path: Path) -> None:
    empty = SOUND_GATEWAY | {READY: "0x900"}
    pods = {
        "idle": empty,
        "cold-start": empty | {HELD: "1x120 0x780", READY: "0x120 1x30 0x750"},
        "given-up": empty | {HELD: "1x30 0x870"},
        "stuck": empty | {HELD: "1x900", READY: "0x200 1x700"},
        "retried": empty | {HELD: "1x20 0x10 " * 20, READY: "0x200 1x700"},
        "wrap": empty | {HELD: "1x900", WORKERS: "0x900"},
    }
    values = {"gateway": ON, "podMonitor": ON, "startupSeconds": 300}
    values["scaleToZero"] = ON | {"prometheus": {"url": "http://prometheus:9090"}}
    check_alerts(tmp_path, values, pods, {"290s": [], "6m": [(NO_POD, "stuck"), (NO_POD, "retried")], "8m": []})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_promtool_a_service_with_no_pod_that_serves_fires(tmp_path: Path, layout: str) -> None:
    front = SOUND_SERVER if layout == "servers" else SOUND_GATEWAY
    pods = {
        "gone": dict.fromkeys(front, "1x10 stale") | {DRAINING: "0x10 stale"},
        "drained": front | {DRAINING: "1x900"},
        "new": {name: f"_x100 {values}" for name, values in front.items()},
        "stranger": front,
    }
    if layout == "servers":
        pods["loading"] = SOUND_SERVER | {WORKERS: "0x900"}
    if layout == "both":
        pods["server"] = SOUND_SERVER
    check_alerts(tmp_path, LAYOUTS[layout], pods, {"1m": [], "100s": [(DOWN, "")], "4m": []})


def test_with_promtool_a_store_fires_its_alert_only_while_it_stays_down(tmp_path: Path) -> None:
    stores = {"restarted": "1x40 0x15 1x95", "down": "1x5 0x100 1x45", "gone": "1x5 0x5 stale", "stranger": "0x150"}
    pods = {pod: {"lastword_store_up": values} for pod, values in stores.items()}
    pods["up"] = SOUND_SERVER | {"lastword_store_up": "1x150"}
    check_alerts(tmp_path, {}, pods, {"30s": [], "100s": [("LastwordStoreDown", "down")], "4m": []})


def test_an_engine_that_has_failed_a_trial_raises_a_warning(tmp_path: Path) -> None:
    closed = {"upgraded": "0x5 1x100 0x45", "sound": "0x150"}
    pods = {pod: SOUND_SERVER | {"lastword_pods_with_closed_ways": values} for pod, values in closed.items()}
    check_alerts(tmp_path, {}, pods, {"30s": [], "100s": [(CLOSED_WAY, "upgraded")], "4m": []})


def test_an_unfit_pod_raises_a_warning_even_if_it_is_restarted_between_two_scrapes(tmp_path: Path) -> None:
    unfit, failed = "lastword_unfit", "lastword_trials_failed_total"
    pods = {
        "stays-out": {unfit: "0x5 1x60 0x400", failed: "0x5 1x460"},
        "restarts-it": {unfit: "0x465", failed: "0x5 1x460"},
        "sound": SOUND_SERVER | {unfit: "0x465", failed: "3x465"},
    }
    check_alerts(tmp_path, {}, pods, {"1m": [(UNFIT, "stays-out"), (UNFIT, "restarts-it")], "10m": []})


@pytest.mark.slow
def test_with_prometheus_a_drop_fires_the_critical_alert_and_a_clean_shutdown_none(
    serve: Serve, tmp_path: Path
) -> None:
    servers = {name: serve(devices="sim:10ms", grace_period=30) for name in ("lossy", "clean")}
    with scraping(servers | {"staying": serve()}, write_rules(tmp_path, {})) as query:
        for server, tokens in zip(servers.values(), (8000, 200), strict=True):
            next(server.send("/v1/completions", completion(tokens)).chunks())
            server.process.terminate()
        assert [server.wait_exit() for server in servers.values()] == [3, 0]
        wait_until(lambda: len(query("up==0")) == 2 and len(firing(query)) >= 3, "the alerts")
        assert firing(query) == sorted((name, "lossy") for name in (LOSS, *WARNINGS))


@pytest.mark.slow
def test_with_prometheus_a_total_outage_fires_an_alert(serve: Serve, front: Front, tmp_path: Path) -> None:
    pod = serve()
    gateway = front(pod)
    # Its engine never listens, so its own count of ready pods is 0.
    with Server("wrap", engine=["sh", "-c", "sleep 600", "{port}"]) as loading:
        servers = {"pod": pod, "gateway": gateway, "loading": loading}
        with scraping(servers, write_rules(tmp_path, LAYOUTS["both"], wait="1s")) as query:
            assert [it["pod"] for it in query(f"{READY} == 0")] == ["loading"]
            # Before its first scrape, Prometheus saw no pod either.
            wait_until(lambda: not query("ALERTS"), "no alert")
            pod.process.kill()
            assert wait_until(lambda: firing(query), "the gateway's alert") == [(NO_POD, "gateway")]
            gateway.process.kill()
            wait_until(lambda: firing(query) == [(DOWN, "")], "the alert for a Service with no pod")
            (alert,) = query("ALERTS")
            assert (alert["severity"], alert["service"]) == ("critical", "lastword-gateway")


@pytest.mark.slow
def test_with_prometheus_a_loss_at_the_gateway_fires_the_critical_alert(
    front: Front, vacant: int, tmp_path: Path
) -> None:
    gateways = {name: front(f"127.0.0.1:{vacant}", hold_timeout="1s") for name in ("early", "late", "idle")}

    def lose_a_request(gateway: Server) -> None:
        reply = gateway.request("POST", "/v1/completions", completion(5, stream=False))
        assert (reply.status, reply.json()["error"]["code"]) == (503, "no_pod")
        gateway.wait_for_metric(LOST, 1)

    # Prometheus never sees this one's count at 0.
    lose_a_request(gateways["early"])
    with scraping(gateways, write_rules(tmp_path, LAYOUTS["gateway"])) as query:

        def alerted() -> list[str]:
            return sorted(it["pod"] for it in query(f'ALERTS{{alertname="{LOSS}",severity="critical"}}'))

        assert wait_until(alerted, "the alert for a loss before the first scrape") == ["early"]
        lose_a_request(gateways["late"])
        wait_until(lambda: "late" in alerted(), "the alert for a later loss")
        assert alerted() == ["early", "late"]


@pytest.mark.slow
@pytest.mark.redis
def test_with_prometheus_an_idle_pod_raises_the_alert_when_its_redis_goes(serve: Serve, tmp_path: Path) -> None:
    # An alert is listed from the start of its wait, as pending.
    raised = 'ALERTS{alertname="LastwordStoreDown"}'
    with running_redis() as redis:
        servers = {"shared": serve(store=redis.url), "embedded": serve()}
        with scraping(servers, write_rules(tmp_path, {})) as query:
            wait_until(lambda: len(query("lastword_store_up==1")) == 2, "both stores to be up")
            redis.kill()
            assert [it["pod"] for it in wait_until(lambda: query(raised), "the alert")] == ["shared"]
            redis.start()
            wait_until(lambda: not query("ALERTS"), "the alert to end")
