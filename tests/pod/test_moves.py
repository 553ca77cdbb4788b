"""Streams leave a place that cannot serve them, with no pause where the move is planned, and go before new work."""

import os
import signal
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import ModuleType

import pytest

from support import REAL_MODEL, Front, Serve, Server, completion, holder, text_of, undisturbed, wait_until
from support.fakes import stand_ins
from support.fakes.proxy import Answer, proxy

COMPLETIONS = "/v1/completions"
GENERATED, QUERIES, HITS = (
    f"vllm:{it}_total" for it in ("generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
)
# A prefill of this prompt takes 125 steps.
LONG = completion(400, prompt=[65] * 2000, n=2)
SLOW_PREFILL = {"max_num_batched_tokens": 16}


def by_choice(chunks: list[dict]) -> list[str]:
    return [text_of(it for it in chunks if it["choices"][0]["index"] == index) for index in range(2)]


def test_a_draining_pod_streams_on_until_another_has_the_context(serve: Serve, front: Front, sim: Server) -> None:
    pods = [serve(devices="sim:10ms", **SLOW_PREFILL) for _ in range(2)]
    chunks = front(*pods).send(COMPLETIONS, LONG).chunks()
    had = list(islice(chunks, 10))
    old = holder(pods)
    (new,) = set(pods) - {old}
    before = old.metric(GENERATED)
    old.request("POST", "/v1/drain", admin=True)
    assert by_choice([*had, *chunks]) == by_choice(list(sim.send(COMPLETIONS, LONG).chunks()))
    assert old.metric(GENERATED) - before > 150
    assert new.metric(GENERATED) > 0
    # The prompt was computed there once, and each later round and the switch found it cached.
    assert 2000 < new.metric(QUERIES) - new.metric(HITS) < 2600
    assert new.wait_for_status(in_flight=0)["outcomes"]["completed"] == 1


@pytest.mark.slow
def test_a_drained_worker_streams_on_until_another_has_the_context(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:10ms,sim:10ms", **SLOW_PREFILL)
    server.wait_for_workers("ready", "ready")
    chunks = server.send(COMPLETIONS, LONG).chunks()
    had = list(islice(chunks, 10))
    before = server.metric(GENERATED)
    server.request("POST", "/v1/drain?worker=0", admin=True)
    server.wait_for_metric("lastword_moves_total", 1)
    assert server.metric(GENERATED) - before > 150
    assert by_choice([*had, *chunks]) == by_choice(list(sim.send(COMPLETIONS, LONG).chunks()))
    assert server.metric(QUERIES) - server.metric(HITS) < 4600
    server.wait_for_workers("drained", "ready")


@pytest.mark.slow
@pytest.mark.parametrize("between", ["pods", "workers"])
def test_a_stream_that_is_nearly_as_fast_as_a_prefill_is_not_paused(serve: Serve, front: Front, between: str) -> None:
    """Every guess is right, so a step makes 10 tokens, and prefills 16. The lag is 1,000 tokens, then 625, then 390."""
    devices = ["sim:10ms"] * 2 if between == "pods" else ["sim:10ms,sim:10ms"]
    pods = [serve(devices=it, speculative_tokens=9, **SLOW_PREFILL) for it in devices]
    for pod in pods:
        pod.wait_for_workers(*["ready"] * (2 // len(pods)))
    mover = front(*pods) if between == "pods" else pods[0]
    body = completion(5000, prompt=[65] * 1600, logit_bias={"65": 100}, stream_options={"include_usage": True})
    chunks = mover.send(COMPLETIONS, body).chunks()
    list(islice(chunks, 10))
    old = holder(pods)
    old.request("POST", "/v1/drain" if between == "pods" else "/v1/drain?worker=0", admin=True)
    *_, last = chunks
    assert last["usage"]["completion_tokens"] == 5000
    assert mover.wait_for_log("Request ended", status=200, route=COMPLETIONS)["moves"] == 1
    # The start, each round and the switch look up the whole context. A switch after two rounds would not reach this.
    assert sum(pod.metric(QUERIES) for pod in pods) > 1600 + (1600 + 2600 + 3225) + 3600


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["old", "new"])
def test_a_death_in_the_middle_of_a_planned_move(serve: Serve, front: Front, sim: Server, victim: str) -> None:
    pods = [serve(devices="sim:10ms", **SLOW_PREFILL) for _ in range(2)]
    chunks = front(*pods).send(COMPLETIONS, LONG).chunks()
    had = list(islice(chunks, 10))
    old = holder(pods)
    (new,) = set(pods) - {old}
    old.request("POST", "/v1/drain", admin=True)
    new.wait_for_status(in_flight=1)
    {"old": old, "new": new}[victim].process.kill()
    assert by_choice([*had, *chunks]) == by_choice(list(sim.send(COMPLETIONS, LONG).chunks()))


@pytest.mark.libtorch
def test_a_planned_move_leaves_the_real_models_answer_unchanged(serve: Serve) -> None:
    server = serve(model=REAL_MODEL, devices="cpu,cpu", dtype="float32", max_model_len=1024)
    server.wait_for_workers("ready", "ready")
    request = completion(100, prompt="Once upon a time, " * 20, temperature=0.9, ignore_eos=True)
    chunks = server.send(COMPLETIONS, request).chunks()
    had = next(chunks)
    server.request("POST", "/v1/drain?worker=0", admin=True)
    assert text_of([had, *chunks]) == undisturbed(server, request)
    assert server.metric("lastword_moves_total", cause="worker_drained") == 1


def test_a_cpu_worker_keeps_a_long_context_from_its_warm_up_until_the_switch(
    serve: Serve, tmp_path: Path, checkpoints: ModuleType
) -> None:
    server = serve(
        model=checkpoints.generate(tmp_path, "qwen3", head_dim=32, max_position_embeddings=8192),
        devices="cpu",
        trial="lenient",
    )
    body = {"prompt": [65] * 6001, "max_tokens": 1}
    assert server.request("POST", COMPLETIONS, body, {"Lastword-Move": "warm-up"}).status == 200
    assert server.request("POST", COMPLETIONS, body).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 6000


def test_streams_leave_a_pod_whose_only_worker_is_loading(
    serve: Serve, front: Front, sim: Server, tmp_path: Path
) -> None:
    program = stand_ins.slow_to_load(tmp_path, 0)
    pods = [serve(devices="sim:10ms", program=program) for _ in range(2)]
    gateway = front(*pods)
    chunks = gateway.send(COMPLETIONS, completion(200)).chunks()
    had, pod = next(chunks), holder(pods)
    (tmp_path / "seconds").write_text("20")
    os.kill(pod.status()["workers"][0]["pid"], signal.SIGKILL)
    assert text_of([had, *chunks]) == undisturbed(sim, completion(200))
    assert gateway.metric("lastword_moves_total", cause="pod_no_worker") == 1
    assert pod.wait_for_status(in_flight=0)["outcomes"]["handed_off"] == 1


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_stream_leaves_a_pod_that_sends_only_keep_alives(
    serve: Serve, front: Front, sim: Server, tokens: int
) -> None:
    def wedge(answer: Answer) -> Iterator[bytes]:
        yield from (event + b"\n\n" for event in answer.body.split(b"\n\n")[:tokens])
        while True:
            yield b": keep-alive\n\n"
            time.sleep(0.05)

    other = serve()
    other.control("drain")
    with proxy(sim, lambda _, answer: Answer(wedge(answer))) as wedged:
        gateway = front(wedged, other.api, token_timeout="300ms")
        call = gateway.send(COMPLETIONS, completion(20))
        wait_until(lambda: wedged.posts, "the request")
        other.control("undrain")
        assert text_of(call.chunks()) == undisturbed(sim, completion(20))
        assert gateway.metric("lastword_moves_total", cause="pod_stalled") == 1


def test_a_prefill_that_is_only_long_is_not_thrown_away(serve: Serve, front: Front, sim: Server) -> None:
    gateway = front(*(serve(devices="sim:20ms", **SLOW_PREFILL) for _ in range(2)), token_timeout="300ms")
    request = completion(5, prompt=[65] * 2000)
    assert text_of(gateway.send(COMPLETIONS, request).chunks()) == undisturbed(sim, request)
    assert gateway.metric("lastword_moves_total") == 0


def test_a_begun_answer_passes_a_queue_that_is_full_of_new_ones(serve: Serve, front: Front, sim: Server) -> None:
    first, full = serve(devices="sim:20ms"), serve(devices="sim:20ms", max_num_seqs=1, max_queue=2)
    running = full.send(COMPLETIONS, completion(8000))
    next(running.chunks())
    for _ in range(2):
        full.send(COMPLETIONS, completion(8000))
    full.wait_for_status(queued=2)
    chunks = front(first, full).send(COMPLETIONS, completion(100)).chunks()
    had = next(chunks)
    first.process.kill()
    full.wait_for_status(queued=3)
    assert full.request("POST", COMPLETIONS, completion(1)).status == 429
    running.close()
    assert text_of([had, *chunks]) == undisturbed(sim, completion(100))


def test_a_finished_choice_gives_its_place_back(serve: Serve) -> None:
    server = serve(devices="sim:20ms", max_num_seqs=128)
    # Most choices end at their first letter.
    server.send(COMPLETIONS, completion(8000, n=128, structured_outputs={"regex": "[b-z]|a{7900}"}))
    wait_until(lambda: 0 < server.request("GET", "/health/ready").json()["load"] < 32, "places to be given back")
    assert undisturbed(server, completion(5))
    assert server.wait_for_status(in_flight=1)["workers"][0]["running"] < 32


@pytest.mark.slow
def test_a_worker_that_stops_reading_is_lost(serve: Serve, sim: Server, tmp_path: Path) -> None:
    server = serve(devices="sim:5ms", program=stand_ins.fragile(tmp_path), stall_timeout="1s")
    (tmp_path / f"deaf-{server.status()['workers'][0]['pid']}").touch()
    assert undisturbed(server, completion(5)) == undisturbed(sim, completion(5))
    assert [it["reason"] for it in server.logs("Worker lost")] == ["it stopped reading its messages"]
