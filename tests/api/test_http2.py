"""HTTP/2 with prior knowledge, as Envoy and meshes send it."""

import json
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import closing, suppress

import h2.connection
import h2.events
import h2.exceptions
import httpx
import pytest
from h2.settings import SettingCodes
from hyperframe.frame import Frame, GoAwayFrame

from support import PATIENCE, Front, Json, Serve, Server, completion, text_of, undisturbed


class Connection:
    def __init__(self, server: Server) -> None:
        host, _, port = server.api.rpartition(":")
        self.socket, self.state = socket.create_connection((host, int(port)), PATIENCE), h2.connection.H2Connection()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        self.state.initiate_connection()

    def post(self, body: Json, *headers: tuple[str, str]) -> int:
        stream = self.state.get_next_available_stream_id()
        head = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": "/v1/completions"}
        self.state.send_headers(stream, [*head.items(), *headers])
        self.state.send_data(stream, json.dumps(body).encode(), end_stream=True)
        self.socket.sendall(self.state.data_to_send())
        return stream

    def events(self) -> Iterator[h2.events.Event | GoAwayFrame]:
        """The library takes a GOAWAY for the end of every stream, so it is not shown one."""
        self.socket.sendall(self.state.data_to_send())
        while head := self.file.read(9):
            frame, length = Frame.parse_frame_header(memoryview(head))
            payload = self.file.read(length)
            yield from [frame] if isinstance(frame, GoAwayFrame) else self.state.receive_data(head + payload)
            self.socket.sendall(self.state.data_to_send())

    def read(self, most: int = 1 << 30) -> bytes:
        """Of the one response, until it ends or so much has come. It reads slowly, and grants what it has read."""
        body = b""
        for event in self.events():
            if isinstance(event, h2.events.DataReceived) and event.data:
                body += event.data
                self.state.increment_flow_control_window(len(event.data))
                time.sleep(0.02)
            if len(body) >= most or isinstance(event, h2.events.StreamEnded):
                break
        return body

    def close(self) -> None:
        self.file.close()
        self.socket.close()


def test_every_kind_of_request_gets_what_it_gets_over_http_1(sim: Server, front: Front) -> None:
    body, large = completion(20), completion(2, stream=False, user="a" * 3_000_000)
    for server in (sim, front(sim)):
        with httpx.Client(base_url=server.url, http1=False, http2=True, trust_env=False) as client:
            streamed = client.post("/v1/completions", json=body)
            chunks = [json.loads(line[6:]) for line in streamed.text.splitlines() if line.startswith("data: {")]
            assert (streamed.http_version, text_of(chunks)) == ("HTTP/2", undisturbed(sim, body))
            assert client.post("/v1/completions", json=large).json()["usage"]["completion_tokens"] == 2
            assert client.post("/v1/completions", content="{").status_code == 400
            assert (client.head("/health").status_code, client.get("/v1/status").status_code) == (200, 403)


def test_the_admin_port_knows_a_foreign_name_in_the_authority(sim: Server) -> None:
    with httpx.Client(base_url=f"http://{sim.admin}", http1=False, http2=True, trust_env=False) as client:
        assert client.get("/v1/status").status_code == 200
        assert client.get("/v1/status", headers={"host": "example.com"}).status_code == 403


def test_a_shutdown_sends_goaway_at_once_and_finishes_the_streams(serve: Serve) -> None:
    server = serve(devices="sim:20ms")
    with closing(Connection(server)) as connection:
        connection.post(completion(100))
        events = connection.events()
        next(it for it in events if isinstance(it, h2.events.DataReceived))
        server.process.send_signal(signal.SIGTERM)
        next(it for it in events if isinstance(it, GoAwayFrame))
        assert server.status()["in_flight"] == 1
        rest = b"".join(it.data for it in events if isinstance(it, h2.events.DataReceived))
    assert rest.endswith(b"data: [DONE]\n\n")
    assert server.wait_exit() == 0


def test_a_client_that_is_behind_gets_the_end_of_its_answer_in_a_shutdown(serve: Serve) -> None:
    server = serve(devices="sim:1ms")
    with closing(Connection(server)) as connection:
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        connection.state.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 4 << 20})
        connection.state.increment_flow_control_window(4 << 20)
        connection.post(completion(1500, stream=False, logprobs=5, n=2))
        events = connection.events()
        next(it for it in events if isinstance(it, h2.events.SettingsAcknowledged))
        server.wait_for_status(in_flight=1)
        server.process.send_signal(signal.SIGTERM)
        assert json.loads(connection.read())["usage"]["completion_tokens"] == 3000
    assert server.wait_exit() == 0


@pytest.mark.slow
def test_so_does_one_that_pauses_before_the_end_in_a_drain(serve: Serve) -> None:
    server = serve(devices="sim:0ms")
    with closing(Connection(server)) as connection:
        stream = connection.post(completion(700, stream=False, logprobs=3))
        start = connection.read(connection.state.local_settings.initial_window_size)
        assert server.request("POST", "/v1/drain", admin=True).status in (200, 202)
        time.sleep(12)
        connection.state.increment_flow_control_window(1 << 20, stream)
        assert json.loads(start + connection.read())["usage"]["completion_tokens"] == 700


def test_malformed_requests_do_not_end_the_others_on_their_connection(serve: Serve) -> None:
    with closing(Connection(serve(devices="sim:0ms"))) as connection:
        connection.state.config.validate_outbound_headers = False
        events = connection.events()
        for _ in range(1100):
            connection.post(completion(1), ("te", "gzip"))
            next(it for it in events if isinstance(it, h2.events.StreamReset))
        connection.post(completion(3))
        assert connection.read().endswith(b"data: [DONE]\n\n")


def test_many_cookies_reach_the_pod_as_one_header(sim: Server, front: Front) -> None:
    with closing(Connection(front(sim))) as connection:
        connection.post(completion(3), *(("cookie", f"c{it}=1") for it in range(120)))
        assert connection.read().endswith(b"data: [DONE]\n\n")


def test_requests_with_no_key_take_no_room_from_those_with_one(serve: Serve) -> None:
    server = serve(through=["prlimit", "--nofile=400:400"], api_key="k")
    with closing(Connection(server)) as connection:
        connection.state.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
        last = [connection.post(completion(1)) for _ in range(400)][-1]
        next(it for it in connection.events() if isinstance(it, h2.events.ResponseReceived) and it.stream_id == last)
        reply = server.request("POST", "/v1/completions", completion(1, stream=False), {"authorization": "Bearer k"})
        assert reply.status == 200


@pytest.mark.slow
def test_a_connection_that_never_finishes_its_preface_is_closed(sim: Server) -> None:
    with closing(Connection(sim)) as connection:
        connection.socket.sendall(b"PRI ")
        # The server's settings, and then the end.
        assert connection.file.read()


@pytest.mark.slow
def test_a_stream_that_gets_no_window_is_reset_and_one_that_is_read_slowly_is_not(serve: Serve) -> None:
    server = serve(devices="sim:0ms")
    with closing(Connection(server)) as connection:
        connection.state.increment_flow_control_window(1 << 30)
        stalled, slow = connection.post(completion(8000)), connection.post(completion(8000, stream=False, logprobs=5))
        connection.socket.settimeout(2 * PATIENCE)
        received, ends = bytearray(), {}
        for event in connection.events():
            if isinstance(event, h2.events.StreamReset | h2.events.StreamEnded):
                ends[event.stream_id] = type(event)
            elif isinstance(event, h2.events.DataReceived) and event.stream_id == slow and event.data:
                received += event.data
                # So that its one piece takes longer than a stall may.
                time.sleep(0 if ends else 1)
                with suppress(h2.exceptions.StreamClosedError):
                    connection.state.increment_flow_control_window(len(event.data), slow)
            if len(ends) == 2:
                break
        assert list(ends.items()) == [(stalled, h2.events.StreamReset), (slow, h2.events.StreamEnded)]
        assert json.loads(received)["usage"]["completion_tokens"] == 8000
        server.wait_for_status(in_flight=0)


def test_a_request_that_is_reset_before_its_response_is_cancelled(serve: Serve, front: Front) -> None:
    pod = serve(devices="sim:20ms")
    with closing(Connection(front(pod))) as connection:
        stream = connection.post(completion(8000, stream=False))
        pod.wait_for_status(in_flight=1)
        connection.state.reset_stream(stream)
        connection.socket.sendall(connection.state.data_to_send())
        assert pod.wait_for_status(in_flight=0)["outcomes"]["cancelled"] == 1
