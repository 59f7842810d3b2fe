"""Writing checkpoints behind the training loop's back.

Each rank writes its own file from a thread and leaves a receipt in the rendezvous store: a collective from
that thread could cross the loop's. The first rank waits for the receipts, adds the index and the manifest,
and publishes.
"""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import uuid4

import torch.distributed as dist
from torch import Tensor

from shardtrain.backends.pinned import host_tensors_like
from shardtrain.checkpoint.checksums import checksums_of_file
from shardtrain.checkpoint.folder import AUTOMATIC, AUTOMATIC_KEPT, CheckpointFolder, flush_to_disk
from shardtrain.checkpoint.format import (
    ASSETS,
    INDEX,
    MANIFEST,
    Holder,
    StoredFile,
    StoredIndex,
    Table,
    rank_file,
)
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.distributed.world import World
from shardtrain.errors import RunError, ShardtrainError, first_line
from shardtrain.storage import is_remote, staged

_STORE_VALUE_BYTES = 2**22  # a TCPStore refuses values of over 8 MiB
_NO_ROOM = re.compile(
    r"No space left|quota exceeded"
)  # by its words, which also other ranks and Rust pass on


@dataclass
class Receipt:
    """What the first rank has to know of a rank's file."""

    file: StoredFile | None = None
    error: str | None = None
    unsaved: str | None = None
    holders: dict[str, tuple[str, Holder]] = field(default_factory=dict)  # by section, with its table's hash
    tables: dict[str, Table] = field(default_factory=dict)  # by hash, unless another rank sends the same

    @classmethod
    def of(cls, snapshot: Snapshot, file: StoredFile, is_first_with: Callable[[str], bool]) -> "Receipt":
        receipt = cls(file, unsaved=snapshot.unsaved)
        for section, (holder, table) in snapshot.tables().items():
            digest = hashlib.sha256(json.dumps(table).encode()).hexdigest()
            receipt.holders[section] = digest, holder
            if is_first_with(digest):
                receipt.tables[digest] = table
        return receipt


def complete(folder: Path, manifest: Manifest, receipts: Sequence[Receipt]) -> None:
    """Add the index and the manifest to a folder that has the ranks' files and the assets."""
    files = {}
    for rank, receipt in enumerate(receipts):
        if receipt.file is None:
            raise OSError(f"rank {rank}: {receipt.error}")
        files[rank_file(rank)] = receipt.file
    (folder / INDEX).write_text(json.dumps(_merged(receipts), separators=(",", ":")), encoding="utf-8")
    for path in (folder / INDEX, *sorted((folder / ASSETS).rglob("*"))):
        if path.is_file():
            files[path.relative_to(folder).as_posix()] = checksums_of_file(path)
    unsaved = next(filter(None, (receipt.unsaved for receipt in receipts)), None)
    replace(manifest, files=files, unsaved=unsaved).write(folder)


def _cause(error: Exception) -> str:
    if isinstance(error, ShardtrainError):
        return first_line(error)
    return str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"


def _merged(receipts: Sequence[Receipt]) -> StoredIndex:
    tables = {digest: table for receipt in receipts for digest, table in receipt.tables.items()}
    index: StoredIndex = {}
    numbers: dict[tuple[str, str], int] = {}
    for receipt in receipts:
        for name, (digest, holder) in receipt.holders.items():
            section = index.setdefault(name, {"tables": [], "holders": []})
            if (name, digest) not in numbers:
                numbers[name, digest] = len(section["tables"])
                section["tables"].append(tables[digest])
            section["holders"].append(holder | {"table": numbers[name, digest]})
    return index


class CheckpointWriter:
    def __init__(
        self,
        folder: CheckpointFolder,
        world: World,
        keep: int | None,
        save_assets: Callable[[Path], None],
        save_logs: Callable[[], None] = lambda: None,
    ) -> None:
        """`save_logs` runs before a checkpoint is published, so that no resumed run's log has a gap."""
        self._save_logs, self._saves = save_logs, 0
        self.folder, self._world, self._keep, self._save_assets = folder, world, keep, save_assets
        self._store = dist.PrefixStore(f"receipts-{world.everyone.gather(uuid4().hex)[0]}", world.store)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._host_memory: dict[str, Tensor] = {}

    def save(self, snapshot: Snapshot, manifest: Manifest, wait: bool, automatic: bool = False) -> None:
        """With `wait`, nothing is copied, and all ranks return once the checkpoint is published."""
        self.wait()
        if not wait:
            snapshot.copy_to_host(reuse=self._host_memory)
            self._host_memory = snapshot.tensors
        elif not automatic:
            self._host_memory = {}
        self._saves += 1
        self._writing = self._thread.submit(self._write, snapshot, manifest, automatic)
        if wait:
            self.wait()
            self._world.everyone.barrier()

    def reserve(self, snapshot: Snapshot) -> None:
        """Get the host memory for such snapshots ready, which takes far longer than a copy into it."""

        def allocate() -> None:
            room = host_tensors_like(list(snapshot.tensors.values()))
            self._host_memory = {key: each.zero_() for key, each in zip(snapshot.tensors, room, strict=True)}

        self._writing = self._thread.submit(allocate)

    def prune(self, good_step: int, keep_automatic: int = AUTOMATIC_KEPT) -> None:
        """Once the save under way is published."""
        writing = self._writing
        if not self._world.is_first:
            return

        def after_the_save() -> None:
            if writing is not None:
                writing.result()
            self.folder.prune(self._keep, good_step, keep_automatic)

        self._writing = self._thread.submit(after_the_save)

    def let_finish(self, patience_s: float) -> None:
        """For a rank that is about to fail, and would take the others' writers down with it."""
        if self._writing is not None:
            futures.wait([self._writing], patience_s)
        deadline = time.monotonic() + patience_s
        with suppress(dist.DistError):  # the first rank is gone
            while self._store.add("settled", 0) < self._saves and time.monotonic() < deadline:
                time.sleep(0.05)

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, snapshot: Snapshot, manifest: Manifest, automatic: bool) -> None:
        step = manifest.progress.step
        draft = self.folder.draft(step)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            file = snapshot.write(path := draft / rank_file(self._world.rank))
            flush_to_disk(path)
            self._save_logs()
            receipt = Receipt.of(snapshot, file, lambda digest: self._store.add(f"{step}/{digest}", 1) == 1)
        except Exception as error:  # without a receipt, the first rank would wait for ever
            receipt = Receipt(error=_cause(error))
        self._send(f"{step}/{self._world.rank}", receipt)
        if not self._world.is_first:
            return
        try:
            receipts = [self._receive(f"{step}/{rank}") for rank in range(self._world.size)]
            self._publish(manifest, receipts, automatic)
        except Exception as error:  # tokenizers, for one, raises no OSError for a full disk
            if not is_remote(draft):  # which the next run clears, if the store is back by then
                shutil.rmtree(draft, ignore_errors=True)
            remedy = "Free some space" if _NO_ROOM.search(str(error)) else "Put that right"
            raise RunError(
                f"Cannot write the checkpoint of step {step} in {self.folder.path}: {_cause(error)}\n"
                f"Earlier checkpoints are whole. {remedy}, and run the same command to resume."
            ) from error
        finally:
            self._store.add("settled", 1)

    def _send(self, key: str, receipt: Receipt) -> None:
        text = json.dumps(vars(receipt))
        starts = range(0, len(text), _STORE_VALUE_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", text[start : start + _STORE_VALUE_BYTES])
        self._store.set(key, str(len(starts)))

    def _receive(self, key: str) -> Receipt:
        while not self._store.check([key]):  # a blocking `get` would lock the store
            time.sleep(0.005)
        values = (self._take(f"{key}/{number}") for number in range(int(self._take(key))))
        return Receipt(**json.loads(b"".join(values)))

    def _take(self, key: str) -> bytes:
        value = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _publish(self, manifest: Manifest, receipts: list[Receipt], automatic: bool) -> None:
        step = manifest.progress.step
        for receipt in receipts:
            for digest in receipt.tables:
                self._store.delete_key(f"{step}/{digest}")
        with staged(self.folder.draft(step), last=MANIFEST) as draft:
            self._save_assets(draft / ASSETS)
            complete(draft, manifest, receipts)
            if automatic:
                (draft / AUTOMATIC).touch()
        self.folder.publish(step)
