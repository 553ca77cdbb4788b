"""A gateway whose own grace runs out under agents' large requests."""

import signal

import pytest

from conftest import Start
from support import Front, fake_vllm
from support.engines import LONG, Answer


@pytest.mark.busy
def test_each_of_many_large_requests_gets_its_error_and_its_resume_string(start: Start, front: Front) -> None:
    gateway = front(start(fake_vllm("--step=0.05")), grace_period="8s")
    body = LONG | {"max_tokens": 3000, "ignore_eos": True, "padding": 'return "a b c" + x\n' * 50_000}
    answers = [Answer(gateway, body, 2) for _ in range(200)]
    gateway.process.send_signal(signal.SIGTERM)
    gateway.wait_exit()
    assert [it.joined()["error"]["resume"][:3] for it in answers] == ["lw2"] * len(answers)
