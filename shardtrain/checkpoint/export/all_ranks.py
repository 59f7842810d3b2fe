"""One file of weights, written by all ranks.

The ranks write it in rounds, a stripe each. For the sake of shared file systems, the first rank sets its size
beforehand, no two ranks touch one page, and each closes the file before the first one reads it again.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from shardtrain.checkpoint.export.weights import Export, draft_of, removed_on_failure
from shardtrain.distributed.world import Group
from shardtrain.terminal import log

STRIPE_BYTES = 2**24
PAGE_BYTES = 2**16  # the largest in use


class SharedExport:
    """All ranks make one and call `write`."""

    def __init__(self, export: Export, target: Path, ranks: Group) -> None:
        self._export, self._target, self._ranks = export, target, ranks
        ((name, self._file),) = export.files.items()
        self._path = draft_of(target) / name

    def write(self, wants_stop: Callable[[], bool]) -> bool:
        """Returns whether the folder is finished. If not, nothing of it is left."""
        if self._is_finished():  # by an earlier run; one that is outdated has been set aside
            return True
        with removed_on_failure(self._target):
            if self._ranks.index == 0:
                self._create_draft()
            self._ranks.barrier()
            samples = self._ranks.gather(self._write_rounds(wants_stop))
            if self._ranks.index == 0:
                self._conclude(samples)
        self._export.checkpoint.close()
        return self._is_finished()

    def _is_finished(self) -> bool:
        return self._ranks.gather(self._ranks.index == 0 and self._target.exists())[0]

    def _create_draft(self) -> None:
        shutil.rmtree(self._path.parent, ignore_errors=True)
        self._path.parent.mkdir(parents=True)
        with self._path.open("wb") as output:
            output.truncate(self._file.size)

    def _write_rounds(self, wants_stop: Callable[[], bool]) -> tuple[int, bytes] | None:
        """Returns the offset and the bytes of a sample of what this rank wrote, or None after a stop."""
        ranks, size, sample = self._ranks, self._file.size, (0, b"")
        stripe = min(STRIPE_BYTES, -(-size // (ranks.size * PAGE_BYTES)) * PAGE_BYTES)
        with self._path.open("r+b") as output:
            for first in range(0, size, ranks.size * stripe):
                if first and ranks.sum_(torch.tensor(int(wants_stop()))):
                    return None
                output.seek(start := first + ranks.index * stripe)
                for chunk in self._file.chunks(start, start + stripe):
                    sample = output.tell(), bytes(chunk[:256])
                    output.write(chunk)
            output.flush()
            os.fsync(output.fileno())
        return sample

    def _conclude(self, samples: list[tuple[int, bytes] | None]) -> None:
        if None in samples:
            shutil.rmtree(self._path.parent)
            return
        with self._path.open("rb", buffering=0) as file:
            has_all = all(
                os.pread(file.fileno(), len(data), at) == data for at, data in filter(None, samples)
            )
        if has_all:
            self._export.finish(self._target)
        else:  # as where an object store is mounted: the last rank to close the file wins
            log.warning(f"{self._target}: this file system drops other ranks' writes, so one rank writes it.")
            self._export.write(self._target)
