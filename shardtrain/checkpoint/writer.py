"""Writing checkpoints behind the training loop's back.

Each rank writes its own file from a thread and leaves a receipt in the rendezvous store: a collective from
that thread could cross the loop's. The first rank waits for the receipts, adds the manifest and publishes.
"""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import torch.distributed as dist
from pydantic import BaseModel
from safetensors import SafetensorError
from torch import Tensor

from shardtrain.checkpoint.folder import CheckpointFolder, flush_to_disk
from shardtrain.checkpoint.manifest import ASSETS, FileRecord, Manifest
from shardtrain.checkpoint.snapshot import Snapshot, host_tensor_like, rank_file
from shardtrain.distributed.world import World
from shardtrain.errors import RunError


class _Receipt(BaseModel):
    file: FileRecord | None = None
    unsaved: str | None = None
    error: str | None = None


class CheckpointWriter:
    def __init__(
        self, folder: CheckpointFolder, world: World, keep: int | None, save_assets: Callable[[Path], None]
    ) -> None:
        self._folder, self._world, self._keep, self._save_assets = folder, world, keep, save_assets
        self._store = dist.PrefixStore(f"receipts-{world.everyone.gather(uuid4().hex)[0]}", world.store)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._host_memory: dict[str, Tensor] = {}

    def save(self, snapshot: Snapshot, manifest: Manifest, wait: bool) -> None:
        """With `wait`, nothing is copied, and all ranks return once the checkpoint is published."""
        self.wait()
        if wait:
            self._host_memory = {}
        else:
            snapshot.copy_to_host(reuse=self._host_memory)
            self._host_memory = snapshot.tensors
        self._writing = self._thread.submit(self._write, snapshot, manifest)
        if wait:
            self.wait()
            self._world.everyone.barrier()

    def reserve(self, snapshot: Snapshot) -> None:
        """Get the host memory for such snapshots ready, which takes far longer than a copy into it."""

        def allocate() -> None:
            self._host_memory = {
                key: host_tensor_like(tensor).zero_() for key, tensor in snapshot.tensors.items()
            }

        self._writing = self._thread.submit(allocate)

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, snapshot: Snapshot, manifest: Manifest) -> None:
        step = manifest.progress.step
        draft = self._folder.draft(step)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            snapshot.write(path := draft / rank_file(self._world.rank))
            flush_to_disk(path)
            receipt = _Receipt(file=FileRecord.of(path), unsaved=snapshot.unsaved)
        except (OSError, SafetensorError) as error:
            receipt = _Receipt(error=str(error))
        self._store.set(f"{step}/{self._world.rank}", receipt.model_dump_json())
        if not self._world.is_first:
            return
        try:
            self._publish(manifest, [self._receipt(step, rank) for rank in range(self._world.size)])
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise RunError(
                f"Cannot write the checkpoint of step {step} in {self._folder.path}: {error}\n"
                "Earlier checkpoints are whole. Free some space, and run the same command to resume."
            ) from error

    def _receipt(self, step: int, rank: int) -> _Receipt:
        while not self._store.check([key := f"{step}/{rank}"]):  # a blocking `get` would lock the store
            time.sleep(0.005)
        receipt = _Receipt.model_validate_json(self._store.get(key))
        self._store.delete_key(key)
        return receipt

    def _publish(self, manifest: Manifest, receipts: list[_Receipt]) -> None:
        draft = self._folder.draft(step := manifest.progress.step)
        for rank, receipt in enumerate(receipts):
            if receipt.file is None:
                raise OSError(f"rank {rank}: {receipt.error}")
            manifest.files[rank_file(rank)] = receipt.file
            manifest.unsaved = manifest.unsaved or receipt.unsaved
        self._save_assets(draft / ASSETS)
        for path in sorted((draft / ASSETS).rglob("*")):
            if path.is_file():
                manifest.files[path.relative_to(draft).as_posix()] = FileRecord.of(path)
        manifest.write(draft)
        self._folder.publish(step)
        if self._keep is not None:
            self._folder.prune(self._keep)
