"""When a run saves."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import inf, prod
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed as dist

from shardtrain.checkpoint.folder import AUTOMATIC, CheckpointFolder
from shardtrain.checkpoint.format import LEFT_OUT, ORIGIN
from shardtrain.checkpoint.manifest import Manifest, Progress
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.checkpoint.writer import CheckpointWriter
from shardtrain.errors import UserError
from shardtrain.preflight.harness import Finding, agreed, enforce
from shardtrain.preflight.saveable import check_room
from shardtrain.storage import is_remote
from shardtrain.storage.mirror import Mirror
from shardtrain.terminal import format_bytes, log
from shardtrain.training.exporting import check_export, describe_origin, save_assets
from shardtrain.training.health import Diverged
from shardtrain.training.hooks.base import Hook
from shardtrain.training.job import Job
from shardtrain.training.resuming.identity import Identity
from shardtrain.training.resuming.recorded import left_out
from shardtrain.training.resuming.save_timer import SaveTimer, first_interval_s, next_interval_s
from shardtrain.training.resuming.state import ExtraState, components


def open_checkpoints(job: Job, identity: Identity, output_dir: Path, mirror: Mirror) -> "Checkpoints":
    train, folder = job.plan.recipe.train, CheckpointFolder(output_dir)
    writer = CheckpointWriter(
        folder, job.world, train.keep_checkpoints, partial(save_assets, job), mirror.upload
    )
    values = {LEFT_OUT: left_out(job.plan.recipe), ORIGIN: describe_origin(job)}
    manifest = Manifest(identity, job.record, list(job.options), job.world.size, values=values)
    saved_step = None  # whatever else the folder has is yet to be set aside
    if job.world.is_first and job.resumed is not None and folder.holds(job.resumed.path):
        saved_step = job.resumed_step if folder.at(job.resumed_step).exists() else None
    return Checkpoints(job, manifest, writer, job.world.everyone.gather(saved_step)[0])


def require_saveable(job: Job, output_dir: Path) -> None:
    """What a save needs, tried before the first step. The optimizer has state only after it."""
    of_state = of_room = of_export = Finding()
    try:
        ExtraState(job.backend.objective.model, job.world).save(Snapshot(job.world.rank, job.world.size))
    except UserError as error:
        of_state = Finding(str(error))
    enforce(agreed(of_state, job.world.everyone))

    def try_assets(assets: Path) -> None:
        nonlocal of_export
        save_assets(job, assets)
        of_export = check_export(job, assets)

    if job.world.is_first and is_remote(output_dir):  # which has room, and has taken the run's lock
        with TemporaryDirectory(prefix="shardtrain-") as trial:
            try_assets(Path(trial, "assets"))
    elif job.world.is_first:
        of_room = check_room(output_dir, _weight_bytes(job), try_assets)
    enforce(agreed(of_room if of_room.problem else of_export, job.world.everyone))


def _weight_bytes(job: Job) -> int:
    return 4 * sum(
        prod(shape) for name, shape in job.record.shapes.items() if name not in job.record.borrowed
    )


def _free_bytes(folder: Path) -> float:
    if is_remote(folder):
        return inf
    room = shutil.disk_usage(folder if folder.exists() else folder.parent)
    return room.free if room.total else inf  # some file systems report nothing


class Checkpoints:
    def __init__(
        self, job: Job, manifest: Manifest, writer: CheckpointWriter, saved_step: int | None
    ) -> None:
        self._components, self._manifest, self._writer = components(job), manifest, writer
        self.folder = writer.folder
        self.hooks: list[Hook] = []
        self._health, self._world = job.health, job.world
        self._every, self._last_step = job.plan.recipe.train.checkpoint_every, job.steps
        every_s = job.plan.recipe.train.checkpoint_every_s
        self._usual_bytes = 3 * _weight_bytes(job)  # with Adam's two moments
        self._timer = SaveTimer(
            every_s or first_interval_s(self._usual_bytes), job.world.everyone, job.resumed_step
        )
        self._has_own_clock = every_s is not None  # if not, what the clock saves is automatic
        self._is_automatic = job.world.everyone.gather(
            job.world.is_first and self.folder.is_automatic(saved_step or 0)
        )[0]
        self._lacks_room = False
        self._rehearsed = False
        self._saved_step = saved_step
        self._announced_step: int | None = None
        # The weights up to here gave a finite loss in the step after.
        self._good_step = max(0, job.resumed_step - 1)
        self._unproved = False  # whether a checkpoint has been saved since

    def is_due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0 and step != self._last_step

    def save_if_due(self, progress: Progress) -> None:
        self._writer.raise_if_failed()
        if self._health.is_stepping:
            self._good_step = progress.step - 1
            if self._unproved:
                self._unproved = False
                self._writer.prune(self._good_step)
        is_late = progress.step != self._last_step and self._timer.is_due(progress.step)
        is_due = self.is_due(progress.step) or (is_late and self._has_own_clock)
        # Rehearsing after the first step means that state which cannot be saved costs one step, not many.
        if is_due or (not self._rehearsed and (self._every is not None or self._has_own_clock)):
            self._rehearsed = True
            snapshot = self._snapshot()
            if snapshot.unsaved:
                raise UserError(
                    f"train.checkpoint_every: this optimizer cannot be resumed: {snapshot.unsaved}."
                )
            if is_due:
                self._save(snapshot, progress, wait=False)
            elif self._last_step is None or (self._every or 0) < self._last_step:
                self._writer.reserve(snapshot)
        if is_late and not is_due:
            self._save_automatic(progress)

    def has(self, step: int) -> bool:
        """Whether this is the newest checkpoint in the run's own folder, or on its way there, to stay."""
        return step == self._saved_step and not self._is_automatic

    def save_now(self, progress: Progress) -> Path:
        """Returns once the checkpoint is published."""
        if progress.step != self._saved_step:
            snapshot = self._snapshot()
            for reason in set(filter(None, self._world.everyone.gather(snapshot.unsaved))):
                log.warning(f"Saving the weights without the optimizer: {reason}.")
            self._save(snapshot, progress, wait=True)
        elif self._is_automatic:
            self._is_automatic = False
            if self._world.is_first:
                (self.folder.at(progress.step) / AUTOMATIC).unlink(missing_ok=True)
            self.announce()
        self._writer.wait()
        self._world.everyone.barrier()
        return self.folder.at(progress.step)

    def announce(self) -> None:
        """Tell the hooks of the newest checkpoint, unless this process has."""
        if self._announced_step != self._saved_step:
            self._announced_step = self._saved_step
            for hook in self.hooks:
                hook.after_checkpoint()

    def prune_at_end(self, step: int) -> None:
        """No later step will try these weights. After a stop, the first step of the resume does."""
        if self._health.is_stepping:
            self._writer.prune(step, keep_automatic=0)
            self._writer.wait()

    @contextmanager
    def kept_through_failure(self, patience_s: float) -> Iterator[None]:
        """An exception in the block waits for the save under way."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):  # or a writer is dead
                self._writer.let_finish(patience_s)
            if not isinstance(error, Diverged):
                raise
            last_good = min(step for step in (self._good_step, self.folder.sound_step) if step is not None)
            if good := [path for step, path in self.folder.published().items() if step <= last_good]:
                raise Diverged(f"{error}\nThe last good checkpoint is {good[-1]}.") from None
            raise Diverged(f"{error}\nNo checkpoint is known to be good.") from None

    def _save_automatic(self, progress: Progress) -> None:
        """Training waits for it, so it takes no host memory. It leaves the room that the end needs."""
        started = time.monotonic()
        free = _free_bytes(self.folder.path)
        needed = 2.5 * self._usual_bytes  # this one, the last one and final/
        if self._world.everyone.gather(free >= needed)[0]:
            with self._world.waiting():
                self._save(self._snapshot(), progress, wait=True, automatic=True)
        elif not self._lacks_room:
            self._lacks_room = True
            log.warning(
                f"{self.folder.path} has {format_bytes(free)} free, and automatic checkpoints pause "
                f"below {format_bytes(needed)}."
            )
        self._timer.every_s = next_interval_s(self._timer.every_s, time.monotonic() - started)
        self._timer.restart(progress.step)

    def _save(self, snapshot: Snapshot, progress: Progress, wait: bool, automatic: bool = False) -> None:
        self._health.require_finite_weights(progress.step)
        values = self._manifest.values | snapshot.values
        manifest = replace(self._manifest, progress=replace(progress), values=values)
        self._writer.save(snapshot, manifest, wait, automatic)
        self._saved_step, self._is_automatic, self._unproved = progress.step, automatic, True
        self._timer.restart(progress.step)
        if not automatic:  # hooks that heard of it would depend on the clock
            self.announce()

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._world.rank, self._world.size)
        for component in (*self._components, *self.hooks):
            component.save(snapshot)
        return snapshot
