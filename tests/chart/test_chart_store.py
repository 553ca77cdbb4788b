"""The chart gives the pods that clients call a store: its own Valkey, or the one at a URL in a Secret."""

import base64

import pytest

from support import Json, Serve
from support.chart import NO_VALKEY, helm, objects_in, pod_of, render, render_notes
from support.redis import running_redis

ON = {"enabled": True}
SHARED: Json = {"url": {"name": "redis"}}
VALKEY = "Deployment/lastword-store"
LIMITS: Json = {"retention": "1h30m", "size": "1Gi", "maxResponse": "16KiB"}
VLLM = {"image": "vllm", "command": ["vllm", "serve", "Qwen/Qwen3-8B"]}


def store_settings(**values: object) -> dict[str, Json]:
    """The store's variables in each workload's pods."""
    found = {}
    for name, it in render(**values).items():
        if "template" in it.get("spec", {}) and name != VALKEY:
            (container,) = it["spec"]["template"]["spec"]["containers"]
            assert not any("store" in word for word in container["args"])
            settings = [it for it in container["env"] if "STORE" in it["name"]]
            found[name] = {it["name"]: it.get("value") or it["valueFrom"]["secretKeyRef"] for it in settings}
    return found


@pytest.mark.parametrize(
    ("values", "workloads"),
    [
        ({}, ["Deployment/lastword"]),
        ({"workload": "StatefulSet"}, ["StatefulSet/lastword"]),
        ({"gateway": ON}, ["Deployment/lastword", "Deployment/lastword-gateway"]),
        ({"gateway": ON, "engine": VLLM}, ["Deployment/lastword", "Deployment/lastword-gateway"]),
        ({"gateway": {"service": "vllm"}}, ["Deployment/lastword-gateway"]),
    ],
)
def test_only_the_pods_that_clients_call_get_the_store(values: Json, workloads: list[str]) -> None:
    expected = {
        "LASTWORD_STORE": {"name": "redis", "key": "url"},
        "LASTWORD_STORE_RETENTION": "1h30m",
        "LASTWORD_STORE_SIZE": "1Gi",
        "LASTWORD_MAX_STORED_RESPONSE": "16KiB",
    }
    none: Json = {name: {} for name in workloads}
    assert store_settings(**values, store=SHARED | LIMITS) == none | {workloads[-1]: expected}
    own = {"LASTWORD_STORE": "redis://:$(VALKEY_PASSWORD)@lastword-store.default.svc:6379"}
    assert store_settings(**values) == none | {workloads[-1]: own}
    assert store_settings(**values, store=NO_VALKEY) == none
    assert [VALKEY in render(**values, store=it) for it in ({}, SHARED, NO_VALKEY)] == [True, False, False]


@pytest.mark.parametrize(("values", "caller"), [({}, "server"), ({"gateway": ON}, "gateway")])
def test_the_charts_valkey_is_closed_to_other_pods_and_has_a_password(values: Json, caller: str) -> None:
    objects = render(**values)
    (rule,) = objects["NetworkPolicy/lastword-store"]["spec"]["ingress"]
    assert [it["podSelector"]["matchLabels"]["app.kubernetes.io/component"] for it in rule["from"]] == [caller]
    (container,) = pod_of(objects, "lastword-store")["containers"]
    assert container["args"][:2] == ["--requirepass", "$(VALKEY_PASSWORD)"]
    assert container["env"][0]["valueFrom"]["secretKeyRef"] == {"name": "lastword-internal", "key": "store-password"}
    secrets = [objects_in(helm("template", values, "lastword").stdout)["Secret/lastword-internal"] for _ in range(2)]
    passwords = {it["data"]["store-password"] for it in secrets if it["immutable"]}
    assert [len(base64.b64decode(it)) for it in passwords] == [40, 40]
    assert not any(name.startswith("Secret/") for name in render(**values, secrets={"internal": {"name": "own"}}))


def test_it_needs_no_storage_class_takes_a_volume_and_stays_through_a_rollout() -> None:
    usual, claim = render(), {"persistentVolumeClaim": {"claimName": "responses"}}
    assert pod_of(usual, "lastword-store")["volumes"] == [{"name": "data", "emptyDir": {}}]
    assert pod_of(render(store={"valkey": {"volume": claim}}), "lastword-store")["volumes"] == [
        {"name": "data"} | claim
    ]
    rolled = render(image={"tag": "next"}, podAnnotations={"rollout": "2"}, podLabels={"a": "b"}, gateway=ON)
    assert rolled[VALKEY]["spec"] == usual[VALKEY]["spec"]
    assert "app.kubernetes.io/version" not in usual[VALKEY]["spec"]["template"]["metadata"]["labels"]


@pytest.mark.parametrize("values", [{}, {"engine": VLLM}])
def test_every_pod_mounts_the_secret_of_named_keys_so_that_it_can_change(values: Json) -> None:
    objects = render(**values, gateway=ON, secrets={"apiKeys": {"name": "team"}})
    for pod in (pod_of(objects), pod_of(objects, "lastword-gateway")):
        (container,) = pod["containers"]
        assert {"name": "LASTWORD_API_KEY_FILE", "value": "/api-keys/keys"} in container["env"]
        assert {"name": "api-keys", "mountPath": "/api-keys", "readOnly": True} in container["volumeMounts"]
        secret = {"secretName": "team", "items": [{"key": "keys", "path": "keys"}]}
        assert {"name": "api-keys", "secret": secret} in pod["volumes"]


def test_the_url_can_be_under_another_key() -> None:
    secret = {"name": "redis", "key": "uri"}
    assert store_settings(store={"url": secret}) == {"Deployment/lastword": {"LASTWORD_STORE": secret}}


@pytest.mark.parametrize(
    "store",
    [{"url": "redis://redis"}, {"url": {"name": "redis://redis"}}, {"retention": "soon"}, {"size": "64 potatoes"}],
)
def test_a_url_outside_a_secret_and_a_bad_amount_are_refused(store: Json) -> None:
    result = helm("template", {"store": store})
    assert result.returncode != 0
    assert "schema" in result.stderr
    assert next(iter(store)) in result.stderr


@pytest.mark.redis
def test_two_servers_with_the_rendered_environment_share_a_response(serve: Serve) -> None:
    (settings,) = store_settings(store=SHARED | LIMITS).values()
    with running_redis() as redis:
        first, second = (serve(env=settings | {"LASTWORD_STORE": redis.url}) for _ in range(2))
        made = first.client.responses.create(model="sim", input="the last word", max_output_tokens=16)
        assert second.client.responses.retrieve(made.id).output_text == made.output_text != ""
        assert 3600 < max(int(redis.command("ttl", key)) for key in redis.command("keys", "*").split()) <= 5400
        refusal = first.request("POST", "/v1/responses", {"input": " the" * 5000, "max_output_tokens": 16})
        assert (refusal.status, refusal.json()["error"]["code"]) == (413, "response_too_large")


@pytest.mark.parametrize(
    ("values", "warns"),
    [
        ({}, True),
        ({"replicaCount": 1}, False),
        ({"replicaCount": 1, "autoscaling": ON}, True),
        ({"replicaCount": 1, "gateway": ON}, True),
        ({"replicaCount": 4, "gateway": ON | {"replicaCount": 1}}, False),
        ({"gateway": {"service": "vllm"}}, True),
        ({"store": LIMITS}, True),
        ({"store": SHARED}, False),
        ({"extraEnv": [{"name": "LASTWORD_STORE", "value": "redis://redis"}]}, False),
    ],
)
def test_the_notes_warn_when_several_replicas_answer_and_share_no_store(values: Json, warns: bool) -> None:
    assert "share no store" not in render_notes(values)
    assert ("share no store" in render_notes(values | {"store": values.get("store", {}) | NO_VALKEY})) == warns
