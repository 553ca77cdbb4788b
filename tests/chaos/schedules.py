"""Runs seeded schedules of kills, freezes, drains, hang-ups and signals against the real binaries on `sim`.

One in five has a gateway in front of fake vLLMs or SGLangs, and a third of the rest one in front of our own pods.
In one in four the workers take seconds to load.

A seed fixes what is done and when. How that interleaves with the server is up to the machine, so a failing seed may
need several runs to fail again.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from chaos import one_pod, other_engines, own_pods
from chaos.requests import check_answer, check_unrepeatable
from support import Server, serving
from support.fakes import stand_ins

SLOW_LOAD = 2


def run_schedule(seed: int, sim: Server, slow_program: str) -> Counter[str] | str:
    """Returns a tally of what happened, or else the report of a failure."""
    kind, is_slow = own_pods if seed % 3 == 2 else one_pod, seed % 4 == 3
    kind = other_engines if seed % 5 == 4 else kind
    flags, steps = kind.draw(seed)
    with ThreadPoolExecutor(len(steps)) as pool, ExitStack() as stack:
        trial = kind.Trial(flags, slow_program if is_slow else "lastword", stack)
        try:
            seen = trial.play(steps, pool)
            tally = trial.check(seen)
            for it in seen:
                check_unrepeatable(it) if kind is other_engines else check_answer(it, sim)
        except Exception:
            schedule = "\n".join(map(str, [flags, *steps]))
            logs = "\n".join("".join(server.lines) for server in trial.servers)
            again = f"./dev chaos --first-seed {seed} --schedules 1"
            return f"Seed {seed} failed ({again})\n{traceback.format_exc()}{schedule}\n{logs}"
    return tally + Counter(it.end for it in seen) + Counter({"with slow loads": is_slow})


def run_schedules(seeds: Iterable[int], jobs: int) -> Iterator[Counter[str] | str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(devices="sim:0ms") as sim,
        ThreadPoolExecutor(jobs) as pool,
    ):
        slow_program = stand_ins.slow_to_load(Path(folder), SLOW_LOAD)
        yield from pool.map(lambda seed: run_schedule(seed, sim, slow_program), seeds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=10, help="how many schedules run at once; each mostly sleeps")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.schedules)
    tally, failed, start = Counter[str](), [], time.monotonic()
    for seed, result in zip(seeds, run_schedules(seeds, options.jobs), strict=True):
        if isinstance(result, str):
            failed.append(seed)
            print(result, flush=True)
        else:
            tally += result
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(f"{len(seeds) - len(failed)} of {len(seeds)} schedules passed in {time.monotonic() - start:.0f} s")
    if failed:
        print("Failed seeds:", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
