import http.client
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import pytest

pytest.register_assert_rewrite("support")

from support.engines import Engine, running, wrapping  # noqa: E402
from support.fakes.collector import Collector, collecting  # noqa: E402
from support.fakes.proxy import Proxy  # noqa: E402
from support.harness import BIN, Front, Serve, Server, serving  # noqa: E402

Start, Wrap = Callable[..., Engine], Callable[..., Server]


def pytest_sessionstart() -> None:
    if not (BIN / "lastword").exists():
        raise pytest.UsageError(f"there is no lastword in {BIN}: run `./dev build`, or set LASTWORD_BIN")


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
def wrap() -> Iterator[Wrap]:
    """Starts `lastword wrap`. Takes the arguments of `wrapping`."""
    with ExitStack() as stack:
        yield lambda command, **flags: stack.enter_context(wrapping(command, **flags))


@pytest.fixture
def front() -> Iterator[Front]:
    """Starts a gateway, and waits until it has found those of its pods that are running."""
    with ExitStack() as stack:

        def start(*pods: Server | Engine | Proxy | str, **flags: object) -> Server:
            backends = ", ".join(pod if isinstance(pod, str) else pod.api for pod in pods)
            gateway = stack.enter_context(Server("gateway", backends=backends, **flags))
            gateway.wait_ready()
            gateway.wait_for_metric("lastword_gateway_pods_ready", sum(not isinstance(pod, str) for pod in pods))
            return gateway

        yield start


@pytest.fixture
def vacant() -> int:
    """A port with no server yet."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def collector() -> Iterator[Collector]:
    with collecting() as collector:
        yield collector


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
