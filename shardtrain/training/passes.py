"""A step's forward and backward passes."""

from contextlib import nullcontext

import torch

from shardtrain.config.plan import Plan
from shardtrain.config.schema.optimizer import FactoryConfig
from shardtrain.data.feed import MicroBatch
from shardtrain.models.buffers import buffers_restored
from shardtrain.seeds import seed_pass
from shardtrain.tasks.base import tokens_in
from shardtrain.tasks.draws import pass_draws
from shardtrain.training.job import Job
from shardtrain.training.split_checks import require_same_samples
from shardtrain.training.whole_batch import WholeBatch
from shardtrain.update.statistics import Tally


def accumulate(job: Job, micro_batches: list[MicroBatch], step: int) -> Tally:
    backend, device = job.backend, job.world.device
    tally = Tally(unused=set(job.options), agreed_names=job.metric_names)
    model, task = backend.objective.model, backend.objective.task
    job.buffers.begin()
    whole = WholeBatch.of(job, micro_batches, step)
    for index, micro in enumerate(micro_batches, 1):
        last = index == len(micro_batches)
        # A rank with no rows still runs a pass at weight zero: the others are waiting in its collectives.
        weight = job.updater.loss_weight if micro.samples else 0.0
        with (
            pass_draws(job.plan.recipe, task, micro, step, device),
            nullcontext() if micro.samples else buffers_restored(model),
            nullcontext() if job.cut.is_known else job.cut.watching(model, device),
            whole.replaying(micro) if whole else nullcontext(),
        ):
            batch = task.to_device(micro.data, device)
            loss, unused = backend.train_pass(batch, micro.samples, weight, last)
        job.world.tick()
        tally.add(loss.total, loss.units, loss.metrics, micro.samples)
        if micro.samples:
            tally.unused &= unused
            tally.tokens += tokens_in(batch) * job.plan.dims.cp
    if whole:
        whole.require_same_rows()
    if not job.cut.is_known:
        job.buffers.copy_from_first_rank(job.cut.conclude(backend.mesh.in_step))
        require_same_samples(micro_batches, backend.mesh)
    return tally


def seed_update(plan: Plan, device: torch.device, step: int) -> None:
    """A user's optimizer may draw random numbers, and the passes leave each rank's generator elsewhere."""
    if isinstance(plan.recipe.optimizer, FactoryConfig):
        seed_pass(device, plan.recipe.seed, step, offset=-1)
