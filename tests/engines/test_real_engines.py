"""A few cases on real vLLM with the plug-in, llama-server and Triton. `long_runs.py` has the long runs."""

import http.client
import os
import signal
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from conftest import Start, Wrap
from lastword_check import CASES, chat, chunks_of, cut_everywhere, gather, stream
from support import BIN, PATIENCE, Front, Json, Server, descendants, is_running, wait_until, wrapping
from support.duplex import open_channel
from support.engines import (
    BAD_TOKENS,
    CHAT,
    PATIENT,
    SMOL,
    Answer,
    assert_known_through_routers,
    assert_undisturbed,
    real,
    vllm_core,
    wait_for_trials,
)
from support.sdks.programs import tool_round
from support.steering import wait_for_pod
from support.wheels import Environment, build

pytestmark = pytest.mark.real_engines

# Short enough to wait out. vLLM's steps here are small, so they fit in it even on a crowded CPU.
STALL_SECONDS = 10


@pytest.fixture(scope="module")
def vllm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """Under the `wrap` of the wheel, as vLLM's users install it. vLLM takes too long to start to have a second one."""
    # So few tokens in a step that a prefill ends in the middle of the given ones.
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--max-num-batched-tokens=48"]
    command = real("vllm", *flags)
    fresh = Environment(tmp_path_factory.mktemp("fresh"))
    fresh.install(build(BIN, tmp_path_factory.mktemp("wheel")))
    # vLLM finds the wheel's plug-in beside the one that `wrap` gives it, as when they share an environment.
    env = {"PYTHONPATH": str(fresh.site_packages)}
    # vLLM has /pause only in this mode.
    env["VLLM_SERVER_DEV_MODE"] = "1"
    own = {"devices": "cpu", "stall_timeout": f"{STALL_SECONDS}s", "pass_route": "/pause,/resume"}
    with wrapping(command, program=fresh.lastword, env=env, **own) as server:
        assert "output" in wait_for_trials(server)[0]["passed"]
        yield server


def test_the_wheel_in_a_fresh_environment_wraps_real_vllm(vllm: Server) -> None:
    assert Path(f"/proc/{vllm.process.pid}/exe").resolve().parent.with_name("pyvenv.cfg").exists()
    assert set(cut_everywhere(vllm.api, vllm.api, CASES["plain text"] | SMOL, 2)) == {"equal"}


@pytest.mark.parametrize(
    "case",
    [
        "penalties",
        "n=3",
        "stop strings",
        "split characters",
        "two prompts",
        "chat logprobs",
        "tool call",
        "not streamed",
    ],
)
def test_with_the_plug_in_a_cut_answer_equals_the_uncut_one(vllm: Server, case: str) -> None:
    assert set(cut_everywhere(vllm.api, vllm.api, CASES[case] | SMOL, 4)) == {"equal"}


@pytest.mark.parametrize(
    ("case", "tokens", "cause"),
    [*BAD_TOKENS, ("n=3", "[[504, 28, 504], [], []]", "past a stop string"), ("n=3", "[[504]]", "for each choice")],
)
def test_the_plug_in_refuses_tokens_that_cannot_be_the_answers(
    vllm: Server, case: str, tokens: str, cause: str
) -> None:
    answer = gather(chunks_of(stream(vllm.api, CASES[case] | SMOL | {"vllm_xargs": {"lastword_tokens": tokens}})))
    assert (answer["error"]["code"], cause in answer["error"]["message"]) == (400, True), answer
    assert vllm.metric("lastword_worker_restarts_total") == 0


@pytest.mark.routers
def test_its_plug_in_is_found_through_a_router(vllm: Server) -> None:
    assert_known_through_routers(vllm, "vllm")


def test_a_warm_up_and_a_move_use_the_prefix_cache_beyond_the_prompt(vllm: Server) -> None:
    def cached_tokens() -> float:
        with closing(http.client.HTTPConnection(vllm.status()["pods"][0]["url"].removeprefix("http://"))) as engine:
            engine.request("GET", "/metrics")
            lines = engine.getresponse().read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:prefix_cache_hits_total"))

    # The CPU's blocks hold 128 tokens, and the first is full only with the answer.
    body = SMOL | {"prompt": list(range(100, 222)), "max_tokens": 12, "ignore_eos": True, "stream": True, "seed": 1}
    whole = stream(vllm.api, body)
    string = "".join(piece for piece, _ in whole[:10])
    before, headers = cached_tokens(), {"Lastword-Resume": "1", "Lastword-Move": "warm-up"}
    assert vllm.request("POST", "/v1/completions", body | {"resume": string}, headers).text.endswith("data: [DONE]\n\n")
    assert cached_tokens() - before == 128
    assert chunks_of(stream(vllm.api, body | {"resume": string})) == chunks_of(whole[10:])
    assert vllm.metric("lastword_worker_restarts_total") == 0


@pytest.mark.parametrize("program", ["openai_python.py", "anthropic_python.py"])
def test_an_sdk_runs_a_streamed_tool_round(vllm: Server, program: str) -> None:
    assert "17" in tool_round(program, vllm, SMOL["model"], temperature=0)


def faults_of(server: Server) -> list[float]:
    return [server.metric(f"lastword_{it}_total") for it in ("worker_restarts", "requests_lost")]


@pytest.mark.parametrize("mode", ["keep", "abort"])
def test_a_pause_costs_no_restart_and_no_answer(vllm: Server, mode: str) -> None:
    body = chat("Tell me a story.", max_tokens=30, ignore_eos=True) | SMOL
    before, begun = faults_of(vllm), Answer(vllm, body)
    vllm.ask("POST", f"/pause?mode={mode}")
    try:
        new = vllm.send(CHAT, body | {"max_tokens": 2})
        # A hung engine gets one stall timeout, and a second for its canary.
        time.sleep(2 * STALL_SECONDS + 2)
        status = vllm.status()
        assert (status["pods"][0]["health"], status["in_flight"], status["ready"]) == ("paused", 2, True)
    finally:
        vllm.ask("POST", "/resume")
    assert new.reply().json()["usage"]["completion_tokens"] == 2
    assert_undisturbed(begun, vllm, body)
    assert faults_of(vllm) == before


def test_a_burst_of_long_prompts_disturbs_no_running_stream(vllm: Server) -> None:
    def work() -> list[float]:
        return [*faults_of(vllm), vllm.metric("lastword_moves_total")]

    story = chat("Tell me a story.", max_tokens=60, ignore_eos=True) | SMOL
    before, streams = work(), [Answer(vllm, story | {"seed": seed}) for seed in range(2)]
    # No two share a prefix, and together they take about 60 steps.
    prompts = [list(range(1000 * it, 1000 * it + 350)) for it in range(1, 9)]
    bodies = [SMOL | {"prompt": it, "max_tokens": 2, "ignore_eos": True} for it in prompts]
    with ThreadPoolExecutor(len(bodies)) as pool:
        whole = [pool.submit(vllm.ask, "POST", "/v1/completions", it) for it in bodies[::2]]
        streamed = [pool.submit(Answer, vllm, it, 1) for it in bodies[1::2]]
        assert [it.finish()["usage"][1] for it in streams] == [60] * 2
        assert [it.result()["usage"]["total_tokens"] for it in whole] == [352] * 4
        assert [it.result().finish()["usage"][2] for it in streamed] == [352] * 4
    assert work() == before
    assert not vllm.logs("Worker lost")


def test_streams_go_on_after_the_engine_core_is_killed_and_no_process_is_left(vllm: Server) -> None:
    bodies = [chat("Tell me a story.", max_tokens=30, seed=seed, ignore_eos=True) | SMOL for seed in range(4)]
    moves = vllm.metric("lastword_moves_total")
    with ThreadPoolExecutor() as pool:
        answers, old = list(pool.map(Answer, [vllm] * 4, bodies)), descendants(vllm.process.pid)
        os.kill(vllm_core(vllm.process.pid), signal.SIGKILL)
        list(pool.map(assert_undisturbed, answers, [vllm] * 4, bodies))
    assert vllm.metric("lastword_moves_total") >= moves + 4
    processes = descendants(vllm.process.pid)
    vllm.process.terminate()
    assert vllm.wait_exit() == 0
    assert not any(map(is_running, old + processes))


def test_on_llama_server_an_answer_goes_on_after_a_crash(wrap: Wrap) -> None:
    server = wrap(real("llama"), **PATIENT)
    assert wait_for_trials(server)[0]["promise"] == "continue_plain_text"
    for case in ("completion", "schema"):
        assert set(cut_everywhere(server.api, server.api, CASES[case], 3)) <= {"equal", "different"}
    answer = Answer(server, chat("Tell me a story.", seed=None, max_tokens=20, ignore_eos=True), 8)
    os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
    ended = answer.finish()
    assert (ended["ids"], ended["usage"][1], server.metric("lastword_worker_restarts_total")) == (1, 20, 1)
    server.process.terminate()
    assert server.wait_exit() == 0


def test_a_stock_llama_server_that_computes_otherwise_takes_no_answer_over(start: Start, front: Front) -> None:
    body, codes = chat("Tell me a story.", max_tokens=8, ignore_eos=True), []
    for flags in ([], ["--flash-attn", "off"], ["--rope-freq-base", "1000"]):
        gateway = front(start(real("llama", *flags)))
        wait_for_pod(gateway, fitness="sound")
        events = stream(gateway.api, body)
        body = {"resume": "".join(piece for piece, _ in events[:4])} | body
        codes.append(gather(chunks_of(events)).get("error", {}).get("code"))
    assert codes == [None, None, "model_mismatch"]


def protobuf(*fields: tuple[int, bytes]) -> bytes:
    """A message whose fields are each shorter than 128 bytes. It saves installing Triton's client."""
    return b"".join(bytes([number << 3 | 2, len(value)]) + value for number, value in fields)


def test_triton_finishes_its_http_and_grpc_calls_stays_live_and_exits_with_idle_connections_open(wrap: Wrap) -> None:
    server = wrap([*real("triton"), "--grpc-port={grpc_port}", "--metrics-port={metrics_port}"], grpc_port=0)
    # A `ModelInferRequest` has the model, each input's name, type and shape, and their bytes. Its response, theirs.
    seconds = struct.pack("<f", 0.5)
    infer = protobuf((1, b"slow"), (5, protobuf((1, b"SECONDS"), (2, b"FP32"), (3, b"\1"))), (7, seconds))
    output, service = protobuf((6, seconds)), "/inference.GRPCInferenceService"
    body: Json = {"inputs": [{"name": "SECONDS", "shape": [1], "datatype": "FP32", "data": [1]}]}
    wait_until(lambda: "nv_inference_count" in server.request("GET", "/metrics").text, "its own metrics")
    assert server.request("POST", "/v2/repository/models/slow/unload").status == 404
    with (
        closing(http.client.HTTPConnection(server.api)) as idle,
        open_channel(server) as idle_channel,
        open_channel(server) as channel,
    ):
        assert idle_channel.unary_unary(f"{service}/ServerReady")(b"", timeout=PATIENCE) == b"\x08\x01"
        idle.request("GET", "/v2/models/slow/ready")
        assert (idle.getresponse().read(), server.status()["pods"][0]["engine"]) == (b"", "triton")
        calls, processes = (
            [server.send("/v2/models/slow/infer", body) for _ in range(8)],
            descendants(server.process.pid),
        )
        unary = [channel.unary_unary(f"{service}/ModelInfer").future(infer, timeout=PATIENCE) for _ in range(4)]
        streamed = channel.stream_stream(f"{service}/ModelStreamInfer")(iter([infer] * 2), timeout=PATIENCE)
        server.wait_for_status(in_flight=13)
        server.process.terminate()
        server.wait_for_status(phase="finish")
        probes = ["/health/live", "/v2/health/live", "/health/ready", "/v2/health/ready"]
        assert [server.request("GET", path).status for path in probes] == [200, 200, 503, 503]
        assert [call.reply().json()["outputs"][0]["data"] for call in calls] == [[1]] * 8
        assert [it.result().endswith(output) for it in unary] == [True] * 4
        assert [it.endswith(output) for it in streamed] == [True] * 2
        assert server.wait_exit() == 0
    assert server.logs("Shutdown complete")[0]["completed"] == 13
    assert server.logs("Worker exited")[0]["status"] == "it exited with status 0"
    assert not any(map(is_running, processes))
