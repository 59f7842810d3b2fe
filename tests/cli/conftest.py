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


@pytest.fixture
def train_with_cli(cli, tmp_path, monkeypatch):
    """Trains a recipe on one rank in this process. Returns its file and its run's folder."""
    import torch.distributed as dist

    from shardtrain.config.plan import plan_recipe
    from shardtrain.config.ranks import detect_ranks
    from shardtrain.distributed.rendezvous import join_world
    from shardtrain.distributed.session import rank_session
    from shardtrain.training.lifecycle import RunOptions, run_recipe
    from tests.support.ranks import write_recipe

    def train(content, name="run"):
        file = write_recipe(tmp_path, content, name)
        with rank_session(timeout_s=60) as world:
            run_recipe(plan_recipe(file, [], detect_ranks(1)), world, RunOptions())
        return file, tmp_path / name

    def join_anew(timeout_s):
        """A command that fails leaves its process group for the exit to end."""
        if dist.is_initialized():
            dist.destroy_process_group()
        return join_world(timeout_s)

    monkeypatch.setattr("shardtrain.distributed.session.join_world", join_anew)
    yield train
    if dist.is_initialized():
        dist.destroy_process_group()
