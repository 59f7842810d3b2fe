"""One rank that builds each recipe's job, takes a step, and counts the storage that really exists."""

import json
import sys
from pathlib import Path

import torch

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.distributed.session import rank_session
from shardtrain.stopwatch import Stopwatch
from shardtrain.training.inputs import open_task
from shardtrain.training.job import build_job
from shardtrain.training.passes import accumulate
from shardtrain.update.schedule import UNSCHEDULED
from shardtrain.update.statistics import reduce_statistics


def storage_bytes(tensors):
    """Whole allocations, each once, so that an engine's flat buffers count in full."""
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors if tensor is not None)
    return sum(
        {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in local}.values()
    )


def measure(path, world):
    plan = plan_recipe(path, [], detect_ranks())
    job = build_job(plan, world, *open_task(plan.recipe))
    parameters = list(job.backend.objective.parameters())
    tally = accumulate(job, next(job.feed.train()).micro_batches, step=1)
    shards = job.backend.gradients()
    gradients = storage_bytes([shard.grad for shard in shards if len(shard.weight)])
    stopwatch = Stopwatch(world.device)
    job.updater.step(
        shards, reduce_statistics(shards, tally, job.backend.mesh, stopwatch), UNSCHEDULED, stopwatch
    )
    job.backend.commit()
    compute = [getattr(parameter, "ds_tensor", parameter.data) for parameter in parameters]
    state = [
        value
        for local in job.updater.optimizers
        for own in local.optimizer.state.values()
        for value in own.values()
    ]
    return {
        "weights": storage_bytes([*compute, *(shard.weight for shard in shards)]),
        "gradients": gradients,
        "optimizer_state": storage_bytes(filter(torch.is_tensor, state)),
    }


if __name__ == "__main__":
    with rank_session(timeout_s=120) as world:
        for path in map(Path, sys.argv[1:]):
            ranks = world.everyone.gather(measure(path, world))
            if world.is_first:
                path.with_suffix(".json").write_text(
                    json.dumps({key: max(rank[key] for rank in ranks) for key in ranks[0]})
                )
