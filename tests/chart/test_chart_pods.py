"""What the chart's pods run as, mount and request, and how they live in a mesh."""

import json
import re

import pytest

from support import Json, Server
from support.chart import ON, VLLM, pod_of, refusal, render

GATEWAY = "lastword-gateway"


def accounts(objects: dict[str, Json]) -> dict[str, Json | None]:
    """The annotations of each account that is made."""
    made = [it["metadata"] for it in objects.values() if it["kind"] == "ServiceAccount"]
    return {it["name"]: it.get("annotations") for it in made}


def test_by_default_a_server_keeps_the_namespaces_account_and_only_the_gateway_has_a_token() -> None:
    objects = render(gateway=ON)
    pods = [pod_of(objects), pod_of(objects, GATEWAY)]
    found = [(it.get("serviceAccountName"), it["automountServiceAccountToken"]) for it in pods]
    assert (found, accounts(objects)) == ([(None, False), (GATEWAY, True)], {GATEWAY: None})


def test_an_account_is_made_or_taken_and_the_role_follows_the_gateways() -> None:
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/models"}
    objects = render(
        serviceAccount={"create": True, "annotations": role, "automountToken": True},
        gateway=ON | {"serviceAccount": {"create": False, "name": "123"}},
    )
    assert accounts(objects) == {"lastword": role}
    assert pod_of(objects).items() >= {"serviceAccountName": "lastword", "automountServiceAccountToken": True}.items()
    (subject,) = objects[f"RoleBinding/{GATEWAY}"]["subjects"]
    assert pod_of(objects, GATEWAY)["serviceAccountName"] == subject["name"] == "123"
    taken = render(serviceAccount={"name": "models"})
    assert (pod_of(taken)["serviceAccountName"], accounts(taken)) == ("models", {})


@pytest.mark.parametrize("component", ["serve", "wrap", "gateway"])
def test_extra_volumes_and_init_containers_reach_their_own_pods_only(component: str) -> None:
    volume, mount = {"name": "mine", "emptyDir": {}}, {"name": "mine", "mountPath": "/cache"}
    fetch, as_root = {"name": "fetch", "image": "a"}, {"name": "chown", "image": "b", "securityContext": {}}
    extra = {"extraVolumes": [volume], "extraVolumeMounts": [mount], "initContainers": [fetch, as_root]}
    values = {"serve": extra, "wrap": extra | {"engine": VLLM}, "gateway": {"gateway": ON | extra}}[component]
    objects = render(**{"gateway": ON} | values)
    names = [GATEWAY, "lastword"] if component == "gateway" else ["lastword", GATEWAY]
    own, other = (pod_of(objects, it) for it in names)
    (container,) = own["containers"]
    assert own["volumes"][-1] == volume
    assert [it for it in container["volumeMounts"] if it["mountPath"] == "/cache"] == [mount]
    assert own["initContainers"][-2:] == [fetch | {"securityContext": container["securityContext"]}, as_root]
    assert len(own["initContainers"]) == (3 if component == "wrap" else 2)
    assert ("initContainers" in other, volume in other.get("volumes", [])) == (False, False)


def test_a_volume_for_saved_prefixes_reaches_the_server_alone() -> None:
    claim = {"persistentVolumeClaim": {"claimName": "prefixes"}}
    objects = render(kvCache={"volume": claim, "size": "4Gi"}, gateway=ON)
    (container,) = pod_of(objects)["containers"]
    assert {"name": "kv-cache"} | claim in pod_of(objects)["volumes"]
    assert {"name": "kv-cache", "mountPath": "/kv-cache"} in container["volumeMounts"]
    assert container["args"][-2:] == ["--kv-cache-dir=/kv-cache", "--kv-cache-dir-size=4Gi"]
    assert "kv-cache" not in json.dumps([pod_of(objects, GATEWAY), pod_of(render())])
    assert "kvCache.volume is for lastword's own engine" in refusal(kvCache={"volume": claim}, engine=VLLM)


def test_the_gateway_requests_cpu_and_memory_unless_it_has_resources_of_its_own() -> None:
    def resources(**gateway: object) -> Json:
        return pod_of(render(gateway=ON | gateway), GATEWAY)["containers"][0]["resources"]

    assert resources() == {"requests": {"cpu": "250m", "memory": "128Mi"}}
    # A default request above this limit would make the pod invalid.
    assert resources(resources={"limits": {"memory": "96Mi"}}) == {"limits": {"memory": "96Mi"}}


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ({"model": {"id": "a/b"}}, ["a/b"]),
        ({"model": {"servedName": "a: b"}}, ["a: b"]),
        ({"extraArgs": ["--served-model-name", "mine"]}, ["mine"]),
        ({"gateway": ON | {"extraArgs": ["--served-model-name=a,b"]}}, ["a,b"]),
        ({"model": {"servedName": "a,b"}}, []),
        ({"engine": VLLM}, []),
    ],
)
def test_the_gateway_is_given_the_models_name_where_the_chart_knows_it(values: Json, names: list[str]) -> None:
    args = pod_of(render(**{"gateway": ON} | values), GATEWAY)["containers"][0]["args"]
    assert args[2:] == [f"--served-model-name={it}" for it in names]


def test_every_pod_listens_on_ipv6_and_ipv4_and_nothing_names_an_ipv4_address() -> None:
    objects = render(gateway=ON, networkPolicy=ON, mesh="istio")
    for name in ("lastword", GATEWAY):
        assert {"name": "LASTWORD_HOST", "value": "::"} in pod_of(objects, name)["containers"][0]["env"]
    assert not re.findall(r"\d+\.\d+\.\d+\.\d+|IPv4", json.dumps(objects))


def test_waiving_the_servers_grace_leaves_the_gateways_checked() -> None:
    short = {"gracePeriodSeconds": 15, "allowShortServerGrace": True, "gateway": ON | {"gracePeriodSeconds": 15}}
    assert "gateway.gracePeriodSeconds is 15" in refusal(**short)
    assert pod_of(render(**short, allowShortGrace=True), GATEWAY)["terminationGracePeriodSeconds"] == 15


def annotations(**values: object) -> Json:
    return render(**values)["Deployment/lastword"]["spec"]["template"]["metadata"]["annotations"]


def test_an_idle_istio_sidecar_stays_for_the_longest_withdraw() -> None:
    config = json.loads(annotations(mesh="istio", withdrawDelaySeconds=12)["proxy.istio.io/config"])
    assert config["proxyMetadata"] == {"EXIT_ON_ZERO_ACTIVE_CONNECTIONS": "true", "MINIMUM_DRAIN_DURATION": "17s"}


def test_istio_is_told_of_every_address_that_the_gateway_calls() -> None:
    objects = render(mesh="istio", gateway=ON, service={"port": 80})
    listed, service = (objects[f"Service/{it}"]["spec"] for it in ("lastword-pods", "lastword"))
    assert (listed["clusterIP"], listed["publishNotReadyAddresses"]) == ("None", True)
    assert (listed["selector"], service.get("clusterIP")) == (service["selector"], None)
    (port,), (container,) = listed["ports"], pod_of(objects)["containers"]
    assert (port["appProtocol"], port["port"]) == ("tcp", container["ports"][0]["containerPort"])


def test_prometheus_can_scrape_through_istios_agent(sim: Server) -> None:
    objects = render(mesh="istio", podMonitor=ON | {"throughSidecar": True}, networkPolicy=ON)
    pod = objects["Deployment/lastword"]["spec"]["template"]["metadata"]["annotations"]
    assert sim.request("GET", pod["prometheus.io/path"]).status == 200
    (rule,) = objects["PodMonitor/lastword"]["spec"]["podMetricsEndpoints"][0]["relabelings"]
    for host in ("10.0.0.1", "[fd00::1]"):
        matched = re.fullmatch(rule["regex"], f"{host}:{pod['prometheus.io/port']}")
        assert matched
        assert rule["replacement"].replace("${1}", matched[1]) == f"{host}:15020"
    assert {"protocol": "TCP", "port": 15020} in objects["NetworkPolicy/lastword"]["spec"]["ingress"][1]["ports"]


def test_every_linkerd_gets_the_same_word_on_native_sidecars() -> None:
    names = [f"config{it}.linkerd.io/proxy-enable-native-sidecar" for it in (".alpha", ".beta", "")]
    for given, expected in (({}, "true"), ({names[0]: "false"}, "false")):
        found = annotations(mesh="linkerd", podAnnotations=given)
        assert [found[it] for it in names] == [expected] * 3


@pytest.mark.parametrize(
    "values",
    [
        *({name: None} for name in ("engine", "kvCache", "store", "serviceAccount", "networkPolicy", "scaleToZero")),
        {"store": {"url": {"name": "redis", "key": None}}},
        {"gateway": ON | {"autoscaling": ON | {"maxReplicas": None}}},
        {"httpRoute": {"timeout": None}},
    ],
)
def test_a_release_that_lacks_a_default_is_told_how_to_upgrade(values: Json) -> None:
    # A null takes the chart's default away, as `helm upgrade --reuse-values` does.
    assert "--reset-then-reuse-values" in refusal(**values)


def test_a_list_or_a_switch_may_be_left_blank() -> None:
    blank = dict.fromkeys(["extraVolumes", "extraVolumeMounts", "initContainers"])
    assert render(**blank, allowShortServerGrace=None, gateway=ON | blank) == render(gateway=ON)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"serviceAccount": {"annotations": {"a": "b"}}}, "annotations needs serviceAccount.create"),
        ({"gateway": ON | {"serviceAccount": {"create": False}}}, "must name an existing account"),
        ({"gateway": ON, "serviceAccount": {"create": True, "name": GATEWAY}}, "both create"),
        ({"extraVolumes": [{"name": "cache", "emptyDir": {}}]}, "two volumes named cache"),
        ({"podMonitor": ON | {"throughSidecar": True}}, "needs `mesh: istio`"),
    ],
)
def test_values_that_cannot_work_are_refused(values: Json, message: str) -> None:
    assert message in refusal(**values)
