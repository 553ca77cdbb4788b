"""Sends mixed requests through a gateway while its pods suffer one fault after another.

Each answer is compared with its undisturbed one. The run fails if any is lost, cut or corrupt.
"""

import argparse
import http.client
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

from server import CheckFailed, Json, Server, memory, serving, spare_address, wait_until

SIM = ["--model=sim", "--devices=sim:1ms,sim:1ms", "--stall-timeout=1s"]
REAL = ["--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--devices=cpu,cpu", "--threads=1", "--dtype=float32"]
REAL += ["--max-model-len=1024", "--kv-cache-tokens=8192"]
FAULTS = {"kill worker": 3, "freeze worker": 1, "drain worker": 2, "drain": 1, "freeze": 1, "kill": 2, "terminate": 2}
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 22]}, "ok": {"type": "boolean"}}, "required": ["n", "ok"]}
TOOL = {"type": "function", "function": {"name": "note", "parameters": SCHEMA | {"additionalProperties": False}}}


def draw_case(rng: random.Random, on_sim: bool) -> Json:
    prompt = rng.choice(["the last word", "a stone in the river", "Tell me of the old house.", "slow rain " * 30])
    body: Json = {"seed": rng.getrandbits(32), "max_tokens": rng.randint(1, 24), "stream": rng.random() < 0.7}
    is_chat = rng.random() < 0.5
    body |= {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
    options: list[Json] = [{"n": rng.randint(2, 3)}, {"stop": [" the last", "ver ", "ld st"]}, {"top_k": 5}]
    options += [{"frequency_penalty": 1.5, "presence_penalty": 0.5}, {"repetition_penalty": 1.3}]
    # A real model's prefill and decoding may differ in a log-probability's last digit.
    options += [{"logprobs": True}] if on_sim else []
    for option in options:
        body |= option if rng.random() < 0.15 else {}
    if (shape := rng.random()) < 0.08:
        body |= {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "max_tokens": 40}
    elif shape < 0.16 and is_chat:
        body |= {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    return {"path": "/v1/chat/completions" if is_chat else "/v1/completions", "body": body}


class Pod:
    """A server that comes back at the same address."""

    def __init__(self, binaries: Path, flags: list[str]) -> None:
        host, port = spare_address()
        self.url, self.life, self.binaries = f"{host}:{port}", ExitStack(), binaries
        self.flags = [*flags, f"--host={host}", f"--port={port}", "--grace-period=3s"]
        self.server = self.start()
        self.fault: Future[None] | None = None

    def start(self) -> Server:
        self.life.close()
        return self.life.enter_context(serving(self.binaries, *self.flags))

    def suffer(self, fault: str, worker: int, lasts: float) -> None:
        process = self.server.process
        if fault in ("kill", "terminate"):
            process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            process.wait()
            time.sleep(lasts)
            self.server = self.start()
        elif fault == "freeze":
            process.send_signal(signal.SIGSTOP)
            time.sleep(2 * lasts)
            process.send_signal(signal.SIGCONT)
        elif fault.startswith("drain"):
            path = f"/v1/drain?worker={worker}" if fault == "drain worker" else "/v1/drain"
            # The last ready worker cannot be drained.
            with suppress(CheckFailed):
                self.server.admin("POST", path)
            time.sleep(lasts)
            self.server.admin("DELETE", path)
        elif (state := self.server.status()["workers"][worker])["state"] == "ready":
            with suppress(ProcessLookupError):
                os.kill(state["pid"], signal.SIGKILL if fault == "kill worker" else signal.SIGSTOP)

    def is_free(self) -> bool:
        """Raises whatever went wrong in its last fault."""
        return self.fault is None or (self.fault.done() and self.fault.result() is None)


def soak(binaries: Path, on_sim: bool, requests: int, fault_every: float, seed: int) -> Json:
    rng, flags = random.Random(seed), SIM if on_sim else REAL
    faults, sizes = Counter[str](), list[tuple[float, float]]()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cases = (draw_case(rng, on_sim) for _ in range(min(requests, 5000 if on_sim else 200)))
        (folder / "cases").write_text("\n".join(map(json.dumps, cases)))
        pods = []
        for _ in range(3 if on_sim else 2):
            pods.append(Pod(binaries, flags))
            stack.callback(pods[-1].life.close)
        backends = f"--backends={','.join(pod.url for pod in pods)}"
        gateway = stack.enter_context(serving(binaries, backends, "--silence-timeout=1s", command="gateway"))
        wait_until(lambda: len(gateway.logs("Pod changed")) >= len(pods), "the gateway to find its pods")

        with serving(binaries, *flags) as reference:
            line = [str(binaries / "lastword-perf"), "compare", f"--url={gateway.url}", f"--reference={reference.url}"]
            line += [f"--cases={folder}/cases", f"--json={folder}/report", f"--requests={requests}"]
            line += [f"--streams={128 if on_sim else 16}"]
            load = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
            stack.callback(load.kill)
            assert load.stdout is not None
            print(load.stdout.readline(), end="", file=sys.stderr)

        pool = stack.enter_context(ThreadPoolExecutor(len(pods)))
        # On sim the first pod's own process is spared, so that its memory can be followed through the whole run.
        spared = pods[0] if on_sim else None
        while load.poll() is None:
            sizes.append(
                (memory(gateway.process.pid, "VmRSS"), memory(spared.server.process.pid, "VmRSS") if spared else 0)
            )
            [fault] = rng.choices(list(FAULTS), list(FAULTS.values()))
            free = [pod for pod in pods if pod.is_free() and not (pod is spared and fault in ("kill", "terminate"))]
            # Now and then it strikes every pod at once.
            for pod in rng.sample(free, len(free) if rng.random() < 0.1 else min(1, len(free))):
                pod.fault = pool.submit(pod.suffer, fault, rng.randrange(2), rng.uniform(0, fault_every))
                faults[fault] += 1
            with suppress(subprocess.TimeoutExpired):
                load.wait(rng.uniform(0, 2 * fault_every))

        report: Json = json.loads((folder / "report").read_text())
        metrics = http.client.HTTPConnection(gateway.logs("Listening")[0]["api"])
        metrics.request("GET", "/metrics")
        rows = [row.split('"') for row in metrics.getresponse().read().decode().splitlines()]
        moves = {row[1]: int(row[2][1:]) for row in rows if row[0].startswith("lastword_moves_total")}
    tenths = [sizes[len(sizes) * at // 10 : len(sizes) * (at + 1) // 10 + 1] for at in range(10)]
    by_tenth = [[round(median(size[which] for size in tenth), 1) for tenth in tenths] for which in (0, 1)]
    return report | {
        "faults": dict(faults),
        "moves": moves,
        "gateway_mib": by_tenth[0],
        "pod_mib": by_tenth[1] if on_sim else None,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--model", choices=["sim", "real"], default="sim", help="real is SmolLM2-135M on the CPU")
    parser.add_argument("--requests", type=int, help="default: 1,000,000 on sim, and 1,000 on the real model")
    parser.add_argument("--fault-every", type=float, default=1, metavar="SECONDS", help="on average")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    on_sim = args.model == "sim"
    report = soak(
        args.bin.resolve(), on_sim, args.requests or (1_000_000 if on_sim else 1000), args.fault_every, args.seed
    )
    for name, value in report.items():
        print(f"{name}: {value}")
    return 0 if report["whole"] == report["requests"] else 1


if __name__ == "__main__":
    sys.exit(main())
