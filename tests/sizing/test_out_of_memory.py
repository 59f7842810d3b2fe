"""A sample late in the data that is too large for the chosen micro-batch, in real processes."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

import shardtrain as api
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.errors import RunError
from shardtrain.training.inputs import open_task
from tests.pretend_cuda import pretend_environment
from tests.support import outlier
from tests.support.forked import rank_variables
from tests.support.oracle import in_batches, train
from tests.support.ranks import Run, finish, recipe, shardtrain, start, write_recipe

pytestmark = pytest.mark.slow

CODE, BATCH, STEPS = outlier.__file__, 32, 12  # the long sample comes in step 10, and again in step 20
RECIPE = {
    "model": {"factory": f"{CODE}:model", "loss": f"{CODE}:loss_in_little_memory"},
    "data": {"factory": f"{CODE}:dataset", "collate": f"{CODE}:collate", "shuffle": False},
    "batch": {"train_batch_size": BATCH, "micro_batch_size": "fit"},
    "backend": {"name": "auto", "precision": "fp32", "activation_checkpointing": False, "timeout_s": 120},
    "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.9},
    "train": {"steps": STEPS, "checkpoint_every": 4},
}


def assert_is_the_plain_loops(folder, steps):
    _, blueprint = open_task(plan_recipe(folder / "recipe.yaml", [], Ranks(2, "a test")).recipe)
    blueprint.fill((model := blueprint.module).parameters(), torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    batches = [outlier.collate(some) for some in in_batches(2 * outlier.dataset("train"), BATCH)]
    train(model, optimizer, batches, steps, lambda batch: torch.div(*outlier.loss(model, batch)))
    weights = load_file(folder / "final" / "model.safetensors")
    torch.testing.assert_close(weights, model.state_dict(), atol=1e-5, rtol=0)
    assert Run(folder).column("step") == list(range(1, steps + 1))


def test_our_ranks_go_on_from_the_checkpoint_and_a_later_resume_remembers(tmp_path):
    path = write_recipe(tmp_path, RECIPE)
    status, output = shardtrain("run", path, "--nproc=2", "--resume=never")
    assert status == 0, output
    assert output.count("Rank 0 ran out of memory") == 1 and "Resuming after step 8" in output
    record = json.loads((tmp_path / "run" / "layout.json").read_text())
    assert record["settings"] == {"backend.name": "ddp", "batch.micro_batch_size": 8}
    assert [each["micro_batch_size"] for each in record["out_of_memory"]] == [16]

    status, output = shardtrain("run", path, "train.steps=20", "--nproc=2")
    assert status == 0 and "Starting again" not in output, output
    assert_is_the_plain_loops(tmp_path / "run", 20)


def test_a_device_that_really_runs_out_under_a_launcher_without_a_store(tmp_path):
    content = recipe(
        RECIPE, model={"loss": f"{CODE}:loss"}, data={"workers": 1}, train={"checkpoint_every": None}
    )
    command = sys.executable, "-m", "shardtrain", "run", write_recipe(tmp_path, content)
    device = pretend_environment(gpus=2, memory_mb=14)
    ranks = [start(*command, env=device | {k: str(x) for k, x in own.items()}) for own in rank_variables(2)]
    statuses, outputs = zip(*map(finish, ranks), strict=True)
    assert statuses == (0, 0), outputs
    assert "CUDA out of memory" in "".join(outputs)
    assert_is_the_plain_loops(tmp_path / "run", STEPS)


def test_a_micro_batch_that_decides_the_result_is_kept_even_if_the_run_must_end(tmp_path, capsys):
    content = recipe(RECIPE, model={"args": {"noisy": True}}, backend={"activation_checkpointing": None})
    with pytest.raises(RunError, match=r"(?s)no layout is leaner.*stayed at 32.*micro_batch_size=16"):
        api.run(content | {"output_dir": str(tmp_path / "run")}, nproc=1)
    output = capsys.readouterr().err
    assert "it is 32 on any number of ranks, because it draws random numbers" in output
    assert "activation_checkpointing=true" in output
