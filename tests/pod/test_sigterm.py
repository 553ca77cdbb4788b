"""SIGTERM in the middle of the answers loses none of them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import PATIENCE, REAL_MODEL, Serve, Server, is_running, wait_until

PHASES = ["withdraw", "close_admission", "finish", "release", "flush"]
STREAMS, LENGTH = 16, 40
TOPICS = ["the sea", "a clock", "winter", "a fox"]


def assert_clean_exit(server: Server, workers: list[int], completed: int) -> None:
    assert server.wait_exit() == 0
    assert [pid for pid in workers if is_running(pid)] == []

    steps = [
        record.get("phase", record["message"])
        for record in server.logs()
        if record["message"] in ("Phase entered", "Worker released", "Shutdown complete")
    ]
    assert steps == [*PHASES[:-1], *["Worker released"] * len(workers), PHASES[-1], "Shutdown complete"]
    held = {record["worker"]: record["bytes_held"] for record in server.logs("Worker released")}
    assert held == dict.fromkeys(range(len(workers)), 0)
    outcomes = {"completed": completed, "cancelled": 0, "handed_off": 0, "dropped": 0, "failed": 0}
    assert outcomes.items() <= server.logs("Shutdown complete")[0].items()


@pytest.mark.libtorch
def test_sixteen_streams_on_two_workers_end_whole(serve: Serve) -> None:
    server = serve(model=REAL_MODEL, devices="cpu,cpu", dtype="float32", grace_period="2m")
    wait_until(lambda: [worker["state"] for worker in server.status()["workers"]] == ["ready"] * 2, "both workers")
    workers, client = server.children(), server.client
    begun = threading.Barrier(STREAMS + 1, timeout=PATIENCE)

    def story(topic: str) -> str:
        stream = client.chat.completions.create(
            model=REAL_MODEL,
            messages=[{"role": "user", "content": f"Tell a long story about {topic}."}],
            temperature=0,
            max_tokens=LENGTH,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        first = next(chunk for chunk in stream if chunk.choices[0].delta.content)
        begun.wait()
        *rest, last = stream
        assert rest[-1].choices[0].finish_reason == "length"
        assert last.usage is not None
        assert last.usage.completion_tokens == LENGTH
        return "".join(chunk.choices[0].delta.content or "" for chunk in [first, *rest])

    with ThreadPoolExecutor(STREAMS) as pool:
        stories = pool.map(story, TOPICS * (STREAMS // len(TOPICS)))
        begun.wait()
        server.process.terminate()
        draining = server.wait_for_status(phase="finish")
        texts = list(stories)

    assert [worker["running"] for worker in draining["workers"]] == [STREAMS // 2] * 2
    # Streams on one topic must agree, which they would not if one of them had lost or repeated a piece.
    assert texts == texts[: len(TOPICS)] * (STREAMS // len(TOPICS))
    assert len(set(texts)) == len(TOPICS)
    assert_clean_exit(server, workers, completed=STREAMS)
    # So the 0 bytes still held came from a count that saw the weights, at two bytes each.
    assert all(record["bytes_freed"] > 2 * 134_000_000 for record in server.logs("Worker released"))


def test_an_idle_server_runs_every_phase_and_exits(serve: Serve) -> None:
    server = serve()
    workers = server.children()
    server.process.terminate()
    assert_clean_exit(server, workers, completed=0)


def test_admission_closes_while_running_and_queued_requests_finish(serve: Serve) -> None:
    request = {"model": "sim", "prompt": "the last word", "max_tokens": 100, "seed": 1}
    undisturbed = serve().request("POST", "/v1/completions", request).json()["choices"]
    server = serve(devices="sim:10ms", max_num_seqs=2)
    workers = server.children()
    calls = [server.send("/v1/completions", request) for _ in range(4)]
    server.wait_for_status(queued=2)

    server.process.terminate()
    server.wait_for_status(phase="finish")
    late = server.request("POST", "/v1/completions", request)
    assert late.status == 503
    assert int(late.headers["Retry-After"]) >= 1
    assert late.json()["error"]["message"]

    assert [call.reply().json()["choices"] for call in calls] == [undisturbed] * 4
    assert_clean_exit(server, workers, completed=4)
    assert server.logs("Worker released")[0]["bytes_freed"] > 0


def test_a_withdrawing_server_is_unready_and_alive_and_still_serves(serve: Serve) -> None:
    server = serve(withdraw_delay="20s")
    server.process.terminate()
    server.wait_for_status(phase="withdraw", ready=False)

    probes = [server.request("GET", path).status for path in ("/health", "/health/ready", "/health/live")]
    assert probes == [503, 503, 200]
    reply = server.request("POST", "/v1/completions", {"model": "sim", "prompt": "the last word"})
    assert (reply.status, reply.headers["Connection"]) == (200, "close")
