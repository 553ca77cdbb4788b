"""Whatever comes back from a pod, the client gets its whole answer or an error, never a short one that looks whole."""

import itertools
import json
import resource
from collections.abc import Callable

import pytest

from support import Front, Server, completion, last_error, text_of, undisturbed
from support.fakes.proxy import Answer, proxy

COMPLETIONS = "/v1/completions"
HTML = Answer(b"<html>Welcome</html>", content_type="text/html")


def each_event(change: Callable[[list[bytes]], list[bytes]]) -> Callable[[Answer], Answer]:
    return lambda answer: Answer(b"\n\n".join(change(answer.body.split(b"\n\n"))))


def sixth(old: bytes, new: bytes) -> Callable[[Answer], Answer]:
    return each_event(lambda events: [*events[:5], events[5].replace(old, new), *events[6:]])


DAMAGE: dict[str, Callable[[Answer], Answer]] = {
    "a byte that is not UTF-8": sixth(b'"text":" ', b'"text":"\xff'),
    "broken JSON": sixth(b'"choices":', b'"choices"'),
    "a damaged field name": sixth(b"data:", b"dbta:"),
    "no resume field": sixth(b"resume:", b":"),
    "a damaged resume field": sixth(b"resume: .", b"resume: .A"),
    "an event left out": each_event(lambda events: events[:5] + events[6:]),
    "an event twice": each_event(lambda events: events[:6] + events[5:]),
    "an early [DONE]": each_event(lambda events: events[:5] + events[-2:]),
    "only [DONE]": each_event(lambda events: events[-2:]),
    "an error with no status": each_event(lambda events: [*events[:5], b'data: {"error": {}}', *events[-2:]]),
    "an endless event": lambda _: Answer(itertools.chain([b"data: "], itertools.repeat(b"a" * 65536, 20_000))),
    "endless fields": lambda _: Answer(itertools.repeat(b"id\n" * 20_000, 20_000)),
    "an HTML page": lambda _: HTML,
    "JSON that is no answer": lambda _: Answer(b"{}", content_type="application/json"),
    "a redirect": lambda _: Answer(b"", 302),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_stream_is_asked_for_again_from_its_last_good_token(sim: Server, front: Front, damage: str) -> None:
    with proxy(sim, lambda number, answer: answer if number else DAMAGE[damage](answer)) as between:
        gateway = front(between)
        resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (512 << 20, 512 << 20))
        assert text_of(gateway.send(COMPLETIONS, completion(20)).chunks()) == undisturbed(sim, completion(20))
        assert gateway.metric("lastword_moves_total", cause="pod_garbled") == 1


@pytest.mark.parametrize("stream", [True, False])
def test_crlf_and_a_charset_change_nothing(sim: Server, front: Front, stream: bool) -> None:
    def meddle(_: int, answer: Answer) -> Answer:
        return Answer(answer.body.replace(b"\n", b"\r\n"), content_type="Text/Event-Stream; charset=utf-8")

    with proxy(sim, meddle) as between:
        gateway = front(between)
        call = gateway.send(COMPLETIONS, completion(20, stream=stream))
        assert text_of(call.chunks() if stream else [call.reply().json()]) == undisturbed(sim, completion(20))
        assert gateway.metric("lastword_moves_total") == 0


def test_damage_that_never_stops_ends_in_an_error_that_can_be_resumed(sim: Server, front: Front) -> None:
    with proxy(sim, lambda number, answer: HTML if number else DAMAGE["broken JSON"](answer)) as between:
        gateway = front(between, hold_timeout="1s")
        *had, last = map(json.loads, gateway.send(COMPLETIONS, completion(20)).events())
        rest = sim.send(COMPLETIONS, completion(20, resume=last["error"]["resume"])).chunks()
        assert text_of([*had, *rest]) == undisturbed(sim, completion(20))
        assert gateway.wait_for_log("Request lost")["code"] == last["error"]["code"] == "no_pod"
        assert gateway.wait_for_status(in_flight=0)["outcomes"]["failed"] == 1

        assert gateway.request("POST", COMPLETIONS, completion(20, stream=False)).status == 503
        assert gateway.request("POST", "/tokenize", {"prompt": "the"}).status == 503


def test_a_second_pod_cannot_end_what_the_first_left_unfinished(sim: Server, front: Front) -> None:
    def meddle(number: int, answer: Answer) -> Answer:
        passing = [Answer(answer.body[:1000]), Answer(b"data: [DONE]\n\n"), Answer(b"<html>", 404, "text/html")]
        return passing[number] if number < len(passing) else answer

    with proxy(sim, meddle) as between:
        assert text_of(front(between).send(COMPLETIONS, completion(20)).chunks()) == undisturbed(sim, completion(20))


def test_a_proxys_own_error_page_becomes_an_error_in_the_usual_shape(sim: Server, front: Front) -> None:
    with proxy(sim, lambda *_: Answer(b"<html>Too large</html>", 413, "text/html")) as between:
        reply = front(between).request("POST", COMPLETIONS, completion(20))
    assert (reply.status, reply.json()["error"]["code"]) == (413, "bad_upstream")


def test_a_refusal_that_cannot_change_is_not_tried_again(sim: Server, front: Front) -> None:
    refusal = Answer(b'{"error": {"code": "context_length_exceeded"}}', 400, "application/json")
    with proxy(sim, lambda number, answer: refusal if number else Answer(answer.body[:1000])) as between:
        assert last_error(front(between, hold_timeout="2s").send(COMPLETIONS, completion(20)))["code"] == "no_pod"
        assert between.posts == 2
