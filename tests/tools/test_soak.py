"""A short run of each soak that `./dev soak` has."""

import asyncio

import pytest

from soak.completions import soak
from soak.fleets import FLEETS
from soak.responses import soak_responses
from soak.responses_check import Corrupt, Repeated, check, essence
from soak.responses_client import Client, Lost
from soak.responses_load import WAYS
from support import BIN, Json, Server

pytestmark = pytest.mark.busy


def test_no_answer_is_lost_cut_or_corrupt_under_a_fault_every_half_second() -> None:
    report = soak(BIN, "sim", requests=20_000, fault_every=0.5, seed=1)
    assert (report["whole"], report["lost"], report["cut"], report["corrupt"]) == (20_000, 0, 0, 0)
    # A run that disturbed nothing would pass too.
    assert report["moves"]["pod_lost"] > 0
    assert report["moves"]["pod_draining"] > 0


@pytest.mark.parametrize("fleet", FLEETS)
def test_nor_on_fake_engines_that_never_repeat_themselves(fleet: str) -> None:
    report = soak(BIN, fleet, requests=4000, fault_every=0.5, seed=1)
    assert (report["whole"], report["lost"], report["cut"], report["corrupt"]) == (4000, 0, 0, 0)
    assert report["moves"]["pod_lost"] + report["moves"]["pod_aborted"] > 0


@pytest.mark.routers
@pytest.mark.parametrize(("router", "wraps"), [("smg", True), ("vllm-router", False), ("envoy", False)])
def test_nor_through_a_router(router: str, wraps: bool) -> None:
    report = soak(BIN, "fake-vllm", requests=3000, fault_every=1, seed=1, router=router, wraps=wraps)
    assert (report["whole"], report["lost"], report["cut"], report["corrupt"]) == (3000, 0, 0, 0)
    assert sum(report["moves"].values()) > 0


@pytest.mark.redis
def test_no_stored_response_is_lost_repeated_or_corrupt_when_gateways_and_connections_fail_too() -> None:
    # With this seed, the first four faults kill, terminate and freeze gateways, and strike a pod.
    report = soak_responses(BIN, responses=1000, fault_every=1, seed=10)
    assert report["failures"] == []
    assert (report["whole"], report["lost"], report["repeated"], report["corrupt"]) == (1000, 0, 0, 0)
    assert report["ways"].keys() == WAYS.keys()
    assert report["with"].keys() == {"tools", "text", "previous_response_id"}
    assert report["reconnects"].keys() >= {"hung up", "broken"}
    assert report["takeovers"] > 0


def test_the_check_of_a_response_tells_each_kind_of_damage(sim: Server) -> None:
    client = Client(lambda: sim.api, "key")
    body = {"input": "the last word", "max_output_tokens": 20}
    events, other = (asyncio.run(client.stream(body | {"seed": seed})) for seed in (1, 2))
    at = next(at for at, event in enumerate(events) if "delta" in event)

    def judge(seen: list[Json], undisturbed: list[Json] = events) -> None:
        asyncio.run(check(client, seen[-1]["response"], seen, essence(undisturbed[-1]["response"])))

    def changed(at: int, **fields: object) -> list[Json]:
        return [*events[:at], events[at] | fields, *events[at + 1 :]]

    judge(events)
    with pytest.raises(Lost, match="its events are"):
        judge(events[:at] + events[at + 1 :])
    with pytest.raises(Repeated):
        judge(events[: at + 1] + events[at:])
    with pytest.raises(Corrupt, match="its deltas make"):
        judge(changed(at, delta=" wrong"))
    with pytest.raises(Corrupt, match="undisturbed"):
        judge(events, undisturbed=other)
    with pytest.raises(Corrupt, match="the store has"):
        judge(changed(at, content_index=7))
    with pytest.raises(Lost, match="in_progress"):
        judge(changed(len(events) - 1, response=events[-1]["response"] | {"status": "in_progress"}))
