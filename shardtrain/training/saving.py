"""When a run saves."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.checkpoint.manifest import Manifest, Progress
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.checkpoint.writer import CheckpointWriter
from shardtrain.distributed.world import World
from shardtrain.errors import UserError
from shardtrain.terminal import log
from shardtrain.training.identity import Identity
from shardtrain.training.job import Job
from shardtrain.training.state import Component, components


def open_checkpoints(job: Job, identity: Identity, output_dir: Path) -> "Checkpoints":
    train, folder = job.plan.recipe.train, CheckpointFolder(output_dir)

    def save_assets(assets: Path) -> None:
        assets.mkdir(exist_ok=True)
        if job.blueprint.save_config is not None:
            job.blueprint.save_config(assets)
        job.data.save_tokenizer(assets)
        if job.data.classes:
            (assets / "classes.txt").write_text("\n".join(job.data.classes) + "\n", encoding="utf-8")
        if not any(assets.iterdir()):
            assets.rmdir()

    writer = CheckpointWriter(folder, job.world, train.keep_checkpoints, save_assets)
    manifest = Manifest(identity, job.record, trained=list(job.options), world_size=job.world.size)
    return Checkpoints(components(job), manifest, writer, job.world, train.checkpoint_every, job.steps)


class Checkpoints:
    def __init__(
        self,
        components: Sequence[Component],
        manifest: Manifest,
        writer: CheckpointWriter,
        world: World,
        every: int | None,
        last_step: int | None,
    ) -> None:
        self._components, self._manifest, self._writer, self._world = components, manifest, writer, world
        self._every, self._last_step = every, last_step
        self._rehearsed = False
        self._saved_steps = set(world.everyone.gather(list(writer.folder.published()))[0])

    def save_if_due(self, progress: Progress) -> None:
        self._writer.raise_if_failed()
        if self._every is None:
            return
        is_due = progress.step % self._every == 0 and progress.step != self._last_step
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
            elif self._last_step is None or self._every < self._last_step:
                self._writer.reserve(snapshot)

    def save_now(self, progress: Progress) -> Path:
        """Returns once the checkpoint is published."""
        if progress.step in self._saved_steps:
            self._writer.wait()
            self._world.everyone.barrier()
        else:
            snapshot = self._snapshot()
            for reason in set(filter(None, self._world.everyone.gather(snapshot.unsaved))):
                log.warning(f"Saving the weights without the optimizer: {reason}.")
            self._save(snapshot, progress, wait=True)
        return self._writer.folder.at(progress.step)

    def _save(self, snapshot: Snapshot, progress: Progress, wait: bool) -> None:
        manifest = replace(self._manifest, progress=replace(progress), values=snapshot.values)
        self._writer.save(snapshot, manifest, wait)
        self._saved_steps.add(progress.step)

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._world.rank, self._world.size)
        for component in self._components:
            component.save(snapshot)
        return snapshot
