"""Where the gateway sends a request: to its model, and back to the pod that has its conversation."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import Start, Wrap
from support import Front, Json, Serve, Server, fake_vllm, wait_until
from support.engines import CHAT


def ask(model: str, **fields: object) -> Json:
    return {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5} | fields


def listed(gateway: Server) -> dict[str, Json]:
    return {card.id: card.to_dict() for card in gateway.client.models.list()}


def port_of(server: Server) -> str:
    return server.api.rpartition(":")[2]


def test_it_lists_every_model_and_asks_only_the_pods_that_have_it(
    serve: Serve, start: Start, wrap: Wrap, front: Front
) -> None:
    ours = [serve(model="a"), serve(model="a"), serve(model="b")]
    theirs = [start(fake_vllm("--served-model-name=c")), wrap(fake_vllm("--served-model-name=d"))]
    gateway = front(*ours, *theirs)
    assert [card.id for card in gateway.client.models.list()] == gateway.status()["models"] == list("abcd")
    assert listed(gateway)["b"] == ours[2].request("GET", "/v1/models").json()["data"][0]
    assert listed(gateway)["c"].keys() == theirs[0].request("GET", "/v1/models").json()["data"][0].keys()
    for name in "abcd" * 3:
        assert gateway.request("POST", CHAT, ask(name)).json()["model"] == name
    assert gateway.request("POST", "/tokenize", {"model": "b", "prompt": "the"}).status == 200
    assert [pod.metric("lastword_http_responses_total", status="404") for pod in (*ours, theirs[1])] == [0] * 4
    assert gateway.request("POST", CHAT, ask("never seen")).status == 404


@pytest.mark.parametrize("route", [CHAT, "/v1/messages", "/tokenize"])
def test_a_request_is_held_for_a_model_whose_pods_are_away(serve: Serve, front: Front, route: str) -> None:
    away = serve(model="b")
    gateway = front(serve(model="a"), away)
    away.process.kill()
    gateway.wait_for_metric("lastword_gateway_pods_ready", 1)
    call = gateway.send(route, ask("b"))
    gateway.wait_for_status(held=1)
    assert 'No ready pod has the model "b"' in gateway.control("status").stdout
    assert list(listed(gateway)) == ["a", "b"]
    assert gateway.client.models.retrieve("b").id == "b"
    assert gateway.request("POST", CHAT, ask("a")).status == 200
    serve(model="b", port=port_of(away))
    assert call.reply().status == 200


def test_a_named_model_is_listed_and_waited_for_before_any_pod_has_it(serve: Serve, front: Front, vacant: int) -> None:
    assert listed(front(f"127.0.0.1:{vacant}")) == {}
    gateway = front(serve(model="a"), f"127.0.0.1:{vacant}", served_model_name=" b, c")
    assert list(listed(gateway)) == ["a", "b", "c"]
    # A poller must not keep awake what scales to zero.
    assert gateway.metric("lastword_requests_total") == 0
    call = gateway.send(CHAT, ask("b"))
    gateway.wait_for_status(held=1)
    serve(model="b", port=vacant)
    assert call.reply().json()["model"] == "b"


def sglang(name: str) -> list[str]:
    return fake_vllm("--dialect=sglang", f"--served-model-name={name}")


def test_an_engine_that_takes_any_name_serves_an_alias_and_its_name_before_an_upgrade(
    start: Start, front: Front
) -> None:
    old = start(sglang("v1"))
    gateway = front(old, served_model_name="alias")
    old.process.kill()
    gateway.wait_for_metric("lastword_gateway_pods_ready", 0)
    calls = [gateway.send(CHAT, ask(name)) for name in ("v1", "alias")]
    gateway.wait_for_status(held=2)
    start(sglang("v2"), old.port)
    assert [call.reply().status for call in calls] == [200, 200]


@pytest.mark.slow
@pytest.mark.parametrize("is_listed", [True, False])
def test_but_it_does_not_answer_for_another_model(start: Start, front: Front, is_listed: bool) -> None:
    if is_listed:
        gateway = front(start(sglang("a")), away := start(sglang("b")), hold_timeout="2s")
        away.process.kill()
        gateway.wait_for_metric("lastword_gateway_pods_ready", 1)
    else:
        gateway = front(start(sglang("a")), served_model_name="a,b", hold_timeout="2s")
    assert gateway.request("POST", CHAT, ask("b")).json()["error"]["code"] == "no_pod"


def test_the_404_of_a_pod_that_tells_no_names_does_not_end_the_wait(start: Start, front: Front) -> None:
    keyed = start(fake_vllm("--served-model-name=a", "--api-key=key"))
    gateway, key = front(keyed, served_model_name="b", hold_timeout="1s"), {"Authorization": "Bearer key"}
    assert gateway.status()["models"] == ["b"]
    assert [gateway.request("POST", CHAT, ask(name), key).status for name in "abc"] == [200, 503, 404]


def test_a_model_that_is_away_uses_up_only_its_own_places_to_wait(front: Front, vacant: int) -> None:
    gateway = front(f"127.0.0.1:{vacant}", served_model_name="a,b", max_held=1)
    for count, name in enumerate("ab", 1):
        gateway.send(CHAT, ask(name))
        gateway.wait_for_status(held=count)
    assert gateway.request("POST", CHAT, ask("a")).status == 429
    gateway.wait_for_log("Request ended", status=429, outcome="refused", error="queue_full")


def test_the_list_has_its_details_while_one_pod_of_a_model_is_frozen(serve: Serve, front: Front) -> None:
    pods = [serve(), serve()]
    gateway = front(*pods, silence_timeout="2s")
    for pod in pods:
        pod.process.send_signal(signal.SIGSTOP)
        assert "max_model_len" in listed(gateway)["sim"]
        pod.process.send_signal(signal.SIGCONT)
        wait_until(lambda: {it["reason"] for it in gateway.status()["pods"]} == {"it passes its probes"}, "both")


def test_a_cache_key_keeps_responses_on_one_pod(serve: Serve, front: Front) -> None:
    pods = [serve(), serve()]
    gateway = front(*pods)
    for number in range(12):
        gateway.client.responses.create(model="sim", input=str(number), max_output_tokens=16, prompt_cache_key="key")
    assert sorted(pod.metric("lastword_http_responses_total", status="200") > 0 for pod in pods) == [False, True]


def test_a_wrong_key_for_the_list_gets_the_pods_401(serve: Serve, front: Front) -> None:
    gateway = front(serve(api_key="key"))
    assert gateway.request("GET", "/v1/models").status == 401
    assert gateway.request("GET", "/v1/models", headers={"Authorization": "Bearer key"}).json()["data"]


@pytest.mark.slow
@pytest.mark.parametrize("at_once", [1, 60])
def test_second_turns_hit_the_cache_through_another_gateway(serve: Serve, front: Front, at_once: int) -> None:
    pods = [serve(devices="sim:2ms"), serve(devices="sim:2ms")]
    first, second = front(*pods), front(*reversed(pods))
    # What all share is cached everywhere, so a hit must reach past it.
    system = {"role": "system", "content": "the last word " * 20}

    def turn(gateway: Server, messages: list[Json]) -> Json:
        return gateway.request("POST", CHAT, {"messages": messages, "max_tokens": 40}).json()

    def hits(chat: int) -> bool:
        messages = [system, {"role": "user", "content": random.Random(chat).randbytes(40).hex()}]
        answer = turn(first, messages)
        later = turn(second, [*messages, answer["choices"][0]["message"], {"role": "user", "content": "And then?"}])
        return bool(later["usage"]["prompt_tokens_details"]["cached_tokens"] > answer["usage"]["prompt_tokens"] - 16)

    with ThreadPoolExecutor(at_once) as pool:
        count = sum(pool.map(hits, range(60)))
    wait_until(lambda: not any(pod.status()["in_flight"] for pod in pods), "the last to end")
    shares = [pod.status()["outcomes"]["completed"] for pod in pods]
    print(f"{count} of 60 second turns hit, and the pods served {shares}")
    assert count >= 54
    assert sum(shares) == 120
    assert max(shares) <= 90


def test_with_no_affinity_one_conversation_is_spread_by_load(serve: Serve, front: Front) -> None:
    pods = [serve(devices="sim:20ms"), serve(devices="sim:20ms")]
    gateway = front(*pods, no_affinity=True)
    for _ in range(2):
        next(gateway.send(CHAT, ask("sim", max_tokens=5000, stream=True)).chunks())
    assert [pod.status()["in_flight"] for pod in pods] == [1, 1]


def test_usage_tells_what_came_from_the_cache(serve: Serve) -> None:
    server, uncached = serve(), serve(no_prefix_cache=True)
    body = {"messages": [{"role": "user", "content": "the last word " * 30}], "max_tokens": 3}

    def cached(server: Server, **fields: object) -> int:
        usage = server.client.chat.completions.create(model="sim", **body, **fields).usage
        assert usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
        return usage.prompt_tokens_details.cached_tokens

    assert cached(server, n=3) == 0
    found = cached(server)
    assert found > 64
    assert cached(server, n=3) == found
    assert [cached(uncached), cached(uncached)] == [0, 0]
    *_, last = server.send(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}}).chunks()
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": found}
    response = server.client.responses.create(model="sim", input=body["messages"], max_output_tokens=16)
    assert response.usage.input_tokens_details.cached_tokens == found


def test_the_address_of_every_family_serves_ipv6_and_ipv4(serve: Serve) -> None:
    with Server("gateway", backends=f"[::1]:{port_of(serve(host='::'))}", host="::") as gateway:
        gateway.wait_ready()
        for host in ("[::1]", "127.0.0.1"):
            assert gateway.send(CHAT, ask("sim"), via=f"{host}:{port_of(gateway)}").reply().status == 200
