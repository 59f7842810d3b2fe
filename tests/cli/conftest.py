from pathlib import Path
from typing import NamedTuple

import pytest

from shardtrain.cli import main
from shardtrain.terminal import log
from tests.config.support import RECIPE


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the program in this process, in a scratch folder that holds small.yaml."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for attribute in ("handlers", "level", "propagate"):  # main() sets these
        monkeypatch.setattr(log, attribute, getattr(log, attribute))
    Path("small.yaml").write_text(RECIPE)

    def cli(*arguments):
        with pytest.raises(SystemExit) as exited:
            main(arguments)
        return Result(exited.value.code, *capsys.readouterr())

    return cli
