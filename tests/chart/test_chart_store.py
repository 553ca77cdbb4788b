"""The chart gives every pod the store, keeps its URL in a Secret, and warns when replicas share none."""

import pytest

from support import Json, Serve
from support.chart import helm, render, render_notes
from support.redis import running_redis

ON = {"enabled": True}
SHARED: Json = {"url": {"name": "redis"}}
LIMITS: Json = {"retention": "1h30m", "size": "1Gi", "maxResponse": "16KiB"}
VLLM = {"image": "vllm", "command": ["vllm", "serve", "Qwen/Qwen3-8B"]}


def store_settings(**values: object) -> dict[str, Json]:
    """The store's variables in each workload's pods."""
    found = {}
    for name, it in render(**values).items():
        if "template" in it.get("spec", {}):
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
def test_every_pod_gets_what_was_set_and_nothing_otherwise(values: Json, workloads: list[str]) -> None:
    expected = {
        "LASTWORD_STORE": {"name": "redis", "key": "url"},
        "LASTWORD_STORE_RETENTION": "1h30m",
        "LASTWORD_STORE_SIZE": "1Gi",
        "LASTWORD_MAX_STORED_RESPONSE": "16KiB",
    }
    assert store_settings(**values, store=SHARED | LIMITS) == dict.fromkeys(workloads, expected)
    assert store_settings(**values) == {name: {} for name in workloads}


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
    assert ("share no store" in render_notes(values)) == warns
