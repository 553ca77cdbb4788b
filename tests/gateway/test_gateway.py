"""Through the gateway, a client gets one ordinary answer whatever happens to its pod."""

import json
import os
import signal
from itertools import islice

import openai
import pytest

from lastword_check import gather
from support import Front, Serve, Server, completion, holder, text_of, undisturbed, wait_until
from support.cuts import assert_resumes_at_every_token
from support.fakes.collector import Collector

COMPLETIONS = "/v1/completions"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("fault", "cause", "flags"),
    [
        (signal.SIGTERM, "pod_draining", {}),
        (signal.SIGTERM, "handed_back", {"moves_at_once": 0}),
        (signal.SIGKILL, "pod_lost", {}),
        (signal.SIGSTOP, "pod_silent", {"silence_timeout": "1s"}),
    ],
)
def test_an_answer_continues_on_another_pod(
    serve: Serve, front: Front, sim: Server, stream: bool, fault: signal.Signals, cause: str, flags: dict[str, object]
) -> None:
    pods = [serve(devices="sim:10ms", grace_period=3) for _ in range(2)]
    gateway = front(*pods, **flags)
    body = completion(250, stream=stream, frequency_penalty=1, stream_options={"include_usage": True})
    call = gateway.send(COMPLETIONS, body)
    first = holder(pods)
    wait_until(lambda: first.metric("vllm:generation_tokens_total") > 10, "some tokens")
    os.kill(first.process.pid, fault)

    chunks = list(call.chunks()) if stream else [call.reply().json()]
    assert text_of(chunks) == undisturbed(sim, body)
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks if chunk.get("usage")] == [250]
    assert (
        gateway.metric("lastword_moves_total", cause=cause) == gateway.metric("lastword_move_pause_seconds_count") == 1
    )
    (second,) = set(pods) - {first}
    assert second.metric("vllm:generation_tokens_total") < 245
    if fault == signal.SIGTERM:
        assert (first.wait_exit(), first.logs("Shutdown complete")[0]["handed_off"]) == (0, 1)


def test_the_client_sees_what_a_pod_would_show_it(serve: Serve, front: Front) -> None:
    pod = serve(api_key="key")
    gateway = front(pod)
    with pytest.raises(openai.AuthenticationError):
        gateway.client.models.list()
    client = gateway.client.with_options(api_key="key")
    assert client.models.retrieve("sim").id == "sim"
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.completions.create(model="sim", prompt="the", temperature=-1, stream=True)
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="another", prompt="the")
    key = {"Authorization": "Bearer key"}
    lines = gateway.request("POST", COMPLETIONS, completion(3), key).text.split("\n\n")
    assert [line[:6] for line in lines] == ["data: "] * 4 + [""]
    assert gateway.request("POST", "/generate", completion(3, stream=False), key).json()["result"]


@pytest.mark.parametrize("stream", [True, False])
def test_the_resume_protocol_passes_through(sim: Server, front: Front, stream: bool) -> None:
    gateway = front(sim)
    assert_resumes_at_every_token(gateway, gateway, COMPLETIONS, completion(6, stream=stream))


def test_requests_go_to_the_least_loaded_pod_and_a_hang_up_reaches_it(serve: Serve, front: Front) -> None:
    pods = [serve(devices="sim:50ms") for _ in range(2)]
    gateway = front(*pods)
    calls = [gateway.send(COMPLETIONS, completion(8000)) for _ in range(8)]
    for call in calls:
        next(call.chunks())
    assert all(3 <= pod.status()["in_flight"] <= 5 for pod in pods)
    for call in calls:
        call.close()
    assert sum(pod.wait_for_status(in_flight=0)["outcomes"]["cancelled"] for pod in pods) == 8


def test_a_stream_stays_on_a_leaving_pod_while_no_other_has_room(serve: Serve, front: Front, sim: Server) -> None:
    pods = [serve(devices="sim:10ms", max_num_seqs=1, max_queue=0) for _ in range(2)]
    gateway = front(*pods)
    short = gateway.send(COMPLETIONS, completion(200))
    leaving = holder(pods)
    next(gateway.send(COMPLETIONS, completion(8000)).chunks())
    assert gateway.request("POST", COMPLETIONS, completion(1)).status == 429
    leaving.process.terminate()
    assert text_of(short.chunks()) == undisturbed(sim, completion(200))
    assert gateway.metric("lastword_moves_total") == 0


@pytest.mark.slow
def test_requests_are_held_in_bounded_number_and_kept_alive(
    serve: Serve, front: Front, sim: Server, vacant: int
) -> None:
    gateway = front(f"127.0.0.1:{vacant}", max_held=2)
    calls = [gateway.send(COMPLETIONS, completion(5, stream=stream)) for stream in (True, False)]
    gateway.wait_for_metric("lastword_gateway_requests_held", 2)
    refused = gateway.request("POST", COMPLETIONS, completion(5))
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert calls[0].response.readline() == b": keep-alive\n"
    serve(port=vacant)
    assert text_of(calls[0].chunks()) == text_of([calls[1].reply().json()]) == undisturbed(sim, completion(5))


def test_an_answer_waits_for_its_own_model_and_never_takes_another(serve: Serve, front: Front, sim: Server) -> None:
    old, new = serve(devices="sim:10ms"), serve(model="new", served_model_name="sim")
    new.control("drain")
    gateway = front(old, new.api, hold_timeout="1s")
    finishing, cut = (gateway.send(COMPLETIONS, completion(tokens)) for tokens in (100, 8000))
    had = [next(call.chunks()) for call in (finishing, cut)]
    new.control("undrain")
    old.process.terminate()
    assert text_of([had[0], *finishing.chunks()]) == undisturbed(sim, completion(100))
    assert undisturbed(gateway, completion(5)) == undisturbed(new, completion(5))

    old.process.kill()
    *more, last = map(json.loads, cut.events())
    assert last["error"]["code"] == "no_pod"
    resumed = completion(8000, resume=last["error"]["resume"])
    assert gateway.request("POST", COMPLETIONS, resumed).status == 409
    rest = islice(front(new, sim).send(COMPLETIONS, resumed).chunks(), 5)
    chunks = [had[1], *more, *rest]
    assert text_of(chunks) == undisturbed(sim, completion(len(chunks)))


def test_a_begun_answer_passes_over_a_pod_that_refuses_it(serve: Serve, front: Front, sim: Server) -> None:
    first, small, last = serve(devices="sim:10ms"), serve(max_model_len=64), serve()
    for pod in (small, last):
        pod.control("drain")
    gateway = front(first, small.api, last.api)
    chunks = gateway.send(COMPLETIONS, completion(500)).chunks()
    begun = next(chunks)
    small.control("undrain")
    gateway.wait_for_metric("lastword_gateway_pods_ready", 2)
    first.process.kill()
    gateway.wait_for_metric("lastword_gateway_requests_held", 1)
    last.control("undrain")
    assert text_of([begun, *chunks]) == undisturbed(sim, completion(500))


def test_a_full_pod_of_the_right_model_gives_429_and_not_anothers_404(serve: Serve, front: Front) -> None:
    wanted, other = (serve(model=name, devices="sim:50ms", max_num_seqs=1, max_queue=1) for name in ("a", "b"))
    for pod in (wanted, wanted, other, other):
        pod.send(COMPLETIONS, completion(8000))
    for pod in (wanted, other):
        pod.wait_for_status(in_flight=2)
    for pods in ((wanted, other), (other, wanted)):
        assert front(*pods).request("POST", COMPLETIONS, completion(1, model="a")).status == 429


def test_a_tool_call_moves_with_its_progress(serve: Serve, front: Front) -> None:
    pods = [serve(devices="sim:10ms") for _ in range(2)]
    tool = {"function": {"name": "say", "parameters": {"const": {"text": "x" * 200}}}}
    body = {"messages": [{"role": "user", "content": "the"}], "tools": [tool], "tool_choice": tool, "stream": True}
    call = front(*pods).send("/v1/chat/completions", body)
    first = holder(pods)
    wait_until(lambda: first.metric("vllm:generation_tokens_total") > 50, "some tokens")
    first.process.kill()
    (called,) = gather(call.chunks())["choices"][0]["delta"]["tool_calls"].values()
    assert (called["function"]["name"], json.loads(called["function"]["arguments"])) == ("say", {"text": "x" * 200})
    (second,) = set(pods) - {first}
    assert second.metric("vllm:generation_tokens_total") < 240


@pytest.mark.parametrize("dots", ["..", "%2e%2e"])
def test_a_models_name_reaches_no_other_route(serve: Serve, front: Front, dots: str) -> None:
    gateway = front(serve(trust_loopback=True))
    assert gateway.request("GET", f"/v1/models/{dots}/{dots}/v1/status").status == 404


def test_a_gateway_finishes_what_it_can_and_hands_back_the_rest(serve: Serve, front: Front, sim: Server) -> None:
    gateway = front(serve(devices="sim:5ms"), grace_period=3)
    bodies = [completion(60), completion(1000), completion(1000, stream=False)]
    short, long, whole = (gateway.send(COMPLETIONS, body) for body in bodies)
    gateway.wait_for_status(in_flight=3)
    gateway.process.terminate()
    assert text_of(short.chunks()) == undisturbed(sim, bodies[0])

    expected = undisturbed(sim, bodies[1])
    *had, last = map(json.loads, long.events())
    assert text_of([*had, *sim.send(COMPLETIONS, bodies[1] | {"resume": last["error"]["resume"]}).chunks()]) == expected
    assert whole.response.status == 503
    assert undisturbed(sim, bodies[2] | {"resume": whole.reply().json()["error"]["resume"]}) == expected
    assert gateway.wait_exit() == 3
    assert {"completed": 1, "dropped": 2}.items() <= gateway.logs("Shutdown complete")[0].items()


def test_one_trace_follows_a_request_across_pods(serve: Serve, front: Front, collector: Collector) -> None:
    pods = [serve(devices="sim:10ms", env=collector.env) for _ in range(2)]
    gateway = front(*pods, env=collector.env)
    call = gateway.send(COMPLETIONS, completion(200), {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"})
    holder(pods).process.terminate()
    assert len(list(call.chunks())) == 200
    for server in (*pods, gateway):
        server.process.terminate()
        server.wait_exit()
    spans = collector.spans("request")
    (top,) = (span for span in spans if span.parent_span_id.hex() == "2" * 16)
    assert {span.trace_id.hex() for span in spans} == {"1" * 32}
    assert [span.parent_span_id for span in spans if span != top] in ([top.span_id] * 2, [top.span_id] * 3), (
        "a warm-up is the third"
    )
    assert [event.name for event in top.events] == ["moved"]
