"""The points at which something may join in a run, so that the loop need not know what."""

from pathlib import Path

from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.data.feed import StepBatch
from shardtrain.reporting.metrics import Metrics
from shardtrain.update.updater import Outcome


class Hook:
    """All ranks call each of these together, in about this order. By default they do nothing."""

    may_end_the_run = False  # early. DiLoCo's replicas then ask each other at every meeting

    def load(self, checkpoint: Checkpoint) -> None:
        """Only in a run that resumes."""

    def at_start(self) -> None: ...

    def after_step(self, batch: StepBatch, outcome: Outcome) -> None:
        """The step is yet to be logged, with whatever this adds to `outcome.metrics`."""

    def at_sync_point(self) -> None:
        """All ranks are at this step, which under DiLoCo they are only now and then."""

    def save(self, snapshot: Snapshot) -> None: ...

    def after_checkpoint(self) -> None:
        """It may still be on its way to the disk."""

    def awaits_evaluation(self) -> bool:
        """Of this step. A checkpoint is saved before its step's evaluation, so a resume may repeat that."""
        return False

    def extend_evaluation(self, results: Metrics) -> None:
        """The evaluation is yet to be logged, with whatever this adds to `results`."""

    def after_evaluation(self, results: Metrics) -> None: ...

    def exports(self, checkpoint: Path) -> dict[str, Checkpoint]:
        """Weights to write beside `final/`, by the name of their folder."""
        return {}

    def before_export(self) -> None:
        """The last step is saved and evaluated. An exception keeps the run from writing `final/`."""

    def at_end(self, finished: bool) -> None:
        """Unless the run failed. Not `finished`: it was stopped, and is to be resumed."""
