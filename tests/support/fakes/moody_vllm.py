"""The fake vLLM, which answers 429 to a prompt with `!full!`, and does not start while the file `$OUTAGE` exists."""

import asyncio
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support.fakes.fake_vllm import __main__ as fake
from support.fakes.fake_vllm import faults, routes, shapes
from support.fakes.fake_vllm.wire import Connection, Request


class Routes(routes.Routes):
    def post(self, request: Request, connection: Connection) -> None:
        if b"!full!" in request.body and request.path.endswith("completions"):
            routes.refuse(connection, shapes.Refusal(429, "The queue is full."), stream=False)
        else:
            super().post(request, connection)


if __name__ == "__main__":
    while "OUTAGE" in os.environ and Path(os.environ["OUTAGE"]).exists():
        time.sleep(0.02)
    shapes.ERROR_TYPES[429] = "RateLimitError"
    # Giving up a request takes several crashes, and nobody asks a crashed engine for more than its health.
    faults.LINGER = 0.05
    vars(fake)["Routes"] = Routes
    sys.exit(asyncio.run(fake.serve(fake.parse_flags())))
