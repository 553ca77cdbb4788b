"""Imports run one way, and the pure cores stay pure."""

import graphlib
import re
from pathlib import Path

import pytest

from support import ROOT

PURE = ["pod", "route", "blame", "warm_up"]


def sources(folder: Path) -> dict[str, str]:
    """The text of each top-level module, without its tests."""
    texts = {path.stem: "" for path in folder.glob("*.rs")}
    for path in folder.rglob("*.rs"):
        parts = path.relative_to(folder).with_suffix("").parts
        if not {"tests", "exploration", "world"} & set(parts):
            texts[parts[0]] += path.read_text()
    return texts


def imports(folder: Path) -> dict[str, set[str]]:
    def named(text: str) -> set[str]:
        found = set(re.findall(r"\bcrate::(\w+)", text))
        for group in re.findall(r"\bcrate::\{(.*?)\};", text, re.DOTALL):
            while "{" in group:
                group = re.sub(r"\{[^{}]*\}", "", group)
            found |= {item.strip().split("::")[0] for item in group.split(",")}
        return found

    texts = sources(folder)
    return {module: named(text) & (set(texts) - {module}) for module, text in texts.items()}


@pytest.mark.parametrize("folder", ["runtime/src", "workers/src/torch"])
def test_no_modules_import_each_other(folder: str) -> None:
    graph = imports(ROOT / folder)
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_leaves_import_nothing_and_http_knows_no_api() -> None:
    graph = imports(ROOT / "runtime/src")
    assert graph["telemetry"] == graph["cli"] == set()
    assert not graph["http"] & {"api", "relay", "upstream", "route", "model", "text"}


@pytest.mark.parametrize("module", PURE)
def test_policy_reads_no_clock_and_does_no_io(module: str) -> None:
    assert imports(ROOT / "runtime/src")[module] <= set(PURE)
    assert not re.findall(
        r"\b(tokio|actix\w*|reqwest|serde\w*|tracing|Instant|rand)::", sources(ROOT / "runtime/src")[module]
    )
