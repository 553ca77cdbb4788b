"""The Chaos Mesh and Litmus experiments are valid, and one passes only if its fault really happened.

The gateway, the servers and the signals are real. The API server and the controllers are played by `Cluster`.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import experiment
from drills.rollouts import DRILLS
from experiment import FAULTS, TOOLS, Patience, Release
from support import PATIENCE, ROOT, CheckFailed, Front, Json, Serve, Server, completion, crds, holder
from support.chart import render

EXPERIMENTS = [(tool, fault) for tool in TOOLS for fault in FAULTS]
# A name that YAML would read as a number, were it not quoted.
VALUES = {"NAMESPACE": "123", "RELEASE": "lastword", "SERVER_POD": "lastword-0", "GRACE_SECONDS": "90"}
VALUES |= {"GATEWAY_IPS": "10.0.0.1,10.0.0.2", "LITMUS_IMAGE": experiment.LITMUS_IMAGE}
# A stopped process is as silent as one that is cut off.
SIGNALS = {"pod-kill": signal.SIGKILL, "pod-delete": signal.SIGTERM, "partition": signal.SIGSTOP}
HASTY = Patience(controller=0, experiment=0, evidence=0, between_polls=0.02)


def pod_object(name: str, process: Server) -> Json:
    ip, _, port = process.api.rpartition(":")
    spec = {"name": "lastword", "ports": [{"containerPort": int(port)}]}
    status = {"name": "lastword", "ready": True, "restartCount": 0, "lastState": {}}
    return {
        "metadata": {"name": name, "uid": name},
        "spec": {"terminationGracePeriodSeconds": 3, "containers": [spec]},
        "status": {"podIP": ip, "containerStatuses": [status]},
    }


class Cluster:
    """Answers in kubectl's place. `controller` is called when an experiment has been created."""

    def __init__(self, servers: list[Server], gateway: Server) -> None:
        self.servers = servers
        self.pods = {"server": [pod_object(f"server-{at}", it) for at, it in enumerate(servers)]}
        self.pods["gateway"] = [pod_object("gateway", gateway)]
        self.resource: Json = {}
        self.verdict = "Pass"
        self.controller: Callable[[], None] = self.report_success

    def kubectl(self, verb: str, what: str, *words: str, given: str = "") -> str:
        if verb == "create":
            *_, self.resource = yaml.safe_load_all(given)
            self.controller()
        elif verb == "delete":
            self.resource = {}
        elif what == "pods":
            return json.dumps({"items": self.pods[words[0].rpartition("=")[2]]})
        elif what == "chaosresults.litmuschaos.io":
            return json.dumps({"status": {"experimentStatus": {"verdict": self.verdict}}})
        elif what == "customresourcedefinition":
            return words[0]
        return json.dumps(self.resource)

    def report_success(self) -> None:
        record = {"id": "default/server", "selectorKey": ".", "phase": "Injected", "injectedCount": 1}
        record["recoveredCount"] = int("duration" in self.resource["spec"])
        is_litmus = self.resource["kind"] == "ChaosEngine"
        status = {"engineStatus": "completed"} if is_litmus else {"experiment": {"containerRecords": [record]}}
        self.resource["status"] = status

    def strike(self, server: Server, fault: str) -> None:
        os.kill(server.process.pid, SIGNALS[fault])
        pod = self.pods["server"][self.servers.index(server)]
        if fault == "pod-kill":
            ended = {"terminated": {"exitCode": 128 - server.process.wait()}}
            pod["status"]["containerStatuses"][0] |= {"restartCount": 1, "lastState": ended}
        elif fault == "pod-delete":
            pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        self.report_success()


@pytest.fixture
def idle(sim: Server, front: Front, monkeypatch: pytest.MonkeyPatch) -> Cluster:
    cluster = Cluster([sim], front(sim))
    monkeypatch.setattr(experiment, "kubectl", cluster.kubectl)
    return cluster


def run(tool: str, fault: str, patience: Patience = HASTY) -> str:
    return experiment.run(tool, fault, Release("default", "lastword"), experiment.LITMUS_IMAGE, patience)


def documents(tool: str, fault: str) -> list[Json]:
    return list(yaml.safe_load_all(experiment.manifest(tool, fault, VALUES)))


@pytest.mark.parametrize(("tool", "fault"), EXPERIMENTS)
def test_each_resource_fits_its_projects_schema(tool: str, fault: str) -> None:
    custom = [it for it in documents(tool, fault) if it["apiVersion"].endswith("/v1alpha1")]
    assert custom
    for resource in custom:
        crds.check(resource)


@pytest.mark.helm
@pytest.mark.parametrize(("tool", "fault"), EXPERIMENTS)
def test_each_experiment_has_a_drill_and_aims_at_the_charts_pods(tool: str, fault: str) -> None:
    objects = render(**DRILLS[f"{tool}-{fault}"].values)
    server, gateway = (objects[f"Deployment/{name}"]["spec"]["template"] for name in ("lastword", "lastword-gateway"))
    *others, resource = documents(tool, fault)
    assert {it["metadata"]["namespace"] for it in (*others, resource)} == {"123"}
    assert resource["metadata"]["name"] == f"lastword-{fault}"
    assert TOOLS[tool].resources[fault].startswith(resource["kind"].lower())
    assert server["spec"]["containers"][0]["name"] == "lastword"
    spec = resource["spec"]
    if tool == "litmus":
        names = {it["kind"]: it["metadata"]["name"] for it in others}
        assert spec["chaosServiceAccount"] == names["ServiceAccount"]
        assert spec["experiments"] == [{"name": names["ChaosExperiment"]}]
        return
    assert spec["selector"]["labelSelectors"].items() <= server["metadata"]["labels"].items()
    if fault == "partition":
        assert spec["target"]["selector"]["labelSelectors"].items() <= gateway["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("tool", "fault"), [("chaos-mesh", "pod-kill"), ("litmus", "pod-delete"), ("chaos-mesh", "partition")]
)
def test_a_real_fault_passes(
    serve: Serve, front: Front, monkeypatch: pytest.MonkeyPatch, tool: str, fault: str
) -> None:
    servers = [serve(devices="sim:20ms") for _ in range(2)]
    gateway = front(*servers)
    cluster = Cluster(servers, gateway)
    monkeypatch.setattr(experiment, "kubectl", cluster.kubectl)
    next(gateway.send("/v1/completions", completion(8000)).chunks())
    cluster.controller = lambda: cluster.strike(holder(servers), fault)
    assert "the gateway moved 1 answers" in run(tool, fault, replace(HASTY, evidence=PATIENCE))
    assert cluster.resource == {}
    # What an earlier experiment did proves nothing of the next.
    cluster.controller = cluster.report_success
    with pytest.raises(CheckFailed, match=f"finished {fault}, but"):
        run(tool, fault)


@pytest.mark.parametrize("tool", TOOLS)
def test_an_experiment_that_did_nothing_fails(idle: Cluster, tool: str) -> None:
    complaints = {"pod-kill": "no server's container", "pod-delete": "no server pod", "partition": "moved no answer"}
    for fault, complaint in complaints.items():
        with pytest.raises(CheckFailed, match=complaint):
            run(tool, fault)
        assert idle.resource == {}


def test_a_deletion_that_met_no_request_fails(idle: Cluster) -> None:
    def delete() -> None:
        idle.pods["server"].clear()
        idle.report_success()

    idle.controller = delete
    with pytest.raises(CheckFailed, match="on server-0, but the gateway moved no answer"):
        run("chaos-mesh", "pod-delete")


def test_each_way_that_a_tool_fails_is_named(idle: Cluster) -> None:
    idle.verdict = "Error"
    with pytest.raises(CheckFailed, match=r"Litmus did not pass.*Error"):
        run("litmus", "pod-kill")
    idle.controller = lambda: idle.resource.update(status={"experiment": {"desiredPhase": "Run"}})
    with pytest.raises(CheckFailed, match=r"Chaos Mesh did not finish partition.*desiredPhase"):
        run("chaos-mesh", "partition")
    idle.controller = lambda: None
    with pytest.raises(CheckFailed, match=r"no controller took up the experiment.*Litmus's is running"):
        run("litmus", "pod-kill")
    assert idle.resource == {}
    idle.pods["gateway"].clear()
    with pytest.raises(CheckFailed, match=r"Install it with gateway\.enabled"):
        run("litmus", "pod-kill")


def test_a_drill_says_that_its_tool_is_absent_before_it_installs_anything(tmp_path: Path) -> None:
    # With --ignore-not-found, kubectl prints nothing for what the cluster lacks.
    kubectl = tmp_path / "kubectl"
    kubectl.write_text('#!/bin/sh\ntest "$1 $2" = "get customresourcedefinition"\n')
    kubectl.chmod(0o755)
    line = [sys.executable, "-m", "drills.rollouts", "--image=lastword:test", "short", "litmus-partition"]
    env = {"PATH": str(tmp_path), "PYTHONPATH": f"{ROOT}/perf:{ROOT}/tests"}
    done = subprocess.run(line, env=env, capture_output=True, text=True)
    complaint = "the cluster has no CustomResourceDefinition chaosengines.litmuschaos.io. Install Litmus"
    assert (done.returncode, done.stderr) == (1, f"litmus-partition cannot run: {complaint}\n")
