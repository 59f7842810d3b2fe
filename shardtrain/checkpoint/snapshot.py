"""What one rank contributes to a checkpoint."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from shardtrain.checkpoint.trees import Unsaveable, encode
from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Layout
from shardtrain.update.local_optimizer import LocalOptimizer


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def host_tensor_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)


@dataclass
class Snapshot:
    """Tensors, and an index that says which range of which parameter each belongs to."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    index: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: {"weights": [], "state": []})
    unsaved: str | None = None

    def add_weights(self, shards: list[Shard], layout: Layout) -> None:
        copy_index, copies = layout.world.rank // layout.copy.size, layout.world.size // layout.copy.size
        for shard in shards[copy_index::copies]:  # the copies are equal, so they share the writing
            if len(shard.weight):
                self.tensors[key := f"weight/{shard.name}"] = shard.weight
                self.index["weights"].append(_range(shard.name, shard.start, shard.weight) | {"key": key})

    def add_buffers(self, prefix: str, buffers: dict[str, Tensor]) -> None:
        self.tensors |= {f"{prefix}/{name}": buffer for name, buffer in buffers.items()}

    def add_state(self, optimizers: list[LocalOptimizer], layout: Layout, mirrored: bool) -> None:
        """`mirrored`: every mirror holds this same state, as with AdamW under DDP."""
        pairs = [pair for local in optimizers for pair in zip(local.parts, local.export_state(), strict=True)]
        if mirrored:
            pairs = pairs[layout.mirrors.index :: layout.mirrors.size]

        keys: dict[Tensor, str] = {}  # what all parts share is stored once

        def store(tensor: Tensor) -> str:
            self.tensors[key := keys.setdefault(tensor, f"state/{len(self.tensors)}")] = tensor.detach()
            return key

        try:
            self.index["state"] = [
                _range(part.name, part.start, part.weight)
                | {"team": layout.peers.index, "tree": encode(vars(state), store)}
                for part, state in pairs
            ]
        except Unsaveable as reason:
            self.unsaved = str(reason)

    def copy_to_host(self, reuse: dict[str, Tensor]) -> None:
        """Detach from the live tensors. `reuse` is the last snapshot's memory, which is mapped and pinned."""
        on_gpu = False
        for key, tensor in self.tensors.items():
            target = reuse.get(key)
            if target is None or (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
                target = host_tensor_like(tensor)
            on_gpu |= tensor.is_cuda
            self.tensors[key] = target.copy_(tensor, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize()

    def write(self, path: Path) -> None:
        # safetensors refuses tensors that overlap, as an optimizer's may; views that are apart are fine.
        tensors, starts = {}, set()
        for key, tensor in self.tensors.items():
            tensors[key] = tensor.clone() if tensor.data_ptr() in starts else tensor.contiguous()
            starts.add(tensor.data_ptr())
        save_file(tensors, path, metadata={"index": json.dumps(self.index)})


def _range(name: str, start: int, tensor: Tensor) -> dict[str, Any]:
    return {"name": name, "start": start, "length": tensor.numel()}
