from pathlib import Path

import pytest

from tests.config.support import RECIPE


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in a scratch working folder."""
    monkeypatch.chdir(tmp_path)

    def write(content, name="recipe.yaml"):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def recipe(write):
    return write(RECIPE)
