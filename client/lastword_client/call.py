"""One call of the SDK, over as many attempts as it takes. It is told the time and what happened, and does no I/O."""

import logging
import math
import random
from dataclasses import dataclass
from datetime import timedelta

from .answer import Broken, Checkpoint, Ending, EventReader, Finished, Misunderstood, Peer, Refused, garbled
from .library import httpx
from .request import EVENT_STREAM, Original
from .settings import Settings

log = logging.getLogger("lastword_client")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0
UNAVAILABLE = {502, 503, 504}
# A new request gets these as its answer. For one that was cut they may be one replica's alone, as in a rollout.
NOT_HERE = {404, 408, 409, 429}
STRING_REFUSED = {"invalid_resume", "model_mismatch", "model_replaced", "cannot_continue"}
MOST_ERROR_BYTES = 16 << 20


class Unchanged:
    """Reads a response that goes to the caller as it is."""


@dataclass
class ErrorReader:
    status: int
    body: bytearray


class Call:
    """A driver repeats one step until `is_finished`, and hands on `take_output` after each:

    - With an `ending`, it closes the attempt, and sleeps for as long as `settle` says.
    - With no attempt open, it sends `next_request`, and calls `on_head`.
    - Otherwise it reads for up to `read_limit`, and calls `on_chunk`.

    It calls `on_error` if the connection fails. Once `has_head`, the SDK can have the `response`.
    """

    def __init__(self, original: Original, settings: Settings, now: float) -> None:
        self.ending: Ending | None = None
        self.is_finished = False
        self._original, self._settings = original, settings
        self._urls = [original.request.url, *map(original.url_at, settings.fallback_urls)]
        self._base_url = original.base_url
        self._checkpoint = Checkpoint(bytearray(original.resume))
        self._output = bytearray()
        # The status and headers for the caller. They never change once they are set.
        self._head: tuple[int, httpx.Headers] | None = None

        self._upstream: httpx.Response | None = None
        self._reader: EventReader | ErrorReader | Unchanged | None = None
        self._sent_bytes = 0
        self._url_index = 0
        self._sends_original = False

        self._was_accepted = False
        self._started = self._waiting_since = now
        # These count from the last progress.
        self._failures = 0
        self._first_failure = now

    def next_request(self, now: float) -> httpx.Request:
        self._reader, self._sent_bytes = None, len(self._checkpoint.resume)
        if self._sends_original:
            return self._original.request
        # The library keeps this limit for every read of the response, and a stream's timeout starts anew with each.
        left = self._timeout if self._original.streamed else self._time_left(now)
        limit = min(self._silence_timeout, left) if self._expects_lastword else math.inf
        return self._original.attempt(self._urls[self._url_index], bytes(self._checkpoint.resume), finite(limit))

    def on_head(self, response: httpx.Response) -> None:
        self._upstream, streamed = response, self._original.streamed
        has_events = response.headers.get("Content-Type", "").partition(";")[0].strip().lower() == EVENT_STREAM
        if self._sends_original:
            self._pass_on(response)
        elif response.status_code == httpx.codes.NOT_ACCEPTABLE and not streamed:
            self.ending = Misunderstood()
        elif not response.is_success:
            self._reader = ErrorReader(response.status_code, bytearray())
        elif has_events:
            self._reader, self._was_accepted = EventReader(self._checkpoint, streamed), True
            if "Lastword-Model" in response.headers or not streamed:
                self._settings.lastword_urls.add(self._base_url)
            if streamed and self._head is None:
                self._head = (response.status_code, without_framing(response.headers))
        elif streamed and (self.has_head or self._checkpoint.resume):
            self.ending = garbled("the response is not an event stream")
        else:
            self._pass_on(response)

    def read_limit(self, now: float) -> float | None:
        """How long the next read may take, beside the timeout that its request has."""
        if self._is_passing_on:
            return None
        return finite(min(self._silence_timeout if self._expects_lastword else math.inf, self._time_left(now)))

    def on_chunk(self, chunk: bytes | None, now: float) -> None:
        """`None` is the end of the body."""
        reader = self._reader
        if isinstance(reader, ErrorReader):
            reader.body += chunk or b""
            if chunk is None or len(reader.body) > MOST_ERROR_BYTES:
                self.ending = Refused(reader.status, bytes(reader.body))
        elif chunk is None:
            self.ending = Finished(b"") if self._is_passing_on else garbled("the stream ended before its answer did")
        elif isinstance(reader, EventReader):
            self._output += reader.feed(chunk)
            self.ending = reader.ending
            self._note_peer(reader.peer)
            self.restart_timeout(now)
            if self.ending is None and now >= self._waiting_since + self._timeout:
                self.ending = Broken(httpx.ReadTimeout("the response took longer than the timeout"))
        else:
            self._output += chunk

    def on_error(self, error: Exception) -> None:
        self.ending = Broken(error)

    def restart_timeout(self, now: float) -> None:
        """A stream's timeout is for each read, so it does not run while the caller is busy with a chunk."""
        if self._original.streamed:
            self._waiting_since = now

    def settle(self, now: float) -> float:
        """Returns the pause before the next attempt. If there is none, it finishes the call or raises its error."""
        ending, self.ending = self.ending, None
        assert ending is not None
        if isinstance(ending, Misunderstood):
            self._sends_original = True
            return 0
        if isinstance(ending, Finished) or self._is_passing_on:
            return self._finish(ending)
        if len(self._checkpoint.resume) > self._sent_bytes:
            self._failures = 0
        if self._failures == 0:
            self._first_failure = now
        self._failures += 1
        if isinstance(ending, Refused) and not self._prepare_retry(ending):
            return self._finish(ending)

        if now >= self._waiting_since + self._timeout:
            is_timeout = isinstance(ending, Broken) and isinstance(ending.error, httpx.TimeoutException)
            return self._give_up(ending if is_timeout else Broken(httpx.ReadTimeout(f"last, {describe(ending)}")))
        pause = self._pause(now)
        if pause is None:
            return self._give_up(ending)
        host = self._urls[self._url_index].netloc.decode()
        log.info("Asking again in %.2f s, after %s from %s", pause, describe(ending), host)
        self._url_index = (self._url_index + 1) % len(self._urls)
        return pause

    def take_output(self) -> bytes:
        output, self._output = self._output, bytearray()
        return bytes(output)

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def response(self, body: httpx.SyncByteStream | httpx.AsyncByteStream, now: float) -> httpx.Response:
        assert self._head is not None
        assert self._upstream is not None
        (status, headers), version = self._head, self._upstream.http_version.encode()
        response = httpx.Response(
            status, headers=headers, stream=body, request=self._original.request, extensions={"http_version": version}
        )
        response.elapsed = timedelta(seconds=now - self._started)
        return response

    def _prepare_retry(self, refusal: Refused) -> bool:
        """Returns whether another attempt may do better."""
        checkpoint, given = self._checkpoint, self._original.resume
        if not self._original.streamed:
            # The caller has nothing yet, so an answer that cannot go on can start over.
            if checkpoint.resume != given and (refusal.detail("code") in STRING_REFUSED or refusal.status == 413):
                checkpoint.resume = bytearray(given)
                return True
            # If a proxy kept the events from coming, this is the only string.
            resume = refusal.detail("resume")
            if refusal.status == 503 and resume.isascii() and len(resume) > len(checkpoint.resume):
                checkpoint.resume = bytearray(resume.encode())
        return refusal.status in UNAVAILABLE or (self._was_accepted and refusal.status in NOT_HERE)

    def _pause(self, now: float) -> float | None:
        """Each URL is tried once, and then there is a pause that doubles. `None` means no more attempts."""
        rounds, into_round = divmod(self._failures, len(self._urls))
        left = self._first_failure + self._settings.retry_for - now
        is_worth_waiting = self._was_accepted or self._expects_lastword
        if rounds > 0 and (left <= 0 or not is_worth_waiting):
            return None
        if into_round > 0:
            return 0
        # The clients of a killed gateway all fail at once, and the jitter spreads their return.
        pause = min(FIRST_PAUSE * 2.0 ** min(rounds - 1, 16), LONGEST_PAUSE) * random.uniform(0.5, 1)
        return min(pause, left, self._time_left(now))

    def _give_up(self, ending: Refused | Broken) -> float:
        # Otherwise each of the SDK's own retries would wait as long again.
        self._settings.lastword_urls.discard(self._base_url)
        return self._finish(ending)

    def _finish(self, ending: Finished | Refused | Broken) -> float:
        self.is_finished = True
        if isinstance(ending, Broken):
            raise ending.error
        if self.has_head:
            self._output += ending.rest if isinstance(ending, Finished) else ending.as_event()
            return 0
        assert self._upstream is not None
        status, body = (200, ending.rest) if isinstance(ending, Finished) else (ending.status, ending.body)
        headers = without_framing(self._upstream.headers)
        if isinstance(self._reader, EventReader):
            headers["Content-Type"] = "application/json"
        headers["Content-Length"] = str(len(body))
        self._head = (status, headers)
        self._output += body
        return 0

    def _pass_on(self, response: httpx.Response) -> None:
        is_decoded = "Content-Encoding" in response.headers
        self._head = (response.status_code, without_framing(response.headers) if is_decoded else response.headers)
        self._reader = Unchanged()
        self._note_peer(Peer.OTHER)

    def _note_peer(self, peer: Peer) -> None:
        if peer is Peer.LASTWORD:
            self._settings.lastword_urls.add(self._base_url)
        elif peer is Peer.OTHER:
            self._settings.lastword_urls.discard(self._base_url)

    @property
    def _is_passing_on(self) -> bool:
        """Whether the caller gets another kind of server's response, which nothing may be added to."""
        reader = self._reader
        is_foreign_stream = isinstance(reader, EventReader) and reader.peer is Peer.OTHER
        return self._sends_original or is_foreign_stream or isinstance(reader, Unchanged)

    @property
    def _expects_lastword(self) -> bool:
        return bool(self._checkpoint.resume) or self._base_url in self._settings.lastword_urls

    @property
    def _silence_timeout(self) -> float:
        return self._settings.silence_timeout or math.inf

    @property
    def _timeout(self) -> float:
        """The SDK's read timeout. A response that is not streamed must come within it, as it must with no events."""
        timeout = self._original.timeouts.get("read")
        return math.inf if timeout is None else timeout

    def _time_left(self, now: float) -> float:
        # A socket takes a timeout of 0 to mean that it must not block.
        return max(self._waiting_since + self._timeout - now, 0.001)


def finite(seconds: float) -> float | None:
    return None if seconds == math.inf else seconds


def without_framing(headers: httpx.Headers) -> httpx.Headers:
    framing = (b"content-length", b"content-encoding", b"transfer-encoding")
    return httpx.Headers([(name, value) for name, value in headers.raw if name.lower() not in framing])


def describe(ending: Refused | Broken) -> str:
    return f"{ending.status} {ending.detail('code')}".strip() if isinstance(ending, Refused) else repr(ending.error)
