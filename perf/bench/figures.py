"""A benchmark's figures, as a table, JSON and a plot."""

import json
from collections import defaultdict
from html import escape
from pathlib import Path
from statistics import median


class Figures:
    def __init__(self) -> None:
        # By measure, then by engine: one value for each repeat.
        self.runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, measure: str, engine: str, value: float) -> None:
        self.runs[measure][engine].append(value)

    def table(self) -> str:
        engines = list(dict.fromkeys(engine for row in self.runs.values() for engine in row))
        lines = [["Median (least to most)", *engines], ["---"] * (len(engines) + 1)]
        lines += [[measure, *(spread(row.get(it, [])) for it in engines)] for measure, row in self.runs.items()]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def plot(self) -> str:
        """A group of bars for each measure that has a peer, each on a scale of its own."""
        parts, y = [], 0
        for measure, row in ((measure, row) for measure, row in self.runs.items() if len(row) > 1):
            y += 28
            parts.append(f"<text x='10' y='{y}' font-weight='bold'>{escape(measure)}</text>")
            scale = 560 / max(map(max, row.values()))
            for engine, values in row.items():
                y += 18
                low, middle, high = (130 + scale * pick(values) for pick in (min, median, max))
                colour = "#4c86c6" if engine.startswith("lastword") else "#c4c9d0"
                parts += [
                    f"<text x='122' y='{y}' text-anchor='end'>{escape(engine)}</text>",
                    f"<path d='M130 {y - 4}H{middle:.0f}' stroke='{colour}' stroke-width='14'/>",
                    f"<path d='M{low:.0f} {y - 4}H{high:.0f}' stroke='black'/>",
                    f"<text x='{high + 6:.0f}' y='{y}'>{number(median(values))}</text>",
                ]
        head = f"viewBox='0 0 760 {y + 14}' font-family='sans-serif' font-size='12'"
        body = "\n".join(["<rect width='100%' height='100%' fill='white'/>", *parts])
        return f"<svg xmlns='http://www.w3.org/2000/svg' {head}>\n{body}\n</svg>\n"

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "bench.md").write_text(self.table() + "\n")
        (folder / "bench.json").write_text(json.dumps(self.runs, indent=1) + "\n")
        (folder / "bench.svg").write_text(self.plot())


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"
