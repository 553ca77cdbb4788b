"""A real Redis that can be killed, frozen and started again. It writes nothing to disk unless its options say so."""

import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.checks import PATIENCE
from support.ports import address, free_port
from support.processes import Process
from support.programs import clean_environment


class Redis:
    def __init__(self, folder: Path, options: tuple[str, ...], host: str, port: int, password: str) -> None:
        self.host, self.port, self._password = host, port or free_port(), password
        self.url = f"redis://{f':{password}@' if password else ''}{address(host, self.port)}"
        # Other users can read a command line, so the password is in a file.
        config = folder / "redis.conf"
        config.write_text(f'bind {host}\nport {self.port}\ndir "{folder}"\nsave ""\nrequirepass "{password}"\n')
        self._server = Process(["redis-server", config, *options])

    @property
    def process(self) -> subprocess.Popen[bytes]:
        return self._server.process

    def wait_ready(self) -> None:
        self._server.wait_for(lambda: self.command("ping").startswith(("PONG", "NOAUTH")), "Redis to listen")

    def kill(self) -> None:
        self._server.close()

    def start(self) -> None:
        """After a `kill`."""
        self._server = Process(self._server.line)
        self.wait_ready()

    def command(self, *words: object) -> str:
        line = ["redis-cli", "-h", self.host, "-p", str(self.port), *map(str, words)]
        env = clean_environment() | ({"REDISCLI_AUTH": self._password} if self._password else {})
        return subprocess.run(line, env=env, capture_output=True, errors="replace", timeout=PATIENCE).stdout.strip()

    def peak_memory(self) -> float:
        """In MiB."""
        return int(self.command("info", "memory").split("used_memory_peak:")[1].split()[0]) / 2**20


@contextmanager
def running_redis(
    *options: str, host: str = "127.0.0.1", locked: bool = False, port: int = 0, password: str = ""
) -> Iterator[Redis]:
    """One that is `locked` has a random password, which is in its URL."""
    with tempfile.TemporaryDirectory() as folder:
        redis = Redis(Path(folder), options, host, port, secrets.token_hex() if locked else password)
        try:
            redis.wait_ready()
            yield redis
        finally:
            redis.kill()
