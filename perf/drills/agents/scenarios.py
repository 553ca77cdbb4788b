"""What each client must live through. A scenario raises an exception if it does not."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from drills.agents.clients import CLIENTS, PROJECT, ClaudeCode, Client, Codex, Opencode
from drills.agents.fleet import Fleet, following
from drills.agents.script import AT_A_RESULT, STOPPING, WORDS, Turn
from drills.agents.tap import Exchange
from support import Json, Process, require, wait_until

TASK = "Write two lines in the log."
# Both lie between the 10 s from one keep-alive event to the next, and the time for which the gateway holds a request.
IDLE_SECONDS, HOLD_SECONDS = 13, 25


class Run(ExitStack):
    """One client on one task, with a fleet of its own."""

    fleet: Fleet
    client: Client
    process: Process

    def __init__(self, kind: type[Client], cache: Path, programs: Path, folder: Path) -> None:
        super().__init__()
        self.kind, self._cache, self._programs, self._folder = kind, cache, programs, folder

    def set_up(self, *script: Turn) -> None:
        self.fleet = self.enter_context(following(list(script), self._folder, programs=self._programs))
        self.client = self.kind(self._cache, self._folder / "home", self.fleet.tap.api)

    def start(self, *words: str, **variables: str) -> None:
        self.process = self.enter_context(self.client.start(TASK, *words, **variables))

    def finish(self, status: int = 0) -> None:
        """Kills each engine that stops, and requires that the client shows the last answer."""
        self.fleet.kill_at_each_stop(lambda: self.process.process.poll() is not None)
        require(self.process.wait_exit() == status, "the client failed")
        text = [it["content"] for it in self.fleet.answers("completed") if it["content"].startswith("Done")]
        require(len(text) == 1 and text[0] in "".join(self.process.lines), f"the client did not show {text}")

    @property
    def turns(self) -> list[Exchange]:
        """Without the requests for a title."""
        posts = (it for it in self.fleet.tap.exchanges if it.request.method == "POST")
        return [it for it in posts if it.request.path.startswith(self.kind.path) and it.body.get("tools")]

    def show_exchanges(self) -> None:
        for it in self.fleet.tap.exchanges[:10]:
            conversation = json.dumps(it.body.get("messages", it.body.get("input")))
            print(f"{it.request.method} {it.request.path} got {it.status} for ...{conversation[-500:]}", flush=True)

    def require_turns(self, *statuses: int) -> None:
        got = [it.status for it in self.turns]
        require(got == list(statuses), f"the client's requests got {got}")

    def logging(self, number: int, words: str = WORDS) -> Json:
        """A call that adds a line to the log. Only its result has `after(number)` in it."""
        return self.kind.shell(f"echo line{words} >> log; echo result$((1000 + {number}))")


def after(number: int) -> str:
    return f"result{1000 + number}{AT_A_RESULT}"


def three_kills(run: Run) -> None:
    """In reasoning, in a call and in the final text."""
    run.set_up(
        Turn(TASK, reasoning=STOPPING, **run.logging(1)),
        Turn(after(1), **run.logging(2, STOPPING)),
        Turn(after(2), text=f"Done{STOPPING}"),
    )
    run.start()
    run.finish()
    require(run.fleet.kills == 3, f"there were {run.fleet.kills} kills")
    run.fleet.require_continued()
    run.require_turns(200, 200, 200)
    answers = [it for it in run.fleet.answers("completed") if it["arguments"]]
    commands = [next(iter(json.loads(it["arguments"]).values())) for it in answers]
    lines = (run.client.project / "log").read_text().splitlines()
    require(lines == [it.removeprefix("echo ").partition(" >>")[0] for it in commands], f"the log has {lines}")
    history = run.turns[-1].request.body.decode()
    require(all(it["reasoning"].strip() in history for it in answers), "the client did not send its reasoning back")
    names = {it.request.headers.get(run.kind.conversation_header) for it in run.turns}
    require(len(names) == 1 and None not in names, f"the client named its conversation {names}")


def held_past_the_idle_timer(run: Run) -> None:
    """No engine runs for longer than Codex waits for an event."""
    run.set_up(Turn(TASK, text=f"Done{WORDS}"))
    run.fleet.stop_all()
    run.start(*([f"-cmodel_providers.lastword.stream_idle_timeout_ms={IDLE_SECONDS * 1000}"] * (run.kind is Codex)))
    wait_until(lambda: run.turns, "the client's first request")
    time.sleep(HOLD_SECONDS)
    run.fleet.restart()
    run.finish()
    run.require_turns(200)


def full_context(run: Run) -> None:
    """The client asks for a summary, and goes on from that."""
    run.set_up(
        Turn(TASK, **run.logging(1)),
        Turn(after(1), **run.logging(2)),
        Turn(after(2), is_too_long=True),
        Turn(
            f"result1001.*summar{AT_A_RESULT}", text="<summary>The log has its two lines.</summary>", needs_tools=False
        ),
        Turn("The log has its two lines", text=f"Done{WORDS}"),
    )
    run.start()
    if run.kind is Codex:
        # It ends its turn there. It compacts at the start of the next only if it knows how small the context is.
        run.process.wait_exit()
        run.require_turns(200, 200, 200)
        require("ran out of room" in "".join(run.process.lines), "the client did not know the error")
        run.start("-cmodel_context_window=20000", "resume", "--last")
    # opencode goes on by itself, but exits with 1 after any error.
    run.finish(status=int(run.kind is Opencode))


def pdf_and_image_in_results(run: Run) -> None:
    """The model takes neither."""
    run.set_up(
        Turn(TASK, tool="Read", arguments={"file_path": f"{PROJECT}/a.pdf"}),
        Turn(f"application/pdf{AT_A_RESULT}", tool="Read", arguments={"file_path": f"{PROJECT}/a.gif"}),
        Turn(f"of type image{AT_A_RESULT}", text=f"Done{WORDS}"),
    )
    (run.client.project / "a.pdf").write_text(
        "%PDF-1.0\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
    )
    (run.client.project / "a.gif").write_bytes(b"GIF89a\1\0\1\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;")
    run.start()
    run.finish()
    run.require_turns(200, 200, 200)


def websocket_refused(run: Run) -> None:
    run.set_up(Turn(TASK, text=f"Done{WORDS}"))
    run.start("-cmodel_providers.lastword.supports_websockets=true")
    run.finish()
    upgrades = [it.status for it in run.fleet.tap.exchanges if "upgrade" in it.request.headers]
    require(upgrades == [426], f"the client's upgrades got {upgrades}")
    run.require_turns(200)


# Each with the clients that it is for.
SCENARIOS: dict[Callable[[Run], None], tuple[type[Client], ...]] = {
    three_kills: CLIENTS,
    held_past_the_idle_timer: CLIENTS,
    full_context: CLIENTS,
    pdf_and_image_in_results: (ClaudeCode,),
    websocket_refused: (Codex,),
}
