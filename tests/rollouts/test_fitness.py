"""A pod that passes its probes and is not fit to serve: at its start, and in service."""

import itertools
import random
import time
from pathlib import Path

import pytest

from conftest import Start, Wrap
from lastword_check import chat
from support import Engine, Front, Server, fake_vllm, fronting, run, wait_until
from support.engines import CHAT, Answer, assert_follows, assert_reply_follows, busy
from support.fakes.cluster import endpoint_slice, running_cluster
from support.steering import healths, spoil, wait_for_pod

CAUSES = {"errors": "no kernel image is available", "nan": "gave NaN", "shuffled": "gave garbage"}
OFTEN = {"trial_every": "200ms"}
SHORT = chat("Hi", max_tokens=20)


def fitness_of(gateway: Server, pod: Engine | Server) -> str:
    """With a request first, since an idle pod is not tried."""
    gateway.request("POST", CHAT, chat("Hi", max_tokens=1))
    return str(wait_for_pod(gateway, pod.api)["fitness"])


@pytest.mark.parametrize("flaw", CAUSES)
def test_wrap_never_turns_ready_and_leaves_the_cause(flaw: str, tmp_path: Path) -> None:
    (message := tmp_path / "termination-log").touch()
    with Server("wrap", engine=fake_vllm(f"--flaw={flaw}"), stall_timeout="2s", termination_log=message) as pod:
        assert CAUSES[flaw] in pod.wait_for_log("Pod failed its trial")["cause"]
        wait_until(lambda: CAUSES[flaw] in pod.request("GET", "/health/ready").text, "readiness to say why")
        assert CAUSES[flaw] in pod.control("status").stdout
        assert pod.wait_exit() == 1
        assert not pod.logs("Worker ready")
    assert CAUSES[flaw] in message.read_text()


@pytest.mark.parametrize("flags", [{"trial": "lenient"}, {"trial": "off"}, {}])
def test_random_weights_that_were_asked_for_pass(wrap: Wrap, flags: dict[str, str]) -> None:
    command = fake_vllm("--flaw=shuffled", *([] if flags else ["--load-format=dummy"]))
    assert wrap(command, **flags).request("POST", CHAT, SHORT).status == 200


def test_an_engine_that_only_embeds_is_never_asked_to_generate(wrap: Wrap) -> None:
    pod = wrap(fake_vllm("--dialect=sglang", "--is-embedding"))
    with fronting([engine := pod.status()["pods"][0]["url"]], **OFTEN) as gateway:
        for flaw, status in [("", 200), ("errors", 500), ("", 200)]:
            spoil(pod, flaw)
            assert gateway.request("POST", "/v1/embeddings", {"input": "a b"}).status == status
    assert (pod.status()["pods"][0]["url"], pod.metric("lastword_worker_restarts_total")) == (engine, 0)


def test_an_operators_prompt_must_get_its_answer(wrap: Wrap) -> None:
    command = fake_vllm("--step=0.0001")
    assert wrap(command, env={"LASTWORD_TRIAL_PROMPT": "Say a => b. =>  E \r\n\nWhy?=>a\n"}).status()["ready"]
    with Server("wrap", "--trial-prompt=Hi => e", "--trial-prompt", "Capital? => Paris", engine=command) as pod:
        assert "--trial-prompt number 2" in pod.wait_for_log("The engine did not start")["reason"]
    assert "then =>" in run("lastword", "gateway", "--backends=a:1", "--trial-prompt=Paris").stderr


@pytest.mark.parametrize("flaw", CAUSES)
def test_a_gateway_sends_nothing_to_a_stock_pod_that_comes_up_broken(start: Start, front: Front, flaw: str) -> None:
    good, bad = start(fake_vllm()), start(fake_vllm(f"--flaw={flaw}"))
    gateway = front(good, bad.api)
    for _ in range(10):
        assert_reply_follows(gateway.request("POST", CHAT, SHORT), SHORT)
    assert CAUSES[flaw] in wait_for_pod(gateway, bad.api, health="out")["reason"]
    assert (gateway.metric("lastword_unfit"), gateway.metric("lastword_requests_lost_total")) == (1, 0)


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["stock", "wrapped"])
@pytest.mark.parametrize("flaw", [*CAUSES, "drift"])
def test_a_pod_that_goes_bad_is_taken_out_and_comes_back(
    start: Start, wrap: Wrap, front: Front, flaw: str, is_wrapped: bool
) -> None:
    pods = [wrap(fake_vllm(), **OFTEN) if is_wrapped else start(fake_vllm()) for _ in range(2)]
    gateway = front(*pods, **OFTEN)
    spoil(pods[0], flaw)
    statuses = set[int]()

    def is_out() -> bool:
        calls = [gateway.send(CHAT, chat(str(random.random()), max_tokens=20)) for _ in range(4)]
        statuses.update(call.response.status for call in calls)
        return len(healths(gateway, pods[0].api)) > 1

    wait_until(is_out, "the pod to be taken out")
    assert statuses == {200}
    assert_reply_follows(gateway.request("POST", CHAT, SHORT), SHORT)
    assert healths(gateway, pods[1].api) == ["Ready"]
    # `wrap` restarts an engine whose answers are wrong.
    if not is_wrapped or flaw in ("errors", "drift"):
        spoil(pods[0], "")
    wait_for_pod(gateway, pods[0].api, health="ready", fitness="sound")


@pytest.mark.parametrize("flaw", ["nan", "drift"])
def test_it_loses_its_streams(start: Start, front: Front, flaw: str) -> None:
    pods = [start(fake_vllm("--step=0.02")) for _ in range(2)]
    gateway = front(*pods, **OFTEN)
    answer = Answer(gateway, chat("Hi", max_tokens=300))
    # The fake's running answers keep their weights, so the whole of this one must follow.
    spoil(busy(gateway, *pods), flaw)
    assert_follows(answer)
    assert gateway.metric("lastword_moves_total", cause="pod_unfit") == 1


def test_the_last_pod_stays_in_on_a_doubt(start: Start, wrap: Wrap, front: Front) -> None:
    odd, drifting = start(fake_vllm("--flaw=shuffled")), wrap(fake_vllm(), **OFTEN)
    spoil(drifting, "drift")
    for pod in (odd, drifting):
        gateway = front(pod)
        wait_until(lambda: fitness_of(gateway, pod) == "doubted", "a doubt")  # noqa: B023
        assert gateway.request("POST", CHAT, SHORT).status == 200
        assert "1 UNFIT" in gateway.control("status").stdout


@pytest.mark.parametrize(("is_wrapped", "key"), [(False, ""), (True, ""), (False, "secret")])
def test_when_every_pod_fails_clients_get_the_engines_error_and_it_is_a_loss(
    start: Start, wrap: Wrap, front: Front, is_wrapped: bool, key: str
) -> None:
    command, headers = fake_vllm(f"--api-key={key}"), {"Authorization": f"Bearer {key}"}
    pods = [wrap(command) if is_wrapped else start(command) for _ in range(2)]
    gateway = front(*pods)
    for pod in pods:
        spoil(pod, "errors")
    for path, stream in itertools.product([CHAT, "/v1/messages"], [False, True]):
        body = {"model": "fake", "messages": SHORT["messages"], "max_tokens": 20, "stream": stream}
        assert CAUSES["errors"] in gateway.request("POST", path, body, headers).text
    assert gateway.status()["lost"] == 4
    assert CAUSES["errors"] in gateway.wait_for_log("Pod failed its trial")["cause"]
    assert CAUSES["errors"] in wait_until(lambda: gateway.status()["pods"][0]["last_error"], "an error")["message"]


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["stock", "wrapped"])
def test_nobody_waits_long_for_an_engine_that_turns_every_request_away(
    start: Start, front: Front, vacant: int, is_wrapped: bool
) -> None:
    command = fake_vllm("--flaw=unavailable")
    with Server("wrap", engine=command, port=vacant) if is_wrapped else start(command) as pod:
        reply = front(pod.api).request("POST", CHAT, SHORT)
    assert (reply.status, "The scheduler is not running" in reply.text) == (503, True)


def test_nobody_waits_for_a_pod_that_keeps_exiting_as_it_loads(front: Front, vacant: int) -> None:
    gateway = front(f"127.0.0.1:{vacant}")
    call = gateway.send(CHAT, SHORT)
    for _ in range(3):
        gateway.wait_for_status(held=1)
        with Server("wrap", engine=["sh", "-c", "sleep 600", "{port}"], port=vacant):
            wait_for_pod(gateway, reason="it is loading", fitness="untried")
        wait_until(lambda: "loading" not in wait_for_pod(gateway)["reason"], "the exit")
    assert (call.response.status, b"keeps exiting" in call.response.read()) == (503, True)
    with Server("wrap", engine=fake_vllm(), port=vacant):
        wait_for_pod(gateway, health="ready", fitness="sound")


def test_nobody_waits_for_a_pod_that_cannot_start(front: Front, vacant: int) -> None:
    gateway = front(f"127.0.0.1:{vacant}")
    call = gateway.send(CHAT, SHORT)
    with Server("wrap", engine=fake_vllm("--flaw=nan"), port=vacant):
        assert (call.response.status, b"gave NaN" in call.response.read()) == (503, True)
    assert gateway.status()["lost"] == 1


def test_a_client_whose_requests_all_fail_takes_no_pod_out_of_a_fleet_that_serves(start: Start, front: Front) -> None:
    pods = [start(fake_vllm()) for _ in range(2)]
    gateway = front(*pods, **OFTEN)
    for _ in range(30):
        assert gateway.request("POST", CHAT, chat("!error!")).status == 500
        assert [
            call.response.status for call in [gateway.send(CHAT, chat(str(at), max_tokens=2)) for at in range(8)]
        ] == [200] * 8
    assert [healths(gateway, pod.api) for pod in pods] == [["Ready"]] * 2


def test_a_pod_that_alone_differs_from_those_of_its_template_gets_nothing(start: Start, tmp_path: Path) -> None:
    pods = {"llm-abc-aaaaa": "", "llm-abc-bbbbb": "", "llm-abc-ccccc": "drift", "llm-new-ddddd": "new"}
    with running_cluster(tmp_path) as cluster, Server("gateway", service="ours/llm", env=cluster.env) as gateway:
        for name, weights in pods.items():
            engine = start(fake_vllm(f"--weights=fake{weights}"))
            cluster.put(endpoint_slice(name, {"http": engine.port}))
            wait_for_pod(
                gateway,
                engine.api,
                fitness="doubted" if weights == "drift" else "sound",
                health="out" if weights == "drift" else "ready",
            )
        assert "otherwise than its peers" in wait_for_pod(gateway, name="llm-abc-ccccc")["reason"]


def test_an_idle_engine_is_left_alone(start: Start, front: Front) -> None:
    gateway = front(start(fake_vllm()), **OFTEN)
    before = wait_until(lambda: gateway.metric("lastword_trial_tokens_total"), "a trial")
    time.sleep(2.5)
    assert gateway.metric("lastword_trial_tokens_total") == before
