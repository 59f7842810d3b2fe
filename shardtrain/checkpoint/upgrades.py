"""From what earlier releases stored to today's format, in memory. No checkpoint is ever rewritten."""

import json
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.format import (
    BUFFER,
    LOSS_SCALE,
    OWN_BUFFER,
    STATE,
    VERSION,
    WEIGHT,
    Holder,
    Record,
    StoredIndex,
    StoredManifest,
    StoredTensor,
    Table,
    rank_file,
)
from shardtrain.hf.internals import is_in_adapter
from shardtrain.weights.safetensors_file import read_header


def upgrade_manifest(content: Any, version: int) -> StoredManifest:
    for older in range(version, VERSION):
        content = _MANIFEST_STEPS[older](content)
    return content


def _manifest_from_1(old: Any) -> Any:
    model, progress = old["model"], old["progress"]
    return {
        "progress": {"step": progress["step"], "data_position": progress["data_position"]},
        "values": {LOSS_SCALE: progress["loss_scale"]},
        "identity": old["identity"],
        "model": model,
        # Not recorded. Only an adapter's export asks, and nothing could be trained beside one.
        "trained": [name for name in model["shapes"] if is_in_adapter(name) or not model["adapters"]],
        "world_size": old["world_size"],
        "unsaved": old["unsaved"],
        "files": {
            name: {"size": file["size"], "block_size": max(1, file["size"]), "sha256": [file["sha256"]]}
            for name, file in old["files"].items()
        },
    }


def _manifest_from_2(old: Any) -> StoredManifest:
    """It stored every weight."""
    return old | {"model": old["model"] | {"base": None}}


_MANIFEST_STEPS: dict[int, Callable[[Any], Any]] = {1: _manifest_from_1, 2: _manifest_from_2}


def index_of_format_1(folder: Path, world_size: int) -> StoredIndex:
    """It had no index file: each rank's file listed its own ranges in its metadata."""
    index: StoredIndex = {name: {"tables": [], "holders": []} for name in (WEIGHT, STATE, BUFFER, OWN_BUFFER)}
    for rank in range(world_size):
        header, offset = read_header(folder / rank_file(rank))
        listed = json.loads(header.pop("__metadata__")["index"])
        tensors = {
            key: StoredTensor(dtype=entry["dtype"], shape=entry["shape"], offset=entry["data_offsets"][0])
            for key, entry in header.items()
        }
        records: dict[str, list[Record]] = {
            WEIGHT: [_record(old, {"tensor": old["key"]}) for old in listed["weights"]],
            STATE: [_record(old, _with_attributes(old["tree"])) for old in listed["state"]],
            BUFFER: [],
            OWN_BUFFER: [],
        }
        for key, tensor in tensors.items():
            section, _, name = key.partition("/")
            if section in (BUFFER, OWN_BUFFER):
                length = prod(tensor["shape"])
                records[section].append(Record(name=name, start=0, length=length, tree={"tensor": key}))
        for section, found in records.items():
            replica = listed["state"][0]["team"] if section == STATE and found else 0
            index[section]["tables"].append(Table(records=found, tensors=tensors))
            index[section]["holders"].append(
                Holder(rank=rank, shard=0, replica=replica, table=rank, offset=offset)
            )
    return index


def _with_attributes(tree: Any) -> Any:
    """The earliest checkpoints lack this key."""
    pairs = tree["dict"]
    return tree if "attributes" in dict(pairs) else {"dict": [*pairs, ["attributes", {"dict": []}]]}


def _record(old: Any, tree: Any) -> Record:
    return Record(name=old["name"], start=old["start"], length=old["length"], tree=tree)
