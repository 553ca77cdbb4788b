"""The dashboard's queries count a request once, whichever pods it passes through."""

import json
import re
from pathlib import Path

import pytest

from support import Front, Json, Server, completion
from support.chart import render
from support.prometheus import check_with_promtool

pytestmark = pytest.mark.prometheus

LAYOUTS: dict[str, Json] = {
    "servers": {},
    "both": {"gateway": {"enabled": True}},
    "gateway": {"gateway": {"service": "vllm"}},
}


def queries(layout: str) -> dict[str, str]:
    """By the panel's title."""
    objects = render(dashboard={"enabled": True}, **LAYOUTS[layout])
    (text,) = objects["ConfigMap/lastword-dashboard"]["data"].values()
    panels = json.loads(text)["panels"]
    return {it["title"]: it["targets"][0]["expr"].replace("$__rate_interval", "1m") for it in panels}


def traffic(rate: int, ending: str = "x60") -> dict[str, str]:
    """A pod that has this many requests in flight, and ends and refuses as many each second."""
    counters = ['lastword_requests_total outcome="completed"', 'lastword_http_responses_total status="200"']
    counters.append('requests_refused_total reason="queue_full"')
    return dict.fromkeys(counters, f"0+{2 * rate}{ending}") | {"lastword_requests_in_flight": f"{rate}{ending}"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_request_is_counted_once(tmp_path: Path, layout: str) -> None:
    pods = {"stranger": traffic(100)}
    if layout != "gateway":
        # Servers under `wrap`, which have a gateway's gauges for their engines.
        wrap = {"lastword_workers_ready": "1x60", "lastword_gateway_pods_ready": "1x60"}
        pods |= {"one": traffic(3) | wrap, "two": traffic(5) | wrap}
    if layout != "servers":
        pods["gateway"] = traffic(8) | {"lastword_gateway_pods_ready": "2x60"}
    if layout == "both":
        pods["just-gone"] = traffic(4, "x50 stale") | {"lastword_workers_ready": "1x50 stale"}
    expected = dict.fromkeys(["Outcomes", "Responses by status", "Refusals", "Requests in flight"], 8)
    if layout != "servers":
        expected["Pods ready"] = 2
    if layout == "both":
        expected["Requests on each server"] = 8
    panels = queries(layout)
    checks = [
        {"expr": f"round(sum({panels[title]}))", "eval_time": "2m", "exp_samples": [{"labels": "{}", "value": value}]}
        for title, value in expected.items()
    ]
    # Every other panel must at least be a valid query.
    checks += [{"expr": f"({query}) < -1", "eval_time": "2m", "exp_samples": []} for query in panels.values()]
    check_with_promtool(tmp_path, pods, checks)


def test_a_loss_is_shown_after_its_pod_has_gone(tmp_path: Path) -> None:
    pods = {"gone": {"lastword_requests_lost_total": "0 1 3 stale"}, "sound": {"lastword_requests_lost_total": "0x400"}}
    query = f"sum by (pod) ({queries('both')['Requests lost since each pod started']})"
    samples = [{"labels": '{pod="gone"}', "value": 3}]
    check_with_promtool(tmp_path, pods, [{"expr": query, "eval_time": "10m", "exp_samples": samples}])


def test_each_panel_reads_metrics_that_its_pods_have(sim: Server, front: Front) -> None:
    gateway = front(sim)
    assert gateway.request("POST", "/v1/completions", completion(1)).status == 200
    has = {
        pod: set(re.findall(r"^[\w:]+", pod.request("GET", "/metrics").text, re.MULTILINE)) for pod in (sim, gateway)
    }
    for layout, names in {"servers": has[sim], "both": has[sim] | has[gateway], "gateway": has[gateway]}.items():
        read = set(re.findall(r"([\w:]+)\{", " ".join(queries(layout).values())))
        assert read
        assert read - names == set()
    # The dashboard and the alerts tell a server from a gateway by this.
    assert "lastword_workers_ready" in has[sim] - has[gateway]
