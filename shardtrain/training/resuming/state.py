"""The parts of a run that carry over a resume. Each saves and loads its own state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardtrain.checkpoint.format import (
    BATCH_CUT,
    BUFFER,
    EXTRA_STATE,
    HEALTH,
    LOSS_SCALE,
    OUTER_RESIDUAL,
    OWN_BUFFER,
    STATE,
    TRAINING_WEIGHT,
    USERS_SHARED,
    USERS_STATE,
    WEIGHT,
    StoredState,
)
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Placement, Snapshot
from shardtrain.checkpoint.trees import Unsaveable
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Range, Shard
from shardtrain.distributed.world import Group, World
from shardtrain.errors import UserError
from shardtrain.models.buffers import average_buffers, load_buffers, saved_buffers, with_extra_state
from shardtrain.training.job import Job
from shardtrain.training.resuming.data import StreamBookmarks
from shardtrain.training.resuming.replicas import Replicas, predecessor
from shardtrain.training.skipping import PassedOver, RecentNorms
from shardtrain.update.diloco import DiLoCo
from shardtrain.update.local_optimizer import LocalOptimizer, ShardState
from shardtrain.update.users.state import SortedState


class Component(Protocol):
    """All ranks call these together."""

    def save(self, snapshot: Snapshot) -> None: ...

    def load(self, checkpoint: Checkpoint) -> None: ...


def components(job: Job, with_optimizer: bool = True) -> list[Component]:
    updater = job.updater
    return [
        Weights(job, weight_placement(job.backend.mesh), resumes_optimizer=with_optimizer),
        *([optimizer_state(job)] if with_optimizer else []),
        Buffers(job.backend.objective.model, job.world),
        ExtraState(job.backend.objective.model, job.world),
        Values(LOSS_SCALE, updater.loss_scale),
        *_of_replicas(job),
        *([RecentNorms(updater.spikes, job.backend.mesh)] if updater.spikes else []),
        StreamBookmarks(job.feed),
        PassedOver(job.plan.recipe.train.skip_steps),
        Values(HEALTH, job.health),
        Values(BATCH_CUT, job.cut),
    ]


def optimizer_state(job: Job, ranks: Group | None = None) -> Component:
    updater = job.updater
    elementwise = updater.method.needs == "elements"
    placement = _placement(job.backend.mesh, replicas_differ=True, has_owners=not elementwise)
    built_in = Optimizers(updater.optimizers, elementwise, placement)
    if updater.finding is None:
        return built_in
    return UsersOptimizers(
        updater.optimizers, placement, updater.finding.unresumable, ranks or job.world.everyone, built_in
    )


def why_unsaved(job: Job) -> str | None:
    """Why the optimizer's state cannot be saved, if it cannot. All ranks that step together must ask."""
    snapshot = Snapshot(job.world.rank, job.world.size)
    optimizer_state(job, job.backend.mesh.in_step).save(snapshot)
    return snapshot.unsaved


def _of_replicas(job: Job) -> Iterator[Component]:
    mesh, agreement = job.backend.mesh, job.updater.agreement
    yield Replicas(job, weight_placement(mesh), _placement(mesh, replicas_differ=True, has_owners=False))
    if isinstance(agreement, DiLoCo) and job.plan.recipe.sync.compression_bits:
        owners = _placement(mesh, replicas_differ=True, has_owners=True)
        yield Optimizers(agreement.compressors, False, owners, OUTER_RESIDUAL)


def weight_placement(mesh: Mesh) -> Placement:
    """Of the shared weights, which are equal in all replicas even where their optimizers differ."""
    return _placement(mesh, replicas_differ=False, has_owners=False)


def _placement(mesh: Mesh, replicas_differ: bool, has_owners: bool) -> Placement:
    """`replicas_differ`: along `dp_outer`. Ranks with equal values share the writing."""
    shard, outer, equal = mesh.replica.index, mesh.dp_outer, mesh.dp_replicate
    replica, replicas, writer, writers = outer.index, outer.size, equal.index, equal.size
    if not replicas_differ:
        replica, replicas, writer, writers = 0, 1, replica * writers + writer, replicas * writers
    if has_owners:
        writer, writers = 0, 1
    return Placement(shard, replica, replicas, writer, writers)


@dataclass(frozen=True)
class Weights:
    """The section `WEIGHT` has those to evaluate, which are what all other readers of a checkpoint want."""

    job: Job
    placement: Placement
    resumes_optimizer: bool

    def save(self, snapshot: Snapshot) -> None:
        shards = [shard for shard in self.job.shared_shards if shard.name not in self.job.record.borrowed]
        if evaluated := self.job.updater.evaluation_weights():
            snapshot.add_shards(TRAINING_WEIGHT, [s for s in shards if s.name in evaluated], self.placement)
            shards = [replace(shard, weight=evaluated.get(shard.name, shard.weight)) for shard in shards]
        snapshot.add_shards(WEIGHT, shards, self.placement)

    def load(self, checkpoint: Checkpoint) -> None:
        """The backend was built from `WEIGHT`, and a new optimizer starts from those."""
        if self.resumes_optimizer and checkpoint.replicas(TRAINING_WEIGHT):
            for shard in (shard for shard in self.job.backend.shards if shard.trainable):
                shard.weight.copy_(
                    checkpoint.read_range(shard.name, shard.start, shard.stop, TRAINING_WEIGHT)
                )
            self.job.adopt_weights()


@dataclass(frozen=True)
class Optimizers:
    optimizers: Sequence[LocalOptimizer]
    elementwise: bool
    placement: Placement
    section: str = STATE

    def save(self, snapshot: Snapshot) -> None:
        ranges = {
            shard.range: _stored(state)
            for optimizer in self.optimizers
            for shard, state in zip(optimizer.shards, optimizer.export_state(), strict=True)
        }
        snapshot.add_ranges(self.section, ranges, self.placement)

    def load(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.replicas(self.section):
            return
        replica = predecessor(checkpoint, self.section, self.placement)
        for optimizer in self.optimizers:
            optimizer.import_state(partial(self._read, checkpoint, replica, optimizer))

    def _read(
        self, checkpoint: Checkpoint, replica: int | None, optimizer: LocalOptimizer, shard: Shard
    ) -> ShardState:
        def read(elements: range) -> ShardState:
            stored = checkpoint.read_range(shard.name, elements.start, elements.stop, self.section, replica)
            stored = tree_map_only(Tensor, lambda tensor: tensor.to(shard.weight.device), stored)
            return ShardState(stored["own"], stored["group"], stored["shared"], stored["attributes"])

        wanted = range(shard.start, shard.stop)
        saved = checkpoint.stored_ranges(shard.name, wanted.start, wanted.stop, self.section)
        if not saved:  # the parameter was frozen then
            return ShardState()
        if self.elementwise or saved == [wanted]:
            return read(wanted)
        return optimizer.recut_state(shard, saved[0].start, list(map(read, saved)))


@dataclass(frozen=True)
class UsersOptimizers:
    optimizers: Sequence[LocalOptimizer]
    placement: Placement
    unresumable: str | None  # as a trial has found
    ranks: Group
    as_earlier_releases: Optimizers

    def save(self, snapshot: Snapshot) -> None:
        """Where one rank cannot, none stores any state: the weights are saved all the same."""
        reason = None
        try:
            states = [optimizer.export_users_state() for optimizer in self.optimizers]
            ranges = {
                shard.range: state.by_parameter[shard.name]
                for optimizer, state in zip(self.optimizers, states, strict=True)
                for shard in optimizer.shards
            }
            snapshot.add_ranges(USERS_STATE, ranges, self.placement)
            shared = {Range("", 0, 1): state.shared for state in states[:1]}
            snapshot.add_ranges(USERS_SHARED, shared, self.placement)
        except (Unsaveable, UserError) as error:
            reason = str(error)
        snapshot.unsaved = next(filter(None, self.ranks.gather(reason)), self.unresumable)
        if snapshot.unsaved:
            snapshot.drop(USERS_STATE, USERS_SHARED)

    def load(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.replicas(USERS_STATE):
            self.as_earlier_releases.load(checkpoint)
            return
        replica = predecessor(checkpoint, USERS_STATE, self.placement) or 0
        for optimizer in self.optimizers:
            by_parameter = {
                shard.name: checkpoint.read_range(shard.name, shard.start, shard.stop, USERS_STATE, replica)
                for shard in optimizer.shards
                if checkpoint.stored_ranges(shard.name, shard.start, shard.stop, USERS_STATE)
            }
            optimizer.import_users_state(
                SortedState(by_parameter, checkpoint.read_first(USERS_SHARED, replica))
            )


def _stored(state: ShardState) -> StoredState:
    return {"own": state.own, "group": state.group, "shared": state.shared, "attributes": state.attributes}


@dataclass(frozen=True)
class Buffers:
    """Their mean serves an export and another rank count. With the same ranks, each gets its own back."""

    model: nn.Module
    world: World

    def save(self, snapshot: Snapshot) -> None:
        agreed, mine = average_buffers(self.model, self.world), saved_buffers(self.model)
        if self.world.is_first:
            snapshot.add_tensors(BUFFER, agreed)
        differing = {name: value for name, value in mine.items() if not torch.equal(value, agreed[name])}
        snapshot.add_tensors(OWN_BUFFER, differing)

    def load(self, checkpoint: Checkpoint) -> None:
        values = checkpoint.read_tensors(BUFFER)
        if checkpoint.manifest.world_size == self.world.size:
            values |= checkpoint.read_tensors(OWN_BUFFER, self.world.rank)
        load_buffers(self.model, values, self.world.device)


@dataclass(frozen=True)
class ExtraState:
    """What modules add to `state_dict()` through `get_extra_state`. Each rank keeps its own."""

    model: nn.Module
    world: World

    def save(self, snapshot: Snapshot) -> None:
        ranges = {
            Range(name, 0, 1): module.get_extra_state()
            for name, module in with_extra_state(self.model).items()
        }
        try:
            if ranges:
                snapshot.add_ranges(EXTRA_STATE, ranges, Placement())
        except Unsaveable as reason:
            raise UserError(f"model: what get_extra_state returns cannot be saved: {reason}.") from None

    def load(self, checkpoint: Checkpoint) -> None:
        rank = self.world.rank if checkpoint.manifest.world_size == self.world.size else 0
        modules = with_extra_state(self.model)
        for name, state in checkpoint.read_tensors(EXTRA_STATE, rank).items():
            if name in modules:
                modules[name].set_extra_state(tree_map_only(Tensor, lambda x: x.to(self.world.device), state))


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Values:
    """State that is plain JSON, and the same on every rank."""

    key: str
    source: Stateful

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values[self.key] = self.source.state_dict()

    def load(self, checkpoint: Checkpoint) -> None:
        if self.key in checkpoint.manifest.values:
            self.source.load_state_dict(checkpoint.manifest.values[self.key])
