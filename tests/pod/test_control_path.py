"""No log reader and no costly request holds up probes, other streams or the exit.

Work is judged by CPU time and by what overtakes what, so a crowded machine fails none of these.
"""

import json
import random
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from support import (
    PATIENCE,
    REAL_MODEL,
    Call,
    Front,
    Serve,
    Server,
    clean_environment,
    command_line,
    completion,
    cpu_seconds,
    free_port,
    memory,
    wait_until,
)

COMPLETIONS = "/v1/completions"


def total_cpu(server: Server) -> float:
    return cpu_seconds(server.process.pid)


@pytest.mark.busy
def test_a_blocked_standard_error_costs_only_log_lines() -> None:
    host, port = "127.0.0.1", free_port()

    def get(path: str) -> tuple[int, str]:
        with suppress(ConnectionError), closing(Call(f"{host}:{port}", "GET", path, None, {})) as call:
            return call.response.status, call.reply().text
        return 0, ""

    line = command_line("lastword", "serve", devices="sim:1ms", host=host, port=port, admin_port=0, withdraw_delay=0)
    with subprocess.Popen(line, stderr=subprocess.PIPE, env=clean_environment()) as process:
        try:
            wait_until(lambda: get("/health/ready")[0] == 200, "readiness")
            # Each refusal is logged.
            assert {get("/v1/status")[0] for _ in range(18_000)} == {403}
            assert "lastword_log_lines_dropped_total 0\n" not in get("/metrics")[1]
            with closing(Call(f"{host}:{port}", "POST", COMPLETIONS, completion(50), {})) as call:
                assert len(list(call.chunks())) == 50
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


@pytest.mark.busy
def test_the_largest_response_is_not_written_on_the_thread_that_serves_probes(serve: Serve, front: Front) -> None:
    pod = serve(devices="sim:0ms")
    gateway = front(pod)
    for server in (pod, gateway):
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    body = {"messages": [{"role": "user", "content": "a"}], "n": 32, "logprobs": True, "top_logprobs": 20}
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(gateway.request, "POST", "/v1/chat/completions", body) for _ in range(2)]
        pod.wait_for_metric("vllm:generation_tokens_total", 2 * ((1 << 20) // (32 * 21) * 32))
        probes = 0
        while pod.status()["in_flight"]:
            probes += pod.request("GET", "/health/live").status == 200
        assert [len(reply.result().text) >> 20 > 70 for reply in replies] == [True, True]
    # A thread that rendered them could answer one probe between the two.
    assert probes > 20
    assert gateway.metric("lastword_moves_total") == 0


@pytest.mark.busy
def test_long_stop_strings_cost_little(serve: Serve) -> None:
    server = serve(devices="sim:0ms")
    # The answer is all a's, so each string is always nearly met.
    stops = [f"{'a' * 1000}{number}" for number in range(64)]
    plain = completion(1500, n=16, stream=False, logit_bias={str(ord("a")): 100})
    costs = []
    for body in (plain, plain | {"stop": stops}):
        before = total_cpu(server)
        assert server.request("POST", COMPLETIONS, body).json()["choices"][0]["text"] == "a" * 1500
        costs.append(total_cpu(server) - before)
    assert costs[1] < 3 * costs[0] + 0.2


@pytest.mark.libtorch
def test_costly_prompts_and_grammars_hold_up_nobody_on_the_real_model(serve: Serve) -> None:
    server = serve(model=REAL_MODEL, devices="cpu", threads=1, kv_cache_tokens=8192)
    rng = random.Random(1)
    text = " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(20_000))

    def cost(prompts: list[str]) -> float:
        before = total_cpu(server)
        reply = server.request("POST", COMPLETIONS, {"prompt": prompts, "max_tokens": 1})
        assert reply.json()["error"]["code"] == "context_length_exceeded"
        return total_cpu(server) - before

    # A batch is refused at its first fault.
    assert cost([text[:125_000]] * 128) < 10 * cost([text[:125_000]]) + 0.5

    # These must be tokenised in full, and a small request overtakes them.
    late_fault = json.dumps({"prompt": [text[:12_000]] * 127 + [text], "max_tokens": 1}).encode()
    with ThreadPoolExecutor(8) as pool:
        before = total_cpu(server)
        large = [pool.submit(server.request, "POST", COMPLETIONS, late_fault) for _ in range(8)]
        wait_until(lambda: total_cpu(server) > before + 0.3, "the tokenising to begin")
        assert server.request("POST", "/tokenize", {"prompt": "the"}).status == 200
        assert sum(it.done() for it in large) < 4

    worker = server.status()["workers"][0]["pid"]
    idle = memory(worker)
    costly = server.send(COMPLETIONS, completion(4, n=128, guided_regex="[a-z ]*[a-m][a-z ]{60}!"))
    assert len(list(server.send(COMPLETIONS, completion(10, ignore_eos=True)).chunks())) > 5
    assert list(costly.events())
    assert memory(worker) < idle + 512
    assert server.status()["workers"][0]["restarts"] == 0
