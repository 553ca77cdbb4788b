"""The scenarios that `test_connections.py` runs in a network namespace of their own, with 400 local ports."""

import errno
import fcntl
import http.client
import json
import signal
import socket
import struct
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

from lastword_check import chat
from support import PATIENCE, Engine, Server, fronting, running
from support.engines import CHAT, assert_reply_follows
from support.steering import healths, runs, steer, steered

PORTS = range(40_000, 40_400)
SHORT, LASTING = chat("Hi", max_tokens=1), chat("Hi", max_tokens=600)
SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1
SKIPPED = 77


def more_requests_than_ports(gateway: Server, engine: Engine) -> None:
    steer(engine, step=0)
    with closing(http.client.HTTPConnection(gateway.api, timeout=PATIENCE)) as client:
        for at in range(2 * len(PORTS)):
            client.request("POST", CHAT, json.dumps(SHORT | {"stream": at % 2 == 0}).encode())
            response = client.getresponse()
            assert (response.status, b'"length"' in response.read()) == (200, True)
    assert gateway.metric("lastword_moves_total") == 0


def no_port_left(gateway: Server, engine: Engine) -> None:
    # No byte of it comes before its end, so nothing shows that the pod is alive.
    calls = [gateway.send(CHAT, LASTING)]
    engine.wait_for(lambda: runs(engine), "the first request")
    with ExitStack() as taken:
        take_every_port(taken, engine)
        # More than there can be idle connections for.
        calls += [gateway.send(CHAT, LASTING) for _ in range(4)]
        # Longer than a probe's interval and the silence timeout.
        time.sleep(2)
    steer(engine, step=0)
    for call in calls:
        assert_reply_follows(call.reply(), LASTING)
    assert len(runs(engine)) == len(calls)
    assert gateway.metric("lastword_moves_total") == gateway.metric("lastword_moves_total", cause="gateway_sockets") > 0


def take_every_port(taken: ExitStack, engine: Engine) -> None:
    """Only of those that lead to this engine, since a local port is taken for one destination."""
    for _ in range(len(PORTS) + 1):
        link = taken.enter_context(socket.socket())
        # A reset leaves no TIME_WAIT, so the port is free again at once.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if link.connect_ex(("127.0.0.1", engine.port)) == errno.EADDRNOTAVAIL:
            return
    raise AssertionError("the ports did not run out")


def set_up_network() -> None:
    with socket.socket() as control:
        (flags,) = struct.unpack("16xH22x", fcntl.ioctl(control, SIOCGIFFLAGS, struct.pack("40s", b"lo")))
        assert not flags & IFF_UP, "this is not a new namespace, and its settings are not ours to change"
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{PORTS[0]} {PORTS[-1]}")
    # By default loopback reuses a port in TIME_WAIT, and the way to a real pod does not.
    Path("/proc/sys/net/ipv4/tcp_tw_reuse").write_text("0")


if __name__ == "__main__":
    try:
        set_up_network()
    except OSError:
        sys.exit(SKIPPED)
    # This must fail before the test gives up on it, or nobody would end its servers.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(int(PATIENCE / 2))
    with running(steered("--dialect=other", step=0.05)) as pod, fronting([pod.api], silence_timeout="500ms") as front:
        {it.__name__: it for it in (more_requests_than_ports, no_port_left)}[sys.argv[1]](front, pod)
        assert set(healths(front)) == {"Ready"}
