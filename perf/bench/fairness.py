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
from support import Call, completion, fronting, require, serving

PLACES, QUEUE, TOKENS, LIGHT_REQUESTS = 8, 32, 100, 12
HEAVY, LIGHT = "heavy-key", "light-key"


def send(address: str, key: str, tokens: int) -> Call:
    return Call(address, "POST", "/v1/completions", completion(tokens), {"Authorization": f"Bearer {key}"})


def first_token(address: str, key: str) -> float | None:
    """In seconds, or `None` after a 429."""
    began = time.monotonic()
    with closing(send(address, key, 1)) as call:
        if call.response.status == 429:
            return None
        next(call.events())
    return time.monotonic() - began


@contextmanager
def server(programs: Path, keys: Path, places: int, has_gateway: bool) -> Iterator[str]:
    with ExitStack() as stack:
        front = stack.enter_context(
            serving("sim", "sim:10ms", max_num_seqs=places, max_queue=QUEUE, programs=programs, api_key_file=keys)
        )
        if has_gateway:
            front = stack.enter_context(fronting([front.api], ready=1, programs=programs, api_key_file=keys))
        yield front.api


def behind_one_request(address: str) -> float:
    with closing(send(address, HEAVY, TOKENS)) as call:
        next(call.events())
        wait = first_token(address, LIGHT)
    require(wait is not None, "it was refused")
    return wait or 0


def beside_a_flood(address: str, key: str) -> list[float | None]:
    done = threading.Event()

    def flood() -> None:
        while not done.is_set():
            with closing(send(address, HEAVY, TOKENS)) as call:
                if call.reply().status == 429:
                    time.sleep(0.05)

    with ThreadPoolExecutor(10 * PLACES) as pool:
        floods = [pool.submit(flood) for _ in range(10 * PLACES)]
        waits = []
        for _ in range(LIGHT_REQUESTS):
            time.sleep(0.3)
            waits.append(first_token(address, key))
        done.set()
    for it in floods:
        it.result()
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--repeats", type=int, default=3)
    args, figures, is_met = parser.parse_args(), Figures(), True
    with tempfile.NamedTemporaryFile("w") as keys:
        print(f"heavy {HEAVY}\nlight {LIGHT}", file=keys, flush=True)
        for way in ["Direct", "Through a gateway"] * args.repeats:
            with server(args.bin, Path(keys.name), 1, way != "Direct") as address:
                figures.add("Behind one request, s", way, alone := behind_one_request(address))
            with server(args.bin, Path(keys.name), PLACES, way != "Direct") as address:
                for label, key in {"With a key of its own": LIGHT, "With the heavy key": HEAVY}.items():
                    waits = beside_a_flood(address, key)
                    served = [wait for wait in waits if wait is not None]
                    figures.add(f"{label}: 429s of {LIGHT_REQUESTS}", way, waits.count(None))
                    if served:
                        figures.add(f"{label}: median wait, s", way, median(served))
                        figures.add(f"{label}: longest wait, s", way, max(served))
                    is_met &= key == HEAVY or (served == waits and max(served) <= 2 * alone)
    print(figures.table())
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
