"""What a checkpoint keeps for `train.skip_spikes` and `train.skip_steps`."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardtrain.checkpoint.format import RECENT_NORMS, SKIP_STEPS
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.distributed.mesh import Mesh
from shardtrain.errors import UserError
from shardtrain.update.loss_scale import SpikeFilter

StepRanges = Sequence[Sequence[int]]


@dataclass(frozen=True)
class RecentNorms:
    """DiLoCo's replicas each have their own."""

    spikes: SpikeFilter
    mesh: Mesh

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values[RECENT_NORMS] = self.mesh.dp_outer.gather(list(self.spikes.recent))

    def load(self, checkpoint: Checkpoint) -> None:
        if saved := checkpoint.manifest.values.get(RECENT_NORMS):
            self.spikes.recent.extend(
                saved[self.mesh.dp_outer.index % len(saved) if self.mesh.dims.independent else 0]
            )


@dataclass(frozen=True)
class PassedOver:
    """A resume may add or remove steps that are yet to come, and no others."""

    ranges: StepRanges

    def save(self, snapshot: Snapshot) -> None:
        if self.ranges:
            snapshot.values[SKIP_STEPS] = [list(pair) for pair in self.ranges]

    def load(self, checkpoint: Checkpoint) -> None:
        saved, done = checkpoint.manifest.values.get(SKIP_STEPS, []), checkpoint.manifest.progress.step
        edges = sorted(step for first, last in (*saved, *self.ranges) for step in (first, last + 1))
        for step in edges:
            if step <= done and (was := is_among(step, saved)) != is_among(step, self.ranges):
                raise UserError(
                    f"train.skip_steps: {checkpoint.path} has {'passed over' if was else 'trained on'} step "
                    f"{step} already. Go back with --resume and a checkpoint from before that step, or with "
                    "--resume never."
                )


def is_among(step: int, ranges: StepRanges) -> bool:
    return any(first <= step <= last for first, last in ranges)
