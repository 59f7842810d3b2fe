"""Reading any range of any parameter from a checkpoint, whichever ranks wrote it, and no other bytes."""

import json
import os
import resource
import weakref
from functools import cache, cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from shardtrain.checkpoint.base_files import open_borrowed, require_base
from shardtrain.checkpoint.carried import read_carried
from shardtrain.checkpoint.checksums import Damaged, share_of_blocks, verify_blocks
from shardtrain.checkpoint.format import ASSETS, INDEX, MANIFEST, WEIGHT, rank_file
from shardtrain.checkpoint.index import SectionIndex, StoredRange
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.trees import decode, tensor_keys
from shardtrain.checkpoint.upgrades import index_of_format_1
from shardtrain.distributed.world import Group
from shardtrain.storage import RemotePath, concurrently, is_remote, local_copy
from shardtrain.weights.frozen_base import FrozenBase
from shardtrain.weights.lazy import LazyTensor
from shardtrain.weights.safetensors_file import DTYPES, bytes_of

_PIECE_BYTES = 2**23


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self.base: FrozenBase | None = None  # once the files that it refers to are found, and checked
        self._files = _RemoteRankFiles(path) if is_remote(path) else _RankFiles(path)

    @cached_property
    def assets(self) -> Path:
        """A local folder with its config and tokenizer, if it has any."""
        return local_copy(self.path / ASSETS, without=["carried.*"])

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the bytes. Reading checks nothing, so all ranks do this first."""
        files = self.manifest.files
        for name, blocks in share_of_blocks(files, rank, ranks).items():
            if not (self.path / name).resolve().is_relative_to(self.path.resolve()):
                raise Damaged.at(self.path / MANIFEST, "lists a file outside the checkpoint")
            verify_blocks(self.path / name, files[name], blocks)

    def close(self) -> None:
        """Lets go of its files, which a network file system would not remove. A read opens them again."""
        self._files.close()

    def replicas(self, section: str) -> int:
        """How many differing copies of a section there are: 0 if it was not saved."""
        return self._index[section].replicas if section in self._index else 0

    def read_weight(self, name: str) -> Tensor:
        shape = self.manifest.model.shapes[name]
        return self.read_range(name, 0, prod(shape)).view(shape)

    def read_range(
        self, name: str, start: int, stop: int, section: str = WEIGHT, replica: int | None = None
    ) -> Any:
        """A tensor, or whatever tree the section has for a range. With no `replica`, the replicas' mean."""
        if start >= stop:
            return torch.empty(0)
        if section == WEIGHT and name in self.manifest.model.borrowed:
            return self._borrowed[name].read(start, stop).float()
        replicas = range(self.replicas(section)) if replica is None else [replica]
        trees = (self._read_joined(section, name, start, stop, source) for source in replicas)
        total = next(trees)
        for count, tree in enumerate(trees, 2):  # a running mean: the replicas together may not fit
            total = tree_map(lambda mean, leaf, count=count: _mean(mean, leaf, count), total, tree)
        return total

    def stored_ranges(self, name: str, start: int, stop: int, section: str) -> list[range]:
        """The ranges that were saved and overlap this one."""
        return [range(r.start, r.stop) for r in self._index[section].overlapping(name, start, stop, 0)]

    def read_tensors(self, section: str, rank: int = 0) -> dict[str, Any]:
        """The whole tensors, or trees of them, that a rank added."""
        found = self._index[section].written_by(rank) if section in self._index else {}
        return {name: self._decode(stored) for name, stored in found.items()}

    def read_first(self, section: str, replica: int) -> Any:
        """For a section of which every rank of a replica stores the same tree, or none."""
        return self._decode(self._index[section].first(replica))

    def _read_joined(self, section: str, name: str, start: int, stop: int, replica: int) -> Any:
        """Cuts and joins the tensors that have a value for each element. The rest is the first range's."""
        found = self._index[section].overlapping(name, start, stop, replica)
        if sum(min(stop, stored.stop) - max(start, stored.start) for stored in found) != stop - start:
            raise Damaged.at(self.path, f"does not hold each element of the {section} of {name} once")
        if (found[0].start, found[0].stop) == (start, stop):
            return self._decode(found[0])
        keys = zip(*(tensor_keys(stored.tree) for stored in found), strict=True)

        def join(first_key: str) -> Tensor:
            sources = list(zip(found, next(keys), strict=True))
            if any(stored.tensors[key]["shape"] != [stored.stop - stored.start] for stored, key in sources):
                return self._read_tensor(found[0], first_key)
            joined = torch.empty(stop - start, dtype=DTYPES[found[0].tensors[first_key]["dtype"]])
            memory, width, reads = bytes_of(joined), joined.itemsize, []
            for stored, key in sources:
                first, last = max(start, stored.start), min(stop, stored.stop)
                target = memory[(first - start) * width : (last - start) * width]
                reads.append(_Read.of(target, stored, key, skip=(first - stored.start) * width))
            self._files.read(reads)
            return joined

        return decode(found[0].tree, join)

    def _decode(self, stored: StoredRange) -> Any:
        return decode(stored.tree, lambda key: self._read_tensor(stored, key))

    def _read_tensor(self, stored: StoredRange, key: str) -> Tensor:
        tensor = torch.empty(stored.tensors[key]["shape"], dtype=DTYPES[stored.tensors[key]["dtype"]])
        self._files.read([_Read.of(bytes_of(tensor), stored, key)])
        return tensor

    def carried(self) -> dict[str, LazyTensor]:
        """The tensors of the source's files that the model does not hold, by their keys there."""
        model = self.manifest.model
        borrowed = {key: self._borrowed[key] for key in model.borrowed if key not in model.shapes}
        return borrowed | read_carried(self.path / ASSETS)

    def find_base(self, moved_to: str | None = None, ranks: Group | None = None) -> FrozenBase | None:
        if self.base is None and (base := self.manifest.model.base) and base.borrowed:
            self.base = require_base(base, self.path, moved_to, ranks)
        return self.base

    @cached_property
    def _borrowed(self) -> dict[str, LazyTensor]:
        base = self.find_base()
        return open_borrowed(base, self.assets) if base else {}

    @cached_property
    def _index(self) -> dict[str, SectionIndex]:
        if self.manifest.version == 1:
            stored = index_of_format_1(self.path, self.manifest.world_size)
        else:
            stored = json.loads((self.path / INDEX).read_bytes())
        return {name: SectionIndex(section) for name, section in stored.items()}


class _Read(NamedTuple):
    target: memoryview
    rank: int
    offset: int

    @classmethod
    def of(cls, target: memoryview, stored: StoredRange, key: str, skip: int = 0) -> "_Read":
        return cls(
            target, stored.holder["rank"], stored.holder["offset"] + stored.tensors[key]["offset"] + skip
        )


class _RemoteRankFiles:
    """Asks for many pieces at once, since a store is slow to answer each."""

    def __init__(self, folder: RemotePath) -> None:
        self._file = cache(lambda rank: (folder / rank_file(rank)).with_status())

    def read(self, reads: list[_Read]) -> None:
        pieces = (
            _Read(target[start : start + _PIECE_BYTES], rank, offset + start)
            for target, rank, offset in reads
            for start in range(0, len(target), _PIECE_BYTES)
        )
        concurrently(self._read_piece, pieces)

    def _read_piece(self, read: _Read) -> None:
        content = (file := self._file(read.rank)).read_range(read.offset, read.offset + len(read.target))
        if len(content) < len(read.target):
            raise Damaged.at(file, "ends too soon")
        read.target[:] = content

    def close(self) -> None:
        self._file.cache_clear()


class _RankFiles:
    """Opens each file once, as far as the limit on open files allows."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptors: dict[int, int] = {}
        self._most = max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4)
        weakref.finalize(self, _close_all, self._descriptors)

    def read(self, reads: list[_Read]) -> None:
        for read in reads:
            self._read_into(*read)

    def _read_into(self, target: memoryview, rank: int, offset: int) -> None:
        if rank not in self._descriptors:
            if len(self._descriptors) >= self._most:
                os.close(self._descriptors.popitem()[1])  # reads go round the files, so the newest can wait
            self._descriptors[rank] = os.open(self._folder / rank_file(rank), os.O_RDONLY)
        while target:
            if not (count := os.preadv(self._descriptors[rank], [target], offset)):
                raise Damaged.at(self._folder / rank_file(rank), "ends too soon")
            target, offset = target[count:], offset + count

    def close(self) -> None:
        _close_all(self._descriptors)


def _close_all(descriptors: dict[int, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def _mean(mean: Any, leaf: Any, count: int) -> Any:
    return mean.lerp_(leaf, 1 / count) if isinstance(mean, Tensor) and mean.is_floating_point() else mean
