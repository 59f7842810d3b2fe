"""A run's `checkpoints/`. A checkpoint is whole or absent.

On a disk, it enters and leaves by a rename. In a store, its manifest comes last and goes first.
"""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from shardtrain.checkpoint.format import MANIFEST
from shardtrain.errors import UserError
from shardtrain.storage import is_remote, remove_tree
from shardtrain.storage.path import INCOMPLETE
from shardtrain.terminal import log

AUTOMATIC = ".automatic"  # an empty file in a checkpoint that nobody asked for
AUTOMATIC_KEPT = 2
_PUBLISHED = re.compile(r"step-(\d{8,})")


class CheckpointFolder:
    def __init__(self, output_dir: Path) -> None:
        self.path = output_dir / "checkpoints"
        self.best_step: int | None = None  # pruning spares it
        self.sound_step: int | None = None  # and the newest checkpoint up to here, if later ones look ruined

    def published(self) -> dict[int, Path]:
        """By step, oldest first."""
        if is_remote(self.path):
            entries: list[Path] = [file.parent for file in self.path.glob(f"step-*/{MANIFEST}")]
        else:
            entries = [*self.path.glob("step-*")]
        matches = (_PUBLISHED.fullmatch(entry.name) for entry in entries)
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def at(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def holds(self, checkpoint: Path) -> bool:
        """Also if its entry here is a link to another place."""
        place = checkpoint.resolve()
        return place.parent == self.path.resolve() or any(
            place == p.resolve() for p in self.published().values()
        )

    def draft(self, step: int) -> Path:
        return self.at(step) if is_remote(self.path) else self.path / f".writing-{step:08d}"

    def publish(self, step: int) -> None:
        if not is_remote(self.path):
            publish(self.draft(step), self.at(step))

    def is_automatic(self, step: int) -> bool:
        return (self.at(step) / AUTOMATIC).exists()

    def prune(self, keep: int | None, good_step: int, keep_automatic: int = AUTOMATIC_KEPT) -> None:
        """Only checkpoints up to `good_step` count, so one that may be bad never displaces a good one.

        `keep` is for those that were asked for. An automatic one goes once `keep_automatic` others are newer.
        """
        steps = [step for step in self.published() if step <= good_step]
        asked_for = [step for step in steps if not self.is_automatic(step)]
        kept = {*asked_for[-(keep or 0) :], self.best_step}
        kept |= {step for step in steps[::-1][:keep_automatic] if step not in asked_for}
        if self.sound_step is not None and self.sound_step < max(steps, default=0):
            kept.add(max((step for step in steps if step <= self.sound_step), default=None))
        for step in steps:
            if step not in kept:
                self.remove(step)

    def remove(self, step: int) -> None:
        path = self.at(step)
        try:
            if path.is_symlink():  # what it leads to is the user's
                path.unlink()
            elif is_remote(path):
                (path / MANIFEST).unlink()
                path.remove_tree()
            elif path.exists():
                shutil.rmtree(path.rename(self.draft(step)))
        except OSError as error:
            log.warning(f"Cannot remove the old checkpoint {path}: {error.strerror}.")

    def clear_drafts(self) -> None:
        if is_remote(self.path):
            self.path.remove_incomplete()
            steps = {entry for entry in self.path.glob("step-*") if _PUBLISHED.fullmatch(entry.name)}
            drafts: Iterable[Path] = steps - set(self.published().values())
        else:
            drafts = self.path.glob(".writing-*")
        for draft in drafts:
            remove_tree(draft)


def locate_checkpoint(path: Path) -> Path:
    """A checkpoint's folder, or the newest one of a run."""
    if not path.is_dir():
        raise UserError(
            f"{path} is not a folder. Name a checkpoint, such as runs/NAME/checkpoints/step-00000050."
        )
    published = {} if (path / MANIFEST).exists() else CheckpointFolder(path).published()
    return published[max(published)] if published else path


def publish(draft: Path, target: Path) -> None:
    """Rename a folder into place, once all of it would survive a power cut."""
    if is_remote(target):  # it was written in place
        (target / INCOMPLETE).unlink()
        return
    for path in (*draft.rglob("*"), draft):
        flush_to_disk(path)
    draft.rename(target)
    flush_to_disk(target.parent)


def flush_to_disk(path: Path) -> None:
    if is_remote(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
