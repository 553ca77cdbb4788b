"""What a gateway or `wrap` tells the next hop, and an endpoint picker."""

import json
import re
from pathlib import Path

from conftest import Start, Wrap
from support import Front, Server, completion, fake_vllm, wait_until
from support.engines import CHAT, LONG, Answer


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


def test_a_very_long_header_is_passed_on(sim: Server, front: Front) -> None:
    assert front(sim).send("/v1/completions", completion(1), {"x-long": "a" * 70_000}).reply().status == 200


def test_a_picker_reads_the_load_of_all_of_a_pods_engines_in_one_series(wrap: Wrap) -> None:
    pod = wrap(fake_vllm("--step=0.01"), devices="cpu,cpu", no_affinity=True)
    answers = [Answer(pod, LONG | {"ignore_eos": True, "max_tokens": 5000}, 1) for _ in range(4)]
    assert sorted(it["running"] for it in pod.status()["workers"]) != [0, len(answers)]

    def series(name: str) -> list[str]:
        return re.findall(rf"^vllm:{name}{{.*}} (\S+)$", pod.request("GET", "/metrics").text, re.MULTILINE)

    wait_until(lambda: series("num_requests_running") == ["4.0"], "the sum")
    assert (series("num_requests_waiting"), len(series("generation_tokens_total"))) == (["0.0"], 2)
