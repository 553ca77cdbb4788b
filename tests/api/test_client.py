"""The OpenAI SDK with `lastword_client`, sync and async: an application sees one answer, whatever is cut."""

import asyncio
import gc
import gzip
import json
import random
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import openai
import pytest
from anyio.from_thread import start_blocking_portal

from conftest import Start
from lastword_check import TOOL, chat, gather, without_call_ids
from lastword_client import AsyncResumingClient, ResumingClient
from lastword_client.library import httpx
from support import PATIENCE, Front, Json, Serve, Server, completion, fake_vllm, serving, wait_until
from support.cuts import events
from support.engines import CHAT, wait_for_trials
from support.fakes.collector import Collector
from support.fakes.proxy import Answer, proxy

pytestmark = pytest.mark.slow

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
STREAM, WHOLE = chat("the 🌊", max_tokens=12) | WITH_USAGE, chat("the 🌊", max_tokens=12)
LONG = [body | {"max_tokens": 300} for body in (STREAM, WHOLE, completion(0) | WITH_USAGE, completion(0, stream=False))]
TOOL_CALL = chat("the", max_tokens=200, tools=[TOOL], tool_choice="required", parallel_tool_calls=False) | WITH_USAGE
# In mid-stream, older releases of the SDK let the HTTP library's errors through.
CONNECTION_ERROR, TIMEOUT = (
    (openai.APIConnectionError, httpx.TransportError),
    (openai.APITimeoutError, httpx.ReadTimeout),
)


class App:
    """An application. It has no retries of the SDK's, which would hide a failure to resume."""

    def __init__(
        self, stack: ExitStack, is_async: bool, address: str, timeout: float = PATIENCE, **options: Any
    ) -> None:
        self._pool = stack.enter_context(ThreadPoolExecutor(8))
        self._portal = stack.enter_context(start_blocking_portal()) if is_async else None
        sdk, http = (openai.AsyncOpenAI, AsyncResumingClient) if is_async else (openai.OpenAI, ResumingClient)
        # Loading the certificates takes longer than most of these tests.
        http_client = http(verify=False, **options)
        self.sdk = sdk(base_url=url(address), api_key="unused", max_retries=0, timeout=timeout, http_client=http_client)
        stack.callback(self.run, self.sdk.close)

    def run(self, function: Callable[[], Any]) -> Any:
        return self._portal.call(function) if self._portal else function()

    def create(self, body: Json) -> Any:
        route, first = (self.sdk.chat, "messages") if "messages" in body else (self.sdk, "prompt")
        named = {"model": "", first: body[first], "stream": body.get("stream", False)}
        return self.run(partial(route.completions.create, **named, extra_body={"model": None} | body))

    def read(self, stream: Any) -> Iterator[Json]:
        with suppress(StopIteration, StopAsyncIteration):
            while True:
                yield self.run(stream.__anext__ if self._portal else stream.__next__).to_dict()

    def ask(self, body: Json, chunks: list[Json] | None = None) -> Json:
        chunks, answer = [] if chunks is None else chunks, self.create(body)
        for chunk in self.read(answer) if body.get("stream") else [answer.to_dict()]:
            chunks.append(chunk)
        return summary(chunks)

    def begin(self, body: Json, chunks: list[Json] | None = None) -> Future[Json]:
        return self._pool.submit(self.ask, body, chunks)


Connect = Callable[..., App]


@pytest.fixture(params=["sync", "async"])
def connect(request: pytest.FixtureRequest) -> Iterator[Connect]:
    with ExitStack() as stack:
        yield partial(App, stack, request.param == "async")
    wait_until(lambda: "lastword-watchdog" not in {it.name for it in threading.enumerate()}, "the watchdogs to end")


@pytest.fixture(scope="module")
def quick() -> Iterator[Server]:
    with serving(devices="sim:0ms") as server:
        yield server


def url(address: str) -> str:
    return f"http://{address}/v1"


def port(server: Server) -> str:
    return server.api.rpartition(":")[2]


def summary(chunks: list[Json]) -> Json:
    """All of an answer but its random ids. Whatever came twice shows."""
    answer = without_call_ids(gather(chunks))
    return answer | {"ids": len(answer["ids"]), "usages": sum(bool(chunk.get("usage")) for chunk in chunks)}


def undisturbed(server: Server, body: Json) -> Json:
    call = server.send(CHAT if "messages" in body else "/v1/completions", body)
    return summary(list(call.chunks()) if body.get("stream") else [call.reply().json()])


def generated(server: Server) -> float:
    return server.metric("vllm:generation_tokens_total")


def cut(answer: Answer, kept: int = 3) -> Answer:
    """Its first events, and half of the next."""
    *first, rest = answer.body.split(b"\n\n", kept)
    return Answer(b"\n\n".join([*first, rest[:20]]))


def error(status: int, code: str, as_event: bool = False) -> Answer:
    body = json.dumps({"error": {"message": "no", "code": code}})
    if as_event:
        return Answer(f"status: {status}\ndata: {body}\n\n".encode())
    return Answer(body.encode(), status, "application/json")


def foreign(answer: Answer) -> list[bytes]:
    """Its events, as a server that does not know the protocol gives them."""
    return [line + b"\n\n" for line in answer.body.splitlines() if line.startswith(b"data:")]


def test_two_kills_of_a_gateway_and_a_slow_replacement_change_nothing(
    connect: Connect, serve: Serve, front: Front, quick: Server
) -> None:
    pod = serve(devices="sim:20ms")
    gateway = front(pod)
    app, chunks = connect(gateway.api), []
    answers = [app.begin(LONG[0], chunks), *map(app.begin, LONG[1:])]
    gateway.wait_for_status(in_flight=4)
    wait_until(lambda: len(chunks) > 10, "some chunks")
    gateway.process.kill()
    gateway.wait_exit()

    # For a while the port takes connections and drops them, as a balancer with no back end does.
    with socket.create_server(("127.0.0.1", int(port(gateway)))) as listener:
        listener.settimeout(PATIENCE)
        for _ in range(8):
            listener.accept()[0].close()
    second = front(pod, port=port(gateway))
    had = len(chunks)
    wait_until(lambda: len(chunks) > had + 10 or answers[0].done(), "more chunks")
    second.process.kill()
    second.wait_exit()
    front(quick, port=port(gateway))
    assert [answer.result() for answer in answers] == [undisturbed(quick, body) for body in LONG]


def test_a_gateway_and_its_pod_are_killed_at_once(connect: Connect, serve: Serve, front: Front, quick: Server) -> None:
    pod, spare = serve(devices="sim:20ms"), serve(devices="sim:0ms")
    gateway = front(pod)
    app = connect(gateway.api, fallback_urls=[url(front(spare).api)])
    answers = [app.begin(body) for body in LONG]
    gateway.wait_for_status(in_flight=4)
    before = generated(pod)
    wait_until(lambda: generated(pod) > before + 40, "some tokens")
    gateway.process.kill()
    pod.process.kill()
    assert [answer.result() for answer in answers] == [undisturbed(quick, body) for body in LONG]
    assert generated(spare) < 4 * 300 - 20, "the answers were started over"
    assert spare.wait_for_status(in_flight=0)["outcomes"]["completed"] == 4


def test_a_killed_gateway_in_front_of_vllm(connect: Connect, start: Start, front: Front) -> None:
    gateway, spare = (
        front(start(fake_vllm("--repeatable", "--release=0.35", f"--step={step}"))) for step in (0.05, 0.001)
    )
    # Only then does stock vLLM get the very ids, and so give the uncut answer.
    wait_for_trials(spare)
    app, chunks = connect(gateway.api, fallback_urls=[url(spare.api)]), []
    # A null `resume` is taken out of the body, and the rest must still be the same request.
    bodies = [STREAM | {"max_tokens": 150, "resume": None}, WHOLE | {"max_tokens": 150}]
    answers = [app.begin(bodies[0], chunks), app.begin(bodies[1])]
    gateway.wait_for_status(in_flight=2)
    wait_until(lambda: len(chunks) > 5, "some chunks")
    gateway.process.kill()
    got = [answer.result() for answer in answers]
    assert spare.wait_for_status(in_flight=0)["outcomes"]["completed"] == 2
    assert got == [undisturbed(spare, body) for body in bodies]


@pytest.mark.parametrize("leaving", ["server", "gateway"])
def test_a_deadline_drops_nothing(
    connect: Connect, serve: Serve, front: Front, quick: Server, collector: Collector, leaving: str
) -> None:
    flags = {"grace_period": "3s", "env": collector.env}
    server = serve(devices="sim:50ms", **flags) if leaving == "server" else front(serve(devices="sim:50ms"), **flags)
    app = connect(server.api, fallback_urls=[url(quick.api)])
    answers = [app.begin(body) for body in LONG]
    server.wait_for_status(in_flight=4)
    server.process.terminate()
    assert [answer.result() for answer in answers] == [undisturbed(quick, body) for body in LONG]
    assert (server.wait_exit(), server.logs("Shutdown complete")[0]["handed_off"]) == (0, 4)
    assert collector.point("requests_dropped_total").as_double == 0


def test_a_frozen_gateway_is_left(connect: Connect, serve: Serve, front: Front, quick: Server) -> None:
    pod = serve(devices="sim:20ms")
    gateway = front(pod)
    app, chunks = connect(gateway.api, silence_timeout=0.5, fallback_urls=[url(quick.api)]), []
    answers = [app.begin(LONG[0], chunks), app.begin(LONG[1])]
    gateway.wait_for_status(in_flight=2)
    wait_until(lambda: len(chunks) > 5, "some chunks")
    gateway.process.send_signal(signal.SIGSTOP)
    # This one gets no headers at all.
    answers.append(app.begin(LONG[2]))
    assert [answer.result() for answer in answers] == [undisturbed(quick, body) for body in LONG[:3]]


@pytest.mark.parametrize(
    "body",
    [STREAM | {"n": 2}, WHOLE | {"logprobs": True}, TOOL_CALL, completion(6, echo=True) | WITH_USAGE],
    ids=["choices", "whole", "tool call", "completion"],
)
def test_a_cut_at_any_byte_changes_nothing(connect: Connect, quick: Server, body: Json) -> None:
    draw, cuts, expected = random.Random(0), [], undisturbed(quick, body)

    def meddle(_: int, answer: Answer) -> Answer:
        return Answer(answer.body[: cuts.pop()(len(answer.body))]) if cuts else answer

    # From the end: in the blank line after `[DONE]`, in it, right before it, and in what is held back.
    ends = [lambda size, back=back: size - back for back in (1, 2, 5, 14, 15, 16, 60)]
    with proxy(quick, meddle) as cutter:
        # With further URLs there is no pause.
        app = connect(cutter.api, fallback_urls=[url(cutter.api)] * 2)
        for last in [*ends, lambda _: 0, *[draw.randrange] * 4]:
            cuts += [last, lambda size: draw.randrange(size // 2)]
            assert (app.ask(body), cuts) == (expected, [])


def test_crlf_comments_and_single_bytes_are_read_alike(connect: Connect, quick: Server) -> None:
    def answer(request: httpx.Request) -> httpx.Response:
        asked = {name: request.headers[name] for name in ("Lastword-Resume", "Accept")}
        text = ": hello\n\n" + quick.request("POST", CHAT, request.content, asked).text
        parts = Parts([bytes([byte]) for byte in text.replace("\n", "\r\n").encode()])
        return httpx.Response(200, headers={"Content-Type": "text/event-stream; charset=utf-8"}, stream=parts)

    app = connect(quick.api, transport=httpx.MockTransport(answer))
    assert [app.ask(STREAM), app.ask(WHOLE)] == [undisturbed(quick, STREAM), undisturbed(quick, WHOLE)]


class Parts(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, parts: list[bytes]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._parts)

    async def __aiter__(self) -> Any:
        for part in self._parts:
            yield part


def test_a_string_from_the_caller_is_added_to(connect: Connect, quick: Server) -> None:
    parts, chunks = zip(*events(quick, CHAT, STREAM), strict=True)
    with proxy(quick, lambda number, answer: answer if number else cut(answer)) as cutter:
        got = connect(cutter.api).ask(STREAM | {"resume": "".join(parts[:4])}, list(chunks[:4]))
        assert (got, cutter.posts) == (summary(list(chunks)), 2)


def test_whatever_a_rollout_answers_to_a_cut_stream_is_passed_over(connect: Connect, quick: Server) -> None:
    def meddle(number: int, answer: Answer) -> Answer | None:
        return [
            cut(answer),
            None,
            Answer(b"<html>", 502, "text/html"),
            error(409, "model_mismatch"),
            error(429, "queue_full"),
            error(503, "shutdown", as_event=True),
            Answer(b"{}", 200, "application/json"),
            Answer(b"data: [DONE]\n\n"),
            Answer(b'resume: .AAAA\ndata: {"choi\n\n'),
            Answer(foreign(Answer(quick.request("POST", CHAT, STREAM).text.encode()))),
            answer,
        ][number]

    with proxy(quick, meddle) as cutter:
        app = connect(cutter.api, fallback_urls=[url(cutter.api)] * 10)
        assert (app.ask(STREAM), cutter.posts) == (undisturbed(quick, STREAM), 11)


def test_a_whole_response_starts_over_on_another_model(connect: Connect, serve: Serve, quick: Server) -> None:
    other = serve(model="another", devices="sim:0ms")
    with proxy(quick, lambda number, answer: None if number else cut(answer)) as cutter:
        assert connect(cutter.api, fallback_urls=[url(other.api)]).ask(WHOLE) == undisturbed(other, WHOLE)


def test_it_starts_over_when_a_gateway_says_that_its_weights_are_gone(connect: Connect, quick: Server) -> None:
    def meddle(number: int, answer: Answer) -> Answer:
        return [cut(answer), error(500, "model_replaced", as_event=True), answer][number]

    with proxy(quick, meddle) as cutter:
        assert connect(cutter.api).ask(WHOLE) == undisturbed(quick, WHOLE)


@pytest.mark.parametrize(
    ("later", "streamed", "whole"),
    [
        (None, CONNECTION_ERROR, openai.APIConnectionError),
        (Answer(b"<html>", 502, "text/html"), openai.APIError, openai.InternalServerError),
        (Answer(b"data: [DONE]\n\n"), CONNECTION_ERROR, openai.APIConnectionError),
    ],
    ids=["no server", "error page", "early end"],
)
def test_an_answer_that_cannot_go_on_raises(
    connect: Connect, quick: Server, later: Answer | None, streamed: Any, whole: Any
) -> None:
    for body, expected, count in [(STREAM, streamed, 3), (WHOLE, whole, 0)]:
        with proxy(quick, lambda number, answer: later if number else cut(answer)) as cutter:
            app, chunks = connect(cutter.api, retry_for=0.05), []
            with pytest.raises(expected):
                app.ask(body, chunks)
            assert (len(chunks), cutter.posts > 1) == (count, True)


def test_each_token_starts_the_time_for_retries_anew(connect: Connect, quick: Server) -> None:
    with proxy(quick, lambda number, answer: cut(answer) if number < 3 else answer) as cutter:
        assert (connect(cutter.api, retry_for=0.01).ask(STREAM), cutter.posts) == (undisturbed(quick, STREAM), 4)


def test_the_servers_errors_are_the_sdks_usual_ones(connect: Connect, quick: Server, vacant: int) -> None:
    app = connect(quick.api)
    for body in (STREAM, WHOLE):
        with pytest.raises(openai.BadRequestError, match="temperature"):
            app.ask(body | {"temperature": -1})
        with pytest.raises(openai.BadRequestError, match="resume is damaged"):
            app.ask(body | {"resume": "lw1.damaged"})
        with pytest.raises(openai.NotFoundError):
            app.ask(body | {"model": "none"})
        with pytest.raises(openai.APIConnectionError):
            connect(f"127.0.0.1:{vacant}", retry_for=10 * PATIENCE).ask(body)

    for body, status, kind in [(STREAM, 500, openai.APIError), (WHOLE, 400, openai.BadRequestError)]:
        ending = error(status, "its_own", as_event=True)
        with proxy(quick, lambda number, answer, ending=ending: ending if number else cut(answer)) as cutter:
            with pytest.raises(kind) as raised:
                connect(cutter.api).ask(body)
            assert (raised.value.code, cutter.posts) == ("its_own", 2)


def test_a_new_request_waits_only_where_lastword_has_answered(connect: Connect, quick: Server) -> None:
    with proxy(quick, lambda number, answer: error(503, "loading") if number % 2 == 0 else answer) as flaky:
        app = connect(flaky.api)
        with pytest.raises(openai.InternalServerError):
            app.ask(STREAM)
        assert (app.ask(STREAM), app.ask(STREAM), flaky.posts) == (*[undisturbed(quick, STREAM)] * 2, 4)


def test_the_sdks_timeout_still_holds(connect: Connect, serve: Serve, quick: Server) -> None:
    server = serve(devices="sim:10ms")
    app = connect(server.api, timeout=0.3, retry_for=10 * PATIENCE)
    with pytest.raises(openai.APITimeoutError):
        app.ask(WHOLE | {"max_tokens": 4000})
    server.wait_for_status(in_flight=0)
    with proxy(quick, lambda number, answer: None if number else cut(answer)) as cutter, pytest.raises(TIMEOUT):
        connect(cutter.api, timeout=0.3, retry_for=10 * PATIENCE).ask(STREAM)


def test_another_servers_stream_is_live_may_pause_and_is_never_continued(connect: Connect, quick: Server) -> None:
    arrived = threading.Event()

    def slowly(answer: Answer) -> Iterator[bytes]:
        first, second, *_ = foreign(answer)
        yield first
        arrived.wait(PATIENCE)
        # Longer than the silence timeout.
        threading.Event().wait(0.2)
        yield second

    with proxy(quick, lambda _, answer: Answer(slowly(answer))) as other:
        app = connect(other.api, silence_timeout=0.05)
        chunks = app.read(app.create(STREAM))
        next(chunks)
        arrived.set()
        assert (len(list(chunks)), other.posts) == (1, 1)


def test_other_servers_and_routes_get_what_they_expect(connect: Connect, quick: Server) -> None:
    whole, chunks = (quick.request("POST", CHAT, body).text.encode() for body in (WHOLE, STREAM))
    zipped = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    # How servers may answer a request that is not streamed, and that accepts events.
    replies = [
        httpx.Response(200, headers=zipped, stream=Parts([gzip.compress(whole)])),
        httpx.Response(200, headers={"Content-Type": "text/event-stream"}, stream=Parts([chunks])),
        httpx.Response(406),
    ]
    marked = []

    def answer(request: httpx.Request) -> httpx.Response:
        marked.append("Lastword-Resume" in request.headers)
        return replies.pop(0) if marked[-1] else httpx.Response(200, json=json.loads(whole))

    app = connect(quick.api, transport=httpx.MockTransport(answer))
    assert [app.ask(WHOLE) for _ in range(3)] == [summary([json.loads(whole)])] * 3
    app.run(partial(app.sdk.post, "/embeddings", body={"input": "a"}, cast_to=object))
    assert marked == [True, True, False, True, False, False]


def test_a_caller_that_stops_reading_ends_the_request(connect: Connect, serve: Serve) -> None:
    server = serve(devices="sim:20ms")
    app = connect(server.api)
    unread, begun, busy = (app.create(STREAM | {"max_tokens": 4000}) for _ in range(3))
    next(app.read(begun))
    with ThreadPoolExecutor() as pool:
        chunks = []
        reader = pool.submit(chunks.extend, app.read(busy))
        wait_until(lambda: chunks, "a chunk")
        for stream in (unread, begun, busy):
            app.run(stream.close)
        # Between two reads, the SDK itself ends an async stream that is closed.
        with suppress(*CONNECTION_ERROR):
            reader.result()
    assert server.wait_for_status(in_flight=0)["outcomes"]["cancelled"] == 3


def test_a_cancelled_task_or_an_abandoned_stream_ends_the_request(serve: Serve) -> None:
    server = serve(devices="sim:20ms")
    sdk = {"base_url": url(server.api), "api_key": "unused"}
    body = {"model": "sim", "messages": WHOLE["messages"], "max_tokens": 4000}

    async def cancel() -> None:
        async with openai.AsyncOpenAI(**sdk, http_client=AsyncResumingClient()) as client:
            task = asyncio.create_task(client.chat.completions.create(**body))
            await asyncio.to_thread(wait_until, lambda: generated(server), "a token")
            task.cancel()
            await asyncio.to_thread(server.wait_for_status, in_flight=0)

    asyncio.run(cancel())
    with openai.OpenAI(**sdk, http_client=ResumingClient()) as client:
        next(client.chat.completions.create(**body, stream=True))
        gc.collect()
        assert server.wait_for_status(in_flight=0)["outcomes"]["cancelled"] == 2


@pytest.mark.parametrize("kind", [ResumingClient, AsyncResumingClient])
def test_the_sdks_defaults_stay_and_bad_settings_are_refused(kind: type) -> None:
    client = kind()
    assert (client.timeout, client.follow_redirects) == (openai.DEFAULT_TIMEOUT, True)
    assert client._transport._pool._max_connections == openai.DEFAULT_CONNECTION_LIMITS.max_connections
    for name, value in [("retry_for", -1), ("silence_timeout", 0), ("fallback_urls", ["localhost:8000"])]:
        with pytest.raises(ValueError, match="must be"):
            kind(**{name: value})
    with pytest.raises(TypeError, match="list of URLs"):
        kind(fallback_urls="http://localhost:8000/v1")
