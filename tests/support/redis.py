"""A real Redis on a port of its own, which a test can stop, freeze and start again."""

import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from support.harness import PATIENCE, tool, wait_until


class Redis:
    def __init__(self, folder: str, options: tuple[str, ...]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port: int = listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._options = ("--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder, "--save", "", *options)
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen([tool("redis-server"), *self._options], stdout=subprocess.DEVNULL)
        wait_until(lambda: self.command("ping").startswith(("PONG", "NOAUTH")), "Redis to listen")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def command(self, *words: object) -> str:
        line = [tool("redis-cli"), "-p", str(self.port), *map(str, words)]
        return subprocess.run(line, capture_output=True, errors="replace", timeout=PATIENCE).stdout.strip()


@contextmanager
def running_redis(*options: str) -> Iterator[Redis]:
    with tempfile.TemporaryDirectory() as folder:
        redis = Redis(folder, options)
        try:
            yield redis
        finally:
            redis.kill()
