"""The held-out loss and metrics, in which every sample counts once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardtrain.distributed.world import World
from shardtrain.errors import ShardtrainError
from shardtrain.metric_names import HELD_OUT
from shardtrain.models.buffers import agreed_buffers
from shardtrain.reporting.metrics import Metrics
from shardtrain.seeds import seed_pass
from shardtrain.tasks.base import Rows, copied, evaluating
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
    tally, of_task, of_user = (
        Tally(),
        HeldOutRows(task.rows_from, task.has_ragged_rows),
        HeldOutRows("model.predict"),
    )
    with evaluating(objective.model), agreed_buffers(objective.model, world):
        for micro in job.feed.evaluation():
            if users is not None:
                seed_pass(world.device, job.plan.recipe.seed, 0, micro.offset)
                rows = backend.call(users.predict, copied(micro.data, world.device), micro.samples)
                of_user.add(rows, micro.offset, micro.samples)
            seed_pass(world.device, job.plan.recipe.seed, 0, micro.offset)
            loss = backend.call(task.loss, task.to_device(micro.data, world.device), micro.samples)
            world.tick()
            tally.add(loss.total.double(), loss.units, loss.metrics, micro.samples)
            of_task.add(loss.rows, micro.offset, micro.samples)
    tally = tally.counted_once(backend.mesh)
    total, count, samples, *sums = sum_over_ranks(
        [tally.total, tally.count, tally.samples, *tally.metric_sums()], world
    )
    metrics: Metrics = {"loss": total / count if count else torch.nan, "samples": int(samples)}
    metrics |= tally.metric_means(sums, world)
    seed_pass(world.device, job.plan.recipe.seed, 0, offset=-1)  # scoring may draw, too
    metrics |= of_task.scored(task.score, world)
    scores = of_user.scored(users.score, world) if users else {}
    for name in sorted(scores.keys() & metrics.keys()):
        warn_once(f"model.score: its {name} is logged in place of the task's.")
    return {HELD_OUT + name: value for name, value in (metrics | scores).items()}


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
