"""The chart renders in each mode, and what it renders is what the server takes."""

import re
from itertools import pairwise
from shlex import quote

import pytest
import yaml

from support import ROOT, Json, Serve, Server
from support.chart import NO_VALKEY, ON, ROUTE, SCALES_TO_ZERO, helm, render

MODES: dict[str, Json] = {
    "default": {},
    "cpu": {"mode": "cpu", "workersPerPod": 2},
    "sim": {"mode": "sim"},
    "statefulset": {"workload": "StatefulSet", "autoscaling": ON},
    "ingress": {"ingress": ON | {"host": "llm.example", "tlsSecret": "tls", "className": "nginx"}},
    "gateway": {"gateway": ON, "ingress": ON},
    "spot": yaml.safe_load((ROOT / "helm/values-spot.yaml").read_text()),
    "vllm": yaml.safe_load((ROOT / "helm/values-vllm.yaml").read_text()),
    "sglang": yaml.safe_load((ROOT / "helm/values-sglang.yaml").read_text()),
    "grpc": {"engine": {"image": "triton", "command": ["tritonserver", "{port}", "{grpc_port}"], "grpcPort": 8001}},
    "gateway-alone": {"gateway": {"service": "models/vllm"}, "ingress": ON, "dashboard": ON},
    "store": {"gateway": ON, "store": {"url": {"name": "redis"}, "retention": "1h", "maxResponse": "4MiB"}},
    "istio": {"mesh": "istio", "gateway": ON},
    "zero": SCALES_TO_ZERO | {"httpRoute": ROUTE, "networkPolicy": ON, "serviceAccount": {"create": True}},
    "linkerd": {"mesh": "linkerd"},
    "monitoring": {"podMonitor": ON, "alerts": ON, "dashboard": ON, "otlp": {"endpoint": "http://collector:4318"}},
    "volume": {"model": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}, "path": "llama"}},
}


def pod(**values: object) -> Json:
    return render(**values)["Deployment/lastword"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_lints_and_each_service_selects_one_workload(mode: str) -> None:
    linted = helm("lint", MODES[mode], "--strict")
    assert linted.returncode == 0, linted.stdout
    objects = render(**MODES[mode]).values()
    pods = [it["spec"]["template"]["metadata"]["labels"] for it in objects if "template" in it.get("spec", {})]
    for service in (it for it in objects if it["kind"] == "Service"):
        assert sum(service["spec"]["selector"].items() <= labels.items() for labels in pods) == 1


def test_every_value_has_a_comment_and_a_misspelt_one_is_refused() -> None:
    lines = (ROOT / "helm/values.yaml").read_text().splitlines()
    bare = [line for before, line in pairwise(lines) if re.match(r" *\w+: ", line) and "#" not in before]
    assert bare == []
    assert "gracePeriod" in helm("template", {"gracePeriod": 120}).stderr


def test_the_default_pod_is_not_root_and_rolls_with_no_spare_gpu() -> None:
    spec = render(gpusPerPod=2)["Deployment/lastword"]["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert spec["template"]["spec"]["securityContext"]["runAsNonRoot"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    assert "--devices=cuda:0,cuda:1" in container["args"]


def test_a_gpu_pod_looks_for_the_driver_where_gke_mounts_it_unless_told_otherwise() -> None:
    def library_paths(**values: object) -> list[str]:
        return [it["value"] for it in pod(**values)["containers"][0]["env"] if it["name"] == "LD_LIBRARY_PATH"]

    (path,) = library_paths()
    assert "/usr/local/nvidia/lib64" in path.split(":")
    assert f"LD_LIBRARY_PATH={path}\n" in (ROOT / "Dockerfile").read_text()
    assert library_paths(extraEnv=[{"name": "LD_LIBRARY_PATH", "value": "/driver"}]) == ["/driver"]
    assert library_paths(mode="cpu") == []


@pytest.mark.parametrize("longest", [0, 10, 45, 600])
def test_the_smallest_grace_that_the_chart_names_fits_by_the_servers_own_clock(serve: Serve, longest: int) -> None:
    values = {"maxGenerationSeconds": longest, "gracePeriodSeconds": 3}
    least = int(re.findall(r"smallest grace that fits is (\d+)", helm("template", values).stderr)[0])
    assert pod(**values, allowShortGrace=True)["terminationGracePeriodSeconds"] == 3
    for grace in (least - 1, least):
        server = serve(grace_period=grace)
        server.process.terminate()
        fits = server.wait_for_log("Shutdown initiated")["deadline_seconds"] >= 10 + longest + 5
        accepted = helm("template", values | {"gracePeriodSeconds": grace}).returncode == 0
        assert fits == accepted == (grace == least)


def test_the_server_takes_the_rendered_arguments_and_environment() -> None:
    name = 'a "model": {{ x }} #1'
    values = {"mode": "sim", "workersPerPod": 2, "gracePeriodSeconds": 120, "maxQueue": 2_000_000, "store": NO_VALKEY}
    spec = pod(**values, model={"servedName": name}, extraArgs=["--max-num-seqs", 7])
    (container,) = spec["containers"]
    env = {it["name"]: it.get("value", "a secret") for it in container["env"]} | {"LASTWORD_HOST": "127.0.0.1"}
    through = [
        "sh",
        "-c",
        'shift; exec "$0" serve --port=0 --admin-port=0 ' + " ".join(map(quote, container["args"][1:])),
    ]
    with Server(env=env, through=through) as server:
        server.wait_for_workers("ready", "ready")
        assert server.client.models.list().data[0].id == name
        assert server.request("GET", container["readinessProbe"]["httpGet"]["path"]).status == 200
        server.process.terminate()
        assert server.wait_for_log("Shutdown initiated")["deadline_seconds"] == 91
    assert spec["terminationGracePeriodSeconds"] == 120


def test_the_gateway_takes_the_traffic_and_may_only_watch_endpoint_slices_and_read_its_service() -> None:
    objects = render(gateway=ON, ingress=ON, service={"type": "LoadBalancer"})
    paths = objects["Ingress/lastword"]["spec"]["rules"][0]["http"]["paths"]
    assert {it["backend"]["service"]["name"] for it in paths} == {"lastword-gateway"}
    types = [objects[f"Service/{name}"]["spec"]["type"] for name in ("lastword", "lastword-gateway")]
    assert types == ["ClusterIP", "LoadBalancer"]
    assert objects["Role/lastword-gateway"]["rules"] == [
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["services"], "resourceNames": ["lastword"], "verbs": ["get"]},
    ]


def test_keys_come_from_secrets() -> None:
    (container,) = pod(secrets={kind: {"name": "keys"} for kind in ("apiKey", "adminToken", "hfToken")})["containers"]
    found = {it["name"]: it["valueFrom"]["secretKeyRef"]["key"] for it in container["env"] if "valueFrom" in it}
    assert found == {
        "LASTWORD_API_KEY": "api-key",
        "LASTWORD_ADMIN_TOKEN": "admin-token",
        "HF_TOKEN": "token",
        "LASTWORD_GATEWAY_TOKEN": "gateway-token",
        "VALKEY_PASSWORD": "store-password",
    }
