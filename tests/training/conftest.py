import logging

import pytest
import torch.distributed as dist

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.distributed.rendezvous import join_world
from shardtrain.terminal import log
from shardtrain.training.run import RunOptions, run_recipe
from tests.support.ranks import Run, write_recipe


@pytest.fixture
def world():
    yield join_world(timeout_s=60)
    dist.destroy_process_group()


@pytest.fixture
def train_here(world, tmp_path, caplog, monkeypatch):
    """Trains a recipe on one rank in the test's own process, into `tmp_path/name`."""
    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr(log, "handlers", [])
    caplog.set_level(logging.INFO, log.name)

    def train(content, name="run", **options):
        caplog.clear()
        plan = plan_recipe(write_recipe(tmp_path, content, name), [], detect_ranks(1))
        run_recipe(plan, world, RunOptions(**options))
        return Run(tmp_path / name, caplog.text)

    return train
