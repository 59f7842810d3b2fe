"""Reading any range of any parameter from a checkpoint, whichever ranks wrote it."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils._pytree import tree_map

from shardtrain.checkpoint.manifest import Damaged, Manifest
from shardtrain.checkpoint.snapshot import rank_file
from shardtrain.checkpoint.trees import decode
from shardtrain.update.local_optimizer import Part, PartState

Record = dict[str, Any]


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)

    def verify(self, names: Iterable[str] | None = None) -> None:
        for name in self.manifest.files if names is None else names:
            self.manifest.files[name].verify(self.path / name)

    def read_weight(self, name: str) -> Tensor:
        weight = torch.empty(self.manifest.model.shapes[name])
        records = self._index["weights"][name]
        if sum(record["length"] for record in records) != weight.numel():
            raise Damaged.at(self.path / rank_file(0), f"and the other ranks' files do not add up to {name}")
        for record in records:
            with safe_open(record["file"], "pt") as file:  # closed at once, so that it is not left mapped
                weight.view(-1).narrow(0, record["start"], record["length"]).copy_(
                    file.get_tensor(record["key"])
                )
        return weight

    def read_buffers(self, rank: int | None = None) -> dict[str, Tensor]:
        """The buffers that all ranks agreed on, and over them those in which `rank` had its own values."""
        buffers = self._read_prefixed(0, "buffer/")
        return buffers if rank is None else buffers | self._read_prefixed(rank, "own-buffer/")

    def read_state(self, part: Part, team: int, teams: int) -> PartState:
        """With another number of DeMo replicas, each starts from the mean of the old ones' residuals."""
        sources = [team] if teams == self.manifest.teams else range(self.manifest.teams)
        states = [self._read_team_state(part, source) for source in sources]
        state = states[0] if len(states) == 1 else tree_map(_mean, *states)

        def place(leaf: Any) -> Any:
            return leaf.to(part.weight.device) if isinstance(leaf, Tensor) else leaf

        return PartState(**tree_map(place, state))

    def _read_team_state(self, part: Part, team: int) -> dict[str, Any]:
        start, stop = part.start, part.start + part.weight.numel()
        records = [
            record
            for record in self._index["state"][part.name]
            if record["team"] == team
            and record["start"] < stop
            and start < record["start"] + record["length"]
        ]
        if not records:  # the parameter was frozen then
            return vars(PartState())
        if (records[0]["start"], records[0]["length"]) == (start, stop - start):
            return self._decode(records[0])

        # An elementwise optimizer under another layout: cut and join whatever has a value for each element.
        def join(*leaves: Any) -> Any:
            pairs = list(zip(leaves, records, strict=True))
            if not all(isinstance(leaf, Tensor) and leaf.shape == (old["length"],) for leaf, old in pairs):
                return leaves[0]
            return torch.cat(
                [leaf[max(0, start - old["start"]) : stop - old["start"]] for leaf, old in pairs]
            )

        return tree_map(join, *map(self._decode, records))

    def _decode(self, record: Record) -> dict[str, Any]:
        with safe_open(record["file"], "pt") as file:
            return decode(record["tree"], lambda key: file.get_tensor(key).clone())

    def _read_prefixed(self, rank: int, prefix: str) -> dict[str, Tensor]:
        with safe_open(self.path / rank_file(rank), "pt") as file:
            keys = [key for key in list(file.keys()) if key.startswith(prefix)]
            return {key.removeprefix(prefix): file.get_tensor(key).clone() for key in keys}

    @cached_property
    def _index(self) -> dict[str, dict[str, list[Record]]]:
        """Records by kind and parameter name, in the order of their ranges."""
        index: dict[str, dict[str, list[Record]]] = {"weights": defaultdict(list), "state": defaultdict(list)}
        for rank in range(self.manifest.world_size):
            with safe_open(path := self.path / rank_file(rank), "pt") as file:
                for kind, records in json.loads(file.metadata()["index"]).items():
                    for record in records:
                        index[kind][record["name"]].append(record | {"file": path})
        for records in index["state"].values():
            records.sort(key=lambda record: record["start"])
        return index


def _mean(*leaves: Any) -> Any:
    is_float = isinstance(leaves[0], Tensor) and leaves[0].is_floating_point()
    return torch.stack(leaves).mean(0) if is_float else leaves[0]
