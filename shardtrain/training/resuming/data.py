"""What a checkpoint holds of the data, besides its fingerprint and the step's position."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import safetensors.torch
import torch

from shardtrain.checkpoint.format import STREAM
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.checkpoint.trees import Unsaveable, decode, encode
from shardtrain.data.feed import Feed, Saved
from shardtrain.data.order.ramp import Ramp
from shardtrain.data.sources import Data
from shardtrain.terminal import warn_once
from shardtrain.training.resuming.identity import BATCH_SIZE, FINGERPRINT, RAMP, Identity

_BOOKMARK, _TREE = "bookmark", "tree"
_AS_THEY_ARE = (type(None), bool, int, float, str, torch.Tensor, np.ndarray)


def recognised(data: Data, checkpoint: Checkpoint | None) -> Data:
    return data.known_by(checkpoint.manifest.identity[FINGERPRINT]) if checkpoint else data


def data_identity(data: Data, checkpoint: Checkpoint | None) -> Identity:
    """What only some nodes may know. A new commit of a dataset that has the same samples is no change."""
    if data.fingerprints is None:
        return {}
    identity: Identity = {f"the commit of hf:{name}": commit for name, commit in data.commits().items()}
    if checkpoint and (saved := checkpoint.manifest.identity)[FINGERPRINT] == data.fingerprint:
        identity |= {key: saved[key] for key in saved if key.startswith("the commit of hf:")}
    return identity | {f"what {key} holds": value for key, value in data.fingerprints.checksums.items()}


def saved_position(manifest: Manifest) -> Saved:
    progress, identity = manifest.progress, manifest.identity
    size = Ramp.of(identity.get(RAMP, [])).size_at(progress.step, identity[BATCH_SIZE])
    weights = identity.get("data.mixture") or []
    return Saved(progress.step, progress.data_position, size, identity[FINGERPRINT], weights)


@dataclass(frozen=True)
class StreamBookmarks:
    """Each is stored as one tensor of bytes, since a thousand samples would swell the index."""

    feed: Feed

    def save(self, snapshot: Snapshot) -> None:
        if (bookmark := self.feed.bookmark()) is None:
            return
        tensors: dict[str, torch.Tensor] = {}

        def store(tensor: torch.Tensor) -> str:
            tensors[key := str(len(tensors))] = (
                tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            )
            return key

        try:
            _require_plain([bookmark["peeked"], bookmark["buffer"]])
            tree = json.dumps(encode(bookmark, store)).encode()
        except Unsaveable as reason:
            warn_once(f"data.factory: a resume will read the stream's epoch again: {reason}.")
            return
        tensors[_TREE] = _as_tensor(tree)
        snapshot.add_tensors(STREAM, {_BOOKMARK: _as_tensor(safetensors.torch.save(tensors))})

    def load(self, checkpoint: Checkpoint) -> None:
        progress = checkpoint.manifest.progress
        self.feed.find_place(progress.step, progress.data_position, partial(_stored_bookmark, checkpoint))


def _stored_bookmark(checkpoint: Checkpoint, stream: int, streams: int) -> Any:
    rank = stream * checkpoint.manifest.world_size // streams
    if (content := checkpoint.read_tensors(STREAM, rank).get(_BOOKMARK)) is None:
        return None
    tensors = safetensors.torch.load(content.numpy().tobytes())
    return decode(json.loads(tensors[_TREE].numpy().tobytes()), tensors.__getitem__)


def _require_plain(samples: Any) -> None:
    """A sample must come back as it was, where an optimizer's state may come back as its like."""
    if type(samples) in (list, tuple, dict):
        for item in samples.values() if isinstance(samples, dict) else samples:
            _require_plain(item)
    elif type(samples) not in _AS_THEY_ARE:
        raise Unsaveable(
            f"the samples that wait to be shuffled hold a {type(samples).__name__}, and only tensors, arrays "
            "and plain values are saved. Yield those, or set data.shuffle: false"
        )


def _as_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
