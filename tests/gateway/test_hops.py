"""What a gateway or `wrap` tells the next hop, and an endpoint picker."""

import json
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from conftest import Start, Wrap
from support import Front, Json, fake_vllm, fronting, text_of, wait_until
from support.engines import CHAT, LONG, Answer
from support.threads import in_thread


def test_headers_of_one_hop_stay_there_and_forwarded_grows(start: Start, front: Front, tmp_path: Path) -> None:
    gateway, posts = front(start(fake_vllm(f"--record={tmp_path / 'posts'}"))), tmp_path / "posts"
    of_one_hop = {"connection": "Keep-Alive, X-Hop", "x-hop": "1", "proxy-connection": "close", "te": "trailers"}
    ours = {"lastword-move": "begun", "x-request-id-lastword-move": "begun"}
    own = f'for=127.0.0.1;proto=http;host="{gateway.api}"'
    for earlier, forwarded in [('for="[::1]"', f'for="[::1]", {own}'), ('for="open', own)]:
        sent = of_one_hop | ours | {"forwarded": earlier, "x-kept": "1"}
        assert gateway.request("POST", CHAT, LONG | {"max_tokens": 1, "stream": False}, sent).status == 200
        headers = [it for line in posts.read_text().splitlines() if "x-kept" in (it := json.loads(line)["headers"])][-1]
        assert headers["forwarded"] == forwarded
        assert headers.keys().isdisjoint(of_one_hop | ours)


@pytest.mark.parametrize("sent", [{"x-long": "a" * 70_000}, {"authorization": "Bearer clé"}], ids=["long", "not ASCII"])
def test_an_odd_header_is_the_engines_to_judge(start: Start, front: Front, tmp_path: Path, sent: Json) -> None:
    gateway, posts = front(start(fake_vllm(f"--record={tmp_path / 'posts'}"))), tmp_path / "posts"
    assert gateway.request("POST", CHAT, LONG | {"max_tokens": 1}, sent).status == 200
    assert any(sent.items() <= json.loads(line)["headers"].items() for line in posts.read_text().splitlines())


def test_a_server_that_answers_before_it_reads_gets_the_whole_request() -> None:
    class Early(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200 if self.path == "/v1/models" else 404)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "a"}]}')

        def do_POST(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            time.sleep(0.2)
            length = len(json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("prompt", ""))
            chunk = {"choices": [{"index": 0, "text": str(length), "finish_reason": "stop"}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    with (
        in_thread(ThreadingHTTPServer(("127.0.0.1", 0), Early)) as engine,
        fronting([f"127.0.0.1:{engine.server_port}"]) as gateway,
    ):
        body = {"prompt": "a" * 12_000_000, "stream": True}
        assert text_of(gateway.send("/v1/completions", body).chunks()) == "12000000"


def test_a_picker_reads_the_load_of_all_of_a_pods_engines_in_one_series(wrap: Wrap) -> None:
    pod = wrap(fake_vllm("--step=0.01"), devices="cpu,cpu", no_affinity=True)
    answers = [Answer(pod, LONG | {"ignore_eos": True, "max_tokens": 5000}, 1) for _ in range(4)]
    wait_until(lambda: sum(it["running"] for it in pod.status()["workers"]) == len(answers), "the status to catch up")
    assert all(it["running"] for it in pod.status()["workers"])

    def series(name: str) -> list[str]:
        return re.findall(rf"^vllm:{name}{{.*}} (\S+)$", pod.request("GET", "/metrics").text, re.MULTILINE)

    wait_until(lambda: series("num_requests_running") == ["4"], "the sum")
    assert (series("num_requests_waiting"), len(series("generation_tokens_total"))) == (["0"], 2)
