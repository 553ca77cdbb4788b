"""A short run of `./dev soak-differential`, and the proof that its judge can fail."""

import asyncio
from collections import Counter
from contextlib import closing

import pytest

from soak.differential import PATHS, Report, Tally, describe, failures, soak, total
from soak.differential_check import fault_of
from soak.differential_load import Connection
from soak.differential_traffic import CHAT, FLEETS, tool, user, with_usage
from support import BIN, Json, running
from support.fakes import odd_streams
from support.fakes.awkward_vllm import awkward_vllm


@pytest.mark.busy
def test_awkward_engines_serve_through_a_gateway_and_wrap_all_that_they_serve_directly_with_little_more_work() -> None:
    # The pause outlasts a gateway's default --token-timeout. Its races and the pods' trials cost some 12,000 tokens
    # however long the run is, so a much shorter one would spend all of the 1% on them.
    report = soak(BIN, requests=25_000, seed=1, longest_pause=17, fleets=list(FLEETS))
    print(describe(report))
    assert failures(report) == []
    # A run in which nothing was awkward would pass too.
    for path in ("gateway", "wrap"):
        counts = total(report[path]).counts
        assert counts["right"] > 24_500
        assert min(counts["late_probes"], counts["long_prompts"], counts["refused_seeds"]) >= 3


def test_the_judge_tells_each_kind_of_damage_to_an_answer() -> None:
    async def reply_to(body: Json) -> bytes:
        with closing(Connection(engine.api)) as connection:
            return (await connection.post(CHAT, body))[1]

    prose = with_usage({"messages": user(odd_streams.CHOICES_IN_TURN), "n": 2, "max_tokens": 20, "stream": True})
    tools = [*map(tool, odd_streams.TOOL_NAMES)]
    calls = with_usage({"messages": user(odd_streams.NO_IDS), "tools": tools, "stream": True})
    with running(awkward_vllm("--dialect=other", "--odd-streams", "--step=0")) as engine:
        of_prose, of_calls = asyncio.run(reply_to(prose)), asyncio.run(reply_to(calls))

    def without(part: bytes, reply: bytes) -> bytes:
        return b"\n".join(line for line in reply.split(b"\n") if part not in line)

    assert fault_of(prose, CHAT, 200, of_prose) is None
    assert fault_of(calls, CHAT, 200, of_calls) is None
    for body, reply, fault in [
        (prose, without(b"[DONE]", of_prose), "unfinished"),
        (prose, without(b'"index":1', of_prose), "wrong choices"),
        (prose, without(b'"length"', of_prose), "ends with None"),
        (prose, of_prose.replace(b'"content":" ', b'"content":" wrong '), "does not follow"),
        (calls, without(b'"name":"list"', of_calls), "calls are wrong"),
    ]:
        assert fault in (fault_of(body, CHAT, 200, reply) or "")


def test_one_lost_request_or_more_than_a_hundredth_more_work_fails_the_run() -> None:
    def report(faults: list[str], **counts: int) -> Report:
        same: Report = {path: {"fleet": Tally(Counter(prompt_tokens=1000))} for path in PATHS}
        return same | {"wrap": {"fleet": Tally(Counter(prompt_tokens=1000, **counts), faults)}}

    assert failures(report([], generated_tokens=10)) == []
    assert failures(report([], generated_tokens=11)) == ["wrap: the engines did 1.10% more work"]
    assert failures(report(["status 503"])) == ["wrap: 1 requests that succeed directly failed"]
    assert failures(report([], restarts=1)) == ["wrap: a healthy engine was ended"]
