"""The `sync` section, and what `verify` and `check-config --deep` make of it."""

import json

import pytest

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from tests.config.support import errors_of
from tests.support import tasks
from tests.support.ranks import recipe, shardtrain, write_recipe
from tests.support.warm_python import warm_python

DILOCO = recipe(sync={"name": "diloco"}, batch={"micro_batch_size": 3}, train={"steps": 100})


@pytest.fixture
def plan(tmp_path):
    path = write_recipe(tmp_path, DILOCO)
    return lambda *overrides: plan_recipe(path, overrides, Ranks(4, "a test", per_node=2))


def test_each_node_is_a_replica_that_goes_at_its_own_pace(plan):
    assert plan("backend.name=fsdp").dims == ParallelDims(dp_outer=2, dp_shard=2, independent=True)
    assert plan("backend.replicas=2").dims == ParallelDims(dp_outer=2, dp_replicate=2, independent=True)
    assert plan("sync.name=null").dims == plan("sync=null").dims == ParallelDims(dp_replicate=4)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["optimizer.name=demo"], "sync.name"),
        (["sync.name=null", "sync.every=5"], "sync.every"),
        (["sync.compression_bits=3"], "sync.compression_bits"),
        (["train.eval_every=10", "train.best={metric: eval_loss, patience: 2}"], "train.best.patience"),
    ],
)
def test_what_cannot_be_honoured_is_refused(plan, overrides, key):
    assert list(errors_of(plan, *overrides)) == [key]


def test_meetings_between_syncs_are_pointed_out(plan):
    assert plan("train.eval_every=60", "train.checkpoint_every=30").warnings == []
    warnings = plan("train.eval_every=50", "train.checkpoint_every=20").warnings
    assert {problem.key for problem in warnings} == {"train.eval_every", "train.checkpoint_every"}


def test_a_batch_that_leaves_a_replica_idle_is_pointed_out(plan):
    ramp = "batch.ramp=[{steps: 2, train_batch_size: 3}, {steps: 2, train_batch_size: 4}]"
    [problem] = plan(ramp, "batch.uneven=true").warnings
    assert problem.key == "batch.ramp.0.train_batch_size" and "4 replicas" in problem.message


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 2])
def test_verify_compares_syncs_with_simulated_replicas(tmp_path, bits):
    noisy = recipe(
        DILOCO,
        model={"args": {"dropout": 0.1, "batch_norm": True}},
        sync={"compression_bits": bits},
        backend={"replicas": 2},
    )
    with warm_python() as warm:
        status, output = shardtrain(
            "verify", write_recipe(tmp_path, noisy), "--nproc=2", "--backend=ddp", env=warm
        )
    [row] = (line.split() for line in output.splitlines() if line.startswith("ddp"))
    assert (status, row[-1]) == (0, "ok"), output
    assert 0 < float(row[5]) < 1e-5  # any weight; 0 would mean that the shared weights never moved
    assert "sync every 2 steps" in output


@pytest.mark.slow
def test_the_estimates_count_the_shared_weights_and_the_payload(tmp_path):
    def sizes(*overrides):
        path = write_recipe(tmp_path, recipe(DILOCO, backend={"replicas": 2}))
        status, output = shardtrain(
            "check-config", path, *overrides, "--world-size=2", "--deep", "--json", env=warm
        )
        assert status == 0, output
        return json.loads(output[output.index("{") :])

    with warm_python() as warm:
        diloco, ordinary = sizes(), sizes("sync=null")
    weights = 4 * sum(p.numel() for p in tasks.Awkward().parameters() if p.requires_grad)
    assert diloco["sync_bytes"] == weights
    assert (
        diloco["memory"]["ddp"]["optimizer_state"]
        == ordinary["memory"]["ddp"]["optimizer_state"] + 2 * weights
    )
    assert diloco["memory"]["ddp"]["sent"] == weights // 30
