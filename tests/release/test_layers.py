"""Imports run one way. Cargo and clippy keep the policy pure, since it is a crate of its own."""

import graphlib
import re
from pathlib import Path

import pytest

from support import ROOT

# From the top. Modules of one layer do not import each other.
LAYERS = [["main"], ["commands"], ["api"], ["native", "relay"], ["store", "http"], ["answer"], ["process"], ["base"]]


def sources(folder: Path) -> dict[str, str]:
    """The text of each top-level module, without its tests."""
    texts = {path.stem: "" for path in folder.glob("*.rs")}
    for path in folder.rglob("*.rs"):
        parts = path.relative_to(folder).with_suffix("").parts
        if "tests" not in parts:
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


@pytest.mark.parametrize("folder", ["runtime/policy/src", "workers/src/torch"])
def test_no_modules_import_each_other(folder: str) -> None:
    graph = imports(ROOT / folder)
    assert sum(map(len, graph.values())) >= 5
    graphlib.TopologicalSorter(graph).prepare()


def test_the_runtime_imports_only_from_lower_layers() -> None:
    graph, depth = imports(ROOT / "runtime/src"), {name: at for at, names in enumerate(LAYERS) for name in names}
    assert set(graph) == set(depth)
    assert graph["api"] >= {"native", "relay", "answer"}
    assert [(name, used) for name, uses in graph.items() for used in uses if depth[used] <= depth[name]] == []
