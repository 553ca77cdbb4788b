"""Has the real Codex, Claude Code and opencode do tasks through the gateway, while the engines behind it fail.

It fetches the clients with npm, and then goes on in a network namespace that has only loopback, since they call their
makers' servers. It needs npm, bubblewrap and `ip`, and exits with 1 if a scenario fails.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from drills.agents.clients import CLIENTS
from drills.agents.scenarios import SCENARIOS, Run


def is_cut_off() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--cache", type=Path, required=True, help="the folder in which the clients are kept")
    parser.add_argument("--clients", nargs="+", choices=[it.name for it in CLIENTS])
    parser.add_argument("--scenarios", nargs="+", choices=[it.__name__ for it in SCENARIOS])
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    clients = [it for it in CLIENTS if it.name in (args.clients or [it.name])]
    if not args.in_namespace:
        for client in clients:
            client.fetch(args.cache)
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv, "--in-namespace"])
    if not is_cut_off():
        sys.exit("The clients may run only in a network namespace that has nothing but loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    failures = 0
    for scenario, fit in SCENARIOS.items():
        for client in (
            it for it in clients if it in fit and scenario.__name__ in (args.scenarios or [scenario.__name__])
        ):
            began, verdict = time.monotonic(), "passed"
            try:
                with tempfile.TemporaryDirectory() as folder, Run(client, args.cache, args.bin, Path(folder)) as run:
                    try:
                        scenario(run)
                    except Exception:
                        run.show_exchanges()
                        raise
            except Exception:
                traceback.print_exc()
                failures, verdict = failures + 1, "FAILED"
            print(f"{client.name:14}{scenario.__name__:28}{verdict} in {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
