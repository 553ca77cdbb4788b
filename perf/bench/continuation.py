"""Measures what continuing an answer costs on a real vLLM, beside the engine alone in the same run.

`pause`: from asking for the rest of an answer to its next token, against one prefill of the same context. Both start
from a cold prefix cache. `replay`: the longest gap in another stream while the plug-in replays a long answer.
"""

import argparse
import http.client
import json
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median

from lastword_check import Json, chat, path_of, stream
from support import fronting, require, wait_until

SENTENCE = "The keeper climbed the stair and lit the lamp. "
WITH_TEXT = ("content", "reasoning")


def post(address: str, path: str, body: Json) -> Iterator[tuple[float, Json]]:
    """Each chunk, with when it came."""
    with closing(http.client.HTTPConnection(address, timeout=900)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        require(response.status == 200, f"{path} answered {response.status}")
        for line in response:
            if line.startswith(b"data: {"):
                yield time.monotonic(), json.loads(line[6:])


def to_first_text(engine: str, address: str, body: Json) -> float:
    list(post(engine, "/reset_prefix_cache", {}))
    began = time.monotonic()
    for at, chunk in post(address, path_of(body), body | {"stream": True}):
        require("error" not in chunk, str(chunk))
        if any(it.get("text") or any(map(it.get("delta", {}).get, WITH_TEXT)) for it in chunk["choices"]):
            return at - began
    raise AssertionError("the answer had no text")


def pause(args: argparse.Namespace) -> None:
    with fronting([args.engine], silence_timeout="60s", programs=args.bin) as gateway:
        gateway.wait_for_log("Pod tried")
        address = gateway.api
        for name, thinks in (("prose", False), ("reasoning", True)):
            body = chat(SENTENCE * (args.context // 11), model=args.model, max_tokens=24, ignore_eos=True)
            body |= {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": thinks}}
            events = stream(address, body)[:17]
            chunks = [data for _, data in events if data]
            parts = {part for it in chunks for part in WITH_TEXT if it["choices"][0]["delta"].get(part)}
            if parts != {WITH_TEXT[thinks]}:
                print(f"{name}: this server gives none")
                continue
            ids = chunks[0]["prompt_token_ids"] + [
                it for one in chunks for it in one["choices"][0].get("token_ids", [])
            ]
            alone = {"model": args.model, "prompt": ids, "max_tokens": 4, "ignore_eos": True}
            moved = body | {"resume": "".join(piece for piece, _ in events)}
            pairs = [
                (to_first_text(args.engine, args.engine, alone), to_first_text(args.engine, address, moved))
                for _ in range(args.runs)
            ]
            prefill, paused = (median(times) for times in zip(*pairs, strict=True))
            times = f"prefill {prefill:.2f} s, pause {paused:.2f} s"
            print(f"{name}: {len(ids)} tokens, {times}, {paused / prefill:.2f} times")


def longest_gap(engine: str, model: str, during: Json) -> float:
    """In a stream that runs for as long as the other request does."""
    times, done = list[float](), threading.Event()

    def watch() -> None:
        body = {"model": model, "prompt": "Once", "max_tokens": 20_000, "ignore_eos": True, "stream": True}
        for at, _ in post(engine, "/v1/completions", body | {"return_token_ids": True}):
            times.append(at)
            if done.is_set():
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    wait_until(lambda: len(times) > 5, "the other stream")
    began = len(times)
    require(all("error" not in chunk for _, chunk in post(engine, path_of(during), during)), "the replay failed")
    done.set()
    watcher.join()
    return max(later - earlier for earlier, later in pairwise(times[began - 1 :]))


def replay(args: argparse.Namespace) -> None:
    """The given tokens reach the limit, so the engine computes no prefill for them, and only the replay is seen."""
    body = chat(str(uuid.uuid4()), model=args.model, stream=True, ignore_eos=True, return_token_ids=True)
    given = {"lastword_tokens": json.dumps([[1000 + at % 1000 for at in range(args.tokens)]])}
    kinds = {
        "with no replay": body | {"max_tokens": 200},
        "with it": body | {"max_tokens": args.tokens, args.field: given},
    }
    for name, during in kinds.items():
        gaps = [longest_gap(args.engine, args.model, during) * 1000 for _ in range(args.runs)]
        print(f"longest gap in another stream, {name}: {', '.join(f'{gap:.0f}' for gap in gaps)} ms")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["pause", "replay"])
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--engine", required=True, metavar="HOST:PORT", help="for pause, with VLLM_SERVER_DEV_MODE=1")
    parser.add_argument("--model", required=True)
    parser.add_argument("--context", type=int, default=1800, help="for pause: about so many tokens")
    parser.add_argument("--tokens", type=int, default=15_000, help="for replay: how many are given")
    parser.add_argument("--field", default="vllm_xargs", help="for replay: custom_params on SGLang")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    (pause if args.what == "pause" else replay)(args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
