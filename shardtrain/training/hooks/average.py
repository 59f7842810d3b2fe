"""`train.ema`: an exponential moving average of the trainable weights, sharded as they are."""

from pathlib import Path

import torch

from shardtrain.backends.other_weights import computing_with
from shardtrain.checkpoint.averaged import AveragedCheckpoint
from shardtrain.checkpoint.format import EMA
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.data.feed import StepBatch
from shardtrain.metric_names import EMA_PREFIX, HELD_OUT
from shardtrain.reporting.metrics import Metrics
from shardtrain.training.evaluation import evaluate
from shardtrain.training.hooks.base import Hook
from shardtrain.training.job import Job
from shardtrain.training.resuming.state import weight_placement
from shardtrain.update.updater import Outcome


class Average(Hook):
    def __init__(self, job: Job, decay: float) -> None:
        self._job, self._decay = job, decay
        self._shards = [shard for shard in job.shared_shards if shard.trainable and len(shard.weight)]
        self._averages = {shard.name: shard.weight.clone() for shard in self._shards}
        # A model may forbid something with a weight of -inf, which `lerp` would turn into NaN.
        self._infinite = [shard for shard in self._shards if shard.weight.isinf().any()]
        self._finite = [shard for shard in self._shards if shard not in self._infinite]

    def load(self, checkpoint: Checkpoint) -> None:
        """What was not averaged then starts from the checkpoint's weights."""
        for shard in self._shards if checkpoint.replicas(EMA) else ():
            if checkpoint.stored_ranges(shard.name, shard.start, shard.stop, EMA):
                self._averages[shard.name].copy_(
                    checkpoint.read_range(shard.name, shard.start, shard.stop, EMA)
                )

    def after_step(self, batch: StepBatch, outcome: Outcome) -> None:
        if self._finite:
            averages = [self._averages[shard.name] for shard in self._finite]
            torch._foreach_lerp_(averages, [shard.weight for shard in self._finite], 1 - self._decay)
        for shard in self._infinite:
            self._averages[shard.name].mul_(self._decay).add_(shard.weight, alpha=1 - self._decay)

    def save(self, snapshot: Snapshot) -> None:
        ranges = {shard.range: self._averages[shard.name] for shard in self._shards}
        snapshot.add_ranges(EMA, ranges, weight_placement(self._job.backend.mesh))

    def extend_evaluation(self, results: Metrics) -> None:
        with computing_with(self._job.backend, self._averages):
            of_average = evaluate(self._job)
        del of_average["eval_samples"]
        results |= {EMA_PREFIX + name.removeprefix(HELD_OUT): value for name, value in of_average.items()}

    def exports(self, checkpoint: Path) -> dict[str, Checkpoint]:
        return {"ema": AveragedCheckpoint(checkpoint)}
