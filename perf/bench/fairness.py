"""Times a light key's first tokens beside a key that offers ten times what a `sim` pod can run."""

import argparse
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

from bench.figures import Figures
from support import Call, Json, completion, fronting, require, serving

CAPACITY, PROMPT, TOKENS = 8, 1900, 50
HEAVY, LIGHT = "heavy-key", "light-key"
# How many requests the light client sends with each. With the heavy key it has no line of its own.
TRIES = {"With a key of its own": (LIGHT, 12), "With the heavy key": (HEAVY, 2)}
WAYS = ["Places", "Places, through a gateway", "KV cache", "KV cache, through a gateway"]


def send(address: str, key: str, tokens: int) -> Call:
    body = completion(tokens) | {"prompt": [100] * PROMPT}
    return Call(address, "POST", "/v1/completions", body, {"Authorization": f"Bearer {key}"})


def first_token(address: str, key: str) -> float | None:
    """In seconds, or `None` after a 429."""
    began = time.monotonic()
    with closing(send(address, key, 1)) as call:
        if call.response.status == 429:
            return None
        next(call.events())
    return time.monotonic() - began


@contextmanager
def server(programs: Path, keys: Path, capacity: int, way: str) -> Iterator[str]:
    common: Json = {"programs": programs, "api_key_file": keys}
    limit: Json = {"max_num_seqs": capacity} if "Places" in way else {"kv_cache_tokens": capacity * 2048}
    limit |= {"max_queue": 32, "max_model_len": 2048, "no_prefix_cache": True}
    with ExitStack() as stack:
        front = stack.enter_context(serving("sim", "sim:10ms", **limit, **common))
        if "gateway" in way:
            front = stack.enter_context(fronting([front.api], ready=1, **common))
        yield front.api


def behind_one_request(address: str) -> float:
    with closing(send(address, HEAVY, TOKENS)) as call:
        next(call.events())
        wait = first_token(address, LIGHT)
    require(wait is not None, "it was refused")
    return wait or 0


@contextmanager
def flooded(address: str) -> Iterator[None]:
    done = threading.Event()

    def flood() -> None:
        while not done.is_set():
            with closing(send(address, HEAVY, TOKENS)) as call:
                if call.reply().status == 429:
                    time.sleep(0.05)

    with ThreadPoolExecutor(10 * CAPACITY) as pool:
        floods = [pool.submit(flood) for _ in range(10 * CAPACITY)]
        try:
            yield
        finally:
            done.set()
    for it in floods:
        it.result()


def first_tokens(address: str, key: str, count: int) -> Iterator[float | None]:
    """The pauses differ, so that the requests come at every moment of the others' answers."""
    for at in range(count):
        time.sleep(0.5 - 0.04 * at)
        yield first_token(address, key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--repeats", type=int, default=3)
    args, figures, is_met = parser.parse_args(), Figures(), True
    with tempfile.NamedTemporaryFile("w") as keys:
        print(f"heavy {HEAVY}\nlight {LIGHT}", file=keys, flush=True)
        for way in WAYS * args.repeats:
            with server(args.bin, Path(keys.name), 1, way) as address:
                figures.add("Behind one request, s", way, alone := behind_one_request(address))
            with server(args.bin, Path(keys.name), CAPACITY, way) as address, flooded(address):
                for label, (key, count) in TRIES.items():
                    served = [wait for wait in first_tokens(address, key, count) if wait is not None]
                    figures.add(f"{label}: 429s of {count}", way, count - len(served))
                    if served:
                        figures.add(f"{label}: median wait, s", way, median(served))
                        figures.add(f"{label}: longest wait, s", way, max(served))
                    is_met &= key == HEAVY or (len(served) == count and max(served) <= 2 * alone)
    print(figures.table())
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
