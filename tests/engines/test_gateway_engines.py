"""The gateway in front of servers that know nothing of it. They are fakes: `test_real_engines.py` has the real ones."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from pathlib import Path

import pytest

from conftest import Start
from lastword_check import chat
from support import Front, fake_vllm, wait_until
from support.engines import CHAT, LONG, Answer, assert_follows, assert_reply_follows, busy, wait_for_trials
from support.faults import VLLM_FAULTS

QUICK = {"silence_timeout": "500ms", "token_timeout": "500ms"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", VLLM_FAULTS)
@pytest.mark.parametrize("plugin", ["on", "off"])
def test_every_way_that_vllm_ends_means_continue_elsewhere(start: Start, front: Front, plugin: str, fault: str) -> None:
    first, second = (start(fake_vllm(f"--plugin={plugin}", "--prefill=1", "--reasoning")) for _ in range(2))
    gateway = front(first, second, no_affinity=True, **QUICK)
    bodies = [LONG, LONG | {"n": 3, "frequency_penalty": 1}, LONG | {"stop": ["never said"]}] * 2
    with ThreadPoolExecutor() as pool:
        whole = [pool.submit(gateway.request, "POST", CHAT, LONG) for _ in range(2)]
        gateway.wait_for_status(in_flight=2)
        answers = [Answer(gateway, body) for body in bodies]
        first.process.send_signal(VLLM_FAULTS[fault])
        list(pool.map(assert_follows, answers))
        for reply in whole:
            assert_reply_follows(reply.result(), LONG)
    assert gateway.metric("lastword_moves_total") >= 3
    assert gateway.wait_for_status(in_flight=0)["outcomes"]["completed"] == 8


def test_a_draining_vllms_500_is_waited_out_and_a_requests_own_500_is_passed_on(start: Start, front: Front) -> None:
    engine = start(fake_vllm("--shutdown-timeout=60"))
    gateway = front(engine)
    assert gateway.request("POST", CHAT, chat("!error!")).status == 500
    assert Answer(gateway, chat("!error!"), 0).finish()["error"]["code"] == 500

    running = Answer(gateway, LONG)
    engine.process.terminate()
    wait_until(lambda: engine.request("POST", CHAT, chat("Hi")).status == 500, "the drain")
    calls = [gateway.send(CHAT, chat("Hi")), gateway.send("/v1/embeddings", {"input": "a b"})]
    assert "error" not in running.finish()
    engine.process.wait()
    start(fake_vllm(), engine.port)
    assert [call.reply().status for call in calls] == [200, 200]


def test_a_replay_that_differs_is_a_plain_error_and_a_counted_loss(start: Start, front: Front) -> None:
    engines = [start(fake_vllm("--dialect=other")) for _ in range(2)]
    gateway = front(*engines)
    answer = Answer(gateway, LONG | {"max_tokens": 1000, "presence_penalty": 1}, 20)
    busy(gateway, *engines).process.kill()
    ended = answer.finish()
    assert (ended["error"]["code"], ended["choices"][0]["finish_reason"]) == ("cannot_continue", None)
    assert ended["error"]["resume"].startswith("lw2.")
    assert gateway.wait_for_log("Request lost")["code"] == "cannot_continue"
    assert gateway.wait_for_status(in_flight=0)["outcomes"]["failed"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "env"),
    [(["serve", "other"], {}), (["--served-model-name", "fake", "v2"], {}), ([], {"LASTWORD_MODEL_VERSION": "2"})],
)
@pytest.mark.parametrize("dialect", ["--dialect=vllm", "--dialect=sglang"])
def test_an_answer_never_continues_on_another_model(
    start: Start, front: Front, flags: list[str], env: dict[str, str], dialect: str
) -> None:
    engines = [start(fake_vllm("--plugin=on", dialect)), start(fake_vllm(*flags, "--plugin=on", dialect), env=env)]
    gateway = front(*engines, hold_timeout="1s")
    answer = Answer(gateway, LONG | {"max_tokens": 1000})
    busy(gateway, *engines).process.kill()
    assert answer.finish()["error"]["code"] == "no_pod"


@pytest.mark.parametrize("gateways_key", ["secret", None])
def test_an_engine_with_a_key_is_told_apart_and_gets_the_clients(
    start: Start, front: Front, gateways_key: str | None
) -> None:
    gateway = front(start(fake_vllm("--api-key=secret", "--plugin=on")), api_key=gateways_key)
    assert gateway.wait_for_log("Pod identified")["engine"] == "vllm"
    gateway.wait_for_log(
        "Pod tried" if gateways_key else "A pod cannot be tried without its key. Give that as --api-key"
    )
    assert gateway.request("POST", CHAT, chat("Hi"), {"Authorization": "Bearer secret"}).status == 200
    assert gateway.request("POST", CHAT, chat("Hi")).status == 401
    assert any("--api-key" in line for line in gateway.lines) == (gateways_key is None)


@pytest.mark.slow
def test_other_routes_are_passed_on_counted_and_retried(start: Start, front: Front) -> None:
    engines = [start(fake_vllm()) for _ in range(2)]
    gateway, body = front(*engines, pass_route="/v1/responses*"), {"input": "word " * 250}
    call = gateway.send("/v1/embeddings?x=1", body)
    first = busy(gateway, *engines)
    first.process.kill()
    reply, (second,) = call.reply(), set(engines) - {first}
    assert reply.json()["data"] == second.request("POST", "/v1/embeddings", body).json()["data"]
    assert reply.headers["x-engine"] == "fake"

    events = gateway.request("POST", "/v1/responses", {"input": "Hi", "stream": True})
    assert events.text.startswith("event: ")
    assert '"x_unknown":1.10' in events.text, "it is the engine's own stream, as it was written"
    assert events.headers["content-type"].startswith("text/event-stream")
    assert gateway.request("POST", CHAT, chat("Hi", model="absent")).status == 404
    assert {"completed": 2, "refused": 1}.items() <= gateway.wait_for_status(in_flight=0)["outcomes"].items()


def test_a_stream_that_cannot_move_is_cut_for_all_to_see(start: Start, front: Front) -> None:
    engine = start(fake_vllm("--step=1"))
    gateway = front(engine, pass_route="/v1/responses")
    response = gateway.send("/v1/responses", {"input": "Hi", "stream": True}).response
    assert response.readline().startswith(b"event: ")
    engine.process.kill()
    with pytest.raises(IncompleteRead) as cut:
        response.read()
    assert json.loads(cut.value.partial.rpartition(b"data: ")[2])["error"]["code"] == "pod_lost"
    assert gateway.wait_for_status(in_flight=0)["outcomes"]["failed"] == 1


def test_an_engines_admin_routes_are_not_exposed(start: Start, front: Front) -> None:
    engine = start(fake_vllm())
    gateway = front(engine, pass_route="/api/*")
    for path in ["/sleep", "/v1/load_lora_adapter"]:
        assert engine.request("POST", path, {}).status == 200
        for way in [path, f"/api/..{path}", f"/api/%2E%2e{path}", f"/api/..%2f{path[1:]}"]:
            assert gateway.request("POST", way, {}).json()["error"]["code"] == "no_such_route"
    assert gateway.request("POST", "/api/own", {}).json() == {"detail": "Not Found"}


def test_a_request_that_kills_engines_is_given_up(start: Start, front: Front) -> None:
    engines = [start(fake_vllm()) for _ in range(3)]
    gateway = front(*engines, max_moves=1)
    assert Answer(gateway, chat("!poison!"), 0).finish()["error"]["code"] == "too_many_moves"
    assert gateway.request("POST", CHAT, chat("Hi")).status == 200


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP])
def test_an_answer_on_stock_sglang_goes_on_elsewhere(start: Start, front: Front, fault: int) -> None:
    engines = [start(fake_vllm("--dialect=sglang", "--reasoning")) for _ in range(2)]
    gateway = front(*engines, **QUICK)
    answer = Answer(gateway, LONG | {"max_tokens": 400}, 20)
    busy(gateway, *engines).process.send_signal(fault)
    assert_follows(answer)
    assert gateway.metric("lastword_moves_total") == 1


@pytest.mark.slow
def test_text_that_sglang_held_for_a_stop_string_is_not_delivered_by_its_abort(start: Start, front: Front) -> None:
    engines = [start(fake_vllm("--dialect=sglang", "--step=0.05")) for _ in range(2)]
    gateway = front(*engines)
    # The fake writes biased tokens first, and starts again with them on the second engine.
    stop = bytes(range(3, 63))
    body = chat("Hi", max_tokens=99, logit_bias={byte: 200 - byte for byte in b"\1\2" + stop}, stop=[stop.decode()])
    answer = Answer(gateway, body, 2)
    busy(gateway, *engines).process.send_signal(signal.SIGUSR2)
    assert set(answer.finish()["choices"][0]["delta"]["content"]) == {"\1", "\2"}
    assert gateway.metric("lastword_moves_total") == 1


def test_sglangs_load_is_its_own(start: Start, front: Front) -> None:
    engine = start(fake_vllm("--dialect=sglang"))
    gateway = front(engine)
    wait_for_trials(gateway)
    others = [Answer(engine, LONG | {"max_tokens": 5000}) for _ in range(3)]
    wait_until(lambda: gateway.status()["pods"][0]["load"] == len(others), "the load of other clients")


@pytest.mark.slow
def test_tokens_that_sglangs_parser_holds_back_are_no_stall(start: Start, front: Front, tmp_path: Path) -> None:
    engines = [start(fake_vllm("--dialect=sglang", "--step=0.04", f"--record={tmp_path}/log")) for _ in range(2)]
    gateway = front(*engines, token_timeout="1500ms")
    # The fake writes biased tokens first. After a first one, each is a byte of a stop string that never comes whole.
    held = bytes(range(2, 127))
    bias = {byte: 200 - byte for byte in b"\1" + held}
    answer = Answer(gateway, chat("Held", max_tokens=130, logit_bias=bias, stop=[held.decode() + "x"]), 0)
    assert answer.finish()["usage"][1] == 130
    assert (tmp_path / "log").read_text().count("Held") == 1


def test_an_unseeded_answer_on_an_engine_that_repeats_itself_is_replayed(start: Start, front: Front) -> None:
    engines = [start(fake_vllm("--dialect=other", "--repeatable")) for _ in range(2)]
    gateway = front(*engines)
    answer = Answer(gateway, LONG | {"seed": None, "max_tokens": 200}, 20)
    busy(gateway, *engines).process.kill()
    ended = answer.finish()
    assert (ended["ids"], ended["usage"][1], gateway.metric("lastword_moves_total")) == (1, 200, 1)


@pytest.mark.slow
def test_an_answer_that_would_pause_for_long_stays_on_a_draining_pod(start: Start, front: Front) -> None:
    engines = [start(fake_vllm("--dialect=sglang")) for _ in range(2)]
    gateway = front(*engines)
    answer = Answer(gateway, LONG | {"max_tokens": 400, "n": 2})
    busy(gateway, *engines).process.terminate()
    gateway.wait_for_log("Pod changed", health="Leaving")
    assert_follows(answer)
    assert gateway.metric("lastword_moves_total") == 0


@pytest.mark.slow
def test_a_begun_answer_goes_to_a_pod_with_the_plug_in_if_there_is_one(start: Start, front: Front, vacant: int) -> None:
    first, second = (start(fake_vllm("--plugin=on")) for _ in range(2))
    gateway = front(first, second, f"127.0.0.1:{vacant}", no_affinity=True)
    answers = [Answer(gateway, LONG | {"max_tokens": 400, "n": 2}) for _ in range(6)]
    stock = start(fake_vllm("--step=0"), vacant)
    gateway.wait_for_metric("lastword_gateway_pods_ready", 3)
    wait_for_trials(gateway)
    tried = stock.generated()
    first.process.kill()
    for answer in answers:
        assert_follows(answer)
    assert stock.generated() == tried
