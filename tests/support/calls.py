"""Requests to any server, each on a connection of its own."""

import http.client
import json
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

from support.checks import PATIENCE, Json, require


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self) -> Json:
        body: Json = json.loads(self.text)
        return body


class Call:
    """A request that has been sent on a connection of its own. Nothing is read until a test asks."""

    def __init__(
        self, address: str, method: str, path: str, body: Json | bytes | None, headers: Mapping[str, str]
    ) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=PATIENCE)
        payload = json.dumps(body).encode() if isinstance(body, dict) else body
        self._connection.request(method, path, payload, {"Content-Type": "application/json", **headers})
        # http.client forgets its socket when a response says `Connection: close`.
        self._socket = self._connection.sock
        self._response: http.client.HTTPResponse | None = None

    # Before Python 3.12 a `cached_property` has one lock for all instances, so one call's wait would be every call's.
    @property
    def response(self) -> http.client.HTTPResponse:
        if self._response is None:
            self._response = self._connection.getresponse()
        return self._response

    def reply(self) -> Reply:
        return Reply(self.response.status, self.response.headers, self.response.read().decode())

    def events(self) -> Iterator[str]:
        """The data of each server-sent event not yet read, `[DONE]` included."""
        assert self.response.status == 200, self.reply()
        while line := self.response.readline().decode():
            if line.startswith("data:"):
                yield line.removeprefix("data:").strip()

    def chunks(self) -> Iterator[Json]:
        for data in self.events():
            if data == "[DONE]":
                return
            yield json.loads(data)
        raise AssertionError("the stream ended without [DONE]")

    def close(self) -> None:
        """Hangs up, however much of the answer has come."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._connection.close()


def request(
    address: str, method: str, path: str, body: Json | bytes | None = None, headers: Mapping[str, str] | None = None
) -> Reply:
    with closing(Call(address, method, path, body, headers or {})) as call:
        return call.reply()


def metric(address: str, name: str, /, **labels: str) -> float:
    """The sum of the series with this name and these labels. There must be at least one."""
    text = request(address, "GET", "/metrics").text
    series = re.findall(rf"^{re.escape(name)}(?:{{(.*)}})? (\S+)$", text, re.MULTILINE)
    values = [
        float(value)
        for found, value in series
        if labels.items() <= dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', found)).items()
    ]
    require(values, f"no series {name} {labels} in:\n{text}")
    return sum(values)
