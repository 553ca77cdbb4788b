"""`lastword wrap` around fake engines: the cascade, restarts, moves, and that no process is left."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import Page, expect

from conftest import Wrap
from lastword_check import chat, chunks_of, gather, stream
from support import Front, Json, Server, descendants, fake_vllm, is_running, metric, run, wait_gone, wait_until
from support.engines import (
    CHAT,
    FAKE_TENSORFLOW,
    LONG,
    Answer,
    assert_follows,
    assert_reply_follows,
    wait_for_trials,
)
from support.fakes.collector import Collector
from support.fakes.fake_vllm.oracle import fault_of
from support.faults import VLLM_FAULTS
from support.launcher import FAKE_VLLM
from support.needs import tool

PLUGIN = fake_vllm("--plugin=on")
# It ignores SIGTERM, as do a child in a session of its own and an orphan.
STUBBORN = f"""trap '' TERM; setsid sleep 600 & (setsid sleep 600 &); {" ".join(PLUGIN)} & while :; do sleep 1; done"""


def engine_pid(server: Server, worker: int = 0) -> int:
    return server.status()["workers"][worker]["pid"]


def environment(pid: int) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in Path(f"/proc/{pid}/environ").read_text().split("\0") if entry)


def test_sigterm_runs_the_cascade_and_the_engine_hears_of_it_last(wrap: Wrap, collector: Collector) -> None:
    server = wrap(PLUGIN, env=collector.env)
    processes, answer = descendants(server.process.pid), Answer(server, LONG)
    embedding = server.send("/v1/embeddings", {"input": "word " * 100})
    server.wait_for_status(in_flight=2)
    server.process.terminate()
    assert_follows(answer)
    assert embedding.reply().status == 200
    assert server.wait_exit() == 0
    assert [line["phase"] for line in server.logs("Phase entered")] == [
        "withdraw",
        "close_admission",
        "finish",
        "release",
        "flush",
    ]
    assert server.logs("Worker released")
    assert not any(map(is_running, processes))
    assert {"request", "shutdown", "release_worker"} <= {span.name for span in collector.spans()}


@pytest.mark.slow
def test_at_the_deadline_an_answer_is_handed_back(wrap: Wrap) -> None:
    first, second = wrap(PLUGIN, grace_period=3), wrap(fake_vllm("--plugin=on", "--step=0"))
    body = LONG | {"max_tokens": 2000, "n": 2}
    with ThreadPoolExecutor() as pool:
        cut = pool.submit(stream, first.api, body)
        first.wait_for_status(in_flight=1)
        first.process.terminate()
        *had, last = chunks_of(cut.result())
    joined = gather(had + chunks_of(stream(second.api, body | {"resume": last["error"]["resume"]})))
    assert fault_of(body, joined) is None
    assert first.wait_exit() == 0
    assert first.logs("Shutdown complete")[0]["handed_off"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*VLLM_FAULTS, "frozen", "keeper killed"])
def test_an_engine_that_crashes_or_hangs_is_restarted_and_its_streams_go_on(wrap: Wrap, fault: str) -> None:
    server = wrap(fake_vllm("--plugin=on", "--load-time=1", "--prefill=1"), stall_timeout="2s")
    old, body = descendants(server.process.pid), LONG | {"n": 2, "frequency_penalty": 1}
    whole, answer = server.send(CHAT, LONG), Answer(server, body)
    os.kill(
        old[0] if fault == "keeper killed" else engine_pid(server),
        VLLM_FAULTS.get(fault, signal.SIGSTOP if fault == "frozen" else signal.SIGKILL),
    )
    assert_follows(answer)
    assert_reply_follows(whole.reply(), LONG)
    assert server.metric("lastword_worker_restarts_total") == 1
    assert not any(map(is_running, old))


@pytest.mark.slow
@pytest.mark.parametrize(("path", "body"), [(CHAT, LONG), ("/v1/embeddings", {"input": "a b"})])
def test_a_hung_engine_is_found_with_no_stream_to_watch(wrap: Wrap, path: str, body: Json) -> None:
    server = wrap(PLUGIN, stall_timeout="1500ms")
    os.kill(engine_pid(server), VLLM_FAULTS["core hangs"])
    assert server.request("POST", path, body).status == 200
    assert "no progress" in server.logs("Worker lost")[0]["reason"]


@pytest.mark.slow
def test_a_pause_of_wrap_itself_is_not_blamed_on_the_engine(wrap: Wrap) -> None:
    server = wrap(PLUGIN, stall_timeout="1500ms")
    answer = Answer(server, LONG | {"max_tokens": 700})
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(2.5)
    server.process.send_signal(signal.SIGCONT)
    assert answer.finish()["usage"][1] == 700
    assert not server.logs("Worker lost")


def test_an_engines_port_is_not_one_that_the_kernel_could_give_away_while_it_loads(wrap: Wrap) -> None:
    lowest_given = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    pod = wrap(PLUGIN).logs("Pod identified")[0]["pod"]
    assert int(pod.rsplit(":", 1)[1]) < lowest_given


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_an_engine_that_listens_beyond_loopback_is_warned_of(wrap: Wrap, host: str) -> None:
    assert any("reached from outside" in line for line in wrap(fake_vllm(f"--host={host}")).lines) == (
        host == "0.0.0.0"
    )


@pytest.mark.slow
def test_a_long_answer_that_is_not_streamed_is_no_stall(wrap: Wrap, front: Front) -> None:
    pods = [wrap(PLUGIN, stall_timeout="1500ms") for _ in range(2)]
    gateway = front(*pods, token_timeout="200ms")
    assert gateway.request("POST", CHAT, LONG | {"max_tokens": 800}).json()["usage"]["completion_tokens"] == 800
    assert [server.metric("lastword_moves_total") for server in (gateway, *pods)] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [True, False])
def test_a_request_that_crashes_the_engine_is_given_up_and_others_go_on(wrap: Wrap, streamed: bool) -> None:
    server = wrap(PLUGIN)
    bystander = Answer(server, LONG | {"max_tokens": 300})
    assert "too_many_moves" in server.request("POST", CHAT, chat("!poison!", stream=streamed)).text
    assert bystander.finish()["usage"][1] == 300


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["on", "off"])
def test_a_drained_workers_streams_move_before_it_is_stopped(wrap: Wrap, plugin: str) -> None:
    server = wrap(fake_vllm(f"--plugin={plugin}", "--prefill=1"), devices="cpu,cpu", no_affinity=True)
    body = LONG | {"max_tokens": 400}
    answers, whole = [Answer(server, body) for _ in range(4)], [server.send(CHAT, body) for _ in range(2)]
    server.wait_for_status(in_flight=6)
    pid = engine_pid(server)
    assert server.control("drain", "--wait", worker=0).returncode == 0
    assert not is_running(pid)
    for answer in answers:
        assert_follows(answer)
    assert [call.reply().status for call in whole] == [200, 200]
    assert server.metric("lastword_moves_total") == server.metric("lastword_moves_total", cause="pod_draining") == 2
    server.control("undrain", worker=0)
    server.wait_for_workers("ready", "ready")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGKILL])
def test_a_gateway_moves_answers_between_wrapped_pods(wrap: Wrap, front: Front, fault: int) -> None:
    first, second = (wrap(PLUGIN, grace_period=3) for _ in range(2))
    gateway, body = front(first, second, no_affinity=True), LONG | {"max_tokens": 300, "n": 2}
    assert gateway.wait_for_log("Pod identified")["engine"] == "vllm (wrapped)"
    answers, whole = [Answer(gateway, body) for _ in range(2)], [gateway.send(CHAT, body) for _ in range(2)]
    first.wait_for_status(in_flight=2)
    first.process.send_signal(fault)
    for answer in answers:
        assert_follows(answer)
    for call in whole:
        assert_reply_follows(call.reply(), body)
    if fault == signal.SIGTERM:
        assert first.wait_exit() == 0
        assert gateway.metric("lastword_moves_total", cause="pod_draining") == 1


@pytest.mark.parametrize("way", ["SIGTERM", "kill -9", "as PID 1", "the deadline"])
def test_no_process_of_the_engine_is_left(wrap: Wrap, tmp_path: Path, way: str) -> None:
    through = [tool("unshare"), "--pid", "--fork", "--mount-proc", "--map-root-user"] if way == "as PID 1" else []
    if through and subprocess.run([*through, "true"]).returncode:
        pytest.skip("this user cannot make a PID namespace")
    times = {"grace_period": 3} if way == "the deadline" else {"stop_timeout": "300ms"}
    server = wrap(["sh", "-c", STUBBORN], through=through, env={"TMPDIR": str(tmp_path)}, **times)
    processes = descendants(server.process.pid)
    assert len(processes) >= 5
    assert list(tmp_path.iterdir())
    os.kill(processes[0] if through else server.process.pid, signal.SIGKILL if way == "kill -9" else signal.SIGTERM)
    if way == "kill -9":
        wait_gone(processes)
    else:
        assert server.wait_exit() == 0
        assert not any(map(is_running, processes))
        assert len(server.logs("Worker released")) == (way != "the deadline")
    assert not list(tmp_path.iterdir())


def test_each_process_gets_its_gpus_a_port_on_loopback_and_the_plug_in(wrap: Wrap, tmp_path: Path) -> None:
    vllm = tmp_path / "vllm"
    vllm.write_text(f'#!/bin/sh\nexec {" ".join(FAKE_VLLM)} "$@"\n')
    vllm.chmod(0o755)
    env = {
        "CUDA_VISIBLE_DEVICES": "4,5,GPU-6",
        "PYTHONPATH": "/theirs",
        "VLLM_PLUGINS": "a",
        "LASTWORD_ADMIN_TOKEN": "x",
    }
    server = wrap(
        [vllm, "serve", "m", "--host", "0.0.0.0", "--port", "8000"], devices="cuda:0 + cuda:2, cuda:1, cpu", env=env
    )
    workers = server.status()["workers"]
    assert [worker["device"] for worker in workers] == ["cuda:0+cuda:2", "cuda:1", "cpu"]
    first, *others = (environment(worker["pid"]) for worker in workers)
    assert [it["CUDA_VISIBLE_DEVICES"] for it in (first, *others)] == ["4,GPU-6", "5", "-1"]
    assert (first["VLLM_PLUGINS"], first["PYTHONPATH"].split(":")[1:]) == ("a,lastword", ["/theirs"])
    assert "LASTWORD_ADMIN_TOKEN" not in first
    assert re.search(
        r"\x00--host\x00127.0.0.1\x00--port\x00\d+\x00$", Path(f"/proc/{workers[0]['pid']}/cmdline").read_text()
    )
    find = "import importlib.metadata as m; print([it.load() for it in m.entry_points(group='vllm.general_plugins')])"
    assert "function register" in subprocess.check_output([sys.executable, "-c", find], env=first, text=True)


def test_the_plug_in_turns_itself_off_where_it_does_not_fit(tmp_path: Path) -> None:
    assert run("lastword", "vllm-plugin", str(tmp_path)).returncode == 0
    (tmp_path / "vllm.py").write_text("__version__ = '0.20.2'")
    line = [sys.executable, "-c", "import lastword_vllm; lastword_vllm.register()"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0
    assert "plug-in is off" in done.stderr
    assert "0.20.2" in done.stderr


@pytest.mark.prometheus
@pytest.mark.parametrize("devices", ["auto", "cpu,cpu"])
def test_the_engines_metrics_are_passed_through(wrap: Wrap, devices: str) -> None:
    server = wrap(PLUGIN, devices=devices)
    engines = [pod["url"].removeprefix("http://") for pod in wait_for_trials(server)]
    server.request("POST", CHAT, chat("Hi"))
    wait_until(
        lambda: (
            server.request("GET", "/metrics").text.count("vllm:generation_tokens_total{") == len(devices.split(","))
        ),
        "them",
    )
    tokens = "vllm:generation_tokens_total"
    server.wait_for_metric(tokens, sum(metric(engine, tokens) for engine in engines))
    page = server.request("GET", "/metrics").text
    assert ('worker="1"' in page) == (devices != "auto")
    # Status 3 is for style, which vLLM's names are against.
    checked = subprocess.run([tool("promtool"), "check", "metrics"], input=page, capture_output=True, text=True)
    assert checked.returncode in (0, 3), checked.stderr


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--", "sleep", "1"], 2, "the command has no {port}"),
        (["--devices=gpu", "--", "a", "{port}"], 2, "is not cpu"),
        (["--", "no-such-engine", "{port}"], 1, "`no-such-engine` cannot be run"),
        (["--", "sh", "-c", "exit 7", "{port}"], 1, "exited with status 7"),
        (["--start-timeout=300ms", "--", "sh", "-c", "sleep 600", "{port}"], 1, "not ready within the start timeout"),
    ],
)
def test_an_engine_that_cannot_start_gives_a_clear_error(words: list[str], status: int, cause: str) -> None:
    done = run("lastword", "wrap", "--port=0", "--admin-port=0", *words)
    assert (done.returncode, cause in done.stderr) == (status, True), done.stderr


def test_sglang_is_ready_only_after_its_warm_up() -> None:
    with Server("wrap", engine=fake_vllm("--dialect=sglang", "--warm-up-time=1")) as server:
        assert server.request("GET", "/health/ready").json()["error"]["code"] == "loading"
        server.wait_ready()
        assert server.request("GET", "/health/ready").json()["engine"] == "sglang"
        assert server.request("POST", CHAT, chat("Hi")).status == 200
        assert server.request("POST", "/flush_cache").status == 404


@pytest.mark.parametrize("from_file", [False, True])
def test_tensorflow_serving_is_ready_by_its_body_and_finishes_its_calls(
    wrap: Wrap, tmp_path: Path, from_file: bool
) -> None:
    config = tmp_path / "models"
    config.write_text('model_config_list {\n config { name: "a" base_path: "/m" }\n config {name: "half"} }')
    models = f"--model_config_file={config}" if from_file else "--model_name=half"
    server = wrap([*FAKE_TENSORFLOW, "--rest_api_port={port}", "--port={grpc_port}", "--load-time=1", models])
    assert server.request("GET", "/v1/models/half").json()["model_version_status"][0]["state"] == "AVAILABLE"
    server.wait_for_status(in_flight=0)
    call = server.send("/v1/models/half:predict", {"instances": [1]})
    assert server.wait_for_status(in_flight=1)["pods"][0]["engine"] == "tensorflow-serving"
    server.process.terminate()
    assert "predictions" in call.reply().json()
    assert server.wait_exit() == 0


def test_any_http_server_is_drained_and_a_post_to_it_is_never_repeated(wrap: Wrap, tmp_path: Path) -> None:
    (tmp_path / "app.py").write_text(
        """import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/up" else 404)
        self.end_headers()
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with open(sys.argv[2], "a") as log:
            print(self.path, file=log)
        if self.path == "/api/crash":
            os._exit(1)
        self.send_response(201)
        self.send_header("Content-Type", "image/png")
        self.end_headers()
        self.wfile.write(body[::-1])
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
    )
    server = wrap(
        [sys.executable, tmp_path / "app.py", "{port}", tmp_path / "log"], ready_path="up", pass_route="/api/*"
    )
    crash = server.request("POST", "/api/crash", b"")
    assert (crash.status, json.loads(crash.text)["error"]["code"]) == (502, "pod_lost")
    server.wait_for_log("Worker lost")
    reply = server.request("POST", "/api/turn?a=b", "\ufeffabc".encode()[::-1])
    assert (reply.status, reply.headers["Content-Type"], reply.text) == (201, "image/png", "\ufeffabc")
    assert (tmp_path / "log").read_text().split() == ["/api/crash", "/api/turn?a=b"]


def test_the_page_shows_the_engine_and_its_promise(wrap: Wrap, page: Page) -> None:
    server = wrap(fake_vllm())
    page.goto(f"http://{server.admin}/")
    expect(page.locator("#pods tr")).to_contain_text("vllmcontinueprompt_text, completion", timeout=60_000)
