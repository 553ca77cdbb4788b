"""Tells weights apart on the real engines that `engines.real` describes, and finds broken ones. It prints a table."""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

from engines.long_runs import IMAGES
from lastword_check import chat, chunks_of, gather, stream
from support import REAL_MODEL, Engine, Json, Server, calls, fronting, running, wait_until, weights, wrapping
from support.engines import CHAT, PATIENT, SMOL, real, wait_for_trials
from support.steering import healths, wait_for_pod

STORY = chat("Tell me a story.", max_tokens=8, ignore_eos=True) | SMOL
ONE_TOKEN = STORY | {"max_tokens": 1}
TRIAL_TOKENS, TRIALS_EACH = "lastword_trial_tokens_total", 22
JITTER = {"JITTER": "0.05"}
FLAWS = {"shuffled": "gave garbage", "nan": "gave NaN"}
ENCODER = ["--is-embedding", "--context-length=256"]
OTHER_KINDS: dict[str, dict[str, list[str]]] = {
    "vllm": {
        weights.BASE_MODEL: [],
        "distilbert/distilgpt2": ["--max-model-len=1024"],
        REAL_MODEL: ["--runner=pooling"],
        "HuggingFaceTB/SmolVLM-256M-Instruct": IMAGES,
    },
    "sglang": {
        weights.BASE_MODEL: [],
        "sentence-transformers/all-MiniLM-L6-v2": ENCODER,
        "cross-encoder/ms-marco-MiniLM-L6-v2": ENCODER,
    },
}


def begun(server: Server, request: Json = STORY, events: int | None = 4) -> Json:
    """The request that goes on after so many events of its answer."""
    return request | {"resume": "".join(piece for piece, _ in stream(server.api, request)[:events])}


def goes_on(server: Server, request: Json) -> bool:
    answer = gather(chunks_of(stream(server.api, request)))
    assert "error" not in answer or answer["error"]["code"] == "model_mismatch", answer
    return "error" not in answer


@contextmanager
def both_ways(engine: str, folder: Path) -> Iterator[dict[str, Server]]:
    """One process under `wrap`, and a gateway that calls that process itself and so takes it for a stock pod."""
    env = JITTER | {"MODEL": str(folder)}
    with (
        wrapping(real(engine), env=env, no_plugin=True, **PATIENT) as wrapped,
        fronting([wrapped.status()["pods"][0]["url"]]) as gateway,
    ):
        wait_for_pod(gateway, fitness="sound")
        yield {"stock": gateway, "wrapped": wrapped}


def told_apart(engine: str, folder: Path) -> Iterator[tuple[str, bool]]:
    requests = dict[str, Json]()
    for name in ("instruct", "instruct", "base", "changed"):
        with both_ways(engine, weights.write(folder, name)) as servers:
            for way, server in servers.items() if requests else ():
                result = goes_on(server, requests[way])
                yield (
                    f"{way}, {name} after instruct: {'goes on' if result else 'refused'}",
                    result == (name == "instruct"),
                )
            requests = requests or {way: begun(server) for way, server in servers.items()}


def after_each_trial(pod: Engine, answers: list[Json]) -> tuple[list[bool], list[bool]]:
    """Whether a new gateway takes every earlier one's answer, and whether it takes its own after each further trial."""
    with fronting([pod.api], trial_every="100ms") as gateway:
        wait_for_pod(gateway, fitness="sound")
        # A whole answer, so that the weights are compared and the engine has nothing to do.
        answers.append(own := begun(gateway, ONE_TOKEN, None))
        across, again = [goes_on(gateway, it) for it in answers[: answers.index(own)]], list[bool]()
        for _ in range(TRIALS_EACH):
            spent = gateway.metric(TRIAL_TOKENS)
            # An idle pod is not tried.
            stream(gateway.api, ONE_TOKEN)
            wait_until(lambda: gateway.metric(TRIAL_TOKENS) > spent, "a trial")  # noqa: B023
            again.append(goes_on(gateway, own) and gateway.status()["pods"][0]["fitness"] == "sound")
        return across, again


def never_told_apart(engine: str, folder: Path, gateways: int) -> Iterator[tuple[str, bool]]:
    answers = list[Json]()
    env = JITTER | {"MODEL": str(weights.write(folder, "instruct"))}
    with running(real(engine), env=env) as pod, ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(after_each_trial, [pod] * gateways, [answers] * gateways))
    for what, lists in zip(("pairs of gateways", "trials in service"), zip(*runs, strict=True), strict=True):
        results = list(chain(*lists))
        yield f"equal weights were told apart in {results.count(False)} of {len(results)} {what}", all(results)


def broken(engine: str, folder: Path) -> Iterator[tuple[str, bool]]:
    for flaw, cause in FLAWS.items():
        with Server("wrap", engine=real(engine), env={"MODEL": str(weights.write(folder, flaw))}) as pod:
            pod.process.wait(600)
            reason = pod.wait_for_log("The engine did not start")["reason"]
            yield f"{flaw} weights: {reason}", cause in reason


def gone_bad(engine: str, folder: Path) -> Iterator[tuple[str, bool]]:
    """One of two pods gets the light change in its memory, under load and with default flags."""
    if engine == "sglang":
        # It renames a model whose weights it loads again, which is then a new model and no fault.
        return
    env = JITTER | {"MODEL": str(weights.write(folder, "instruct")), "VLLM_SERVER_DEV_MODE": "1"}
    with ExitStack() as stack:
        pods = [stack.enter_context(wrapping(real(engine), env=env, no_plugin=True, **PATIENT)) for _ in range(2)]
        inner = [pod.status()["pods"][0]["url"].removeprefix("http://") for pod in pods]
        backends = {"stock": inner, "wrapped": [pod.api for pod in pods]}
        gateways = {way: stack.enter_context(fronting(apis, no_affinity=True)) for way, apis in backends.items()}
        for way, gateway in gateways.items():
            for api in backends[way]:
                wait_for_pod(gateway, api, fitness="sound")
        weights.write(folder, "changed")
        reply = calls.request(inner[0], "POST", "/collective_rpc", {"method": "reload_weights"})
        assert reply.status == 200, reply.text
        began = time.monotonic()
        while gateways:
            for way, gateway in list(gateways.items()):
                replies = [call.reply() for call in [gateway.send(CHAT, ONE_TOKEN) for _ in range(4)]]
                assert {reply.status for reply in replies} == {200}, replies
                are_out = ["Out" in healths(gateway, api) for api in backends[way]]
                if any(are_out) or time.monotonic() > began + 120:
                    del gateways[way]
                    seconds = time.monotonic() - began
                    yield f"{way}, the pod that went bad was out after {seconds:.0f} s", are_out == [True, False]


def other_kinds(engine: str) -> Iterator[tuple[str, bool]]:
    for model, flags in OTHER_KINDS[engine].items():
        with wrapping(real(engine, *flags), env={"MODEL": model}, **PATIENT) as pod:
            tokens = pod.metric(TRIAL_TOKENS)
            # The trial of its ways to continue comes after readiness.
            (engine_there,) = wait_for_trials(pod)
            is_sound = engine_there["fitness"] == "sound" and pod.metric("lastword_worker_restarts_total") == 0
            yield f"{' '.join([model, *flags])} is ready after a trial of {tokens:.0f} tokens", is_sound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=OTHER_KINDS)
    parser.add_argument("--gateways", type=int, default=46, help="46 make 1,035 pairs, and 1,012 trials in service")
    parser.add_argument("--only", choices=["apart", "equal", "broken", "gone-bad", "kinds"])
    args, passed = parser.parse_args(), True
    calls.PATIENCE = 600
    for engine in args.engines:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            runs = {"apart": told_apart(engine, folder), "equal": never_told_apart(engine, folder, args.gateways)}
            runs |= {
                "broken": broken(engine, folder),
                "gone-bad": gone_bad(engine, folder),
                "kinds": other_kinds(engine),
            }
            for finding, is_right in chain(*(run for it, run in runs.items() if args.only in (None, it))):
                print(f"| {engine} | {finding} | {'' if is_right else 'FAILED'} |", flush=True)
                passed &= is_right
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
