"""Connections to pods are reused, and a gateway with no port or descriptor left does not blame a pod."""

import http.client
import json
import resource
import subprocess
import sys
import time
from contextlib import closing

import pytest

from conftest import Start
from gateway.few_ports import SKIPPED
from lastword_check import chat
from support import BIN, PATIENCE, ROOT, Front, Process
from support.engines import CHAT, Answer, assert_follows, assert_reply_follows
from support.needs import tool
from support.steering import healths, runs, steer, steered

SHORT = chat("Hi", max_tokens=2)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", ["vllm", "other"])
def test_requests_in_a_row_share_connections(start: Start, front: Front, dialect: str, stream: bool) -> None:
    engine = start(steered(f"--dialect={dialect}", step=0))
    gateway = front(engine)
    # Each HTTP thread may have connections of its own, and one client's connection stays with one thread.
    with closing(http.client.HTTPConnection(gateway.api, timeout=PATIENCE)) as client:
        for _ in range(60):
            client.request("POST", CHAT, json.dumps(SHORT | {"stream": stream}).encode())
            response = client.getresponse()
            assert (response.status, b'"length"' in response.read()) == (200, True)
    assert len({run["connection"] for run in runs(engine)}) <= 15


def test_a_kept_connection_that_the_pod_has_closed_costs_nothing(start: Start, front: Front) -> None:
    engine = start(steered(step=0.001, drops_connections=True))
    gateway = front(engine)
    for _ in range(30):
        assert_follows(Answer(gateway, SHORT, 0))
    assert (len(runs(engine)), set(healths(gateway))) == (30, {"Ready"})


@pytest.mark.slow
def test_with_no_descriptor_left_a_request_waits_and_the_pod_stays_ready(start: Start, front: Front) -> None:
    engine = start(steered("--plugin=on", step=0.05))
    gateway = front(engine, silence_timeout="500ms")
    lasting = chat("Hi", max_tokens=600)
    answer = Answer(gateway, lasting)
    with closing(http.client.HTTPConnection(gateway.api, timeout=PATIENCE)) as client:
        client.request("GET", "/health")
        client.getresponse().read()
        limits = resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        # The idle connections expire meanwhile.
        time.sleep(2)
        client.request("POST", CHAT, json.dumps(SHORT).encode())
        time.sleep(0.5)
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, limits)
        assert client.getresponse().status == 200
    steer(engine, step=0)
    assert_follows(answer)
    assert_reply_follows(gateway.request("POST", CHAT, SHORT), SHORT)
    assert set(healths(gateway)) == {"Ready"}
    assert gateway.metric("lastword_moves_total") == gateway.metric("lastword_moves_total", cause="gateway_sockets")


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["more_requests_than_ports", "no_port_left"])
def test_in_a_network_with_few_ports(scenario: str) -> None:
    unshare = [tool("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    env = {"LASTWORD_BIN": str(BIN), "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'perf'}"}
    with Process([*unshare, sys.executable, "-m", "gateway.few_ports", scenario], env) as inside:
        status = inside.wait_exit()
        if status == SKIPPED:
            pytest.skip("a network namespace's settings may not be changed here")
        assert status == 0
