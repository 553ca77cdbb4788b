"""Each kind of ending, through each API and command, against one table: its status, log line, outcome and loss."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import pytest

from api import endings
from api.endings import GATEWAY_SERVE, GATEWAY_VLLM, SERVE, SMALL_CONTEXT, WAYS, WRAP, Heard, Seen, Way, answered, full

pytestmark = pytest.mark.busy

SIM, VLLM = (SERVE, GATEWAY_SERVE), (WRAP, GATEWAY_VLLM)
ALL, RELAYS = (*SIM, *VLLM), (GATEWAY_SERVE, *VLLM)
LOST, NO_LOSS = True, False
EARLY_200_SECONDS = 5


class Row(NamedTuple):
    ending: str
    where: tuple[str, ...]
    status: int
    code: str | None
    outcome: str
    is_lost: bool
    # The row is for these ways of asking alone, and for them it replaces those above.
    only: tuple[str, ...] = ()


CHATS = tuple(str(way) for way in WAYS if way.api.endswith("chat"))
STREAMED_RESPONSES = ("response, streamed", "stored response, streamed")
RESUMABLE = ("resumable chat, streamed", "resumable chat, whole")
# A client with the resume header goes on at another replica. A stored response whose client has its id only waits.
CAN_GO_ON = (*RESUMABLE, "stored response, streamed")

# A stream that already has its 200 keeps it, and gets the error as its last event. The log has the code that the client
# gets. A chat's client gets vLLM's error as it came, which goes by its type. The endings in `HELD` are also played on
# requests that are first held past that 200, and have the same rows then.
# fmt: off
TABLE = [
    #   Ending                     Where   Status Code                       Outcome       Loss     Only for
    Row("completed",               ALL,      200, None,                      "completed",  NO_LOSS),
    Row("the client leaves",       ALL,      499, None,                      "cancelled",  NO_LOSS),
    Row("the prompt is too long",  ALL,      400, "context_length_exceeded", "refused",    NO_LOSS),
    Row("the prompt is too long",  VLLM,     400, "BadRequestError",         "refused",    NO_LOSS, CHATS),
    # As from OpenAI, it is in `response.failed`.
    Row("the prompt is too long",  ALL,      200, "context_length_exceeded", "refused",    NO_LOSS, STREAMED_RESPONSES),
    # Responses and Messages answer until the context is full.
    Row("max_tokens is too large", ALL,      200, None,                      "completed",  NO_LOSS),
    Row("max_tokens is too large", SIM,      400, "context_length_exceeded", "refused",    NO_LOSS, CHATS),
    Row("max_tokens is too large", VLLM,     400, "BadRequestError",         "refused",    NO_LOSS, CHATS),
    Row("the engine is full",      ALL,      429, "queue_full",              "refused",    NO_LOSS),
    Row("the engine is full",      VLLM,     429, "RateLimitError",          "refused",    NO_LOSS, CHATS),
    Row("too many are held",       RELAYS,   429, "queue_full",              "refused",    NO_LOSS),
    Row("the engine answers 500",  VLLM,     500, "engine_error",            "failed",     LOST),
    Row("the engine answers 500",  VLLM,     500, "InternalServerError",     "failed",     LOST,    CHATS),
    Row("no engine comes",         RELAYS,   503, "no_pod",                  "failed",     LOST),
    Row("no engine comes",         RELAYS,   503, "no_pod",                  "failed",     NO_LOSS, RESUMABLE),
    Row("no engine comes back",    RELAYS,   503, "no_pod",                  "failed",     LOST),
    Row("no engine comes back",    RELAYS,   503, "no_pod",                  "failed",     NO_LOSS, CAN_GO_ON),
    Row("no engine comes back",    (SERVE,), 503, "no_worker",               "failed",     LOST),
    Row("no engine comes back",    (SERVE,), 503, "no_worker",               "failed",     NO_LOSS, CAN_GO_ON),
    Row("it is poison",            SIM,      500, "worker_crashed",          "failed",     LOST),
    Row("it is poison",            VLLM,     500, "too_many_moves",          "failed",     LOST),
    Row("its replay differs",      VLLM,     500, "cannot_continue",         "failed",     LOST),
    # With no shared store, a stored response ends with its process too.
    Row("the shutdown's deadline", ALL,      503, "shutdown",                "dropped",    LOST),
    Row("the shutdown's deadline", ALL,      503, "shutdown",                "handed_off", NO_LOSS, RESUMABLE),
]
# fmt: on

TOO_LONG = "word " * SMALL_CONTEXT
# The slowest come first.
PLAYS = {
    "it is poison": endings.poison,
    "no engine comes back": endings.no_engine_comes_back,
    "its replay differs": endings.replay_differs,
    "completed": answered(),
    "the client leaves": endings.client_leaves,
    "the prompt is too long": answered(TOO_LONG),
    "max_tokens is too large": answered(tokens=2 * SMALL_CONTEXT),
    "the engine is full": full(),
    "too many are held": endings.too_many_held,
    "the engine answers 500": answered("!error!"),
    "no engine comes": endings.no_engine_comes,
    "the shutdown's deadline": endings.deadline,
}
# `serve` holds nothing: it accepts or refuses a request at once.
HELD = {
    "completed": answered(is_held=True),
    "the prompt is too long": answered(TOO_LONG, is_held=True),
    "max_tokens is too large": answered(tokens=2 * SMALL_CONTEXT, is_held=True),
    "the engine is full": full(is_held=True),
}
# Anthropic's errors have a type, and no code.
MESSAGE_ERRORS = {400: "invalid_request_error", 429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}


class Case(NamedTuple):
    ending: str
    command: str
    is_held: bool = False
    ways: tuple[Way, ...] = WAYS

    def __str__(self) -> str:
        alone = f" ({self.ways[0]})" if len(self.ways) == 1 else ""
        return f"{self.command}: {'held, then ' if self.is_held else ''}{self.ending}{alone}"

    def rows(self) -> list[Row]:
        return [row for row in TABLE if row.ending == self.ending and self.command in row.where]

    def row(self, way: Way) -> Row:
        return [row for row in self.rows() if not row.only or str(way) in row.only][-1]

    def is_admitted(self, way: Way) -> bool:
        """Only then is it counted. `serve` checks a request and its own queue first."""
        return self.command != SERVE or self.row(way).outcome != "refused"


def cases_of(ending: str) -> list[Case]:
    if ending == "it is poison":
        # Restarts back off, so one server would take minutes over ten. The relays share one rule, and take turns.
        pairs = [*zip(cycle(RELAYS), WAYS), *product([SERVE], WAYS)]
        return [Case(ending, command, ways=(way,)) for command, way in pairs]
    # An answer of which the client has nothing needs no replay: it is made anew.
    ways = tuple(way for way in WAYS if way.is_streamed or ending != "its replay differs")
    return [case for command in ALL if (case := Case(ending, command, ways=ways)).rows()]


CASES = [case for ending in PLAYS for case in cases_of(ending)]
CASES += [Case(ending, command, is_held=True) for ending in HELD for command in RELAYS]


@pytest.fixture(scope="module")
def scenes(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[dict[Case, Future[Seen]]]:
    """The chosen cases mostly wait, so they are played side by side."""
    items = [item for item in request.session.items if isinstance(item, pytest.Function)]
    chosen: list[Case] = [item.callspec.params["case"] for item in items if "scenes" in item.fixturenames]
    endings.prepare_programs(programs := tmp_path_factory.mktemp("programs"))
    with ThreadPoolExecutor(10) as pool:

        def play(case: Case) -> Future[Seen]:
            how = (HELD if case.is_held else PLAYS)[case.ending]
            return pool.submit(endings.watch, how, case.command, case.ways, programs, tmp_path_factory.mktemp("scene"))

        yield {case: play(case) for case in chosen}
        pool.shutdown(cancel_futures=True)


def differences(case: Case, seen: Seen) -> Iterator[str]:
    counts = Counter[str]()
    for way, (line, *more) in seen.lines.items():
        row = case.row(way)
        # A stream may fail after its 200, but it is refused after one only if it was held.
        may_have_200 = way.is_streamed and (row.outcome != "refused" or line["seconds"] >= EARLY_200_SECONDS)
        status = 200 if may_have_200 and line["status"] == 200 else row.status
        wanted = Heard(status, row.code and (MESSAGE_ERRORS[row.status] if way.api == "message" else row.code))
        if row.outcome != "cancelled" and seen.heard[way] != wanted:
            yield f"{way}: the client got {seen.heard[way]}, not {wanted}"
        logged = (line["status"], line.get("error"), line["outcome"], line.get("lost", False))
        if logged != (expected := (status, row.code, row.outcome, row.is_lost)):
            yield f"{way}: the log has {logged}, not {expected}"
        if more:
            yield f"{way}: it has further lines, {more}"
        counts.update({row.outcome: int(case.is_admitted(way)), "lost": int(row.is_lost)})
    if seen.metrics != counts:
        yield f"the metrics have {dict(+seen.metrics)}, not {dict(+counts)}"
    del counts["lost"]
    if seen.status != counts:
        yield f"the status has {dict(+seen.status)}, not {dict(+counts)}"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_ending_is_told_logged_and_counted_as_the_table_says(case: Case, scenes: dict[Case, Future[Seen]]) -> None:
    seen = scenes[case].result()
    assert tuple(seen.lines) == case.ways
    found = list(differences(case, seen))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_held_message_gets_its_second_try_during_a_shutdown(is_streamed: bool, tmp_path: Path) -> None:
    way = Way("message", is_streamed=is_streamed)
    with endings.Scene(endings.GATEWAY_VLLM, [way], tmp_path, tmp_path) as scene:
        scene.start(context=SMALL_CONTEXT, vllm=("--plugin=on", "--step=0.001"), grace_period="120s")
        scene.go_without_engine()
        scene.send(tokens=2 * SMALL_CONTEXT)
        scene.front.wait_for_status(held=1)
        scene.front.process.terminate()
        scene.front.wait_for_status(phase="finish")
        scene.bring_engine_back()
        scene.hear_all()
        scene.read_log()
    assert scene.seen.heard[way] == Heard(200, None)
    (line,) = scene.seen.lines[way]
    assert (line["outcome"], line.get("lost"), line.get("error")) == ("completed", None, None)
