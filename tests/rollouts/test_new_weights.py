"""What becomes of an answer when weights change under one name, with nothing declared."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from conftest import Start, Wrap
from lastword_check import chat, chunks_of, gather, stream
from support import ROOT, Engine, Front, Serve, Server, completion, fake_vllm, started, undisturbed, wait_until
from support.engines import Answer, assert_follows, wait_for_trials
from support.fakes.cluster import Cluster, endpoint_slice, running_cluster
from support.steering import spoil, steer, steered, wait_for_pod

LONG = chat("Hi", max_tokens=150)
KINDS = {"vllm": [], "plug-in": ["--plugin=on"], "sglang": ["--dialect=sglang"], "llama": ["--dialect=llama"]}


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[Cluster]:
    with running_cluster(tmp_path) as cluster:
        yield cluster


def announce(cluster: Cluster, name: str, pod: Server | Engine, **conditions: bool) -> None:
    cluster.put(endpoint_slice(name, {"http": int(pod.api.rpartition(":")[2])}, **conditions))


def replace(cluster: Cluster, gateway: Server, old: Server | Engine, new: Server | Engine) -> None:
    """The old pod is killed before its answers can end."""
    announce(cluster, "new", new)
    wait_for_pod(gateway, new.api, health="ready")
    wait_for_trials(gateway)
    announce(cluster, "old", old, terminating=True)
    old.process.kill()


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["stock", "wrapped"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_goes_on_with_the_same_weights_and_never_with_others(
    start: Start, wrap: Wrap, cluster: Cluster, kind: str, is_wrapped: bool
) -> None:
    commands = [fake_vllm(*KINDS[kind], "--step=0.02", f"--weights={name}") for name in ("fake", "fake", "new")]
    old, same, new = ((wrap if is_wrapped else start)(command) for command in commands)
    announce(cluster, "old", old)
    with started("gateway", service="ours/llm", env=cluster.env) as gateway:
        first, second = Answer(gateway, LONG), Answer(gateway, chat("Hi", max_tokens=2000))
        announce(cluster, "same", same)
        replace(cluster, gateway, old, new)
        assert_follows(first)
        announce(cluster, "same", same, terminating=True)
        same.process.kill()
        assert second.joined()["error"]["code"] == "model_replaced"
        assert gateway.status()["lost"] == 1


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["stock", "wrapped"])
def test_weights_that_change_while_an_engine_sleeps_are_told_apart(
    start: Start, wrap: Wrap, front: Front, is_wrapped: bool
) -> None:
    pod = (wrap if is_wrapped else start)(steered("--plugin=on"))
    gateway, body = front(pod), chat("Hi", max_tokens=20)
    body["resume"] = "".join(piece for piece, _ in stream(gateway.api, body)[:4])

    def ending() -> str | None:
        """It is to try again until the trial has ended."""
        code = gather(chunks_of(stream(gateway.api, body))).get("error", {}).get("code", "whole")
        return None if code == "queue_full" else str(code)

    for flaw, code in [("", "whole"), ("drift", "model_mismatch")]:
        steer(pod, asleep=True)
        wait_for_pod(gateway, health="paused")
        spoil(pod, flaw)
        steer(pod, asleep=False)
        wait_for_pod(gateway, health="ready")
        assert wait_until(ending, "the trial") == code


def test_old_answers_finish_on_a_draining_pod_and_new_ones_go_to_its_successor(
    wrap: Wrap, front: Front, vacant: int
) -> None:
    old = wrap(fake_vllm("--step=0.02"))
    gateway = front(old, f"127.0.0.1:{vacant}")
    answer = Answer(gateway, LONG)
    wrap(fake_vllm("--weights=new"), port=vacant)
    old.process.terminate()
    assert_follows(answer)
    assert (old.wait_exit(), gateway.status()["moves"]) == (0, 0)


def test_a_request_that_has_been_given_nothing_starts_again(serve: Serve, cluster: Cluster) -> None:
    old, new = (serve(model=name, served_model_name="sim", devices="sim:10ms") for name in ("old", "new"))
    announce(cluster, "old", old)
    with started("gateway", service="ours/llm", env=cluster.env) as gateway:
        body = completion(300) | {"stream": False}
        whole, events = gateway.send("/v1/completions", body), gateway.send("/v1/completions", completion(300)).events()
        next(events)
        replace(cluster, gateway, old, new)
        assert json.load(whole.response)["choices"][0]["text"] == undisturbed(new, completion(300))
        assert json.loads(list(events)[-1])["error"]["code"] == "model_replaced"


@pytest.mark.parametrize("kind", ["serve", "wrap", "stock", "another tokenizer"])
def test_an_operator_may_let_it_go_on(serve: Serve, start: Start, wrap: Wrap, cluster: Cluster, kind: str) -> None:
    def pod(weights: str) -> Server | Engine:
        if kind == "serve":
            return serve(model=weights, served_model_name="sim", devices="sim:20ms")
        other = ["--repeatable"] if kind == "another tokenizer" and weights == "new" else []
        return (wrap if kind == "wrap" else start)(fake_vllm("--step=0.02", f"--weights={weights}", *other))

    announce(cluster, "old", old := pod("old"))
    with started("gateway", service="ours/llm", env=cluster.env, continue_on_new_weights=True) as gateway:
        # Each pod has only just turned ready when it gets the answer.
        answer = Answer(gateway, chat("Hi", max_tokens=250, ignore_eos=True))
        announce(cluster, "old", old, terminating=True)
        old.process.kill()
        announce(cluster, "new", pod("new"))
        joined = answer.joined()
        if kind == "another tokenizer":
            assert joined["error"]["code"] == "model_replaced"
        else:
            assert ("error" not in joined, joined["usage"][1]) == (True, 250)
            gateway.wait_for_log("An answer goes on with other weights than began it")


def test_a_held_answer_says_what_it_waits_for_while_its_own_weights_may_come_back(
    start: Start, cluster: Cluster
) -> None:
    old, new = start(fake_vllm("--step=0.02")), start(fake_vllm("--weights=new"))
    announce(cluster, "old", old)
    with started("gateway", service="ours/llm", env=cluster.env) as gateway:
        answer = Answer(gateway, LONG)
        announce(cluster, "new", new)
        wait_for_pod(gateway, new.api, health="ready")
        old.close()
        wait_for_pod(gateway, old.api, health="silent")
        (held,) = gateway.status()["requests"]
        assert (held["waits_for"], held["place"]) == ("a pod with the weights that began it", None)
        start(fake_vllm(), port=old.port)
        assert_follows(answer)


@pytest.mark.parametrize(("weights", "goes_on"), [("fake", True), ("new", False)])
def test_a_stored_string_knows_its_weights(wrap: Wrap, weights: str, goes_on: bool) -> None:
    sample = json.loads((ROOT / "tests/stored/lw2-weights.json").read_text())
    server = wrap(fake_vllm("--repeatable", "--plugin=on", f"--weights={weights}"))
    chunks = chunks_of(stream(server.api, sample["request"] | {"resume": sample["resume"]}))
    assert chunks == sample["rest"] if goes_on else gather(chunks)["error"]["code"] == "model_mismatch"
