"""Which port of a Service the gateway calls, and how it follows the Service's endpoints."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from support import Json, Serve, Server, completion, text_of, undisturbed, wait_until
from support.fakes.cluster import Cluster, endpoint_slice, failure, running_cluster
from support.steering import wait_for_pod


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[Cluster]:
    with running_cluster(tmp_path) as cluster:
        yield cluster


def port_of(pod: Server) -> int:
    return int(pod.api.rpartition(":")[2])


def slice_of(pod: Server, **conditions: bool) -> Json:
    return endpoint_slice(f"pod-{port_of(pod)}", {"http": port_of(pod)}, **conditions)


def urls(gateway: Server) -> list[str]:
    return [pod["url"] for pod in gateway.status()["pods"]]


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "reversed"])
@pytest.mark.parametrize(
    ("api", "others", "named", "service"),
    [
        pytest.param("anything", ["udp-stats"], "", None, id="the only one of TCP"),
        pytest.param("http", ["api"], "", {"api": 81, "http": 80}, id="http"),
        pytest.param("http-api", ["http-metrics", "grpc", "zmq", "admin"], "", None, id="the only one left"),
        pytest.param("web", ["api"], "", {"web": 80, "api": 81}, id="the Service's first"),
        pytest.param("web", ["http"], ":web", None, id="by name"),
        pytest.param("web", ["http"], ":{port}", None, id="by the pod's number"),
        pytest.param("web", ["http"], ":80", {"http": 81, "web": 80}, id="by the Service's number"),
    ],
)
def test_the_apis_port_is_chosen_whatever_the_order_in_the_slice(
    cluster: Cluster,
    sim: Server,
    vacant: int,
    api: str,
    others: list[str],
    named: str,
    service: dict[str, int] | None,
    order: int,
) -> None:
    ports = [(api, port_of(sim)), *((name, vacant) for name in others)]
    cluster.service_ports = service
    cluster.put(endpoint_slice("pod", dict(ports[::order])))
    with Server("gateway", service="ours/llm" + named.format(port=port_of(sim)), env=cluster.env) as gateway:
        assert wait_until(lambda: urls(gateway), "a pod") == [f"http://{sim.api}"]
        assert undisturbed(gateway, completion(5)) == undisturbed(sim, completion(5))
        is_guess = api == "web" and not named
        assert any(line["level"] == "WARN" and "port" in line["message"] for line in gateway.logs()) == is_guess


def test_an_ambiguous_port_is_not_guessed_and_the_log_names_the_choices(
    cluster: Cluster, sim: Server, vacant: int
) -> None:
    cluster.put(endpoint_slice("pod", {"inference": port_of(sim), "dashboard": vacant}))
    with Server("gateway", service="ours/llm", env=cluster.env) as gateway:
        line = wait_until(lambda: next((it for it in gateway.lines if "has several ports" in it), None), "the error")
        assert all(word in line for word in ("ERROR", "inference", "dashboard")), line
        assert urls(gateway) == []


def test_a_named_port_that_is_missing_is_not_replaced_by_another(cluster: Cluster, sim: Server) -> None:
    cluster.put(slice_of(sim))
    with Server("gateway", service="ours/llm:web", env=cluster.env) as gateway:
        wait_until(lambda: [it for it in gateway.logs() if it["level"] != "INFO" and "web" in str(it)], "the log")
        assert urls(gateway) == []


@pytest.mark.slow
def test_a_pod_that_kubernetes_calls_unready_gives_up_its_work_until_it_is_ready(
    cluster: Cluster, serve: Serve, sim: Server
) -> None:
    pod, body = serve(devices="sim:50ms"), completion(600)
    cluster.put(slice_of(pod, ready=True))
    with Server("gateway", service="ours/llm", env=cluster.env) as gateway:
        wait_for_pod(gateway, pod.api, health="ready")
        chunks = gateway.send("/v1/completions", body).chunks()
        first = next(chunks)
        cluster.put(slice_of(sim, ready=True))
        wait_for_pod(gateway, sim.api, health="ready")
        cluster.put(slice_of(pod, ready=False))
        wait_for_pod(gateway, pod.api, health="leaving")
        assert text_of([first, *chunks]) == undisturbed(sim, body)
        assert gateway.metric("lastword_moves_total", cause="pod_draining") == 1

        cluster.put(slice_of(sim, ready=False))
        gateway.wait_for_metric("lastword_gateway_pods_ready", 0)
        held = gateway.send("/v1/completions", completion(2))
        gateway.wait_for_status(held=1)
        cluster.put(slice_of(pod, ready=True))
        assert text_of(held.chunks()) == undisturbed(sim, completion(2))


REFUSALS: dict[str, tuple[int, object]] = {
    "an event: the version is too large": (200, {"type": "ERROR", "object": failure(504, "Timeout")}),
    "an event: the version has expired": (200, {"type": "ERROR", "object": failure(410, "Expired")}),
    "a status: the version is too large": (504, failure(504, "Timeout")),
    "a line that is no event": (200, "<html>"),
}


@pytest.mark.slow
@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_watch_that_cannot_go_on_is_followed_by_a_new_list(
    cluster: Cluster, sim: Server, vacant: int, refusal: str
) -> None:
    cluster.put(endpoint_slice("old", {"http": vacant}))
    with Server("gateway", service="ours/llm", env=cluster.env) as gateway:
        wait_for_pod(gateway, f":{vacant}")
        cluster.restore(slice_of(sim), REFUSALS[refusal])
        wait_until(lambda: urls(gateway) == [f"http://{sim.api}"], "only the new pod")
        assert undisturbed(gateway, completion(5)) == undisturbed(sim, completion(5))
