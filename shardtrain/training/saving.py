"""When and what a run saves."""

from dataclasses import asdict
from pathlib import Path

import torch

from shardtrain.checkpoint.export import export_weights
from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.checkpoint.manifest import Manifest, Progress
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.checkpoint.writer import CheckpointWriter
from shardtrain.errors import UserError
from shardtrain.terminal import log
from shardtrain.training.buffers import average_buffers, saved_buffers
from shardtrain.training.identity import Identity
from shardtrain.training.job import Job


class Checkpoints:
    def __init__(self, job: Job, identity: Identity, output_dir: Path) -> None:
        self._job, self._identity, self._output_dir = job, identity, output_dir
        self._every = job.plan.recipe.train.checkpoint_every
        self._rehearsed = False
        self._folder = CheckpointFolder(output_dir)
        keep = job.plan.recipe.train.keep_checkpoints
        self._writer = CheckpointWriter(self._folder, job.world, keep, self._save_assets)
        self._saved_steps = set(job.world.everyone.gather(list(self._folder.published()))[0])

    def save_if_due(self, progress: Progress) -> None:
        self._writer.raise_if_failed()
        if self._every is None:
            return
        is_due = progress.step % self._every == 0 and progress.step != self._job.steps
        # Rehearsing after the first step means that state which cannot be saved costs one step, not many.
        if is_due or not self._rehearsed:
            self._rehearsed = True
            snapshot = self._snapshot()
            if snapshot.unsaved:
                raise UserError(
                    f"train.checkpoint_every: this optimizer cannot be resumed: {snapshot.unsaved}."
                )
            if is_due:
                self._save(snapshot, progress, wait=False)
            elif self._job.steps is None or self._every < self._job.steps:
                self._writer.reserve(snapshot)

    def save_now(self, progress: Progress) -> Path:
        """Returns once the checkpoint is published."""
        if progress.step in self._saved_steps:
            self._writer.wait()
            self._job.world.everyone.barrier()
        else:
            snapshot = self._snapshot()
            for reason in set(filter(None, self._job.world.everyone.gather(snapshot.unsaved))):
                log.warning(f"Saving the weights without the optimizer: {reason}.")
            self._save(snapshot, progress, wait=True)
        return self._folder.at(progress.step)

    def write_final(self, checkpoint: Path) -> Path:
        final = self._output_dir / "final"
        if self._job.world.is_first and not final.exists():  # one that is outdated was set aside
            export_weights(Checkpoint(checkpoint), final)
        self._job.world.everyone.barrier()
        return final

    def _save(self, snapshot: Snapshot, progress: Progress, wait: bool) -> None:
        job = self._job
        manifest = Manifest(
            progress=progress.model_copy(update={"loss_scale": asdict(job.updater.loss_scale)}),
            identity=self._identity,
            model=job.record,
            world_size=job.world.size,
            teams=job.backend.layout.peers.size,
        )
        self._writer.save(snapshot, manifest, wait)
        self._saved_steps.add(progress.step)

    def _snapshot(self) -> Snapshot:
        job, snapshot = self._job, Snapshot()
        model, layout = job.backend.objective.model, job.backend.layout
        snapshot.add_weights(job.backend.shards, layout)
        snapshot.add_state(job.updater.optimizers, layout, mirrored=job.updater.method.needs == "elements")
        agreed = average_buffers(model, job.world)
        if job.world.is_first:
            snapshot.add_buffers("buffer", agreed)
        own = {
            name: value
            for name, value in saved_buffers(model).items()
            if not torch.equal(value, agreed[name])
        }
        snapshot.add_buffers("own-buffer", own)
        return snapshot

    def _save_assets(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        if self._job.blueprint.save_config is not None:
            self._job.blueprint.save_config(folder)
        self._job.data.save_tokenizer(folder)
        if self._job.data.classes:
            (folder / "classes.txt").write_text("\n".join(self._job.data.classes) + "\n", encoding="utf-8")
        if not any(folder.iterdir()):
            folder.rmdir()
