"""HTTP/2 with prior knowledge, as Envoy and meshes send it."""

import json
import signal
import socket
from collections.abc import Iterator
from contextlib import closing

import h2.connection
import h2.events
import httpx
import pytest
from hyperframe.frame import Frame, GoAwayFrame

from support import PATIENCE, Front, Json, Serve, Server, completion, text_of, undisturbed


class Connection:
    def __init__(self, server: Server) -> None:
        host, _, port = server.api.rpartition(":")
        self.socket, self.state = socket.create_connection((host, int(port)), PATIENCE), h2.connection.H2Connection()
        self.file = self.socket.makefile("rb")
        self.state.initiate_connection()

    def post(self, body: Json) -> int:
        stream = self.state.get_next_available_stream_id()
        head = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": "/v1/completions"}
        self.state.send_headers(stream, list(head.items()))
        self.state.send_data(stream, json.dumps(body).encode(), end_stream=True)
        self.socket.sendall(self.state.data_to_send())
        return stream

    def events(self) -> Iterator[h2.events.Event | GoAwayFrame]:
        """The library takes a GOAWAY for the end of every stream, so it is not shown one."""
        while head := self.file.read(9):
            frame, length = Frame.parse_frame_header(memoryview(head))
            payload = self.file.read(length)
            yield from [frame] if isinstance(frame, GoAwayFrame) else self.state.receive_data(head + payload)
            self.socket.sendall(self.state.data_to_send())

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


@pytest.mark.slow
def test_a_connection_that_never_finishes_its_preface_is_closed(sim: Server) -> None:
    with closing(Connection(sim)) as connection:
        connection.socket.sendall(b"PRI ")
        # The server's settings, and then the end.
        assert connection.file.read()


def test_a_request_that_is_reset_before_its_response_is_cancelled(serve: Serve, front: Front) -> None:
    pod = serve(devices="sim:20ms")
    with closing(Connection(front(pod))) as connection:
        stream = connection.post(completion(8000, stream=False))
        pod.wait_for_status(in_flight=1)
        connection.state.reset_stream(stream)
        connection.socket.sendall(connection.state.data_to_send())
        assert pod.wait_for_status(in_flight=0)["outcomes"]["cancelled"] == 1
