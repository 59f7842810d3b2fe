"""Small files in `output_dir`, for what a run finds out after its step's checkpoint is saved."""

import json
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folder import CheckpointFolder, flush_to_disk
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.schema.recipe import Recipe
from shardtrain.distributed.world import World
from shardtrain.errors import RunError
from shardtrain.redaction import without_secrets
from shardtrain.terminal import log
from shardtrain.training.resuming.identity import steering_keys

VERSION = 1
BEST_NOTE = "best.json"  # step, metric, mode and value of best/
LAYOUT_NOTE = "layout.json"  # what `auto` and `fit` chose and why, and what ran out of memory
EARLY_STOP_NOTE = "early_stop.json"  # step, reason, and the recipe's keys that decided it


def write_note(path: Path, content: dict[str, Any]) -> None:
    draft = path.with_name(f".writing-{path.name}")
    try:
        draft.write_text(json.dumps({"format": VERSION} | content, indent=1) + "\n", encoding="utf-8")
        flush_to_disk(draft)
        draft.replace(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error


def read_note(path: Path, world: World) -> dict[str, Any]:
    """What the first rank finds, on all ranks. Empty if there is no such note."""
    return world.everyone.gather(_read(path) if world.is_first else {})[0]


def note_early_stop(output_dir: Path, recipe: Recipe, step: int, reason: str) -> None:
    write_note(output_dir / EARLY_STOP_NOTE, {"step": step, "reason": reason} | steering_keys(recipe))


def stopped_early(checkpoint: Checkpoint, recipe: Recipe, output_dir: Path, world: World) -> bool:
    """Whether the run ended at this checkpoint, by rules that the recipe still has."""
    note, step = read_note(output_dir / EARLY_STOP_NOTE, world), checkpoint.manifest.progress.step
    expected = {"step": step, "reason": note.get("reason")} | steering_keys(recipe)
    if without_secrets(note) != expected or not CheckpointFolder(output_dir).holds(checkpoint.path):
        return False
    log.info(
        f"This run stopped early, after step {step}: {note['reason']}. "
        "To go on, change train.best or callbacks."
    )
    return True


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) and content.pop("format", None) == VERSION else {}
