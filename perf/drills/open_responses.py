"""Runs Open Responses' compliance tests against `serve`, and against a gateway in front of a fake vLLM.

It needs Bun, and a checkout of github.com/openresponses/openresponses with its packages installed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from support import PATIENCE, Json, Server, fake_vllm, fronting, require, running, started

# By the beginning of a test's name.
MISSING_ROUTES = {"websocket-": "no WebSockets", "compact-": "no compaction"}
# By the beginning of an error. The tests make the first two checks only once a response has matched the schema.
MODEL_LIMITS = {
    'Expected status "completed" but got "incomplete"': "the model did not stop",
    'Expected output item of type "function_call"': "the model called no tool",
}


def run_tests(args: argparse.Namespace, server: Server) -> list[Json]:
    model = server.ask("GET", "/v1/models")["data"][0]["id"]
    line = [args.bun, "--no-install", "bin/compliance-test.ts", "--json"]
    line += ["--base-url", f"{server.url}/v1", "--api-key", "unused", "--model", model]
    # Bun can exit before a pipe has taken all that it wrote.
    with tempfile.TemporaryFile() as output:
        subprocess.run(line, cwd=args.checkout, stdout=output, timeout=PATIENCE, check=False)
        require(output.tell(), "the tests did not run")
        output.seek(0)
        return list(json.load(output)["results"])


def known_cause(result: Json, takes_images: bool) -> str | None:
    """Why a test failed, if that is no fault in a route that lastword has."""
    if cause := next((cause for name, cause in MISSING_ROUTES.items() if result["id"].startswith(name)), None):
        return cause
    if result["id"] == "image-input" and not takes_images and result["errors"][0].startswith("HTTP 400"):
        return "the model takes no images"
    causes = [
        next((it for start, it in MODEL_LIMITS.items() if error.startswith(start)), "") for error in result["errors"]
    ]
    return ", ".join(causes) if all(causes) else None


def report(name: str, results: list[Json], takes_images: bool = True) -> bool:
    """Returns whether each failure has a known cause."""
    print(f"\n{name}: {sum(result['status'] == 'passed' for result in results)} of {len(results)} passed")
    is_good = True
    for result in sorted(results, key=lambda result: str(result["id"])):
        cause = known_cause(result, takes_images) if result["status"] == "failed" else ""
        if cause is None:
            is_good, cause = False, f"UNEXPECTED, {len(result['errors'])} errors: {result['errors'][0]:.300}"
        print(f"  {result['id']:45}{result['status']:8}{cause}".rstrip())
    return is_good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder of the checkout")
    parser.add_argument("--bin", type=Path, required=True, help="the folder that holds lastword's programs")
    parser.add_argument("--bun", default="bun")
    parser.add_argument("--model", help="a real model for `serve` on the CPU. `sim` never stops, and calls no tool")
    args, verdicts = parser.parse_args(), []
    flags = [f"--model={args.model}", "--devices=cpu"] if args.model else ["--devices=sim:0ms", "--max-model-len=1024"]
    with started("serve", *flags, programs=args.bin) as server:
        verdicts.append(report(f"serve on {args.model or 'sim'}", run_tests(args, server), takes_images=False))
    for name, more in {"a fake vLLM": [], "a fake vLLM that reasons": ["--reasoning"]}.items():
        with running(fake_vllm("--step=0.001", *more)) as engine, fronting([engine.api], programs=args.bin) as gateway:
            verdicts.append(report(f"The gateway on {name}", run_tests(args, gateway)))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
