"""An engine that is paused or asleep on purpose gets no work and no restart, and serves again afterwards."""

import time

import pytest

from conftest import Start, Wrap
from lastword_check import chat
from support import Front
from support.engines import CHAT, Answer, assert_follows, assert_reply_follows, wait_for_trials
from support.steering import runs, steer, steered, wait_for_pod

pytestmark = pytest.mark.slow

SHORT, LASTING = chat("Hi", max_tokens=4), chat("Hi", max_tokens=600)


@pytest.mark.parametrize("state", ["paused", "asleep"])
def test_a_resting_pod_gets_no_work_until_it_is_back(start: Start, front: Front, state: str) -> None:
    resting, other = start(steered("--plugin=on")), start(steered("--plugin=on"))
    gateway = front(resting, other, no_affinity=True)
    steer(resting, **{state: True})
    wait_for_pod(gateway, resting.api, health="paused")
    for call in [gateway.send(CHAT, SHORT) for _ in range(8)]:
        assert_reply_follows(call.reply(), SHORT)

    other.close()
    gateway.wait_for_metric("lastword_gateway_pods_ready", 0)
    held = gateway.send(CHAT, SHORT)
    gateway.wait_for_status(held=1)
    assert runs(resting) == []
    steer(resting, **{state: False})
    assert_reply_follows(held.reply(), SHORT)
    assert len(runs(resting)) == 1


@pytest.mark.parametrize(
    ("dialect", "pause", "resume"),
    [
        ("vllm", "/pause", "/resume"),
        ("vllm", "/sleep", "/wake_up"),
        ("sglang", "/pause_generation", "/continue_generation"),
        ("sglang", "/release_memory_occupation", "/resume_memory_occupation"),
    ],
)
def test_wrap_leaves_alone_an_engine_that_was_paused_through_it(
    wrap: Wrap, dialect: str, pause: str, resume: str
) -> None:
    # Only the call tells of the pause.
    command = steered("--plugin=on", f"--dialect={dialect}", step=0.05, shows_pause=False)
    server = wrap(command, stall_timeout="1s", pass_route=f"{pause},{resume}")
    answer = Answer(server, LASTING)
    server.ask("POST", pause, {})
    wait_for_pod(server, health="paused")
    held = server.send(CHAT, SHORT)
    time.sleep(2)
    assert [server.request("GET", path).status for path in ("/health/ready", "/v1/models")] == [200, 200]
    assert len(runs(server)) == 1

    steer(server, step=0)
    server.ask("POST", resume, {})
    assert_follows(answer)
    assert_reply_follows(held.reply(), SHORT)
    assert (server.metric("lastword_moves_total"), server.metric("lastword_worker_restarts_total")) == (0, 0)


def test_a_gateway_sees_the_pause_of_a_wrapped_engine_and_can_end_it(wrap: Wrap, front: Front) -> None:
    pod = wrap(steered("--plugin=on"), stall_timeout="1s", pass_route="/wake_up")
    gateway = front(pod, pass_route="/wake_up")
    wait_for_trials(pod)
    steer(pod, asleep=True)
    wait_for_pod(gateway, health="paused")
    held = gateway.send(CHAT, SHORT)
    gateway.wait_for_status(held=1)
    time.sleep(1.5)
    assert runs(pod) == []
    gateway.ask("POST", "/wake_up", {})
    assert_reply_follows(held.reply(), SHORT)
    assert pod.metric("lastword_worker_restarts_total") == 0
