"""What a test needs of the machine."""

import os
import shutil

import pytest


def tool(name: str) -> str:
    """The path of a system program. A test that lacks one is skipped, except in CI, which installs them all."""
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if found is None:
        assert not os.environ.get("CI"), f"{name} is not installed"
        pytest.skip(f"{name} is not installed")
    return found
