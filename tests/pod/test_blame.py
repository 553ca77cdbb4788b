"""A request that kills what it runs on is stopped, and no other is, however many deaths it meets."""

import os
import signal
import time
from itertools import islice
from pathlib import Path

import pytest

from support import (
    Call,
    Front,
    Serve,
    Server,
    completion,
    free_port,
    last_error,
    spare_host,
    text_of,
    undisturbed,
    wait_until,
)
from support.fakes import stand_ins
from support.fakes.proxy import Answer, proxy

COMPLETIONS = "/v1/completions"


def begin(server: Server, count: int, tokens: int) -> list[tuple[Call, dict[str, object]]]:
    """Streams that have each had their first chunk."""
    calls = [server.send(COMPLETIONS, completion(tokens, seed=seed)) for seed in range(count)]
    return [(call, next(call.chunks())) for call in calls]


def assert_whole(begun: list[tuple[Call, dict[str, object]]], tokens: int, sim: Server) -> None:
    texts = [text_of([first, *call.chunks()]) for call, first in begun]
    expected = [sim.send(COMPLETIONS, completion(tokens, seed=seed)) for seed in range(len(begun))]
    assert texts == [text_of(call.chunks()) for call in expected]


@pytest.mark.slow
def test_a_batch_that_keeps_losing_its_worker_stays_a_batch(serve: Serve, sim: Server) -> None:
    server = serve(devices="sim:10ms")
    begun = begin(server, 32, 500)
    for restarts in range(1, 5):
        os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
        wait_until(lambda done=restarts: len(server.logs("Worker ready")) > done, "a restart")
        server.wait_for_metric("vllm:num_requests_running", 32)
        assert undisturbed(server, completion(1))
        assert server.request("GET", "/health/ready").json()["capacity"] == 256
    assert_whole(begun, 500, sim)


def test_poison_among_bystanders_fails_alone_after_a_few_crashes(serve: Serve, sim: Server, tmp_path: Path) -> None:
    server = serve(devices="sim:10ms", program=stand_ins.fragile(tmp_path))
    begun = begin(server, 32, 200)
    error = last_error(server.send(COMPLETIONS, completion(5, prompt=stand_ins.POISON)))
    assert (error["code"], error.get("resume")) == ("worker_crashed", None)
    assert_whole(begun, 200, sim)
    assert 3 <= len(server.logs("Worker lost")) <= 7
    assert server.wait_for_status(in_flight=0)["outcomes"]["failed"] == len(server.logs("Request given up")) == 1


@pytest.mark.slow
def test_poison_does_not_go_from_pod_to_pod_for_ever(serve: Serve, front: Front, sim: Server, tmp_path: Path) -> None:
    program = stand_ins.fragile(tmp_path)
    pods = [serve(devices="sim:10ms", program=program) for _ in range(5)]
    gateway = front(*pods, max_moves=2)
    begun = begin(gateway, 10, 200)
    call = gateway.send(COMPLETIONS, completion(5, prompt=stand_ins.POD_POISON, stream=False))
    assert call.reply().json()["error"]["code"] == "too_many_moves"
    assert_whole(begun, 200, sim)
    assert sum(pod.process.poll() is not None for pod in pods) in (3, 4)


@pytest.mark.slow
def test_a_wave_of_deaths_costs_no_request_even_with_long_prefills(serve: Serve, front: Front, sim: Server) -> None:
    addresses = [{"host": spare_host(), "port": free_port()} for _ in range(6)]
    # With no cache and two tokens to a step, no stream has a token again before the next death.
    flags = {"devices": "sim:30ms", "max_num_batched_tokens": 2, "no_prefix_cache": True}
    pods = [serve(**flags, **address) for address in addresses]
    gateway = front(*pods)
    calls = [gateway.send(COMPLETIONS, completion(100, seed=seed)) for seed in range(12)]
    had = [list(islice(call.chunks(), 20)) for call in calls]
    for pod in pods:
        pod.process.kill()
        time.sleep(0.3)
    for address in addresses:
        serve(**address)
    for seed, (call, chunks) in enumerate(zip(calls, had, strict=True)):
        assert text_of([*chunks, *call.chunks()]) == undisturbed(sim, completion(100, seed=seed))
    assert gateway.metric("lastword_moves_total", cause="pod_lost") > 12


def test_a_stream_outlives_any_number_of_pods_while_it_gets_tokens(serve: Serve, front: Front, sim: Server) -> None:
    pods = [serve(devices="sim:10ms") for _ in range(6)]
    call = front(*pods, max_moves=1).send(COMPLETIONS, completion(300))

    def generating() -> Server | None:
        alive = (pod for pod in pods if pod.process.poll() is None)
        return next((pod for pod in alive if pod.metric("vllm:generation_tokens_total") > 3), None)

    for _ in range(5):
        pod = wait_until(generating, "tokens")
        pod.process.kill()
        pod.wait_exit()
    assert text_of(call.chunks()) == undisturbed(sim, completion(300))


@pytest.mark.slow
def test_a_balancer_that_accepts_and_closes_costs_no_request(sim: Server, front: Front) -> None:
    failures = [None, None, None, Answer(b""), Answer(b""), Answer(b"")]
    with proxy(sim, lambda number, answer: failures[number] if number < len(failures) else answer) as between:
        call = front(between, max_moves=1).send(COMPLETIONS, completion(20))
        assert text_of(call.chunks()) == undisturbed(sim, completion(20))
        assert between.posts == len(failures) + 1


@pytest.mark.slow
def test_a_reader_that_pauses_is_not_held_against_its_pod(serve: Serve, front: Front) -> None:
    gateway = front(*(serve(devices="sim:0ms") for _ in range(2)), token_timeout="2s", silence_timeout="2s")
    # Far more than the sockets on the way can hold.
    response = gateway.send(COMPLETIONS, completion(2000, n=32, logprobs=20)).response
    assert response.read(1000)
    # Longer than any quiet that the gateway puts up with, and within the 30 s that a client is allowed.
    time.sleep(23)
    assert response.read().endswith(b"data: [DONE]\n\n")
    assert gateway.metric("lastword_moves_total") == 0
