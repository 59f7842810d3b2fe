"""Choosing a checkpoint, and carrying on from it."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

from shardtrain.checkpoint.checksums import Damaged
from shardtrain.checkpoint.folder import CheckpointFolder, locate_checkpoint
from shardtrain.checkpoint.manifest import ModelRecord
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.saved import open_verified
from shardtrain.config.plan import Plan, resolve
from shardtrain.config.schema.recipe import Recipe
from shardtrain.distributed import recovery
from shardtrain.distributed.world import World
from shardtrain.errors import UserError
from shardtrain.storage import as_path
from shardtrain.storage.operations import copy_file
from shardtrain.terminal import log
from shardtrain.training.resuming.identity import BATCH_SIZE, Identity, changes, with_defaults
from shardtrain.training.resuming.notes import BEST_NOTE, EARLY_STOP_NOTE, LAYOUT_NOTE
from shardtrain.training.resuming.output_dir import (
    STARTED,
    clear_leftovers,
    is_users_recipe,
    recipe_file,
    set_aside,
)
from shardtrain.training.resuming.recorded import recorded_identity, with_recorded_values
from shardtrain.training.resuming.state import Component

LOGS = ("metrics.jsonl", "completions.jsonl", "trackers.json", LAYOUT_NOTE)
OF_THE_END = ("final", "ema", EARLY_STOP_NOTE)
OF_THE_BEST = ("best", BEST_NOTE)

# Options that can change while the optimizer's state keeps its shape and meaning.
_KEEPS_STATE = {
    f"optimizer.{key}"
    for key in ("lr", "weight_decay", "decay_norm_and_bias", "decay_embeddings", "betas", "eps", "momentum")
} | {"optimizer.schedules"}


def find_checkpoint(resume: str, restarted: bool, output_dir: Path, world: World) -> Checkpoint | None:
    """`resume` is auto, never or a path. All ranks share the checking and get the same answer."""
    marker = output_dir / STARTED
    launcher, slurm_job, command = _launch_ids()
    starters = marker.read_text().splitlines() if marker.exists() else []
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    started = (restarted and launcher in starters) or (requeued and slurm_job in starters)
    started |= bool(recovery.findings()) and command in starters
    # Once an attempt has made the folder its own, `--resume` must not send the next one back to the start.
    if resume == "auto" or world.everyone.gather(started)[0]:
        published = CheckpointFolder(output_dir).published() if world.is_first else {}
        for path in reversed(world.everyone.gather(published)[0].values()):
            try:
                return open_verified(path, world.everyone)
            except Damaged as damage:
                log.warning(f"{damage} Skipping it.")
    return (
        None
        if resume in ("auto", "never")
        else open_verified(locate_checkpoint(as_path(resume).absolute()), world.everyone)
    )


def replan(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """What the recipe leaves out is the checkpoint's, where it decides the result."""
    manifest = checkpoint.manifest
    return resolve(with_recorded_values(plan.recipe, checkpoint), plan.ranks, manifest.identity[BATCH_SIZE])


def review_changes(
    checkpoint: Checkpoint,
    recipe: Recipe,
    identity: Identity,
    model: ModelRecord,
    allowed: bool,
    others: dict[str, str] | None = None,
) -> bool:
    """Refuse what would make this another run. Returns whether the optimizer's state still applies.

    `others` are changes that the identity does not show, in words by their keys.
    """
    manifest = checkpoint.manifest
    found = changes(with_defaults(recorded_identity(manifest), recipe), identity) | (others or {})
    details = "".join(f"\n  {key}: {change}" for key, change in found.items())
    start_again = "start again with --resume never or another output_dir"
    saved, shapes = manifest.model.shapes, model.shapes
    if name := next((name for name in saved | shapes if saved.get(name) != shapes.get(name)), None):
        raise UserError(
            f"The model is not the one in {checkpoint.path}:{details}\n"
            f"  {name}: {saved.get(name, 'absent')} -> {shapes.get(name, 'absent')}\n"
            f"Undo the change, or {start_again}."
        )
    if manifest.unsaved:
        details += f"\n  the optimizer was not saved: {manifest.unsaved}"
    if details and not allowed:
        raise UserError(
            f"Resuming from {checkpoint.path} would alter the run:{details}\n"
            f"Pass --allow-changes to go on all the same, or {start_again}."
        )
    reshaping = [key for key in found.keys() - _KEEPS_STATE if key.startswith(("optimizer.", "model.freeze"))]
    keeps_state = not reshaping and not manifest.unsaved
    if details:
        log.warning(f"Resuming with changes{'' if keeps_state else ' and a new optimizer state'}:{details}")
    return keeps_state


def restore(components: Sequence[Component], checkpoint: Checkpoint, steps: int | None) -> None:
    step = checkpoint.manifest.progress.step
    if steps is not None and step > steps:
        raise UserError(
            f"train: the run is to end at step {steps}, but {checkpoint.path} is past that. "
            "Ask for more, or start again with --resume never."
        )
    for component in components:
        component.load(checkpoint)
    checkpoint.close()
    log.info(f"Resuming after step {step}, from {checkpoint.path}.")


def make_room(output_dir: Path, checkpoint: Checkpoint | None, steps: int | None) -> None:
    """Set aside whatever this run would overwrite and does not continue."""
    folder, recipe = CheckpointFolder(output_dir), recipe_file(output_dir)
    clear_leftovers(output_dir)
    published, later = folder.published(), []
    in_the_way = [recipe] if is_users_recipe(recipe) else []
    if checkpoint is not None and folder.holds(checkpoint.path):
        later = [path for step, path in published.items() if step > checkpoint.manifest.progress.step]
        if later or checkpoint.manifest.progress.step != steps:
            in_the_way += [
                *later,
                *(output_dir / name for name in OF_THE_END + (OF_THE_BEST if later else ())),
            ]
    elif (
        published or (output_dir / "final").exists() or any(_has_content(output_dir / name) for name in LOGS)
    ):
        in_the_way = [folder.path, *(output_dir / name for name in OF_THE_END + OF_THE_BEST + LOGS), recipe]
    aside = set_aside(output_dir, in_the_way)
    if aside is not None and later and (output_dir / "metrics.jsonl").exists():
        copy_file(output_dir / "metrics.jsonl", aside / "metrics.jsonl")
    (output_dir / STARTED).write_text("\n".join(_launch_ids()))
    if aside is not None:
        log.info(f"Moved earlier results that this run would overwrite to {aside}.")


def is_continued_log(name: str) -> bool:
    """Whether the first rank adds to this file or folder of `output_dir`."""
    return name in (*LOGS, "mlflow") and name != LAYOUT_NOTE


def may_be_a_callbacks(name: str) -> bool:
    """Whether a run does not itself write this file or folder of `output_dir`."""
    own = (*LOGS, *OF_THE_END, *OF_THE_BEST, "checkpoints", "mlflow", "profile", "tensorboard", "wandb")
    return name not in own and not name.startswith((".", "earlier-", "recipe."))


def _launch_ids() -> tuple[str, str, str]:
    """Each is the same for all: a launcher's attempts, a Slurm job's turns, and a command's recoveries."""
    launcher = os.environ.get("SHARDTRAIN_LAUNCHER") or f"{socket.gethostname()} {os.getppid()}"
    return launcher, f"slurm {os.environ.get('SLURM_JOB_ID')}", f"command {recovery.command_id()}"


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
