"""The chart runs another engine's image under `lastword wrap`, or the gateway alone in front of an existing Service."""

import json
import re

import pytest
import yaml

from support import Front, Json, Server
from support.chart import NO_VALKEY, ON, VLLM, helm, pod_of, render, render_notes

CLAIM = {"persistentVolumeClaim": {"claimName": "models"}}


def pod(engine: Json | None = None, **values: object) -> Json:
    return render(engine=VLLM | (engine or {}), **values)["Deployment/lastword"]["spec"]["template"]["spec"]


def flag(name: str, spec: Json) -> list[str]:
    args = spec["containers"][0]["args"]
    return [it.split("=", 1)[1] for it in args[: args.index("--")] if it.startswith(f"--{name}=")]


def mounted(spec: Json) -> Json:
    """The volume source at each path."""
    volumes = {it["name"]: {key: value for key, value in it.items() if key != "name"} for it in spec["volumes"]}
    mounts = spec["containers"][0]["volumeMounts"]
    assert len(volumes) == len(spec["volumes"])
    assert len({it["mountPath"] for it in mounts}) == len(mounts)
    return {it["mountPath"]: volumes[it["name"]] for it in mounts}


def test_the_engines_image_runs_the_program_that_the_init_container_copied() -> None:
    spec = pod(image={"repository": "registry/lastword", "tag": "7"})
    (copy,), (container,) = spec["initContainers"], spec["containers"]
    assert (copy["image"], container["image"]) == ("registry/lastword:7", VLLM["image"])
    assert copy["command"] == ["cp", "/usr/local/bin/lastword", "/lastword/lastword"]
    assert copy["volumeMounts"][0] | {"readOnly": True} in container["volumeMounts"]
    assert copy["securityContext"] == container["securityContext"]
    assert (container["name"], container["command"]) == ("lastword", ["/lastword/lastword"])
    assert container["lifecycle"]["preStop"]["exec"]["command"] == ["/lastword/lastword", "drain", "--terminating"]


def test_the_init_container_keeps_the_pod_guaranteed_and_takes_no_gpu() -> None:
    amounts = {"cpu": 8, "memory": "32Gi"}
    spec = pod(resources={"limits": amounts | {"rdma/ib": 1}})
    assert spec["initContainers"][0]["resources"] == {"limits": amounts}
    assert spec["containers"][0]["resources"] == {"limits": amounts | {"rdma/ib": 1, "nvidia.com/gpu": 1}}


def test_wraps_flags_come_before_the_command() -> None:
    engine = {"readyPath": "/ready", "passRoutes": ["/score", "/rerank"]}
    spec = pod(engine, startupSeconds=600, maxQueue=7, extraArgs=["--stall-timeout", 30])
    args = spec["containers"][0]["args"]
    assert (args[0], args[-6:]) == ("wrap", ["--stall-timeout", "30", "--", *VLLM["command"]])
    found = [flag(name, spec) for name in ("start-timeout", "max-queue", "ready-path", "pass-route")]
    assert found == [["600s"], ["7"], ["/ready"], ["/score", "/rerank"]]
    assert flag("ready-path", pod()) == []
    assert flag("ready-path", pod({"readyPath": ["/a", "/b"]})) == ["/a", "/b"]


def test_each_word_of_the_command_arrives_as_it_was_written() -> None:
    words = ["{port}", '{"a": [1, "<b>"]}', "$(HOME)", "{{ x }} #1", "", "two\nlines", "été", "007"]
    numbers = ["0", "-1", "0.9", "1000000", "1048576", "21474836480", "1234567.5", "0.00000025"]
    args = pod({"command": words + [json.loads(it) for it in numbers]})["containers"][0]["args"]
    assert args[args.index("--") + 1 :] == words + numbers


@pytest.mark.parametrize(
    ("values", "each", "devices"),
    [
        ({}, None, "cuda:0"),
        ({"gpusPerPod": 2}, None, "cuda:0+cuda:1"),
        ({"gpusPerPod": 2}, 1, "cuda:0,cuda:1"),
        ({"gpusPerPod": 4}, 2, "cuda:0+cuda:1,cuda:2+cuda:3"),
        ({"mode": "cpu", "workersPerPod": 2}, 2, "cpu,cpu"),
        ({"mode": "sim"}, None, "cpu"),
    ],
)
def test_the_gpus_are_shared_out_among_processes(values: Json, each: int | None, devices: str) -> None:
    assert flag("devices", pod({"gpusPerProcess": each}, **values)) == [devices]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"engine": {"image": "vllm"}}, "engine.image needs engine.command"),
        ({"engine": {"command": ["vllm"]}}, "engine.command needs engine.image"),
        ({"engine": VLLM | {"gpusPerProcess": 2}, "gpusPerPod": 3}, "does not divide gpusPerPod"),
        ({"engine": VLLM | {"gpusPerProcess": 2}}, "does not divide gpusPerPod"),
        ({"engine": VLLM | {"command": yaml.safe_load("[server, --port, {port}]")}}, "command"),
        ({"engine": VLLM, "gracePeriodSeconds": 5}, "smallest grace"),
        ({"engine": VLLM, "gateway": {"service": "vllm"}}, "set gateway.enabled instead"),
        ({"gateway": {"service": "lastword-gateway"}}, "the gateway's own Service"),
        ({"gateway": {"service": "lastword-gateway:http"}}, "the gateway's own Service"),
        ({"gateway": {"service": "http://vllm:8000"}}, "service"),
        ({"gateway": {"service": "vllm:"}}, "service"),
        ({"gateway": {"service": "vllm", "gracePeriodSeconds": 5}}, "gateway.gracePeriodSeconds is 5"),
    ],
)
def test_values_that_cannot_work_are_refused(values: Json, message: str) -> None:
    result = helm("template", values, "lastword")
    assert result.returncode != 0
    assert message in result.stderr


def test_the_model_version_follows_the_weights_and_nothing_else() -> None:
    changes = [{}, {"id": "a/b"}, {"revision": "v2"}, {"path": "v2"}, {"volume": CLAIM}, {"version": "v2"}]
    versions = [flag("model-version", pod(model=it))[0] for it in [*changes, {"version": 0}]]
    assert len(set(versions)) == len(versions)
    upgraded = pod({"image": "vllm:next", "command": ["vllm", "serve", "-O3"]}, model={"cacheVolume": CLAIM})
    # Pinned, because a chart that derives it another way would stop answers from moving during its own upgrade.
    assert flag("model-version", upgraded) == versions[:1] == ["1d744192bec8040c"]


def test_a_stock_image_can_write_where_it_needs_to_and_keeps_its_own_search_paths() -> None:
    spec = pod(
        model={"volume": CLAIM, "cacheVolume": {"hostPath": {"path": "/hub"}}}, secrets={"hfToken": {"name": "hf"}}
    )
    env = {it["name"]: it.get("value") for it in spec["containers"][0]["env"]}
    assert (env["HOME"], env["HF_HOME"], env["LASTWORD_HOST"]) == ("/cache", "/cache/huggingface", "::")
    assert env.keys() >= {"USER", "LOGNAME", "HF_TOKEN"}
    assert not env.keys() & {"PATH", "LD_LIBRARY_PATH"}
    assert mounted(spec) == {
        "/lastword": {"emptyDir": {}},
        "/tmp": {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}},
        "/cache": {"hostPath": {"path": "/hub"}},
        "/model": CLAIM,
    }
    assert "/dev/shm" not in mounted(pod({"sharedMemory": ""}))


def test_the_engines_variables_and_mounts_replace_the_charts() -> None:
    own = [
        {"name": "BOTH", "value": "engine"},
        {"name": "HOME", "value": "/$(BOTH)"},
        {"name": "HF_TOKEN", "value": "mine"},
        {"name": "LASTWORD_LOG_FORMAT", "value": "text"},
    ]
    engine = {
        "env": own,
        "volumes": [{"name": "cache"} | CLAIM],
        "volumeMounts": [{"name": "cache", "mountPath": "/tmp"}],
    }
    spec = pod(engine, extraEnv=[{"name": "BOTH", "value": "extra"}], secrets={"hfToken": {"name": "hf"}})
    env = spec["containers"][0]["env"]
    assert env[-len(own) :] == own
    assert len({it["name"] for it in env}) == len(env)
    assert (mounted(spec)["/tmp"], mounted(spec)["/cache"]) == (CLAIM, {"emptyDir": {}})


def test_an_engine_changes_nothing_but_the_servers_pods_and_the_name_that_the_gateway_is_given() -> None:
    values = dict.fromkeys(["gateway", "ingress", "autoscaling", "podMonitor", "alerts", "dashboard"], ON)
    plain, wrapped = render(**values), render(**values, engine=VLLM | {"env": [{"name": "A", "value": "b"}]})
    args = plain["Deployment/lastword-gateway"]["spec"]["template"]["spec"]["containers"][0]["args"]
    assert args.pop().startswith("--served-model-name=")
    assert [name for name in plain | wrapped if plain.get(name) != wrapped.get(name)] == ["Deployment/lastword"]


def test_the_gateway_alone_makes_no_server() -> None:
    values = dict.fromkeys(["ingress", "autoscaling", "podMonitor", "alerts"], ON)
    objects = render(**values, gateway={"service": "vllm"}, gracePeriodSeconds=3, workload="StatefulSet")
    kinds = ["Deployment", "Service", "PodDisruptionBudget", "ServiceAccount", "Role", "RoleBinding"]
    others = {"Ingress/lastword", "PodMonitor/lastword", "PrometheusRule/lastword", "Secret/lastword-internal"}
    others |= {f"{kind}/lastword-store" for kind in ("Deployment", "Service", "NetworkPolicy")}
    assert objects.keys() == {f"{kind}/lastword-gateway" for kind in kinds} | others
    template = objects["Deployment/lastword-gateway"]["spec"]["template"]
    assert template["spec"]["containers"][0]["args"] == ["gateway", "--service=default/vllm"]
    paths = objects["Ingress/lastword"]["spec"]["rules"][0]["http"]["paths"]
    assert {it["backend"]["service"]["name"] for it in paths} == {"lastword-gateway"}
    scraped = objects["PodMonitor/lastword"]["spec"]["selector"]["matchLabels"]
    assert scraped.items() <= template["metadata"]["labels"].items()


def test_the_role_goes_beside_the_service_under_a_name_of_its_own() -> None:
    names = set()
    for namespace in ("models", "team-a", "team-b"):
        values = {"gateway": {"service": "models/vllm"}, "store": NO_VALKEY}
        text = helm("template", values, "lastword", f"--namespace={namespace}").stdout
        objects = {it["kind"]: it for it in yaml.safe_load_all(text) if it}
        role, binding = objects["Role"]["metadata"], objects["RoleBinding"]
        assert (binding["metadata"], role.get("namespace", namespace)) == (role, "models")
        assert binding["roleRef"]["name"] == role["name"]
        assert binding["subjects"] == [{"kind": "ServiceAccount", "name": "lastword-gateway", "namespace": namespace}]
        assert "--service=models/vllm" in objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"]
        names.add(role["name"])
    assert len(names) == 3


@pytest.mark.parametrize(
    ("service", "given"),
    [("vllm:service-port", "default/vllm:service-port"), ("vllm:80", "default/vllm:80"), ("a/vllm:80", "a/vllm:80")],
)
def test_a_services_port_reaches_the_gateway_and_not_the_role(service: str, given: str) -> None:
    objects = render(gateway={"service": service})
    assert pod_of(objects, "lastword-gateway")["containers"][0]["args"] == ["gateway", f"--service={given}"]
    (role,) = (it for it in objects.values() if it["kind"] == "Role")
    assert role["metadata"].get("namespace", "default") == given.partition("/")[0]
    assert role["rules"][1]["resourceNames"] == ["vllm"]


@pytest.mark.parametrize(("service", "names"), [("a", [["a", "b"]]), ("models/c", [["c"]]), ("other/e", [])])
def test_the_role_names_each_of_the_gateways_services_in_its_namespace(service: str, names: list[list[str]]) -> None:
    more = ["--service", "a:http,a:81,default/b, models/c:80,elsewhere/d"]
    (role,) = (it for it in render(gateway={"service": service, "extraArgs": more}).values() if it["kind"] == "Role")
    assert [it["resourceNames"] for it in role["rules"][1:]] == names


def test_the_gateway_alone_has_every_metric_of_its_dashboard_and_alerts(sim: Server, front: Front) -> None:
    objects = render(gateway={"service": "vllm"}, dashboard=ON, alerts=ON)
    (text,) = objects["ConfigMap/lastword-dashboard"]["data"].values()
    queries = [panel["targets"][0]["expr"] for panel in json.loads(text)["panels"]]
    queries += [rule["expr"] for rule in objects["PrometheusRule/lastword"]["spec"]["groups"][0]["rules"]]
    names = re.findall(r"([\w:]+)\{", " ".join(queries))
    assert "lastword_gateway_pods_ready" in names
    gateway = front(sim)
    for name in names:
        gateway.metric(name)


@pytest.mark.parametrize(
    ("values", "workload", "host"),
    [
        ({"engine": VLLM}, "deployment/lastword", "lastword"),
        ({"gateway": {"service": "vllm"}, "replicaCount": 1}, "deployment/lastword-gateway", "lastword-gateway"),
    ],
)
def test_the_notes_name_what_was_installed(values: Json, workload: str, host: str) -> None:
    notes = render_notes(values)
    assert f"rollout status {workload}\n" in notes
    assert f"http://{host}.llm.svc:8000/v1" in notes
    assert "With one replica" not in notes
    assert ("/lastword/lastword status" in notes) == ("engine" in values)
