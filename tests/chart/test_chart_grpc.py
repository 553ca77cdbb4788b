"""`engine.grpcPort` opens gRPC on the servers' pods, their Services and their NetworkPolicy, and nowhere else."""

import json

import pytest

from support import Json
from support.chart import ON, VLLM, pod_of, refusal, render, render_notes

COMMAND = ["tritonserver", "--http-port", "{port}", "--grpc-port={grpc_port}"]
TRITON: Json = {"image": "tritonserver", "command": COMMAND, "grpcPort": 8001}
H2C = {"name": "grpc", "targetPort": "grpc", "appProtocol": "kubernetes.io/h2c"}


def test_the_service_has_tritons_usual_port_and_the_pod_keeps_that_for_admin() -> None:
    objects = render(engine=TRITON)
    (container,) = pod_of(objects)["containers"]
    assert container["args"][-len(COMMAND) - 2 :] == ["--grpc-port=9000", "--", *COMMAND]
    assert container["ports"][1:] == [{"name": "grpc", "containerPort": 9000}]
    assert objects["Service/lastword"]["spec"]["ports"][1:] == [H2C | {"port": 8001}]


def test_a_headless_service_has_the_pods_own_port() -> None:
    objects = render(engine=TRITON, workload="StatefulSet")
    assert objects["Service/lastword-headless"]["spec"]["ports"][1:] == [H2C | {"port": 9000}]


def test_it_changes_nothing_of_the_gateway_whose_pods_still_have_a_port_named_http() -> None:
    values = dict.fromkeys(["gateway", "ingress", "networkPolicy", "podMonitor"], ON)
    off, on = render(**values, engine=TRITON | {"grpcPort": None}), render(**values, engine=TRITON)
    changed = {name for name in off | on if off.get(name) != on.get(name)}
    assert changed == {"Deployment/lastword", "Service/lastword", "NetworkPolicy/lastword"}
    assert [it["name"] for it in on["Service/lastword"]["spec"]["ports"]] == ["http", "grpc"]
    assert "9000" not in json.dumps(off)
    assert "  lastword.llm.svc:8001\n" in render_notes(values | {"engine": TRITON})


@pytest.mark.parametrize("has_gateway", [False, True])
@pytest.mark.parametrize("clients", [[], [{"podSelector": {"matchLabels": {"app": "chat"}}}]])
def test_the_policy_admits_clients_to_grpc_even_behind_a_gateway(has_gateway: bool, clients: list[Json]) -> None:
    objects = render(engine=TRITON, gateway={"enabled": has_gateway}, networkPolicy=ON | {"clients": clients})
    port = {"protocol": "TCP", "port": 9000}
    (rule,) = (it for it in objects["NetworkPolicy/lastword"]["spec"]["ingress"] if port in it["ports"])
    assert (rule["ports"], rule.get("from", [])) == ([port], clients)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"engine": {"grpcPort": 8001}}, "engine.grpcPort needs engine.image"),
        ({"engine": {"grpcPort": 8001}, "gateway": {"service": "triton"}}, "engine.grpcPort needs engine.image"),
        ({"engine": VLLM | {"grpcPort": 8001}}, '"{grpc_port}" in engine.command'),
        ({"engine": TRITON, "service": {"port": 8001}}, "are both 8001"),
        ({"engine": TRITON | {"grpcPort": 65536}}, "grpcPort"),
    ],
)
def test_values_that_cannot_work_are_refused(values: Json, message: str) -> None:
    assert message in refusal(**values)
