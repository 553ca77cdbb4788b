"""Sends the same seeded traffic to healthy but awkward engines: directly, through a gateway and through `wrap`.

The run fails unless each request that succeeds directly has a right answer on the other paths too, and the engines do
at most 1% more work there. Work is prompt tokens taken in and tokens generated, the trials of new pods included.
"""

import argparse
import multiprocessing
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from soak.differential_load import Lane, Sent, send_traffic
from soak.differential_traffic import FLEETS
from support import Server, fronting, require, running, wrapping
from support.calls import request
from support.fakes.awkward_vllm import awkward_vllm

PATHS = ("direct", "gateway", "wrap")
MOST_EXTRA_WORK = 0.01
FAULTS_SHOWN = 5
# Longer than both a gateway's --token-timeout and wrap's --stall-timeout.
LONGEST_PAUSE = 35.0


@dataclass
class Tally:
    """What happened on one path, to one fleet or to all."""

    counts: Counter[str] = field(default_factory=Counter)
    """The requests' outcomes, the engines' own counts, and the moves."""
    faults: list[str] = field(default_factory=list)
    """Of requests that succeeded directly."""

    @property
    def work(self) -> int:
        return self.counts["prompt_tokens"] + self.counts["generated_tokens"]


# By path, then by fleet.
Report = dict[str, dict[str, Tally]]


def soak(binaries: Path, requests: int, seed: int, longest_pause: float, fleets: list[str]) -> Report:
    """`requests` go down each path, shared among the fleets."""
    shares = {fleet: requests // len(fleets) + (at < requests % len(fleets)) for at, fleet in enumerate(fleets)}
    report: Report = {path: {} for path in PATHS}
    with ExitStack() as stack:
        lanes = [start(stack, binaries, fleet, path) for fleet in fleets for path in PATHS]
        # All at once, so that one lane computes while another waits for its engine.
        pool = stack.enter_context(ProcessPoolExecutor(len(lanes), multiprocessing.get_context("spawn")))
        runs = {
            (lane.fleet, lane.path): pool.submit(send_traffic, lane, shares[lane.fleet], seed, longest_pause)
            for lane, _ in lanes
        }
        for lane, front in lanes:
            sent, direct = runs[lane.fleet, lane.path].result(), runs[lane.fleet, "direct"].result()
            report[lane.path][lane.fleet] = tally(lane, front, sent, direct, shares[lane.fleet])
    return report


def start(stack: ExitStack, binaries: Path, fleet: str, path: str) -> tuple[Lane, Server | None]:
    command = awkward_vllm("--step=0.005", "--stream-interval=5", "--late-probe-every=8", *FLEETS[fleet])
    if path == "wrap":
        wrap = stack.enter_context(wrapping(command, programs=binaries))
        return Lane(fleet, path, wrap.api, [pod["url"].removeprefix("http://") for pod in wrap.status()["pods"]]), wrap
    engines = [stack.enter_context(running(command)).api for _ in range(2 if path == "gateway" else 1)]
    gateway = stack.enter_context(fronting(engines, programs=binaries)) if path == "gateway" else None
    return Lane(fleet, path, gateway.api if gateway else engines[0], engines), gateway


def tally(lane: Lane, front: Server | None, sent: Sent, direct: Sent, asked: int) -> Tally:
    # If the engines failed by themselves, little would be compared.
    unexpected = [fault for fault in direct.faults.values() if "per-request seed" not in fault]
    require(not unexpected, f"{lane.fleet} failed {len(unexpected)} requests directly: {unexpected[:FAULTS_SHOWN]}")
    faults = [fault for number, fault in sorted(sent.faults.items()) if number not in direct.faults]
    counts = Counter(right=sent.requests - len(sent.faults), worse=len(faults), unsent=asked - sent.requests)
    for engine in lane.engines:
        try:
            counts.update(request(engine, "GET", "/work").json())
        except ConnectionError:
            counts["engines_gone"] += 1
    if front:
        metrics = front.request("GET", "/metrics").text
        moves = re.findall(r'^lastword_moves_total\{cause="(\w+)"\} (\d+)', metrics, re.MULTILINE)
        counts.update({f"moves_{cause}": int(number) for cause, number in moves})
        counts["restarts"] = sum(map(int, re.findall(r"^lastword_worker_restarts_total\S* (\d+)", metrics, re.M)))
    return Tally(+counts, faults)


def total(fleets: dict[str, Tally]) -> Tally:
    tallies = fleets.values()
    return Tally(sum((it.counts for it in tallies), Counter()), [fault for it in tallies for fault in it.faults])


def failures(report: Report) -> list[str]:
    found, direct = [], total(report["direct"])
    for path in PATHS[1:]:
        ours = total(report[path])
        if ours.faults:
            found.append(f"{path}: {len(ours.faults)} requests that succeed directly failed")
        if unsent := ours.counts["unsent"]:
            found.append(f"{path}: {unsent} requests were not sent, since an earlier one never ended")
        # Its counts went with it, so the work would look too small.
        if ours.counts["restarts"] or ours.counts["engines_gone"]:
            found.append(f"{path}: a healthy engine was ended")
        if ours.work > (1 + MOST_EXTRA_WORK) * direct.work:
            found.append(f"{path}: the engines did {ours.work / direct.work - 1:.2%} more work")
    return found


def describe(report: Report) -> str:
    rows = {path: fleets | {"all": total(fleets)} for path, fleets in report.items()}
    lines = []
    for fleet, direct in rows["direct"].items():
        for path in PATHS:
            it = rows[path][fleet]
            counts = ", ".join(f"{name} {number:,}" for name, number in sorted(it.counts.items()))
            lines.append(f"{fleet}, {path}: work {it.work:,} ({it.work / direct.work - 1:+.2%}); {counts}")
            lines += [f"    {fault}" for fault in it.faults[:FAULTS_SHOWN] if fleet != "all"]
    return "\n".join([*lines, *(f"FAILED {failure}" for failure in failures(report))])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--requests", type=int, default=100_000, help="on each path")
    parser.add_argument("--fleets", choices=FLEETS, nargs="+", default=list(FLEETS))
    parser.add_argument("--longest-pause", type=float, default=LONGEST_PAUSE, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    report = soak(args.bin.resolve(), args.requests, args.seed, args.longest_pause, args.fleets)
    print(describe(report))
    return 1 if failures(report) else 0


if __name__ == "__main__":
    sys.exit(main())
