from pathlib import Path

import pytest

from keys.holders import key_file


@pytest.fixture
def keys(tmp_path: Path) -> Path:
    """With a key each for ann and bob."""
    return key_file(tmp_path)
