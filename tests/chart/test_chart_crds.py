"""Each custom resource that the chart makes fits its project's own definition."""

import pytest

from support import Json, crds
from support.chart import ON, ROUTE, SCALES_TO_ZERO, VLLM, ZERO, render

PLAIN: Json = SCALES_TO_ZERO | {"httpRoute": ROUTE, "alerts": ON}
PROMETHEUS = {"url": "https://metrics", "metadata": {"unsafeSsl": True}, "authenticationRef": {"name": "prometheus"}}
FULL: Json = PLAIN | {
    "engine": VLLM | {"passRoutes": ["/*"]},
    "workload": "StatefulSet",
    "mesh": "istio",
    "autoscaling": ON,
    "httpRoute": ROUTE | {"hostnames": ["llm.example"], "timeout": "1h30m"},
    "podMonitor": ON | {"throughSidecar": True},
    "scaleToZero": ZERO | {"prometheus": PROMETHEUS},
}
BUILT_IN = {"v1", "apps", "autoscaling", "networking.k8s.io", "policy", "rbac.authorization.k8s.io"}


@pytest.mark.parametrize("values", [PLAIN, FULL], ids=["plain", "full"])
def test_each_custom_resource_is_valid_and_would_not_be_with_an_unknown_field(values: Json) -> None:
    custom = [it for it in render(**values).values() if it["apiVersion"].split("/")[0] not in BUILT_IN]
    assert {it["kind"] for it in custom} == {"HTTPRoute", "ScaledObject", "PodMonitor", "PrometheusRule"}
    for resource in custom:
        crds.check(resource)
        assert crds.faults(resource | {"spec": resource["spec"] | {"unknown": 1}})
