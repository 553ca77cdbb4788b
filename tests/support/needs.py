"""What a test needs of the machine. `pyproject.toml` lists the marks."""

import os
import shutil

import pytest

# A test with one of these marks needs these programs.
PROGRAMS = {
    "browser": ["chromium"],
    "helm": ["helm"],
    "nginx": ["nginx"],
    "node": ["node"],
    "prometheus": ["prometheus", "promtool"],
    "redis": ["redis-server", "redis-cli"],
    "routers": ["smg", "vllm-router", "envoy"],
}
# A test with none of these gets the mark `quick`.
NEEDS = {*PROGRAMS, "busy", "libtorch", "packaging", "real_engines", "slow"}
# Every test in one of these folders has the mark, and so has every test with one of these fixtures.
FOLDERS = {"chart": "helm", "gpu": "libtorch", "model": "libtorch", "routers": "routers", "store": "redis"}
FIXTURES = {"checkpoints": "libtorch", "idle_connection": "slow", "page": "browser"}


def tool(name: str) -> str:
    """The path of a system program. A test that lacks one is skipped, except in CI, which installs them all."""
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if found is None:
        assert not os.environ.get("CI"), f"{name} is not installed"
        pytest.skip(f"{name} is not installed")
    return found
