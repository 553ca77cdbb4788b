"""The report of a GPU check, in Markdown that can be pasted into a bug report."""

import platform
import subprocess
import traceback
from collections.abc import Callable
from math import isnan
from pathlib import Path
from statistics import median

import torch
import transformers

from bench import suite
from bench.figures import Figures, number

# The shares of the floor that docs/performance.md aims for, by model and number of streams.
FLOOR_TARGETS = {("8B", 1): "80%", ("8B", 32): "75%", ("8B", 128): "65%", ("1B", 1): "60%"}


class Report:
    """It is written again after each step, so that a run which is cut short still leaves one."""

    def __init__(self, path: Path, binaries: Path, subject: str) -> None:
        self.path, self.figures = path, Figures()
        self.lines: list[str] = []
        self.failures: list[str] = []
        self.machine = {
            "Checked on": subject,
            "lastword": output_of(str(binaries / "lastword"), "--version"),
            "Commit": output_of("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"),
            "GPUs": output_of(
                "nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"
            ),
            "Libraries": f"torch {torch.__version__}, transformers {transformers.__version__}",
            "System": platform.platform(),
        }

    def run(self, name: str, step: Callable[[], str | None]) -> bool:
        """A failure does not stop the run: time on a GPU is short, and the other results help to explain it."""
        try:
            line, passed = f"ok    {name}: {step() or 'done'}", True
        except Exception as error:
            line, passed = f"FAIL  {name}: {str(error).partition(chr(10))[0]:.300}", False
            self.failures.append(f"### {name}\n\n````\n{''.join(traceback.format_exception(error))[-5000:]}\n````")
        print(line, flush=True)
        self.lines.append(line)
        self.write(finished=False)
        return passed

    def summary(self) -> str:
        return f"{len(self.lines) - len(self.failures)} of {len(self.lines)} steps passed"

    def write(self, finished: bool) -> None:
        parts = ["# lastword's GPU check", self.summary() + ("." if finished else ", and the run did not finish.")]
        parts.append("\n".join(f"- {name}: {value}" for name, value in self.machine.items()))
        parts += ["## Steps", "\n".join(["````", *self.lines, "````"])]
        if self.failures:
            parts += ["## Failures", *self.failures]
        if self.figures.runs:
            parts += ["## Targets", "Models named by a size have random weights.", targets(self.figures)]
            parts += ["## Figures", self.figures.table()]
        self.path.write_text("\n\n".join(parts) + "\n")


def output_of(*line: str) -> str:
    try:
        done = subprocess.run(line, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return "not known"
    return "; ".join(done.stdout.splitlines())


def targets(figures: Figures) -> str:
    """A row for each target of each model, so that one which could not be measured is not overlooked."""
    rows = [["Measure", "Measured", "Target"], ["---"] * 3]
    for model in dict.fromkeys(measure.partition(",")[0] for measure in figures.runs):
        for name, value, unit, target in targets_of(figures, model):
            rows.append([f"{model}, {name}", "Not measured" if isnan(value) else number(value) + unit, target])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def targets_of(figures: Figures, model: str) -> list[tuple[str, float, str, str]]:
    """A figure that is missing makes each value that depends on it NaN."""

    def figure(measure: str, engine: str = "lastword") -> float:
        values = figures.runs.get(f"{model}, {measure}", {}).get(engine)
        return median(values) if values else float("nan")

    def speed(work: suite.Work, engine: str = "lastword") -> float:
        return figure(f"{work}: decoding tokens/s", engine)

    def share(work: suite.Work) -> float:
        return 100 * speed(work) / speed(work, "floor")

    new, cached = (figure(suite.prefix_measure(state)) for state in ("new", "cached"))
    first_token = figure(f"{suite.PROMPT}: first token, ms")
    return [
        *((f"{it}", share(it), "% of the floor", FLOOR_TARGETS.get((model, it.streams), "")) for it in suite.DECODING),
        ("top_p", 100 * speed(suite.SAMPLED) / speed(suite.DECODING[1]), "% of greedy", "90%"),
        ("mixed batch", 100 * share(suite.MIXED) / share(suite.UNIFORM), "% of the uniform one's share", "75%"),
        ("first token of 1,024", first_token, " ms", "Under 45 ms on an H100" if model == "8B" else ""),
        ("cached prefix", new / cached, " times sooner", "3 times"),
    ]
