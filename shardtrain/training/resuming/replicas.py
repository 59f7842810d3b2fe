"""What DiLoCo adds to a checkpoint, and what a run with other replicas, or without `sync`, makes of that."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardtrain.checkpoint.format import OUTER_MOMENTUM, OUTER_RESIDUAL, OWN_WEIGHT, REPLICAS, StoredReplica
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Placement, Snapshot
from shardtrain.config.problems import counted
from shardtrain.distributed.shard import Shard
from shardtrain.errors import UserError
from shardtrain.terminal import log
from shardtrain.training.job import Job
from shardtrain.update.diloco import DiLoCo


def predecessor(checkpoint: Checkpoint, section: str, placement: Placement) -> int | None:
    """The saved replica whose optimizer state this one takes up. None: the mean of them all."""
    if (before := checkpoint.replicas(section)) == placement.replicas:
        return placement.replica
    if section == OUTER_RESIDUAL:  # the mean is what the shared weights are still owed
        return None
    if checkpoint.manifest.identity["optimizer.name"] == "demo":
        log.warning(
            f"DeMo had {before} replicas and now has {placement.replicas}. Each starts from "
            "the mean of the old residuals, and the run will differ from an unbroken one."
        )
        return None
    sound = _sound_replicas(checkpoint)  # a mean would do for AdamW, but not for SOAP's eigenvectors
    return sound[placement.replica % len(sound)]


@dataclass(frozen=True)
class Replicas:
    """The section `WEIGHT` has the shared weights, which are what all other readers of a checkpoint want."""

    job: Job
    equal: Placement  # of what is the same in every replica
    differing: Placement

    def save(self, snapshot: Snapshot) -> None:
        updater = self.job.updater
        if not isinstance(diloco := updater.agreement, DiLoCo):
            return
        snapshot.add_shards(OUTER_MOMENTUM, diloco.momentum, self.equal)
        if not diloco.is_synced:
            snapshot.add_shards(OWN_WEIGHT, diloco.own, self.differing)
        mine = StoredReplica(finite=diloco.replica_is_finite(), loss_scale=updater.loss_scale.state_dict())
        snapshot.values[REPLICAS] = self.job.backend.mesh.dp_outer.gather(mine)

    def load(self, checkpoint: Checkpoint) -> None:
        job, saved = self.job, checkpoint.manifest.values.get(REPLICAS)
        if saved is None:
            return
        diloco = job.updater.agreement if isinstance(job.updater.agreement, DiLoCo) else None
        is_same = diloco is not None and len(saved) == self.differing.replicas
        sources = [self.differing.replica] if is_same else _sound_replicas(checkpoint)
        job.updater.loss_scale.load_state_dict(
            saved[sources[self.differing.replica % len(sources)]]["loss_scale"]
        )
        is_synced = not checkpoint.replicas(OWN_WEIGHT)
        if not is_synced:
            self._require_a_step(checkpoint)
            _read_mean(checkpoint, OWN_WEIGHT, sources, [s for s in job.backend.shards if s.trainable])
            job.adopt_weights()
        if diloco is not None:
            diloco.is_synced = is_synced
            _read_mean(checkpoint, OUTER_MOMENTUM, [0], diloco.momentum)
        if not is_same:
            log.warning(self._describe_change(len(saved), len(sources), is_synced, diloco is not None))

    def _require_a_step(self, checkpoint: Checkpoint) -> None:
        if (step := checkpoint.manifest.progress.step) == self.job.steps:
            raise UserError(
                f"train: the run is to end at step {step}, but {checkpoint.path} lies between two syncs, so "
                "its replicas have yet to agree. Ask for at least one more step."
            )

    def _describe_change(self, before: int, sound: int, is_synced: bool, goes_on: bool) -> str:
        weights = "the shared weights" if is_synced else "the mean of the old replicas' weights"
        if sound < before:
            weights += f" (without the {before - sound} that had diverged)"
        if not goes_on:
            return (
                f"Leaving DiLoCo. Training goes on from {weights}, with the first replica's optimizer state. "
                "The outer momentum is dropped."
            )
        return (
            f"DiLoCo had {counted(before, 'replica')} and now has {self.differing.replicas}. Each starts "
            f"from {weights}, and they take the old optimizer states in turn. The shared weights and the "
            "outer momentum are kept. The run will differ from an unbroken one."
        )


def _sound_replicas(checkpoint: Checkpoint) -> list[int]:
    if (saved := checkpoint.manifest.values.get(REPLICAS)) is None:
        return [0]
    if sound := [index for index, replica in enumerate(saved) if replica["finite"]]:
        return sound
    raise UserError(f"No replica in {checkpoint.path} has finite weights. Resume from an earlier checkpoint.")


def _read_mean(checkpoint: Checkpoint, section: str, replicas: Sequence[int], shards: list[Shard]) -> None:
    for shard in shards:
        # The section lacks a parameter that was frozen then.
        if len(shard.weight) and checkpoint.stored_ranges(shard.name, shard.start, shard.stop, section):
            values = (
                checkpoint.read_range(shard.name, shard.start, shard.stop, section, r) for r in replicas
            )
            shard.weight.copy_(sum(values, next(values)) / len(replicas))
