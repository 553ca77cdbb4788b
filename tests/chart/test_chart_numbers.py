"""Numbers come out as they were written. Helm reads a file's as floats, and those of `--set` as integers or text."""

import json
import re
from collections.abc import Iterator

import pytest

from support import Json
from support.chart import ON, ROUTE, VLLM, ZERO, helm, objects_in, pod_of, refusal, render, steady

GATEWAY = "lastword-gateway"
BIG = 20261231


def settings(value: object, path: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, it in value.items():
            yield from settings(it, f"{path}.{name}".lstrip("."))
    elif isinstance(value, list):
        for at, it in enumerate(value):
            yield from settings(it, f"{path}[{at}]")
    else:
        yield f"--set={path}={value if isinstance(value, str) else json.dumps(value)}"


def render_both_ways(**values: object) -> dict[str, Json]:
    from_file, from_flags = helm("template", values, "lastword"), helm("template", {}, "lastword", *settings(values))
    assert (from_file.stderr, from_flags.stderr) == ("", "")
    assert steady(from_file.stdout) == steady(from_flags.stdout)
    assert not re.findall(r".*(?:\de[-+]\d\d\b|%!).*", from_file.stdout)
    return objects_in(from_file.stdout)


@pytest.mark.parametrize("tag", [0, 7, BIG, 20261231155312])
def test_a_tag(tag: int) -> None:
    shared = render_both_ways(image={"tag": tag}, gateway=ON, engine=VLLM)
    own = render_both_ways(image={"tag": "other"}, gateway=ON | {"image": {"tag": tag}})
    containers = [pod_of(shared)["initContainers"], *(pod_of(it, GATEWAY)["containers"] for it in (shared, own))]
    assert [it[0]["image"] for it in containers] == [f"lastword:{tag}"] * 3


@pytest.mark.parametrize("engine", [{}, VLLM])
def test_arguments_and_variables(engine: Json) -> None:
    numbers, words = [0, -BIG, 0.25, 1234567.5, 2**53 - 1], ["0", "-20261231", "0.25", "1234567.5", "9007199254740991"]
    given, variables = (
        [{"name": f"V{at}", "value": it} for at, it in enumerate(values)] for values in (numbers, words)
    )
    fetch = {"name": "fetch", "image": "a", "command": numbers, "args": numbers, "env": given}
    own = {"extraArgs": numbers, "initContainers": [fetch]}
    env = {"engine": engine | {"env": given[2:]}, "extraEnv": given[:2]} if engine else {"extraEnv": given}
    objects = render_both_ways(**own, **env, gateway=ON | own)
    assert pod_of(objects)["containers"][0]["env"][-len(words) :] == variables
    assert variables[1] in pod_of(objects, GATEWAY)["containers"][0]["env"]
    for pod in (pod_of(objects), pod_of(objects, GATEWAY)):
        args, init = pod["containers"][0]["args"], pod["initContainers"][-1]
        assert args[args.index("0") :][: len(words)] == init["command"] == init["args"] == words
        assert init["env"] == variables


def test_a_variable_with_no_value_is_left_as_it_is() -> None:
    variables = [{"name": "EMPTY"}, {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]
    assert pod_of(render(extraEnv=variables))["containers"][0]["env"][-2:] == variables


def test_labels_and_annotations_are_text() -> None:
    given, texts = {"big": BIG, "zero": 0, "flag": False}, {"big": "20261231", "zero": "0", "flag": "false"}
    annotated, labelled = {"annotations": given}, ON | {"labels": given}
    objects = render_both_ways(
        podLabels=given,
        podAnnotations=given,
        nodeSelector=given,
        service=annotated,
        serviceAccount={"create": True} | annotated,
        gateway=ON | {"serviceAccount": annotated, "nodeSelector": given},
        ingress=ON | annotated,
        httpRoute=ROUTE | annotated,
        alerts=labelled,
        podMonitor=labelled,
    )
    pods = [objects[f"Deployment/{it}"]["spec"]["template"] for it in ("lastword", GATEWAY)]
    names = [f"Service/{GATEWAY}", f"ServiceAccount/{GATEWAY}", "ServiceAccount/lastword"]
    annotated_objects = [*pods, *(objects[it] for it in [*names, "Ingress/lastword", "HTTPRoute/lastword"])]
    labelled_objects = [*pods, objects["PrometheusRule/lastword"], objects["PodMonitor/lastword"]]
    found = [it["metadata"]["annotations"] for it in annotated_objects]
    found += [it["metadata"]["labels"] for it in labelled_objects] + [it["spec"]["nodeSelector"] for it in pods]
    assert [it for it in found if not texts.items() <= it.items()] == []


def test_an_annotation_of_zero_wins_over_the_charts_own() -> None:
    name = "nginx.ingress.kubernetes.io/proxy-body-size"
    assert render(ingress=ON | {"annotations": {name: 0}})["Ingress/lastword"]["metadata"]["annotations"][name] == "0"


@pytest.mark.parametrize(
    "mode",
    [
        {"mesh": "istio"},
        {"mesh": "linkerd", "engine": VLLM},
        {"autoscaling": ON | {"minReplicas": BIG, "maxReplicas": BIG, "target": BIG}},
        {"podMonitor": ON, "scaleToZero": ZERO | {"idleSeconds": BIG, "holdSeconds": 2 * BIG}},
    ],
)
def test_counts_and_times(mode: Json) -> None:
    names = ["replicaCount", "maxNumSeqs", "maxQueue", "withdrawDelaySeconds", "maxGenerationSeconds", "startupSeconds"]
    scaling = ON | dict.fromkeys(["minReplicas", "maxReplicas", "targetCPUUtilization"], BIG)
    values = dict.fromkeys(names, BIG) | {
        "gracePeriodSeconds": 3 * BIG,
        "rollout": {"maxSurge": BIG, "maxUnavailable": BIG},
        "podDisruptionBudget": {"maxUnavailable": BIG},
        "model": {"version": BIG},
        "resources": {"limits": {"memory": 21474836480}},
        "podSecurityContext": {"runAsUser": 1000660000},
        "extraVolumes": [{"name": "mine", "emptyDir": {"sizeLimit": BIG}}],
        "gateway": ON | {"gracePeriodSeconds": 3 * BIG, "autoscaling": scaling},
        "alerts": ON,
        "ingress": ON,
    }
    objects = render_both_ways(**values | mode)
    pod = pod_of(objects)
    assert (pod["terminationGracePeriodSeconds"], pod["securityContext"]["runAsUser"]) == (3 * BIG, 1000660000)
    assert f"--max-queue={BIG}" in pod["containers"][0]["args"]
    assert objects["PodDisruptionBudget/lastword"]["spec"]["maxUnavailable"] == BIG


@pytest.mark.parametrize("seed", [2**53 + 1, -(2**53) - 1])
def test_a_number_that_helm_has_rounded_is_refused(seed: int) -> None:
    assert "Put it in quotes" in refusal(extraArgs=["--seed", seed])
    assert pod_of(render(extraArgs=["--seed", str(seed)]))["containers"][0]["args"][-1] == str(seed)
    assert f'- "{seed}"\n' in helm("template", {}, "lastword", f"--set=extraArgs[0]={seed}").stdout
