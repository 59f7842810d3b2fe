"""An export's files of weights, written by all ranks.

The ranks write each in rounds, a stripe each. For the sake of shared file systems, the first rank sets its
size beforehand, no two ranks touch one page, and each closes the file before the first one reads it again.
In a store, a file has one writer, so the ranks take whole files in turn.
"""

import os
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import torch

from shardtrain.checkpoint.export.weights import Export, draft_of, removed_on_failure
from shardtrain.distributed.world import Group
from shardtrain.storage import is_remote, remove_tree, write_file
from shardtrain.terminal import log

STRIPE_BYTES = 2**24
PAGE_BYTES = 2**16  # the largest in use

Samples = dict[Path, tuple[int, bytes]]  # for each file, an offset and some bytes that a rank wrote there


class SharedExport:
    """All ranks make one and call `write`."""

    def __init__(self, export: Export, target: Path, ranks: Group) -> None:
        self._export, self._target, self._ranks = export, target, ranks

    def write(self, wants_stop: Callable[[], bool]) -> bool:
        """Returns whether the folder is finished. If not, nothing of it is left."""
        if self._is_finished():  # by an earlier run; one that is outdated has been set aside
            return True
        with removed_on_failure(self._target):
            if self._ranks.index == 0:
                self._export.begin(self._target)
            self._ranks.barrier()
            write = self._upload_files if is_remote(self._target) else self._write_rounds
            samples = self._ranks.gather(write(wants_stop))
            if self._ranks.index == 0:
                self._conclude(samples)
        self._export.checkpoint.close()
        return self._is_finished()

    def _is_finished(self) -> bool:
        return self._ranks.gather(self._ranks.index == 0 and self._target.exists())[0]

    def _write_rounds(self, wants_stop: Callable[[], bool]) -> Samples | None:
        """None after a stop."""
        ranks, samples = self._ranks, Samples()
        for name, file in self._export.files.items():
            stripe = min(STRIPE_BYTES, -(-file.size // (ranks.size * PAGE_BYTES)) * PAGE_BYTES)
            with (path := draft_of(self._target) / name).open("r+b") as output:
                for first in range(0, file.size, ranks.size * stripe):
                    if first and ranks.sum_(torch.tensor(int(wants_stop()))):
                        return None
                    output.seek(start := first + ranks.index * stripe)
                    for chunk in file.chunks(start, start + stripe):
                        samples[path] = output.tell(), bytes(chunk[:256])
                        output.write(chunk)
                output.flush()
                os.fsync(output.fileno())
        return samples

    def _upload_files(self, wants_stop: Callable[[], bool]) -> Samples | None:
        ranks, files = self._ranks, list(self._export.files.items())
        for first in range(0, len(files), ranks.size):
            if first and ranks.sum_(torch.tensor(int(wants_stop()))):
                return None
            for name, file in files[first + ranks.index :][:1]:
                write_file(draft_of(self._target) / name, file.chunks)
        return {}

    def _conclude(self, of_ranks: list[Samples | None]) -> None:
        if None in of_ranks:
            remove_tree(draft_of(self._target))
        elif all(_holds(path, *sample) for path, sample in chain(*(s.items() for s in of_ranks if s))):
            self._export.finish(self._target)
        else:  # as where an object store is mounted: the last rank to close the file wins
            log.warning(f"{self._target}: this file system drops other ranks' writes, so one rank writes it.")
            self._export.write(self._target)


def _holds(path: Path, offset: int, data: bytes) -> bool:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), len(data), offset) == data
