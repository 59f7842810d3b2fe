"""Forward and backward passes: a step's accumulation, and an evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from shardtrain.config.plan import Plan
from shardtrain.config.schema.optimizer import FactoryConfig
from shardtrain.data.feed import MicroBatch
from shardtrain.errors import UserError
from shardtrain.reporting.metrics import Metrics
from shardtrain.seeds import derive_seed, seed_host
from shardtrain.tasks.base import tokens_in
from shardtrain.tasks.packing_probe import leaks_between_samples
from shardtrain.terminal import log
from shardtrain.training.cut.buffers import agreed_buffers, buffers_restored
from shardtrain.training.job import Job
from shardtrain.update.statistics import Tally, sum_over_ranks


def accumulate(job: Job, micro_batches: list[MicroBatch], step: int) -> Tally:
    backend, device, tally = job.backend, job.world.device, Tally(unused=set(job.options))
    model = backend.objective.model
    job.buffers.begin()
    for index, micro in enumerate(micro_batches, 1):
        seed_pass(device, job.plan.recipe.seed, step, micro.offset)
        batch, last = backend.objective.task.to_device(micro.data, device), index == len(micro_batches)
        # A rank with no rows still runs a pass at weight zero: the others are waiting in its collectives.
        weight = job.updater.loss_weight if micro.samples else 0.0
        with (
            nullcontext() if micro.samples else buffers_restored(model),
            nullcontext() if job.cut.is_known else job.cut.watching(model, device),
        ):
            loss, unused = backend.train_pass(batch, micro.samples, weight, last)
        job.world.tick()
        tally.add(*loss, micro.samples)
        if micro.samples:
            tally.unused &= unused
            tally.tokens += tokens_in(batch)
    if not job.cut.is_known:
        job.cut.conclude(job.world)
    return tally


def evaluate(job: Job) -> Metrics:
    world, objective = job.world, job.backend.objective
    tally = Tally()
    with evaluating(objective.model), agreed_buffers(objective.model, world):
        for micro in job.feed.evaluation():
            seed_pass(world.device, job.plan.recipe.seed, 0, micro.offset)
            loss = job.backend.eval_pass(objective.task.to_device(micro.data, world.device), micro.samples)
            world.tick()
            tally.add(loss.total.double(), loss.units, loss.metrics, micro.samples)
    tally = tally.counted_once(job.backend.mesh)
    total, count, samples, *sums = sum_over_ranks(
        [tally.total, tally.count, tally.samples, *tally.metric_sums()], world
    )
    metrics = {"loss": total / count if count else torch.nan, "samples": int(samples)} | tally.metric_means(
        sums
    )
    return {f"eval_{name}": value for name, value in metrics.items()}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    for module, mode in modes.items():  # a user may have left some layers in evaluation mode on purpose
        module.training = mode


def require_packing_support(job: Job) -> None:
    backend, objective = job.backend, job.backend.objective

    def run_pass(batch: Any) -> None:
        backend.train_pass(objective.task.to_device(batch, job.world.device), 1, 1.0, last=True)
        backend.gradients()
        backend.commit()  # as after a step that is skipped

    uncompiled = (
        torch.compiler.set_stance("force_eager") if job.plan.recipe.backend.compile else nullcontext()
    )
    with uncompiled, evaluating(objective.model), buffers_restored(objective.model):
        leaks = leaks_between_samples(objective.model, run_pass)
    if leaks:
        raise UserError("data.pack: this model lets packed chats attend to each other. Set data.pack: false.")
    if leaks is None:
        log.warning("data.pack: whether this model keeps packed chats apart could not be checked.")


def seed_pass(device: torch.device, seed: int, step: int, offset: int) -> None:
    """Dropout depends on a micro-batch's place in the run, not on the rank that gets it."""
    seed_host(derived := derive_seed(seed, "pass", step, offset))
    if device.type == "cuda":
        torch.cuda.manual_seed(derived)


def seed_update(plan: Plan, device: torch.device, step: int) -> None:
    """A user's optimizer may draw random numbers, and the passes leave each rank's generator elsewhere."""
    if isinstance(plan.recipe.optimizer, FactoryConfig):
        seed_pass(device, plan.recipe.seed, step, offset=-1)
