"""A run's `checkpoints/`. A checkpoint enters and leaves by a rename, so it is whole or absent."""

import os
import re
import shutil
from pathlib import Path

from shardtrain.checkpoint.format import MANIFEST
from shardtrain.errors import UserError
from shardtrain.terminal import log

_PUBLISHED = re.compile(r"step-(\d{8,})")


class CheckpointFolder:
    def __init__(self, output_dir: Path) -> None:
        self.path = output_dir / "checkpoints"
        self.spared_step: int | None = None  # by pruning: the best one

    def published(self) -> dict[int, Path]:
        """By step, oldest first."""
        matches = (_PUBLISHED.fullmatch(entry.name) for entry in self.path.glob("step-*"))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def at(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def holds(self, checkpoint: Path) -> bool:
        """Also if its entry here is a link to another place."""
        place = checkpoint.resolve()
        return place.parent == self.path.resolve() or place in map(Path.resolve, self.published().values())

    def draft(self, step: int) -> Path:
        return self.path / f".writing-{step:08d}"

    def publish(self, step: int) -> None:
        publish(self.draft(step), self.at(step))

    def prune(self, keep: int, good_step: int) -> None:
        """Only checkpoints up to `good_step` count, so one that may be bad never displaces a good one."""
        for step in [step for step in self.published() if step <= good_step][:-keep]:
            if step != self.spared_step:
                self.remove(step)

    def remove(self, step: int) -> None:
        path = self.at(step)
        try:
            if path.is_symlink():  # what it leads to is the user's
                path.unlink()
            elif path.exists():
                shutil.rmtree(path.rename(self.draft(step)))
        except OSError as error:
            log.warning(f"train.keep_checkpoints: cannot remove {path}: {error.strerror}.")

    def clear_drafts(self) -> None:
        for draft in self.path.glob(".writing-*"):
            shutil.rmtree(draft, ignore_errors=True)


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
    for path in (*draft.rglob("*"), draft):
        flush_to_disk(path)
    draft.rename(target)
    flush_to_disk(target.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
