"""A step's forward and backward passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from shardtrain.config.plan import Plan
from shardtrain.config.schema.optimizer import FactoryConfig
from shardtrain.data.feed import MicroBatch
from shardtrain.hf.towers import kept_busy
from shardtrain.models.buffers import buffers_restored
from shardtrain.preflight.harness import enforce
from shardtrain.preflight.same_samples import check_same_samples
from shardtrain.sampling.sampler import Sampler
from shardtrain.seeds import seed_pass
from shardtrain.tasks.base import Loss, Result, copied, tokens_in
from shardtrain.tasks.draws import pass_draws
from shardtrain.training.job import Job
from shardtrain.training.memory_advice import in_passes
from shardtrain.update.statistics import Tally


@in_passes()
def accumulate(job: Job, micro_batches: list[MicroBatch], step: int) -> Tally:
    job.buffers.begin()
    passes = _Passes(job, micro_batches, step)
    job.backend.objective.task.take_step(passes)
    if not job.cut.is_known:
        mesh = job.backend.mesh
        job.buffers.copy_from_first_rank(job.cut.conclude(mesh.in_step))
        enforce(check_same_samples(micro_batches, mesh))
    return passes.tally


class _Passes:
    """The `Step` of a run."""

    def __init__(self, job: Job, micro_batches: Sequence[MicroBatch], number: int) -> None:
        self._job, self._task = job, job.backend.objective.task
        self.number, self.seed, self.micro_batches = number, job.plan.recipe.seed, micro_batches
        self.mesh, self.dtype = job.backend.mesh, job.backend.objective.dtype
        self.may_run_new_code = bool(job.plan.recipe.backend.compile or not job.cut.is_known)
        self.tally = Tally(unused=set(job.options), agreed_names=job.metric_names)
        self._has_called = False

    def call(self, function: Callable[[Any, int], Result], micro: MicroBatch) -> Result:
        self._has_called = True
        with self._pass(micro):
            return self._job.backend.call(function, copied(micro.data, self._job.world.device), micro.samples)

    def write(self, function: Callable[[Sampler], Result]) -> Result:
        return self._job.backend.write(function)

    def train(
        self, micro_batches: Sequence[MicroBatch], loss: Callable[[MicroBatch, Any], Loss] | None = None
    ) -> None:
        if self._has_called:
            self._job.buffers.rewind()
        for index, micro in enumerate(micro_batches, 1):
            self._train_pass(micro, loss, last=index == len(micro_batches))

    def _train_pass(
        self, micro: MicroBatch, own: Callable[[MicroBatch, Any], Loss] | None, last: bool
    ) -> None:
        job, task, tally, device = self._job, self._task, self.tally, self._job.world.device
        # A rank with no rows still runs a pass at weight zero: the others are waiting in its collectives.
        weight = job.updater.loss_weight if micro.samples else 0.0
        function = None if own is None else lambda batch, _samples: own(micro, batch)
        with self._pass(micro), nullcontext() if job.cut.is_known else job.cut.watching(task.model, device):
            batch = task.to_device(micro.data, device)
            loss, unused = job.backend.train_pass(batch, micro.samples, weight, last, function)
        tally.add(loss.total, loss.units, loss.metrics, micro.samples)
        if micro.samples:
            tally.unused &= unused | kept_busy(task.model, micro.data)
            tally.tokens += tokens_in(batch) * job.plan.dims.cp

    @contextmanager
    def _pass(self, micro: MicroBatch) -> Iterator[None]:
        with (
            pass_draws(self._job.plan.recipe, self._task, micro, self.number, self._job.world.device),
            nullcontext() if micro.samples else buffers_restored(self._task.model),
        ):
            yield
        self._job.world.tick()


def seed_update(plan: Plan, device: torch.device, step: int) -> None:
    """A user's optimizer may draw random numbers, and the passes leave each rank's generator elsewhere."""
    if isinstance(plan.recipe.optimizer, FactoryConfig):
        seed_pass(device, plan.recipe.seed, step, offset=-1)
