"""The collectives that follow the owner exchange's routes. Each is started, and later waited for."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Group
from shardtrain.update.routes import ReplicaRoute, Segment, ShardRoute

Wait = Callable[[], None]

# torch has renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class LocalBucket:
    """The bucket of an owner that holds the whole model. It works on the shards, and nothing travels."""

    def __init__(self, route: ShardRoute, shards: Mapping[str, Shard]) -> None:
        self.pieces, self._shards = route.pieces, shards
        self._segments = [Segment(piece, piece.start, piece.start + piece.length) for piece in self.pieces]
        self.weights = self._shaped(_weights(shards, self._segments))

    def collect_gradients(self) -> Callable[[], list[Tensor]]:
        return lambda: self._shaped(_gradients(self._shards, self._segments))

    def return_weights(self) -> Wait:
        return lambda: None

    def _shaped(self, views: list[Tensor]) -> list[Tensor]:
        return [view.view(piece.shape) for view, piece in zip(views, self.pieces, strict=True)]


class ShardedBucket:
    """An owner's whole tensors for one round, and the all-to-alls between them and the shards."""

    def __init__(self, route: ShardRoute, shards: Mapping[str, Shard], dp_shard: Group) -> None:
        self.pieces, self._route, self._shards, self._group = route.pieces, route, shards, dp_shard
        self._blank = next(iter(shards.values())).weight.new_empty(0)
        self._held_weights = _weights(shards, route.held.segments)
        self.weights = self._collect(self._held_weights)()
        self._owned_weights = self._owned_views(self.weights)

    def collect_gradients(self) -> Callable[[], list[Tensor]]:
        """Starts the transfer. The result waits for it, and gives the bucket's whole gradients."""
        return self._collect(_gradients(self._shards, self._route.held.segments))

    def return_weights(self) -> Wait:
        arrive = self._all_to_all(self._owned_weights, self._route.owned.sizes, self._route.held.sizes)
        return lambda: _unpack(arrive(), self._held_weights)

    def _collect(self, held: list[Tensor]) -> Callable[[], list[Tensor]]:
        arrive = self._all_to_all(held, self._route.held.sizes, self._route.owned.sizes)

        def assemble() -> list[Tensor]:
            whole = [self._blank.new_empty(piece.shape) for piece in self.pieces]
            _unpack(arrive(), self._owned_views(whole))
            return whole

        return assemble

    def _all_to_all(self, views: list[Tensor], sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        outgoing, incoming = torch.cat([self._blank, *views]), self._blank.new_empty(sum(received))
        work = dist.all_to_all_single(incoming, outgoing, received, sent, self._group.handle, async_op=True)

        def arrive() -> Tensor:
            assert work is not None
            work.wait()
            return incoming

        return arrive

    def _owned_views(self, whole: list[Tensor]) -> list[Tensor]:
        flat = {piece: tensor.view(-1) for piece, tensor in zip(self.pieces, whole, strict=True)}
        return [_view(flat[owned.piece], owned.piece.start, owned) for owned in self._route.owned.segments]


class ReplicatedBucket:
    """New weights that one replica or another has stepped, and that all of them need."""

    def __init__(self, route: ReplicaRoute, shards: Mapping[str, Shard], dp_replicate: Group) -> None:
        self._route, self._group = route, dp_replicate
        self._weights, self._stepped = _weights(shards, route.segments), _weights(shards, route.stepped)
        self._blank = self._weights[0].new_empty(0)
        self._length = sum(segment.length for segment in route.segments)

    def share_weights(self) -> Wait:
        route, group = self._route, self._group
        part, outgoing = self._blank.new_empty(route.part), torch.cat([self._blank, *self._stepped])
        dist.all_to_all_single(
            part[: sum(route.received)], outgoing, route.received, route.sent, group.handle
        )
        gathered = part.new_empty(route.part * group.size)
        work = _all_gather(gathered, part, group.handle, async_op=True)

        def finish() -> None:
            assert work is not None
            work.wait()
            _unpack(gathered[: self._length], self._weights)

        return finish


def _weights(shards: Mapping[str, Shard], segments: Sequence[Segment]) -> list[Tensor]:
    return [_view((shard := shards[each.piece.name]).weight, shard.start, each) for each in segments]


def _gradients(shards: Mapping[str, Shard], segments: Sequence[Segment]) -> list[Tensor]:
    return [_view((shard := shards[each.piece.name]).grad, shard.start, each) for each in segments]


def _view(flat: Tensor | None, offset: int, segment: Segment) -> Tensor:
    """The segment within a tensor that holds a parameter's elements from `offset` on."""
    assert flat is not None
    return flat[segment.start - offset : segment.stop - offset]


def _unpack(packed: Tensor, views: list[Tensor]) -> None:
    if views:
        torch._foreach_copy_(views, packed.split([len(view) for view in views]))
