"""The Ingress and the HTTPRoute open every route but /metrics, and the NetworkPolicies admit who must get in."""

import re
from collections.abc import Callable

import pytest

from support import ROOT, Json, Server
from support.chart import ON, ROUTE, VLLM, pod_of, refusal, render, render_notes

EXPOSED: Json = {"ingress": ON, "httpRoute": ROUTE}
# From a path to the Service that gets it.
Proxy = Callable[[str], str | None]


def proxy(rules: list[tuple[str, bool, str | None]]) -> Proxy:
    """Matches rules of (path, is a prefix, Service) as both APIs specify. Like some controllers, it decodes nothing."""

    def route(path: str) -> str | None:
        for start, is_prefix, service in sorted(rules, key=lambda it: (it[1], -len(it[0]))):
            if path == start or (is_prefix and path.startswith(start.rstrip("/") + "/")):
                return service
        return None

    return route


def proxies(**values: object) -> list[Proxy]:
    """The Ingress's and the HTTPRoute's. A Service with no pods counts as none."""
    objects = render(**EXPOSED | values)
    ingress, route = [], []
    for it in objects["Ingress/lastword"]["spec"]["rules"][0]["http"]["paths"]:
        name = it["backend"]["service"]["name"]
        has_pods = "selector" in objects[f"Service/{name}"]["spec"]
        ingress.append((it["path"], it["pathType"] == "Prefix", name if has_pods else None))
    for rule in objects["HTTPRoute/lastword"]["spec"]["rules"]:
        name = rule["backendRefs"][0]["name"] if "backendRefs" in rule else None
        route += [(it["path"]["value"], it["path"]["type"] == "PathPrefix", name) for it in rule["matches"]]
    return [proxy(ingress), proxy(route)]


def paths_in(*files: str) -> set[str]:
    """The paths that these sources of the runtime name, each in its shortest form."""
    text = "".join((ROOT / "runtime/src" / it).read_text() for it in files)
    return {re.sub(r"^/\{version:[^}]*\}", "/", it) for it in re.findall(r'"(/\w[^"]*|/\{[^"]*)"', text)} - {"/metrics"}


def test_every_route_of_a_server_is_open_and_no_spelling_of_metrics(sim: Server) -> None:
    documented = set(sim.request("GET", "/openapi.json").json()["paths"]) - {"/metrics"}
    paths = documented | paths_in("http/probes.rs", "http/admin.rs", "native.rs", "api/native.rs")
    assert paths >= {"/v1/chat/completions", "/generate", "/shutdown", "/health/ready", "/openapi.json"}
    spellings = ["/metrics", "/%6Detrics", "/metric%73", "/metrics/", "//metrics", "/Metrics"]
    spellings += ["/v1/../metrics", "/v1/%2e%2e/metrics", "/v1/..%2fmetrics"]
    answered = [it for it in spellings if sim.request("GET", it).status == 200]
    assert "/metrics" in answered
    for route in proxies():
        assert {route(it) for it in paths} == {"lastword"}
        assert {route(it) for it in answered} == {None}


@pytest.mark.parametrize(
    ("values", "service"),
    [
        ({"engine": VLLM}, "lastword"),
        ({"gateway": ON}, "lastword-gateway"),
        ({"gateway": {"service": "vllm"}}, "lastword-gateway"),
    ],
)
def test_every_route_that_is_passed_to_an_engine_is_open(values: Json, service: str) -> None:
    paths = paths_in("api/passthrough/routes.rs")
    assert paths >= {"/rerank", "/apply-template", "/v2/health/live"}
    for route in proxies(**values):
        assert [it for it in paths if route(it) != service] == []
        assert route("/metrics") is route("/%6Detrics") is None


def test_a_pass_route_is_open_however_it_was_given() -> None:
    variable = [{"name": "LASTWORD_PASS_ROUTE", "value": "/a/x,/b.json"}]
    for values in (
        {"engine": VLLM | {"passRoutes": ["/a/*", "/b.json", "/metrics", "/"]}},
        {"engine": VLLM | {"env": variable}},
        {"engine": VLLM, "extraArgs": ["--pass-route", "/a/{name}", "--pass-route=/b.json"]},
        {"gateway": {"service": "vllm", "extraArgs": ["--pass-route=/a/x,/b.json"]}},
        {"gateway": ON, "extraEnv": variable},
    ):
        for route in proxies(**values):
            assert [it for it in ("/a/x", "/b.json", "/metrics", "/other") if route(it)] == ["/a/x", "/b.json"], values


def test_the_gateway_passes_on_the_engines_routes_too() -> None:
    objects = render(gateway=ON, engine=VLLM | {"passRoutes": ["/predict"]})
    assert "--pass-route=/predict" in pod_of(objects, "lastword-gateway")["containers"][0]["args"]


@pytest.mark.parametrize(("pattern", "path"), [("/*", "/x"), ("/api*", "/apis/x"), ("/metrics/*", "/metrics/x")])
def test_a_pass_route_that_no_prefix_can_match_opens_all_but_metrics_and_warns(pattern: str, path: str) -> None:
    values = {"engine": VLLM | {"passRoutes": [pattern]}}
    for route in proxies(**values):
        assert (route(path), route("/v1/models"), route("/metrics")) == ("lastword", "lastword", None)
    assert "every path but /metrics" in render_notes(EXPOSED | values)


def test_the_ingress_can_be_asked_for_metrics() -> None:
    ingress, route = proxies(ingress=ON | {"exposeMetrics": True})
    assert (ingress("/metrics"), route("/metrics")) == ("lastword", None)


@pytest.mark.parametrize(
    ("given", "timeouts"), [({}, {"request": "0s"}), ({"timeout": "2h"}, {"request": "2h"}), ({"timeout": ""}, None)]
)
def test_no_rule_of_the_route_cuts_a_long_stream_unless_asked(given: Json, timeouts: Json | None) -> None:
    objects = render(gateway=ON, service={"port": 80}, httpRoute=ROUTE | given)
    rules = objects["HTTPRoute/lastword"]["spec"]["rules"]
    expected = (timeouts, [{"name": "lastword-gateway", "port": 80}])
    assert [(it.get("timeouts"), it["backendRefs"]) for it in rules] == [expected] * 3


def test_a_route_with_no_gateway_to_attach_to_is_refused() -> None:
    assert "needs httpRoute.parentRefs" in refusal(httpRoute=ON)


def selects(selector: Json, labels: Json) -> bool:
    expressions = selector.get("matchExpressions", [])
    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(labels.get(it["key"]) in it["values"] for it in expressions)


def admitted(**values: object) -> dict[str, set[str]]:
    """For each Deployment, who may call its API port."""
    objects = render(**values)
    pods = {name: it["spec"]["template"] for name, it in objects.items() if it["kind"] == "Deployment"}
    policies = [it["spec"] for it in objects.values() if it["kind"] == "NetworkPolicy"]
    callers = {"app": {"app": "chat"}, "stranger": {}, "prometheus": {"app.kubernetes.io/name": "prometheus"}}
    if gateway := pods.get("Deployment/lastword-gateway"):
        callers["gateway"] = gateway["metadata"]["labels"]
    found: dict[str, set[str]] = {}
    for name, pod in pods.items():
        (policy,) = (it for it in policies if selects(it["podSelector"], pod["metadata"]["labels"]))
        assert policy["policyTypes"] == ["Ingress"]
        port = {"protocol": "TCP", "port": pod["spec"]["containers"][0]["ports"][0]["containerPort"]}
        anyone = [{"podSelector": {}}]
        peers = [peer for rule in policy["ingress"] if port in rule["ports"] for peer in rule.get("from", anyone)]
        found[name.removeprefix("Deployment/")] = {
            caller for caller, labels in callers.items() if any(selects(it["podSelector"], labels) for it in peers)
        }
    return found


def test_the_policies_admit_clients_at_the_front_and_only_the_gateway_and_prometheus_behind_it() -> None:
    app = [{"podSelector": {"matchLabels": {"app": "chat"}}}]
    assert admitted(networkPolicy=ON) == {"lastword": {"app", "stranger", "prometheus"}, "lastword-store": set()}
    assert admitted(networkPolicy=ON | {"clients": app}, gateway=ON) == {
        "lastword-gateway": {"app", "prometheus"},
        "lastword": {"gateway", "prometheus"},
        "lastword-store": {"gateway"},
    }
    assert admitted(networkPolicy=ON | {"scrapers": app}, gateway=ON)["lastword"] == {"gateway", "app"}
    assert admitted(networkPolicy=ON, gateway={"service": "vllm"}).keys() == {"lastword-gateway", "lastword-store"}
