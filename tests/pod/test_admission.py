"""Who gets a place, on which worker, and when it is given back."""

import os
import signal
from pathlib import Path
from types import ModuleType

import openai
import pytest

from support import Call, Serve, Server, wait_until

RUNNING, WAITING, KV_USAGE = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
# At this pace the longest answer outlasts a test's patience, so a place is freed only by hanging up.
SLOW = "sim:20ms"


def occupy(server: Server, stream: bool = True) -> Call:
    return server.send("/v1/completions", {"model": "sim", "prompt": "the", "max_tokens": 8000, "stream": stream})


def wait_for_shares(server: Server, shares: list[int]) -> None:
    wait_until(lambda: [worker["running"] for worker in server.status()["workers"]] == shares, f"shares of {shares}")


def wait_for_cancelled(server: Server, count: int) -> None:
    wait_until(lambda: server.status()["outcomes"]["cancelled"] == count, f"{count} cancelled")


def test_a_full_queue_answers_429_until_there_is_room(serve: Serve) -> None:
    server = serve(devices=SLOW, max_num_seqs=2, max_queue=3)
    calls = [occupy(server) for _ in range(5)]
    server.wait_for_metric(RUNNING, 2)
    server.wait_for_metric(WAITING, 3)

    for stream in (False, True):
        with pytest.raises(openai.RateLimitError) as refused:
            server.client.completions.create(model="sim", prompt="the", stream=stream)
        assert int(refused.value.response.headers["Retry-After"]) >= 1
        assert refused.value.body["message"]

    for call in calls:
        call.close()
    wait_for_cancelled(server, 5)
    assert server.client.completions.create(model="sim", prompt="the", max_tokens=1).choices[0].text


@pytest.mark.parametrize("stream", [False, True])
def test_a_running_client_that_leaves_frees_its_place_and_its_blocks(serve: Serve, stream: bool) -> None:
    server = serve(devices=SLOW, max_num_seqs=1)
    leaving = occupy(server, stream)
    wait_until(lambda: server.metric(KV_USAGE) > 0, "KV blocks to be held")
    behind = server.send("/v1/completions", {"model": "sim", "prompt": "the", "max_tokens": 2})
    server.wait_for_status(queued=1)

    leaving.close()

    assert behind.reply().json()["usage"]["completion_tokens"] == 2
    server.wait_for_metric(KV_USAGE, 0)
    server.wait_for_metric(RUNNING, 0)
    assert {"completed": 1, "cancelled": 1}.items() <= server.wait_for_status(in_flight=0)["outcomes"].items()


def test_the_blocks_of_the_last_client_to_leave_are_freed_with_no_further_request(serve: Serve) -> None:
    server = serve(devices=SLOW)
    leaving = occupy(server)
    wait_until(lambda: server.metric(KV_USAGE) > 0, "KV blocks to be held")
    leaving.close()
    server.wait_for_metric(KV_USAGE, 0)
    server.wait_for_metric(RUNNING, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_queued_client_that_leaves_frees_its_place(serve: Serve, stream: bool) -> None:
    server = serve(devices=SLOW, max_num_seqs=1, max_queue=1)
    running = occupy(server)
    wait_for_shares(server, [1])
    leaving = occupy(server, stream)
    server.wait_for_status(queued=1)

    leaving.close()

    wait_for_cancelled(server, 1)
    server.wait_for_metric(WAITING, 0)
    successor = server.send("/v1/completions", {"model": "sim", "prompt": "the", "max_tokens": 2})
    server.wait_for_status(queued=1)
    running.close()
    assert successor.reply().status == 200


def test_a_request_goes_to_the_least_loaded_worker(serve: Serve) -> None:
    server = serve(devices=f"{SLOW},{SLOW}")
    wait_until(lambda: all(worker["state"] == "ready" for worker in server.status()["workers"]), "both workers")
    on_second = []
    for count in range(1, 5):
        before = server.status()["workers"][1]["running"]
        call = occupy(server)
        server.wait_for_metric(RUNNING, count)
        if server.status()["workers"][1]["running"] > before:
            on_second.append(call)
    wait_for_shares(server, [2, 2])

    # Taking turns would now give 3 and 1.
    for call in on_second:
        call.close()
    wait_for_shares(server, [2, 0])
    occupy(server)
    occupy(server)
    wait_for_shares(server, [2, 2])


def test_a_long_prefill_does_not_stall_a_stream(serve: Serve) -> None:
    server = serve(devices=SLOW, max_num_batched_tokens=2)
    stream = server.send("/v1/completions", {"model": "sim", "prompt": "the", "max_tokens": 50, "stream": True})
    next(stream.chunks())
    server.send("/v1/completions", {"model": "sim", "prompt": [65] * 8000, "max_tokens": 1})
    server.wait_for_metric(RUNNING, 2)

    assert list(stream.chunks())[-1]["choices"][0]["finish_reason"] == "length"
    assert server.wait_for_status(in_flight=1)["outcomes"]["completed"] == 1


def test_readiness_waits_for_a_worker_to_load_dummy_weights_and_warm_up(
    tmp_path: Path, checkpoints: ModuleType
) -> None:
    folder = checkpoints.generate_without_weights(tmp_path, "llama")
    with Server(model=folder, served_model_name="tiny", devices="cpu", load_format="dummy") as server:
        # Loading libtorch takes long enough to catch the worker before it is ready, and freezing it keeps it so.
        worker = server.wait_for_log("Worker starting")["pid"]
        os.kill(worker, signal.SIGSTOP)
        probes = [server.request("GET", path).status for path in ("/health", "/health/ready", "/health/live")]
        assert probes == [503, 503, 200]
        status = server.status()
        assert (status["phase"], status["ready"], status["workers"][0]["state"]) == ("loading", False, "starting")

        os.kill(worker, signal.SIGCONT)
        server.wait_ready()
        assert server.status()["workers"][0]["state"] == "ready"
        answer = server.client.completions.create(model="tiny", prompt="a b", extra_body={"ignore_eos": True})
        assert answer.usage.completion_tokens == 16
