# ruff: noqa: E402
import http.client
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from types import ModuleType

import pytest
from playwright.sync_api import Page, sync_playwright

pytest.register_assert_rewrite("support")

from support import BIN, Engine, Front, Process, Serve, Server, free_port, fronting, running, serving, wrapping
from support.fakes.collector import Collector, collecting
from support.fakes.proxy import Proxy
from support.fakes.scripted_server import Scripted, scripting
from support.needs import FIXTURES, FOLDERS, NEEDS, PROGRAMS, tool

Start, Wrap = Callable[..., Engine], Callable[..., Server]


def pytest_sessionstart() -> None:
    if not (BIN / "lastword").exists():
        raise pytest.UsageError(f"there is no lastword in {BIN}: run `./dev build`, or set LASTWORD_BIN")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Adds the marks that follow from a test's folder and fixtures, before `-m` reads them."""
    for item in items:
        for mark in {FOLDERS.get(item.path.parent.name), *map(FIXTURES.get, item.fixturenames)} - {None}:
            item.add_marker(mark)
        if NEEDS.isdisjoint(mark.name for mark in item.iter_markers()):
            item.add_marker("quick")


def pytest_runtest_setup(item: pytest.Item) -> None:
    for mark in item.iter_markers():
        for program in PROGRAMS.get(mark.name, []):
            tool(program)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A failure shows the log of each process that ran at the time."""
    report = yield
    if report.failed:
        for it in [it for it in list(Process.known) if it.closed_at >= call.start]:
            report.sections.append((f"Log of {it.process.pid}", f"{' '.join(it.line)}\n{it.log.tail(30_000)}"))
    return report


@pytest.fixture
def serve() -> Iterator[Serve]:
    """Starts ready servers that last until the test ends. Takes the arguments of `serving`."""
    with ExitStack() as stack:
        yield lambda **flags: stack.enter_context(serving(**flags))


@pytest.fixture
def start() -> Iterator[Start]:
    """Starts other engines. Takes the arguments of `running`."""
    with ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(running(*given, **named))


@pytest.fixture
def scripted() -> Iterator[Callable[..., Scripted]]:
    """Starts servers that answer as a test's function says. Takes the arguments of `Scripted`."""
    with ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(scripting(*given, **named))


@pytest.fixture
def wrap() -> Iterator[Wrap]:
    """Starts `lastword wrap`. Takes the arguments of `wrapping`."""
    with ExitStack() as stack:
        yield lambda command, **flags: stack.enter_context(wrapping(command, **flags))


@pytest.fixture
def front() -> Iterator[Front]:
    """Starts a gateway, and waits until it has found those of its pods that are running."""
    with ExitStack() as stack:

        def start(*pods: Server | Engine | Proxy | Scripted | str, **flags: object) -> Server:
            backends = [pod if isinstance(pod, str) else pod.api for pod in pods]
            return stack.enter_context(fronting(backends, ready=sum(not isinstance(it, str) for it in pods), **flags))

        yield start


@pytest.fixture
def vacant() -> int:
    """A port with no server yet."""
    return free_port()


@pytest.fixture
def collector() -> Iterator[Collector]:
    with collecting() as collector:
        yield collector


@pytest.fixture
def page() -> Iterator[Page]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium")).new_page()


@pytest.fixture(scope="session")
def checkpoints() -> ModuleType:
    """`support.fakes.checkpoints`, for a file whose other tests must run with no torch installed."""
    from support.fakes import checkpoints

    return checkpoints


@pytest.fixture(scope="module")
def sim() -> Iterator[Server]:
    """A quick stand-in server, shared by tests that leave it as they found it."""
    with serving() as server:
        yield server


@pytest.fixture(scope="session")
def idle_connection() -> Iterator[tuple[http.client.HTTPConnection, float]]:
    """A kept-alive connection, and when it was last used."""
    with serving() as server, closing(http.client.HTTPConnection(server.api)) as connection:
        connection.request("GET", "/v1/models")
        connection.getresponse().read()
        yield connection, time.monotonic()


@pytest.fixture(scope="session", autouse=True)
def _idle_while_other_tests_run(request: pytest.FixtureRequest) -> None:
    if any("idle_connection" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("idle_connection")
