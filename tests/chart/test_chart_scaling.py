"""One thing sets each workload's replicas, and the servers go to zero only when nobody needs them."""

from pathlib import Path

import pytest

from support import Json, Serve, Server, completion, text_of
from support.chart import NO_VALKEY, ON, SCALES_TO_ZERO, ZERO, pod_of, refusal, render
from support.prometheus import Pods, check_with_promtool

HELD, IN_FLIGHT, ENDED = "lastword_gateway_requests_held", "lastword_requests_in_flight", "lastword_requests_total"
IDLE = {HELD: "0x900", IN_FLIGHT: "0x900", ENDED: "7x900"}


def triggers(**values: object) -> dict[str, Json]:
    spec = render(**SCALES_TO_ZERO | values)["ScaledObject/lastword"]["spec"]
    return {it["name"]: it["metadata"] for it in spec["triggers"]}


@pytest.mark.parametrize(
    ("values", "server", "gateway"),
    [
        ({"gateway": ON}, "replicas", "replicas"),
        ({"gateway": ON | {"autoscaling": ON}}, "replicas", "HorizontalPodAutoscaler"),
        ({"gateway": ON, "autoscaling": ON}, "HorizontalPodAutoscaler", "replicas"),
        (SCALES_TO_ZERO | {"autoscaling": ON}, "ScaledObject", "replicas"),
        (SCALES_TO_ZERO | {"workload": "StatefulSet"}, "ScaledObject", "replicas"),
    ],
)
def test_one_thing_sets_each_workloads_replicas(values: Json, server: str, gateway: str) -> None:
    setters = []
    for name, it in render(**values, store=NO_VALKEY).items():
        if "replicas" in it.get("spec", {}):
            setters.append((name, "replicas"))
        if target := it.get("spec", {}).get("scaleTargetRef"):
            setters.append((f"{target['kind']}/{target['name']}", it["kind"]))
    expected = [(f"{values.get('workload', 'Deployment')}/lastword", server), ("Deployment/lastword-gateway", gateway)]
    assert sorted(setters) == sorted(expected)


@pytest.mark.parametrize(
    ("values", "counts"),
    [({"replicaCount": 3}, [0, 3, 3]), ({"autoscaling": ON | {"minReplicas": 1, "maxReplicas": 5}}, [0, 1, 5])],
)
def test_awake_there_are_as_many_servers_as_without_scale_to_zero(values: Json, counts: list[int]) -> None:
    spec = render(**SCALES_TO_ZERO, **values)["ScaledObject/lastword"]["spec"]
    assert [spec[f"{it}ReplicaCount"] for it in ("idle", "min", "max")] == counts


@pytest.mark.prometheus
@pytest.mark.parametrize(
    ("pods", "active_at"),
    [
        ({"gateway": IDLE, "stranger": {HELD: "3x900", IN_FLIGHT: "3x900", ENDED: "0+1x900"}}, {"10m": []}),
        ({"gateway": IDLE, "other": IDLE | {HELD: "500x900", IN_FLIGHT: "500x900"}}, {"10m": ["held", "in-flight"]}),
        # A caller that goes past the gateway, with one long answer.
        ({"gateway": IDLE, "server": {IN_FLIGHT: "1x900", ENDED: "0x900"}}, {"29m": ["in-flight"]}),
        # A request that began and ended between two scrapes, on a gateway that has since gone.
        ({"gateway": IDLE, "gone": IDLE | {ENDED: "7x30 8 stale"}}, {"2m": ["recent"], "15m": ["recent"], "17m": []}),
    ],
)
def test_with_promtool_the_servers_stay_while_needed(
    tmp_path: Path, pods: Pods, active_at: dict[str, list[str]]
) -> None:
    checks = [
        {"expr": it["query"], "eval_time": at, "exp_samples": [{"labels": "{}", "value": int(name in active)}]}
        for name, it in triggers().items()
        for at, active in active_at.items()
    ]
    check_with_promtool(tmp_path, pods, checks)


@pytest.mark.prometheus
def test_with_promtool_a_lost_scrape_is_an_error_and_load_is_summed(tmp_path: Path) -> None:
    found = triggers(autoscaling=ON | {"target": 0.5})
    load = found.pop("load")
    assert (load["threshold"], {it["ignoreNullValues"] for it in found.values()}) == ("0.5", {"false"})
    checks = [{"expr": it["query"], "eval_time": "1m", "exp_samples": []} for it in found.values()]
    checks.append({"expr": load["query"], "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": 6}]})
    check_with_promtool(tmp_path, {it: {"vllm:num_requests_waiting": "3x90"} for it in ("a", "b", "stranger")}, checks)


def test_with_no_pod_the_rendered_gateway_lists_its_model_and_holds_a_request(serve: Serve, vacant: int) -> None:
    objects = render(**SCALES_TO_ZERO, model={"servedName": "sim"}, startupSeconds=600)
    _, _service, *args = pod_of(objects, "lastword-gateway")["containers"][0]["args"]
    flags = dict(it.removeprefix("--").split("=", 1) for it in args)
    assert flags["hold-timeout"] == "900s"
    with Server("gateway", backends=f"127.0.0.1:{vacant}", **flags) as gateway:
        gateway.wait_ready()
        assert [it.id for it in gateway.client.models.list()] == ["sim"]
        call = gateway.send("/v1/completions", completion(5, model="sim"))
        gateway.wait_for_metric(HELD, 1)
        gateway.wait_for_metric(IN_FLIGHT, 1)
        ended = gateway.metric(ENDED)
        serve(port=vacant)
        assert text_of(call.chunks())
        gateway.wait_for_metric(ENDED, ended + 1)


def test_the_ingress_waits_for_a_cold_start() -> None:
    objects = render(**SCALES_TO_ZERO | {"scaleToZero": ZERO | {"holdSeconds": 7200}}, ingress=ON)
    annotations = objects["Ingress/lastword"]["metadata"]["annotations"]
    assert int(annotations["nginx.ingress.kubernetes.io/proxy-read-timeout"]) > 7200


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gateway": {}}, "needs gateway.enabled"),
        ({"gateway": {"service": "vllm"}}, "none to scale"),
        ({"scaleToZero": ON}, "needs scaleToZero.prometheus.url"),
        ({"podMonitor": {}}, "Set podMonitor.enabled"),
        ({"replicaCount": 0}, "cannot be 0"),
        ({"scaleToZero": ZERO | {"holdSeconds": 300}}, "startupSeconds, which is 1800"),
        ({"gateway": ON | {"extraArgs": ["--hold-timeout", "1m"]}}, "set scaleToZero.holdSeconds"),
        ({"autoscaling": ON | {"target": "500m"}}, "only a plain number"),
        ({"gateway": ON | {"autoscaling": ON, "resources": {"limits": {"memory": "1Gi"}}}}, "requests.cpu"),
    ],
)
def test_values_that_cannot_work_are_refused(values: Json, message: str) -> None:
    assert message in refusal(**SCALES_TO_ZERO | values)
