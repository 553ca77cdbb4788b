"""The chart's values for a change of weights, and for the trial generation."""

import pytest
import yaml

from support import ROOT, Json
from support.chart import ON, VLLM, pod_of, refusal, render

GATEWAY = "lastword-gateway"
PROMPTS = {"prompts": [{"prompt": "What is 2 + 2?\nBe brief.\n", "expect": 4}, {"prompt": 'Say "a: b"', "expect": "a"}]}
LINES = 'What is 2 + 2? Be brief.  => 4\nSay "a: b" => a'


def container(values: Json, name: str = "lastword") -> Json:
    return pod_of(render(**values), name)["containers"][0]


def variable(name: str, values: Json, deployment: str = "lastword") -> str | None:
    return {it["name"]: it.get("value") for it in container(values, deployment)["env"]}.get(f"LASTWORD_{name}")


@pytest.mark.parametrize("name", ["spot", "vllm", "sglang"])
def test_our_own_values_let_a_long_answer_finish_on_an_old_pod(name: str) -> None:
    values = yaml.safe_load((ROOT / f"helm/values-{name}.yaml").read_text())
    assert pod_of(render(**values))["terminationGracePeriodSeconds"] >= 600


@pytest.mark.parametrize(("replicas", "flags"), [(1, ["--hold-timeout=1000s"]), (2, [])])
def test_with_one_replica_a_request_is_held_through_its_drain_and_a_load(replicas: int, flags: list[str]) -> None:
    values = {"gateway": ON, "replicaCount": replicas, "startupSeconds": 400}
    assert [it for it in container(values, GATEWAY)["args"] if it.startswith("--hold-timeout")] == flags


@pytest.mark.parametrize("engine", [{}, {"engine": VLLM}], ids=["serve", "wrap"])
@pytest.mark.parametrize(("version", "label"), [("week 2", "week 2"), (20270101, "20270101"), ("", None), (None, None)])
def test_the_models_version_is_shown_as_it_was_written(engine: Json, version: object, label: str | None) -> None:
    assert variable("MODEL_LABEL", engine | {"model": {"version": version}}) == label


def test_prompts_go_to_whoever_tries_the_pods() -> None:
    ours, stock = ({"trial": PROMPTS, "gateway": it} for it in (ON, {"service": "models/vllm"}))
    assert (variable("TRIAL_PROMPT", ours), variable("TRIAL_PROMPT", ours, GATEWAY)) == (LINES, None)
    assert variable("TRIAL_PROMPT", stock, GATEWAY) == LINES
    assert "expect" in refusal(trial={"prompts": [{"prompt": "Hi"}]})


@pytest.mark.parametrize(("gateway", "value"), [({}, None), ({"continueOnNewWeights": True}, "true")])
def test_an_answer_goes_on_with_new_weights_only_if_that_is_asked_for(gateway: Json, value: str | None) -> None:
    assert variable("CONTINUE_ON_NEW_WEIGHTS", {"gateway": ON | gateway}, GATEWAY) == value
