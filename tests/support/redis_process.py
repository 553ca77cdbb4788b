"""A real Redis for a soak or a drill. It has a password, and writes nothing to disk."""

import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from support.server import ENVIRONMENT, address, require, wait_until


@dataclass(frozen=True)
class Redis:
    host: str
    port: int
    password: str

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@{address(self.host, self.port)}"

    def command(self, *words: str) -> str:
        line = ["redis-cli", "-h", self.host, "-p", str(self.port), *words]
        env = ENVIRONMENT | {"REDISCLI_AUTH": self.password}
        return subprocess.run(line, env=env, capture_output=True, text=True).stdout

    def peak_memory(self) -> float:
        """In MiB."""
        return int(self.command("info", "memory").split("used_memory_peak:")[1].split()[0]) / 2**20


@contextmanager
def redis(host: str, port: int) -> Iterator[Redis]:
    store = Redis(host, port, secrets.token_hex())
    with subprocess.Popen(["redis-server", "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:

        def is_up() -> bool:
            require(process.poll() is None, f"Redis could not listen on {host}:{port}")
            return store.command("ping").startswith("PONG")

        try:
            assert process.stdin is not None
            with process.stdin as config:
                config.write(f'bind {host}\nport {port}\nrequirepass {store.password}\nsave ""\n'.encode())
            wait_until(is_up, "Redis to listen")
            yield store
        finally:
            process.kill()
