"""WebSockets through `wrap`, the gateway and both, with a real client and server: they work, count and are drained."""

import json
import os
import random
import signal
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from websockets import ConnectionClosedError, InvalidStatus
from websockets.sync.client import ClientConnection, connect

from support import PATIENCE, Json, Process, Server, fronting, running, wait_until, wrapping
from support.certificates import self_signed
from support.duplex import FAKE_DUPLEX, counted

pytestmark = pytest.mark.slow

REALTIME = "/v1/realtime"
FLAGS = {"ready_path": "/up", "pass_route": "/live/*"}
WAYS = ["wrap", "gateway", "gateway and wrap"]


@dataclass
class Chain:
    """`front` is what a client calls, and `pod` has the engine's output."""

    front: Server
    pod: Process


@contextmanager
def chain_of(way: str, **flags: object) -> Iterator[Chain]:
    """The flags are the front's."""
    if way == "wrap":
        with wrapping(FAKE_DUPLEX, **FLAGS, **flags) as server:
            yield Chain(server, server)
        return
    pods: AbstractContextManager[Any] = running(FAKE_DUPLEX) if way == "gateway" else wrapping(FAKE_DUPLEX, **FLAGS)
    own = FLAGS if way == "gateway" else {"pass_route": FLAGS["pass_route"]}
    with pods as pod, Server("gateway", backends=pod.api, **own, **flags) as gateway:
        gateway.wait_for_status(ready=True)
        wait_until(lambda: [it["health"] for it in gateway.status()["pods"]] == ["ready"], "the pod to be found")
        yield Chain(gateway, pod)


@pytest.fixture(scope="module", params=WAYS)
def shared(request: pytest.FixtureRequest) -> Iterator[Chain]:
    with chain_of(request.param) as chain:
        yield chain


@pytest.fixture
def chained() -> Iterator[Callable[..., Chain]]:
    with ExitStack() as stack:
        yield lambda way, **flags: stack.enter_context(chain_of(way, **flags))


@contextmanager
def session(server: Server, path: str = REALTIME, **options: Any) -> Iterator[tuple[ClientConnection, Json]]:
    """An open WebSocket, and the engine's greeting."""
    url = f"{'wss' if 'ssl' in options else 'ws'}://{server.api}{path}"
    with connect(url, proxy=None, max_size=None, open_timeout=PATIENCE, ping_interval=None, **options) as client:
        yield client, json.loads(client.recv(PATIENCE))


def echoes(client: ClientConnection, message: str | bytes = "hello") -> bool:
    client.send(message)
    return client.recv(PATIENCE) == message


def refusal(server: Server, path: str = REALTIME, **options: Any) -> int:
    with pytest.raises(InvalidStatus) as refused, session(server, path, **options):
        pass
    return refused.value.response.status_code


def wait_closed(chain: Chain, path: str, code: int) -> None:
    wait_until(lambda: f"Closed {path} with {code}\n" in chain.pod.lines, "the engine to see the end")


@pytest.mark.parametrize("path", [f"{REALTIME}?intent=a%20b", "/live/audio"])
def test_a_session_is_one_request_with_its_handshake_messages_and_close(shared: Chain, path: str) -> None:
    with counted(shared.front, completed=1), session(shared.front, path, subprotocols=["a", "b"]) as (client, greeting):
        assert (greeting["path"], client.subprotocol) == (path, "b")
        assert "permessage-deflate" in client.response.headers["Sec-WebSocket-Extensions"]
        assert all(echoes(client, it) for it in ("été", "", b"\x88\x00"))
        assert client.ping().wait(PATIENCE)
        shared.front.wait_for_status(in_flight=1)
        assert shared.front.metric("lastword_requests_in_flight") == 1
    assert client.close_code == 1000
    wait_closed(shared, path, 1000)


def test_a_large_message_arrives_whole(shared: Chain) -> None:
    with counted(shared.front, completed=1), session(shared.front, compression=None) as (client, _):
        assert echoes(client, random.Random(0).randbytes(24 << 20))


def test_the_engines_close_reaches_the_client_with_its_code(shared: Chain) -> None:
    with counted(shared.front, completed=1), session(shared.front) as (client, _):
        with pytest.raises(ConnectionClosedError):
            echoes(client, "close")
        assert (client.close_code, client.close_reason) == (4321, "As asked")


def test_the_engines_refusal_reaches_the_client_and_other_paths_stay_shut(shared: Chain) -> None:
    with counted(shared.front, refused=1):
        assert (refusal(shared.front, "/live/refuse"), refusal(shared.front, "/admin")) == (403, 404)


def test_a_client_that_vanishes_ends_the_engines_session_and_is_no_loss(shared: Chain) -> None:
    with counted(shared.front, cancelled=1), session(shared.front, "/live/gone") as (client, _):
        client.socket.shutdown(socket.SHUT_RDWR)
        wait_closed(shared, "/live/gone", 1006)


def test_many_sessions_are_open_at_once(shared: Chain) -> None:
    with counted(shared.front, completed=80), ExitStack() as stack:
        clients = [stack.enter_context(session(shared.front))[0] for _ in range(80)]
        shared.front.wait_for_status(in_flight=80)
        assert all(echoes(client, str(at)) for at, client in enumerate(clients))
        with ThreadPoolExecutor(len(clients)) as pool:
            list(pool.map(ClientConnection.close, clients))


@pytest.mark.parametrize("way", WAYS[:2])
def test_over_tls_a_session_needs_the_key(chained: Callable[..., Chain], way: str, tmp_path: Path) -> None:
    certificate = self_signed(tmp_path / "own.crt")
    server = chained(way, api_key="secret", ssl_certfile=certificate, ssl_keyfile=certificate.with_suffix(".key")).front
    context = ssl.create_default_context(cafile=certificate)
    wrong, right = ({"Authorization": f"Bearer {it}"} for it in ("wrong", "secret"))
    assert [refusal(server, ssl=context, additional_headers=it) for it in ({}, wrong)] == [401, 401]
    with session(server, ssl=context, additional_headers=right) as (client, _):
        assert echoes(client)


def test_a_quiet_session_outlasts_every_timeout() -> None:
    with (
        wrapping(FAKE_DUPLEX, **FLAGS, stall_timeout="1s") as pod,
        fronting([pod.api], silence_timeout="1s", token_timeout="1s") as gateway,
        counted(gateway, completed=1),
        session(gateway) as (client, _),
    ):
        time.sleep(6)
        assert echoes(client)
        assert not pod.logs("Worker lost")


@pytest.mark.parametrize("way", WAYS[:2])
def test_sigterm_waits_for_an_open_session_and_turns_new_ones_away(chained: Callable[..., Chain], way: str) -> None:
    server = chained(way).front
    with session(server) as (client, _):
        server.process.terminate()
        server.wait_for_status(phase="finish", in_flight=1)
        assert refusal(server) == 503
        assert echoes(client)
    assert (client.close_code, server.wait_exit()) == (1000, 0)
    assert server.logs("Shutdown complete")[0]["completed"] == 1


def test_a_session_stays_on_a_pod_that_is_stopping_and_new_ones_go_elsewhere() -> None:
    with (
        wrapping(FAKE_DUPLEX, **FLAGS) as first,
        wrapping(FAKE_DUPLEX, **FLAGS) as second,
        fronting([first.api, second.api]) as gateway,
    ):
        pods = {it.status()["workers"][0]["pid"]: it for it in (first, second)}
        with counted(gateway, completed=5), session(gateway) as (client, greeting):
            stopping = pods.pop(greeting["pid"])
            stopping.process.terminate()
            stopping.wait_for_status(phase="finish")
            for _ in range(4):
                with session(gateway) as (_, other):
                    assert other["pid"] in pods
            gateway.wait_for_metric("lastword_gateway_pods_ready", 1)
            assert echoes(client)
        assert (stopping.wait_exit(), gateway.metric("lastword_moves_total")) == (0, 0)


@pytest.mark.parametrize("way", WAYS)
def test_an_engine_that_dies_under_a_session_is_a_loss(chained: Callable[..., Chain], way: str) -> None:
    server = chained(way).front
    with counted(server, failed=1, lost=1), session(server) as (client, greeting):
        os.kill(greeting["pid"], signal.SIGKILL)
        with pytest.raises(ConnectionClosedError):
            client.recv(PATIENCE)


@pytest.mark.parametrize("way", WAYS[:2])
def test_the_deadline_cuts_sessions_with_an_error(chained: Callable[..., Chain], way: str) -> None:
    """With many, a wrapped engine is gone before the last has been cut. That is still the shutdown's doing."""
    server = chained(way, grace_period=3).front
    with ExitStack() as stack:
        clients = [stack.enter_context(session(server))[0] for _ in range(200)]
        server.process.terminate()
        for client in clients:
            with pytest.raises(ConnectionClosedError):
                client.recv(PATIENCE)
    assert (server.wait_exit(), server.logs("Shutdown complete")[0]["dropped"]) == (3, len(clients))
