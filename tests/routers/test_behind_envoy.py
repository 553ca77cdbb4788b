"""Envoy in front of gateways that are replaced under load."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from lastword_check import chat
from support import Engine, Server, fake_vllm, free_port, fronting, running, wait_until
from support.engines import CHAT, Answer, assert_follows, assert_reply_follows
from support.routers import routing

pytestmark = pytest.mark.slow
CLIENTS = 16


def keep_asking(envoy: Engine, is_over: threading.Event, streams: bool) -> int:
    count, body = 0, chat("Hi", max_tokens=60, seed=None)
    while not is_over.is_set():
        if streams:
            assert_follows(Answer(envoy, body))
        else:
            assert_reply_follows(envoy.request("POST", CHAT, body | {"stream": False}), body)
        count += 1
    return count


@pytest.mark.parametrize("http2", [False, True], ids=["HTTP/1.1", "HTTP/2"])
def test_no_request_is_lost_though_envoy_retries_none(http2: bool) -> None:
    with ExitStack() as stack:
        engine, ports = stack.enter_context(running(fake_vllm("--step=0.03"))), [free_port(), free_port()]

        def start(port: int) -> Server:
            return stack.enter_context(fronting([engine.api], port=port, withdraw_delay="1s"))

        gateways = [start(port) for port in ports]
        envoy = stack.enter_context(routing("envoy", [it.api for it in gateways], http2=http2, checks="/health/ready"))
        is_over, pool = threading.Event(), stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(is_over.set)
        clients = [pool.submit(keep_asking, envoy, is_over, at % 2 == 0) for at in range(CLIENTS)]
        for at in [0, 1, 0]:
            wait_until(lambda: all(it.status()["in_flight"] for it in gateways), "both to have requests")
            gateways[at].process.send_signal(signal.SIGTERM)
            assert gateways[at].wait_exit() == 0
            gateways[at] = start(ports[at])
        is_over.set()
        assert all(client.result() > 0 for client in clients)
