"""What one rank contributes to a checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtrain.backends.pinned import host_tensors_like
from shardtrain.checkpoint.checksums import block_size_for, checksums
from shardtrain.checkpoint.format import Holder, Record, StoredFile, StoredTensor, Table
from shardtrain.checkpoint.trees import encode, tensor_keys
from shardtrain.distributed.shard import Range, Shard
from shardtrain.storage import is_remote
from shardtrain.weights.lazy import LazyTensor
from shardtrain.weights.safetensors_file import CODES, TensorFile


@dataclass(frozen=True)
class Placement:
    """How this rank's values relate to those of the other ranks. The saver assumes nothing beyond it."""

    shard: int = 0  # its place in `mesh.replica`
    replica: int = 0  # its place among the `replicas` whose values differ, and which so are all stored
    replicas: int = 1
    writer: int = 0  # its place among the `writers` whose values are equal, and which so share the writing
    writers: int = 1


class Snapshot:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._sections: dict[str, tuple[Placement, list[Record]]] = {}
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Any] = {}  # JSON that is the same on every rank
        self.unsaved: str | None = None  # why the optimizer's state is left out

    def add_shards(self, section: str, shards: Sequence[Shard], placement: Placement) -> None:
        """Tensors with a value for each weight: the weights themselves, an average of them, a momentum."""
        self.add_ranges(section, {shard.range: shard.weight for shard in shards}, placement)
        for key, tensor in self.tensors.items():  # a frozen weight is held in fewer bits than it is stored in
            if key.startswith(f"{section}/") and tensor.dtype != torch.float32:
                self.tensors[key] = tensor.cpu().float()

    def add_ranges(self, section: str, values: Mapping[Range, Any], placement: Placement) -> None:
        """Each value is a tree of tensors and plain values. Raises `Unsaveable`, and then adds nothing."""
        keys: dict[Tensor, str] = {}  # what several ranges share is stored once
        records = []
        for elements, value in list(values.items())[placement.writer :: placement.writers]:
            name, start, length = elements.name, elements.start, elements.length

            def store(tensor: Tensor, name: str = name, value: Any = value) -> str:
                return keys.setdefault(tensor, f"{section}/{name if tensor is value else len(keys)}")

            if length:
                given = None if start == placement.shard * length else start
                records.append(Record(name=name, start=given, length=length, tree=encode(value, store)))
        self.tensors |= {key: tensor.detach() for tensor, key in keys.items()}
        self._sections[section] = placement, records

    def add_tensors(self, section: str, tensors: Mapping[str, Tensor]) -> None:
        """Whole tensors that are this rank's own."""
        self.tensors |= {f"{section}/{name}": tensor.detach() for name, tensor in tensors.items()}
        records = [
            Record(name=name, start=0, length=tensor.numel(), tree={"tensor": f"{section}/{name}"})
            for name, tensor in tensors.items()
        ]
        self._sections[section] = Placement(), records

    def drop(self, *sections: str) -> None:
        self._sections = {name: content for name, content in self._sections.items() if name not in sections}
        self.tensors = {
            k: tensor for k, tensor in self.tensors.items() if k.partition("/")[0] not in sections
        }

    def copy_to_host(self, reuse: dict[str, Tensor]) -> None:
        """Detach from the live tensors. `reuse` is the last snapshot's memory, which is mapped and pinned."""
        on_gpu = any(tensor.is_cuda for tensor in self.tensors.values())
        lacking = {
            key: tensor
            for key, tensor in self.tensors.items()
            if key not in reuse or (reuse[key].shape, reuse[key].dtype) != (tensor.shape, tensor.dtype)
        }
        targets = reuse | dict(zip(lacking, host_tensors_like(list(lacking.values())), strict=True))
        self.tensors = {key: targets[key].copy_(t, non_blocking=True) for key, t in self.tensors.items()}
        if on_gpu:
            torch.cuda.synchronize()

    def file(self) -> TensorFile:
        return TensorFile({key: _in_place(tensor) for key, tensor in self.tensors.items()})

    def write(self, path: Path) -> StoredFile:
        file = self.file()
        block_size = block_size_for(file.size, self._world_size)
        if is_remote(path):  # an upload may have to start again
            path.upload(file.chunks)
            return checksums(file.chunks(), block_size)

        def written() -> Iterator[memoryview]:
            with path.open("wb") as output:
                for chunk in file.chunks():
                    output.write(chunk)
                    yield chunk

        return checksums(written(), block_size)

    def tables(self) -> dict[str, tuple[Holder, Table]]:
        """Its part of each section of the index. The tables get their numbers when all ranks' are merged."""
        offsets, found = self.file().offsets, {}
        for section, (placement, records) in self._sections.items():
            tensors = {key: self.tensors[key] for record in records for key in tensor_keys(record["tree"])}
            first = min((offsets[key] for key in tensors), default=0)
            stored = {
                key: StoredTensor(dtype=CODES[t.dtype], shape=list(t.shape), offset=offsets[key] - first)
                for key, t in tensors.items()
            }
            holder = Holder(
                rank=self._rank, shard=placement.shard, replica=placement.replica, table=0, offset=first
            )
            found[section] = holder, Table(records=records, tensors=stored)
        return found


def _in_place(tensor: Tensor) -> LazyTensor:
    """Its ranges are only written out, so they need not be copies."""
    return LazyTensor(tensor.shape, tensor.dtype, lambda start, stop: tensor.reshape(-1)[start:stop])
