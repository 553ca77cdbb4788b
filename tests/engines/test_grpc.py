"""gRPC through `lastword wrap`, between grpcio's client and its server: calls work, are counted, and are drained."""

import os
import queue
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import grpc
import pytest
from grpc import StatusCode

from support import PATIENCE, Server, run, wait_until, wrapping
from support.certificates import self_signed
from support.duplex import FAKE_DUPLEX, counted, open_channel

ENGINE = [*FAKE_DUPLEX, "--grpc-port={grpc_port}"]
FLAGS = {"ready_path": "/up", "grpc_port": 0}
Pair = tuple[Server, grpc.Channel]
Open = Callable[..., Pair]


@pytest.fixture(scope="module")
def shared() -> Iterator[Pair]:
    with wrapping(ENGINE, **FLAGS) as server, open_channel(server) as channel:
        yield server, channel


@pytest.fixture
def wrapped() -> Iterator[Open]:
    """Starts a `wrap` of the test's own. Takes the engine's flags as words, and those of `wrap` by name."""
    with ExitStack() as stack:

        def start(*words: str, **flags: object) -> Pair:
            server = stack.enter_context(wrapping([*ENGINE, *words], **FLAGS, **flags))
            return server, stack.enter_context(open_channel(server))

        yield start


def call(channel: grpc.Channel, method: str, message: bytes = b"", **options: Any) -> grpc.Future:
    return channel.unary_unary(f"/fake.Engine/{method}").future(message, **{"timeout": PATIENCE} | options)


def waiting(channel: grpc.Channel, gate: Path, **options: Any) -> grpc.Future:
    """A call that the engine has, and answers once the file exists."""
    future = call(channel, "Wait", bytes(gate), **options)
    wait_until(lambda: gate.with_suffix(".began").exists() or future.done(), "the call to reach the engine")
    return future


class Talk:
    """A stream in both directions, on which one message has come back."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._said: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.call = channel.stream_stream("/fake.Engine/Talk")(iter(self._said.get, None), timeout=PATIENCE)
        self.call.add_done_callback(lambda _: self._said.put(None))
        assert self.say(b"hello") == b"hello"

    def say(self, message: bytes) -> bytes:
        self._said.put(message)
        return next(self.call)

    def finish(self) -> StatusCode:
        assert self.say(b"goodbye") == b"goodbye"
        self._said.put(None)
        assert list(self.call) == []
        return self.call.code()


def test_a_call_keeps_its_metadata_and_its_trailers_and_is_logged(shared: Pair) -> None:
    server, channel = shared
    metadata = [("echo", "one"), ("echo", "two"), ("echo-bin", b"\0\xff")]
    with counted(server, completed=1):
        answer = call(channel, "Echo", b"hello", metadata=[*metadata, ("x-request-id", "mine")])
        assert answer.result() == b"hello"
    assert [tuple(it) for it in answer.initial_metadata() if it.key.startswith("echo")] == metadata
    assert [tuple(it) for it in answer.trailing_metadata()] == metadata
    line = server.wait_for_log("Request ended", request_id="mine")
    assert (line["route"], line["outcome"]) == ("/fake.Engine/Echo", "completed")


def test_an_engines_admin_calls_are_closed_unless_they_are_named(wrapped: Open) -> None:
    service = "/inference.GRPCInferenceService"
    _, channel = wrapped(pass_route=f"{service}/RepositoryModel*")
    methods = ["RepositoryIndex", "TraceSetting", "RepositoryModelLoad", "ModelInfer"]
    codes = [channel.unary_unary(f"{service}/{it}").future(b"", timeout=PATIENCE).code() for it in methods]
    # The fake has none of them, so it is the one to say that.
    assert codes == [StatusCode.PERMISSION_DENIED] * 2 + [StatusCode.UNIMPLEMENTED] * 2


def test_streams_go_in_each_direction_and_in_both(shared: Pair) -> None:
    server, channel = shared
    with counted(server, completed=3):
        numbers = channel.unary_stream("/fake.Engine/Repeat")(b"500", timeout=PATIENCE)
        assert list(map(int, numbers)) == list(range(500))
        assert channel.stream_unary("/fake.Engine/Join")(iter([b"a", b"", b"b"]), timeout=PATIENCE) == b"ab"
        talk = Talk(channel)
        server.wait_for_status(in_flight=1)
        assert server.metric("lastword_requests_in_flight") == 1
        assert talk.finish() == StatusCode.OK


@pytest.mark.parametrize(("size", "compression"), [(0, None), (40 << 20, None), (1 << 20, grpc.Compression.Gzip)])
def test_a_message_of_any_size_arrives_whole(shared: Pair, size: int, compression: grpc.Compression | None) -> None:
    server, channel = shared
    message = random.Random(0).randbytes(size // 2).hex().encode()
    with counted(server, completed=1):
        is_equal = call(channel, "Echo", message, compression=compression).result() == message
        assert is_equal


@pytest.mark.parametrize(
    ("status", "counts"),
    [
        (StatusCode.INVALID_ARGUMENT, {"refused": 1}),
        (StatusCode.RESOURCE_EXHAUSTED, {"refused": 1}),
        (StatusCode.INTERNAL, {"failed": 1, "lost": 1}),
    ],
)
def test_the_engines_error_arrives_as_it_was_given(shared: Pair, status: StatusCode, counts: dict[str, int]) -> None:
    server, channel = shared
    with counted(server, **counts):
        failed = call(channel, "Fail", status.name.encode())
        assert (failed.code(), failed.details()) == (status, "100% déjà vu")
    assert ("cause-bin", b"\0\xff") in failed.trailing_metadata()


def test_an_error_after_some_messages_arrives_in_the_trailers(shared: Pair) -> None:
    server, channel = shared
    with counted(server, failed=1, lost=1):
        talk = Talk(channel)
        with pytest.raises(grpc.RpcError):
            talk.say(b"DATA_LOSS")
    assert (talk.call.code(), talk.call.details()) == (StatusCode.DATA_LOSS, "100% déjà vu")


def test_a_method_that_the_engine_lacks_is_its_to_refuse(shared: Pair) -> None:
    server, channel = shared
    with counted(server, refused=1):
        assert call(channel, "Nothing").code() == StatusCode.UNIMPLEMENTED


def test_many_calls_are_open_at_once_beside_a_client_that_does_not_read(shared: Pair, tmp_path: Path) -> None:
    server, channel = shared
    with counted(server, completed=200, cancelled=1):
        unread = channel.unary_stream("/fake.Engine/Repeat")(b"1000000", timeout=PATIENCE)
        next(unread)
        calls = [call(channel, "Wait", bytes(tmp_path / str(it))) for it in range(200)]
        wait_until(lambda: len(list(tmp_path.glob("*.began"))) == 200, "the engine to have every call")
        server.wait_for_status(in_flight=201)
        for it in range(200):
            (tmp_path / str(it)).touch()
        assert {it.code() for it in calls} == {StatusCode.OK}
        unread.cancel()


@pytest.mark.parametrize("way", ["cancels", "disconnects"])
def test_a_client_that_leaves_ends_the_engines_work_and_is_no_loss(shared: Pair, tmp_path: Path, way: str) -> None:
    server, gate = shared[0], tmp_path / "gate"
    # Several streams, since either of a stream's two directions may be the first to show it.
    with counted(server, cancelled=11), open_channel(server) as channel:
        calls = [waiting(channel, gate), *(Talk(channel).call for _ in range(10))]
        if way == "cancels":
            assert all(it.cancel() for it in calls)
        else:
            channel.close()
        wait_until(gate.with_suffix(".cancelled").exists, "the engine to hear of it")


def test_a_clients_own_deadline_is_no_loss(shared: Pair, tmp_path: Path) -> None:
    server, channel = shared
    before = server.metric("lastword_requests_lost_total")
    # The client's timer races the engine's, so there are several, and the outcome may be either's.
    calls = [call(channel, "Wait", bytes(tmp_path / "gate"), timeout=0.3) for _ in range(20)]
    assert {it.code() for it in calls} == {StatusCode.DEADLINE_EXCEEDED}
    server.wait_for_status(in_flight=0)
    assert server.metric("lastword_requests_lost_total") == before


def test_a_call_needs_the_key(wrapped: Open) -> None:
    server, channel = wrapped(api_key="secret")
    with counted(server, completed=1):
        keys = [[], [("authorization", "Bearer wrong")], [("authorization", "Bearer secret")]]
        codes = [call(channel, "Echo", metadata=it).code() for it in keys]
        assert codes == [StatusCode.UNAUTHENTICATED, StatusCode.UNAUTHENTICATED, StatusCode.OK]
    assert "Bearer" not in "".join(server.lines)


def test_with_a_certificate_the_port_takes_only_tls(wrapped: Open, tmp_path: Path) -> None:
    certificate = self_signed(tmp_path / "own.crt")
    server, plain = wrapped(ssl_certfile=certificate, ssl_keyfile=certificate.with_suffix(".key"))
    assert call(plain, "Echo").code() == StatusCode.UNAVAILABLE
    with open_channel(server, certificate) as channel:
        talk = Talk(channel)
        server.process.terminate()
        server.wait_for_status(phase="finish")
        assert talk.finish() == StatusCode.OK
        assert server.wait_exit() == 0


def test_calls_are_shared_among_the_engines_processes(wrapped: Open, tmp_path: Path) -> None:
    server, channel = wrapped(devices="cpu,cpu")
    server.wait_for_metric("lastword_gateway_pods_ready", 2)
    gates = [tmp_path / str(it) for it in range(6)]
    calls = [waiting(channel, it) for it in gates]
    for gate in gates:
        gate.touch()
    assert {int(it.result()) for it in calls} == {it["pid"] for it in server.status()["workers"]}


def test_an_engine_that_retires_its_connections_loses_no_call(wrapped: Open) -> None:
    server, channel = wrapped("--max-connection-age-ms=200")
    # This keeps a retired connection open.
    talk, end, codes = Talk(channel), time.monotonic() + 1.5, set()
    while time.monotonic() < end:
        codes.add(call(channel, "Echo").code())
    assert (codes, talk.finish()) == ({StatusCode.OK}, StatusCode.OK)
    assert server.metric("lastword_requests_lost_total") == 0


@pytest.mark.slow
def test_a_quiet_call_is_no_stall(wrapped: Open, tmp_path: Path) -> None:
    server, channel = wrapped(stall_timeout="1s")
    with counted(server, completed=2):
        unanswered, talk = waiting(channel, tmp_path / "gate"), Talk(channel)
        time.sleep(5)
        (tmp_path / "gate").touch()
        assert (unanswered.code(), talk.finish()) == (StatusCode.OK, StatusCode.OK)
    assert not server.logs("Worker lost")


def test_sigterm_waits_for_open_calls_and_turns_new_ones_away(wrapped: Open, tmp_path: Path) -> None:
    server, channel = wrapped()
    unanswered, talk = waiting(channel, tmp_path / "gate"), Talk(channel)
    server.process.terminate()
    server.wait_for_status(phase="finish", in_flight=2)
    with open_channel(server) as fresh:
        assert [call(it, "Echo").code() for it in (channel, fresh)] == [StatusCode.UNAVAILABLE] * 2
    (tmp_path / "gate").touch()
    assert (unanswered.code(), talk.finish()) == (StatusCode.OK, StatusCode.OK)
    assert server.wait_exit() == 0
    assert server.logs("Shutdown complete")[0]["completed"] == 2


def test_the_last_answer_of_a_shutdown_reaches_a_client_that_reads_late(wrapped: Open) -> None:
    server, channel = wrapped()
    numbers = channel.unary_stream("/fake.Engine/Repeat")(b"5000", timeout=PATIENCE)
    next(numbers)
    server.process.terminate()
    time.sleep(1)
    assert list(map(int, numbers)) == list(range(1, 5000))
    assert server.wait_exit() == 0


def test_a_withdrawing_server_sends_goaway_and_still_serves(wrapped: Open) -> None:
    server, channel = wrapped(withdraw_delay="30s", grace_period=90)
    talk, states = Talk(channel), []
    channel.subscribe(states.append)
    wait_until(lambda: grpc.ChannelConnectivity.READY in states, "the channel's state")
    server.process.terminate()
    wait_until(lambda: grpc.ChannelConnectivity.IDLE in states, "the client to give up its connection")
    channel.unsubscribe(states.append)
    end, codes = time.monotonic() + 1, set()
    while time.monotonic() < end:
        codes.add(call(channel, "Echo").code())
    assert (codes, talk.finish(), server.status()["phase"]) == ({StatusCode.OK}, StatusCode.OK, "withdraw")


def test_neither_an_idle_connection_nor_a_health_watch_holds_up_the_exit(wrapped: Open) -> None:
    server, idle = wrapped(grace_period=600)
    assert call(idle, "Echo").code() == StatusCode.OK
    with open_channel(server) as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=PATIENCE)
        next(watch)
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_an_engine_that_dies_loses_its_open_calls_and_the_next_waits_for_it(wrapped: Open, tmp_path: Path) -> None:
    server, channel = wrapped()
    with counted(server, failed=2, lost=2, completed=1):
        unanswered, talk = waiting(channel, tmp_path / "gate"), Talk(channel)
        os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
        assert (unanswered.code(), talk.call.code()) == (StatusCode.UNAVAILABLE, StatusCode.UNAVAILABLE)
        assert call(channel, "Echo").code() == StatusCode.OK
    assert server.metric("lastword_worker_restarts_total") == 1


@pytest.mark.slow
def test_the_deadline_cuts_a_call_with_an_error(wrapped: Open, tmp_path: Path) -> None:
    server, channel = wrapped(grace_period=3)
    unanswered, talk = waiting(channel, tmp_path / "gate"), Talk(channel)
    unread = channel.unary_stream("/fake.Engine/Repeat")(b"1000000", timeout=PATIENCE)
    next(unread)
    server.process.terminate()
    assert (unanswered.code(), talk.call.code()) == (StatusCode.UNAVAILABLE, StatusCode.UNAVAILABLE)
    assert server.wait_exit() == 3
    assert server.logs("Shutdown complete")[0]["dropped"] == 3
    with pytest.raises(grpc.RpcError):
        list(unread)


def test_a_command_with_no_place_for_the_port_is_bad_usage() -> None:
    done = run("lastword", "wrap", "--port=0", "--admin-port=0", "--grpc-port=0", "--", *FAKE_DUPLEX)
    assert (done.returncode, "{grpc_port}" in done.stderr) == (2, True), done.stderr
