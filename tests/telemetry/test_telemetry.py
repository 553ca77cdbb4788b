"""What a real collector, a scraper and a reader of the log are told."""

import json
import os
import re
import signal
import subprocess
import time
from itertools import pairwise

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from support import PATIENCE, Call, Serve, Server, wait_until
from support.fakes.collector import PROTOCOLS, Collector, attributes, collecting
from support.needs import tool

PHASES = ["withdraw", "close_admission", "finish", "release", "flush"]
TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
# Whether traces and metrics are still sent.
SWITCHES = {
    "OTEL_SDK_DISABLED=true": (False, False),
    "OTEL_TRACES_EXPORTER=none": (False, True),
    "OTEL_METRICS_EXPORTER=none": (True, False),
}
HOSTILE = 'a"} 1\nforged_total{x="\\y\x1b[31m'


def begin(server: Server, tokens: int, **headers: str) -> Call:
    """A stream whose first token has come."""
    call = server.send("/v1/completions", {"prompt": "the last word", "max_tokens": tokens, "stream": True}, headers)
    next(call.events())
    return call


def cut_short(server: Server) -> None:
    """Two SIGINTs bring the deadline forward, and leave a long grace's reserve for what follows it."""
    server.process.send_signal(signal.SIGINT)
    server.wait_for_log("Shutdown initiated")
    server.process.send_signal(signal.SIGINT)


def assert_cascade(collector: Collector, workers: int) -> tuple[Span, list[Span]]:
    [root] = collector.spans("shutdown")
    phases = collector.children(root)
    assert root.parent_span_id == b""
    assert [phase.name for phase in phases] == PHASES
    times = [time for phase in phases for time in (phase.start_time_unix_nano, phase.end_time_unix_nano)]
    assert all(a <= b for a, b in pairwise([root.start_time_unix_nano, *times, root.end_time_unix_nano]))
    assert [len(collector.children(phase)) for phase in phases] == [0, 0, 0, workers, 0]
    releases = collector.children(phases[3])
    assert {span.name for span in releases} == {"release_worker"}
    assert sorted(attributes(span.attributes)["lastword.worker"] for span in releases) == list(range(workers))
    assert all(times[6] <= span.start_time_unix_nano <= span.end_time_unix_nano <= times[7] for span in releases)
    return root, phases


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_shutdown_exports_its_span_tree_and_its_last_metrics(serve: Serve, protocol: str) -> None:
    with collecting(protocol) as collector:
        server = serve(devices="sim:20ms,sim:20ms", env=collector.env)
        server.wait_for_metric("lastword_workers_ready", 2)
        list(begin(server, 2).chunks())
        server.wait_for_status(in_flight=0)
        calls = [begin(server, 100, traceparent=f"00-{TRACE}-{CALLER}-01"), begin(server, 100)]
        server.process.terminate()
        assert all(list(call.chunks()) for call in calls)
        assert server.wait_exit() == 0

    root, _ = assert_cascade(collector, workers=2)
    assert {"lastword.cause": "SIGTERM", "lastword.completed": 2}.items() <= attributes(root.attributes).items()
    assert root.status.code != Status.STATUS_CODE_ERROR
    assert [attributes(it.attributes)["lastword.bytes_held"] for it in collector.spans("release_worker")] == [0, 0]
    assert all(record["bytes_freed"] > 0 for record in server.logs("Worker released"))
    _, joined, unjoined = collector.spans("request")
    assert (joined.trace_id.hex(), joined.parent_span_id.hex(), unjoined.parent_span_id) == (TRACE, CALLER, b"")
    expected = {"lastword.outcome": "completed", "gen_ai.usage.output_tokens": 100, "http.route": "/v1/completions"}
    assert expected.items() <= attributes(joined.attributes).items()
    links = sorted((link.trace_id, link.span_id) for link in root.links)
    assert links == sorted((span.trace_id, span.span_id) for span in (joined, unjoined))
    assert attributes(collector.traces[0].resource_spans[0].resource.attributes)["service.name"] == "lastword"

    assert collector.point("lastword_requests_total", outcome="completed").as_double == 3
    assert collector.point("vllm_generation_tokens_total", model_name="sim").as_double == 202
    assert collector.point("vllm_e2e_request_latency_seconds_count").as_double == 3
    assert collector.point("requests_dropped_total").as_double == 0
    duration = collector.point("shutdown_duration_seconds")
    assert duration.count == 1
    assert 0 < duration.sum <= server.logs("Shutdown complete")[0]["seconds"]


def test_a_shutdown_takes_in_the_drain_before_it_and_not_one_undone(serve: Serve, collector: Collector) -> None:
    server = serve(env=collector.env)
    server.request("POST", "/v1/drain", admin=True)
    server.request("DELETE", "/v1/drain", admin=True)
    undone = time.time_ns()
    server.request("POST", "/v1/drain", admin=True)
    server.wait_for_status(phase="drained")
    server.process.terminate()
    assert server.wait_exit() == 0

    root, phases = assert_cascade(collector, workers=1)
    [initiated] = root.events
    assert undone < root.start_time_unix_nano
    assert phases[2].end_time_unix_nano < initiated.time_unix_nano <= phases[3].start_time_unix_nano


def test_what_a_shutdown_lost_is_exported_even_when_nothing_is_sampled(serve: Serve, collector: Collector) -> None:
    server = serve(devices="sim:20ms", env=collector.env | {"OTEL_TRACES_SAMPLER": "always_off"})
    begin(server, 5000)
    os.kill(server.status()["workers"][0]["pid"], signal.SIGSTOP)
    cut_short(server)
    assert server.wait_exit() == 3

    root, _ = assert_cascade(collector, workers=1)
    assert {"lastword.dropped": 1, "lastword.timed_out": True}.items() <= attributes(root.attributes).items()
    assert [span.status.code for span in (root, *collector.spans("release_worker"))] == [Status.STATUS_CODE_ERROR] * 2
    assert collector.spans("request") == []
    assert [collector.point(name).as_double for name in ("requests_dropped_total", "drain_timeout_total")] == [1, 1]


def test_a_request_span_tells_of_its_move_and_of_its_loss(serve: Serve, collector: Collector) -> None:
    server = serve(devices="sim:20ms", env=collector.env)
    begin(server, 5000)
    os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
    server.wait_for_log("Worker lost")
    wait_until(lambda: len(server.logs("Worker ready")) == 2, "the restart")
    cut_short(server)
    assert server.wait_exit() == 3

    [request] = collector.spans("request")
    assert {"lastword.outcome": "dropped", "lastword.moves": 1}.items() <= attributes(request.attributes).items()
    assert [(it.name, attributes(it.attributes)["cause"]) for it in request.events] == [("moved", "worker_lost")]
    assert request.status.code == Status.STATUS_CODE_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_collector_that_never_answers_does_not_break_the_budget(serve: Serve, protocol: str) -> None:
    with collecting(protocol, silent=True) as collector:
        server = serve(grace_period=5, env=collector.env)
        start = time.monotonic()
        server.process.terminate()
        assert server.wait_exit() == 0
        took = time.monotonic() - start
    assert collector.traces
    assert server.logs("Shutdown complete")
    # The budget is 4 s. The rest allows for this process being scheduled late.
    assert took < 4.5


@pytest.mark.parametrize(("switch", "sent"), SWITCHES.items())
def test_export_can_be_switched_off(serve: Serve, collector: Collector, switch: str, sent: tuple[bool, bool]) -> None:
    server = serve(env=collector.env | dict([switch.split("=")]))
    list(begin(server, 2).chunks())
    server.process.terminate()
    assert server.wait_exit() == 0
    assert (bool(collector.traces), bool(collector.metrics)) == sent


def test_prompts_and_answers_reach_no_log_line_span_or_metric(serve: Serve, collector: Collector) -> None:
    server = serve(env=collector.env | {"RUST_LOG": "trace"})
    secret = "xyzzy-plugh"
    chat = {"messages": [{"role": "user", "content": secret}], "max_tokens": 30, "stop": secret, "user": secret}
    answer = server.request("POST", "/v1/chat/completions", chat).json()["choices"][0]["message"]["content"]
    assert server.request("POST", "/v1/completions", {"prompt": secret, "max_tokens": secret}).status == 400
    assert server.request("POST", "/v1/completions", f'{{"prompt": "{secret}'.encode()).status == 400
    next(server.send("/v1/completions", {"prompt": secret, "max_tokens": 8000, "stream": True}).events())
    os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
    cut_short(server)
    assert server.wait_exit() == 3

    told = "".join([*server.lines, *map(str, collector.traces), *map(str, collector.metrics)])
    assert len(collector.spans("request")) >= 2
    assert secret not in told
    assert " ".join(answer.split()[:4]) not in told


@pytest.mark.slow
def test_the_log_and_the_gauges_follow_a_shutdown(serve: Serve) -> None:
    server = serve(devices="sim:20ms", max_num_seqs=1, grace_period=90)
    gauges = ["shutdown_in_progress", "shutdown_deadline_seconds", "lastword_draining"]
    assert [server.metric(name) for name in [*gauges, "shutdown_elapsed_seconds"]] == [0, 0, 0, 0]
    calls = [begin(server, 5000), server.send("/v1/completions", {"prompt": "a", "max_tokens": 2})]
    server.wait_for_status(queued=1)
    server.process.terminate()
    assert server.wait_for_log("Shutdown initiated", cause="SIGTERM", in_flight=2)["deadline_seconds"] == 67
    server.wait_for_status(phase="finish")
    assert server.request("POST", "/v1/completions", {"prompt": "a"}).status == 503

    assert [server.metric(name) for name in gauges] == [1, 67, 1]
    assert server.metric("requests_refused_total", reason="admission_closed") == 1
    assert [server.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting")] == [1, 1]
    assert 0 < server.metric("vllm:kv_cache_usage_perc") < 1
    wait_until(lambda: len(server.logs("Draining connections, in-flight requests: 2")) > 1, "a second progress line")
    assert 5 <= server.metric("shutdown_elapsed_seconds") < 67
    calls[0].close()
    assert server.wait_exit() == 0
    server.wait_for_log("Shutdown complete", completed=1, cancelled=1, handed_off=0, dropped=0, failed=0)


def test_serving_metrics_add_up_to_what_clients_were_told(serve: Serve) -> None:
    server = serve(devices="sim:10ms")
    request = {"prompt": "the last word " * 20, "max_tokens": 20, "temperature": 0}
    first = server.request("POST", "/v1/completions", request).json()
    stop = first["choices"][0]["text"].split()[5]
    second = server.request("POST", "/v1/completions", request | {"stop": stop}).json()
    server.wait_for_status(in_flight=0)
    prompt, answer = (first["usage"][part] + second["usage"][part] for part in ("prompt_tokens", "completion_tokens"))

    expected = {
        "prompt_tokens_total": prompt,
        "request_prompt_tokens_sum": prompt,
        "prefix_cache_queries_total": prompt,
        "generation_tokens_total": answer,
        "request_generation_tokens_sum": answer,
        "inter_token_latency_seconds_count": answer - 2,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "request_max_num_generation_tokens_sum": answer,
        "num_preemptions_total": 0,
    }
    assert {name: server.metric(f"vllm:{name}", model_name="sim") for name in expected} == expected
    assert [server.metric("vllm:request_success_total", finished_reason=why) for why in ("stop", "length")] == [1, 1]
    assert 0 < server.metric("vllm:prefix_cache_hits_total") < prompt / 2
    first_tokens, gaps, wholes = (
        server.metric(f"vllm:{name}_seconds_sum")
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert 0.009 * answer <= first_tokens + gaps <= wholes
    prefill, decode, both = (
        server.metric(f"vllm:request_{it}_time_seconds_sum") for it in ("prefill", "decode", "inference")
    )
    assert 0 < prefill <= first_tokens
    assert decode == pytest.approx(gaps)
    assert both == pytest.approx(prefill + decode)
    blocks = server.wait_for_log("Worker ready")["kv_cache_tokens"] // 16
    assert server.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks=str(blocks)) == 1
    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "gpu_cache_usage_perc"):
        server.wait_for_metric(f"vllm:{gauge}", 0)


@pytest.mark.prometheus
@pytest.mark.parametrize("name", ["sim", HOSTILE], ids=["plain", "hostile"])
def test_promtool_finds_only_the_colons_in_vllms_names(serve: Serve, name: str) -> None:
    server = serve(served_model_name=name)
    list(begin(server, 2).chunks())
    page = server.request("GET", "/metrics").text
    line = [tool("promtool"), "check", "metrics"]
    done = subprocess.run(line, input=page, capture_output=True, text=True, timeout=PATIENCE)

    findings = (done.stdout + done.stderr).splitlines()
    assert findings
    assert [it for it in findings if not re.fullmatch(r"vllm:\w+ metric names should not contain ':'", it)] == []
    labels = set(re.findall(r'model_name="((?:[^"\\]|\\.)*)"', page))
    assert {json.loads(f'"{label}"', strict=False) for label in labels} == {name}
    assert "\nforged_total" not in page


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_hostile_model_name_stays_text_in_the_log(log_format: str) -> None:
    with Server(model=HOSTILE, served_model_name=HOSTILE, devices="sim", log_format=log_format) as server:
        wait_until(lambda: any("Worker ready" in line for line in server.lines), "the worker")
    assert any("forged_total" in line for line in server.lines)
    assert not any(line.startswith("forged_total") or "\x1b" in line for line in server.lines)


def test_a_shutdown_that_dropped_requests_waits_for_each_scraper_to_see_it(serve: Serve) -> None:
    server = serve(devices="sim:20ms")
    server.request("GET", "/metrics", headers={"User-Agent": "Prometheus"})
    begin(server, 5000)
    cut_short(server)
    server.wait_for_log("Phase entered", phase="flush")
    # Another scraper does not stand in for it.
    server.wait_for_metric("requests_dropped_total", 1)
    with pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(0.5)

    page = server.request("GET", "/metrics", headers={"User-Agent": "Prometheus"}).text.splitlines()
    assert {"requests_dropped_total 1", "drain_timeout_total 1", "shutdown_duration_seconds_count 1"} <= set(page)
    assert server.wait_exit() == 3
    # With no scrape it would have waited 3.75 s.
    assert server.logs("Shutdown complete")[0]["seconds"] < 3.7


@pytest.mark.parametrize(("scraped", "dropped"), [(True, False), (False, True)])
def test_no_scrape_is_waited_for_without_a_scraper_and_a_loss(serve: Serve, scraped: bool, dropped: bool) -> None:
    server = serve(devices="sim:20ms")
    if scraped:
        server.request("GET", "/metrics")
    if dropped:
        begin(server, 5000)
    cut_short(server)
    assert server.wait_exit() == (3 if dropped else 0)
    assert server.logs("Shutdown complete")[0]["seconds"] < 3.7
