"""What the tests of gRPC and of WebSockets share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from support import ROOT, Server, wait_until

FAKE_DUPLEX = [sys.executable, str(ROOT / "tests/support/fakes/fake_duplex.py"), "{port}"]
OUTCOMES = ["completed", "cancelled", "dropped", "handed_off", "failed", "refused"]


def open_channel(server: Server, trusted: Path | None = None) -> grpc.Channel:
    address = server.wait_for_log("Listening for gRPC")["address"]
    # By default, channels to one address share a connection.
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    options.append(("grpc.enable_http_proxy", 0))
    if trusted:
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(trusted.read_bytes()), options)
    return grpc.insecure_channel(address, options)


@contextmanager
def counted(server: Server, **expected: int) -> Iterator[None]:
    """The requests of the block end with these outcomes and no others. `lost` is the number of losses."""

    def counts() -> dict[str, float]:
        outcomes = {it: server.metric("lastword_requests_total", outcome=it) for it in OUTCOMES}
        return outcomes | {"lost": server.metric("lastword_requests_lost_total")}

    def added() -> dict[str, float]:
        return {name: count - before[name] for name, count in counts().items() if count != before[name]}

    before, total = counts(), sum(expected.get(it, 0) for it in OUTCOMES)
    yield
    wait_until(lambda: sum(added().get(it, 0) for it in OUTCOMES) >= total, f"{total} requests to end")
    server.wait_for_status(in_flight=0)
    assert added() == expected
