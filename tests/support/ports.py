"""Addresses that no other test takes, though several run at once."""

import errno
import random
import socket
from collections import deque

# Below those that `wrap` and the kernel give out. They are apart because Triton takes the next two as well.
_PORTS = range(12_000, 24_000, 4)
# A port stays reserved for longer than any test lasts, so that a gateway finds no stranger where its pod was.
_KEPT = 128
_reservations: deque[socket.socket] = deque()
_random = random.SystemRandom()


def free_port() -> int:
    """A port with no server, which no other caller in any process gets."""
    while True:
        port, reservation = _random.choice(_PORTS), socket.socket(socket.AF_UNIX)
        try:
            # A name in the abstract namespace is a lock that ends with its process.
            reservation.bind(f"\0lastword-tests-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            reservation.close()
            if error.errno != errno.EADDRINUSE:
                raise
            continue
        _reservations.append(reservation)
        if len(_reservations) > _KEPT:
            _reservations.popleft().close()
        return port


def spare_host() -> str:
    """An address of loopback that is not 127.0.0.1, as each pod has its own."""
    return "127." + ".".join(str(_random.randint(1, 254)) for _ in range(3))


def address(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
