"""The collectives that follow the owner exchange's routes. Each is started, and later waited for."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardtrain.distributed.shard import Range, Shard
from shardtrain.distributed.world import Group
from shardtrain.update.routes import Chunk, ReplicaRoute, ShardRoute

Wait = Callable[[], None]

# torch has renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class LocalBucket:
    """The bucket of an owner that holds all of its chunks. It works on the shards, and nothing travels."""

    def __init__(self, chunks: Sequence[Chunk], shards: Mapping[str, Shard]) -> None:
        self.chunks, self._shards = chunks, shards
        self.owned = _as_shards(self.chunks, _weights(shards, self.chunks), shards)

    def collect_gradients(self) -> Callable[[], list[Tensor]]:
        grads = _gradients(self._shards, self.chunks)
        return lambda: [grad.view(chunk.shape) for grad, chunk in zip(grads, self.chunks, strict=True)]

    def return_weights(self) -> Wait:
        return lambda: None

    def reload_weights(self) -> None:
        pass


class ShardedBucket:
    """An owner's whole tensors for one round, and the all-to-alls between them and the shards."""

    def __init__(self, route: ShardRoute, shards: Mapping[str, Shard], within: Group) -> None:
        self.chunks, self._route, self._shards, self._group = route.chunks, route, shards, within
        self._blank = next(iter(shards.values())).weight.new_empty(0)
        self._held_weights = _weights(shards, route.held.ranges)
        self._places = _places(route.owned.ranges, self.chunks)
        whole = self._collect(self._held_weights)()
        self._owned_weights = self._owned_views(whole)
        self.owned = _as_shards(self.chunks, whole, shards)

    def collect_gradients(self) -> Callable[[], list[Tensor]]:
        """Starts the transfer. The result waits for it, and gives the bucket's whole gradients."""
        return self._collect(_gradients(self._shards, self._route.held.ranges))

    def return_weights(self) -> Wait:
        arrive = self._all_to_all(self._owned_weights, self._route.owned.sizes, self._route.held.sizes)
        return lambda: _unpack(arrive(), self._held_weights)

    def reload_weights(self) -> None:
        arrive = self._all_to_all(self._held_weights, self._route.held.sizes, self._route.owned.sizes)
        _unpack(arrive(), self._owned_weights)

    def _collect(self, held: list[Tensor]) -> Callable[[], list[Tensor]]:
        arrive = self._all_to_all(held, self._route.held.sizes, self._route.owned.sizes)

        def assemble() -> list[Tensor]:
            whole = [self._blank.new_empty(chunk.shape) for chunk in self.chunks]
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
        flat = [tensor.view(-1) for tensor in whole]
        return [_view(flat[index], self.chunks[index].start, owned) for index, owned in self._places]


class ReplicatedBucket:
    """New weights that one replica or another has stepped, and that all of them need."""

    def __init__(self, route: ReplicaRoute, shards: Mapping[str, Shard], dp_replicate: Group) -> None:
        self._route, self._group = route, dp_replicate
        self._weights, self._stepped = _weights(shards, route.ranges), _weights(shards, route.stepped)
        self._blank = self._weights[0].new_empty(0)
        self._length = sum(each.length for each in route.ranges)

    def share_weights(self) -> Wait:
        route, group = self._route, self._group
        split, outgoing = self._blank.new_empty(route.split), torch.cat([self._blank, *self._stepped])
        dist.all_to_all_single(
            split[: sum(route.received)], outgoing, route.received, route.sent, group.handle
        )
        gathered = split.new_empty(route.split * group.size)
        work = _all_gather(gathered, split, group.handle, async_op=True)

        def finish() -> None:
            assert work is not None
            work.wait()
            _unpack(gathered[: self._length], self._weights)

        return finish


def _as_shards(chunks: Sequence[Chunk], weights: list[Tensor], held: Mapping[str, Shard]) -> list[Shard]:
    return [
        Shard(chunk.name, held[chunk.name].shape, chunk.start, weight.view(-1))
        for chunk, weight in zip(chunks, weights, strict=True)
    ]


def _places(ranges: Sequence[Range], chunks: Sequence[Chunk]) -> list[tuple[int, Range]]:
    """Each range, with the index of the chunk that it lies in."""
    starts = sorted((chunk.name, chunk.start, index) for index, chunk in enumerate(chunks))
    after = [bisect_right(starts, (each.name, each.start, len(chunks))) for each in ranges]
    return [(starts[place - 1][2], each) for place, each in zip(after, ranges, strict=True)]


def _weights(shards: Mapping[str, Shard], ranges: Sequence[Range]) -> list[Tensor]:
    return [_view((shard := shards[each.name]).weight, shard.start, each) for each in ranges]


def _gradients(shards: Mapping[str, Shard], ranges: Sequence[Range]) -> list[Tensor]:
    return [_view((shard := shards[each.name]).grad, shard.start, each) for each in ranges]


def _view(flat: Tensor | None, offset: int, elements: Range) -> Tensor:
    """The range within a tensor that holds a parameter's elements from `offset` on."""
    assert flat is not None
    return flat[elements.start - offset : elements.stop - offset]


def _unpack(packed: Tensor, views: list[Tensor]) -> None:
    if views:
        torch._foreach_copy_(views, packed.split([len(view) for view in views]))
