"""The ways in which a real vLLM was seen to end, each on a signal of its own."""

import asyncio
import signal

from support.fakes.fake_vllm.engine import Engine
from support.fakes.fake_vllm.shapes import DRAINING, SERVER_ERROR, Refusal
from support.fakes.fake_vllm.wire import Listener

# How long the API server outlives its core.
LINGER = 0.5


class Faults:
    def __init__(self, engine: Engine, listener: Listener, shutdown_timeout: float, serves_in_drain: bool) -> None:
        self.engine, self.listener, self.shutdown_timeout = engine, listener, shutdown_timeout
        self.loop = asyncio.get_running_loop()
        self.exit_code: asyncio.Future[int] = self.loop.create_future()
        self.health, self.is_draining, self.serves_in_drain = 200, False, serves_in_drain
        self.refusal: Refusal | None = None
        """What a new POST gets."""
        for number, handler in [
            (signal.SIGTERM, self.shut_down),
            (signal.SIGINT, self.shut_down),
            (signal.SIGUSR1, self.kill_core),
            (signal.SIGUSR2, self.terminate_core),
            (signal.SIGHUP, engine.freeze),
            (signal.SIGQUIT, self.go_silent),
        ]:
            self.loop.add_signal_handler(number, handler)

    def shut_down(self) -> None:
        """Requests are cut, at once or after `--shutdown-timeout`. Health does not show the drain."""
        if self.refusal or self.is_draining:
            return
        self.is_draining = True
        # SGLang drains with no deadline, and still takes requests.
        if not self.serves_in_drain:
            self.refusal = DRAINING
            self.loop.call_later(self.shutdown_timeout, self.cut)
        self.exit_when_idle()

    def kill_core(self) -> None:
        self.health, self.refusal, self.engine.on_idle = 503, SERVER_ERROR, None
        self.cut()
        self.loop.call_later(LINGER, self.exit, 1)

    def terminate_core(self) -> None:
        """Cut answers look successful, but for their finish reason."""
        self.refusal, self.engine.on_idle = SERVER_ERROR, None
        self.engine.end_all(lambda job: job.abort())
        self.loop.call_later(LINGER, self.exit, 0)

    def go_silent(self) -> None:
        """The core is gone, and the server waits for clients that it has told nothing."""
        self.refusal = SERVER_ERROR
        self.engine.freeze()
        self.listener.stop_accepting()
        self.exit_when_idle()

    def cut(self) -> None:
        self.engine.end_all(lambda job: job.fail(SERVER_ERROR))

    def exit_when_idle(self) -> None:
        self.engine.on_idle = lambda: self.exit(0)
        if not self.engine.jobs:
            self.exit(0)

    def exit(self, code: int) -> None:
        if not self.exit_code.done():
            self.exit_code.set_result(code)
