"""The held-out loss and metrics, in which every sample counts once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardtrain.distributed.world import World
from shardtrain.errors import ShardtrainError
from shardtrain.metric_names import HELD_OUT
from shardtrain.models.buffers import agreed_buffers
from shardtrain.models.modes import evaluating
from shardtrain.reporting.metrics import Metrics
from shardtrain.seeds import seed_pass
from shardtrain.tasks.base import Rows, copied
from shardtrain.tasks.rows import joined, widened
from shardtrain.terminal import warn_once
from shardtrain.training.job import Job
from shardtrain.training.memory_advice import in_passes
from shardtrain.update.statistics import Tally, sum_over_ranks


@in_passes()
def evaluate(job: Job) -> Metrics:
    """Every rank must call it, and gets the same figures."""
    world, backend, users = job.world, job.backend, job.users_scores
    objective, task = backend.objective, backend.objective.task
    sets = {name: _Results(job) for name in (None, *job.data.eval_sets)}  # None pools them all
    with evaluating(objective.model), agreed_buffers(objective.model, world):
        for micro in task.held_out_passes(job.feed.evaluation(), backend):
            counted_in = [sets[name] for name in {None, micro.held_out_set}]
            if users is not None:
                seed_pass(world.device, job.plan.recipe.seed, 0, micro.offset)
                rows = backend.call(users.predict, copied(micro.data, world.device), micro.samples)
                for results in counted_in:
                    results.of_user.add(rows, micro.offset, micro.samples)
            seed_pass(world.device, job.plan.recipe.seed, 0, micro.offset)
            loss = backend.call(task.loss, task.to_device(micro.data, world.device), micro.samples)
            world.tick()
            for results in counted_in:
                results.tally.add(loss.total.double(), loss.units, loss.metrics, micro.samples)
                results.of_task.add(loss.rows, micro.offset, micro.samples)
    return {
        f"{HELD_OUT}{name}_{key}" if name else HELD_OUT + key: value
        for name, results in sets.items()
        for key, value in results.metrics().items()
    }


class _Results:
    """Of one held-out set, or of all."""

    def __init__(self, job: Job) -> None:
        self._job, task = job, job.backend.objective.task
        self.tally = Tally()
        self.of_task = HeldOutRows(task.rows_from, task.has_ragged_rows)
        self.of_user = HeldOutRows("model.predict")

    def metrics(self) -> Metrics:
        job, world, users = self._job, self._job.world, self._job.users_scores
        tally = self.tally.counted_once(job.backend.mesh)
        total, count, samples, *sums = sum_over_ranks(
            [tally.total, tally.count, tally.samples, *tally.metric_sums()], world
        )
        metrics: Metrics = {"loss": total / count if count else torch.nan, "samples": int(samples)}
        metrics |= tally.metric_means(sums, world)
        seed_pass(world.device, job.plan.recipe.seed, 0, offset=-1)  # scoring may draw, too
        metrics |= self.of_task.scored(job.backend.objective.task.score, world)
        scores = self.of_user.scored(users.score, world) if users else {}
        for name in sorted(scores.keys() & metrics.keys()):
            warn_once(f"model.score: its {name} is logged in place of the task's.")
        return metrics | scores


class HeldOutRows:
    """They wait in host memory, and only the first rank ever holds them all."""

    def __init__(self, source: str, ragged: bool = False) -> None:
        self._source, self._ragged = source, ragged
        self._by_offset: dict[int, Rows] = {}  # so ranks that share samples count them once

    def add(self, rows: Rows, offset: int, samples: int) -> None:
        if rows and samples:  # copied, since a view would keep all that it views
            self._by_offset[offset] = tuple(widened(tensor).to("cpu", copy=True) for tensor in rows)

    def scored(self, score: Callable[..., Mapping[str, float]], world: World) -> dict[str, float]:
        of_ranks: list[Any] = [self._by_offset] * world.size
        if world.size > 1:
            dist.gather_object(self._by_offset, of_ranks if world.is_first else None)
        outcome: dict[str, float] | ShardtrainError = {}
        if world.is_first and (by_offset := {key: rows[key] for rows in of_ranks for key in rows}):
            try:
                passes = [by_offset[offset] for offset in sorted(by_offset)]
                outcome = dict(score(*joined(passes, self._source, self._ragged)))
            except ShardtrainError as error:  # the others are waiting
                outcome = error
        if isinstance(outcome := world.everyone.gather(outcome)[0], ShardtrainError):
            raise outcome
        return outcome
