"""What follows the last step: a checkpoint, an evaluation, and unless the run is to go on, `final/`."""

import math
from pathlib import Path

from shardtrain.checkpoint.export import Export
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.shared_export import SharedExport
from shardtrain.terminal import log
from shardtrain.training.ongoing import Run


def pause(run: Run, evaluates: bool) -> None:
    """Save a run that is to go on later. Its evaluation may yet find that it is over."""
    run.checkpoints.save_now(run.progress)  # before an evaluation that may fail
    if evaluates and not run.is_evaluated:
        _evaluate(run)


def conclude(run: Run) -> dict[Path, SharedExport]:
    """Save and evaluate the last step. Returns the folders of weights that are left to write."""
    job, step = run.job, run.progress.step
    checkpoint = run.checkpoints.save_now(run.progress)  # before an evaluation that may fail
    job.health.require_good_end(step)
    sources = {name: source for hook in run.hooks for name, source in hook.exports(checkpoint).items()}
    sources["final"] = Checkpoint(checkpoint)  # last, so that it stands for all of them
    exports = {
        (folder := run.output_dir / name): SharedExport(Export(source), folder, job.world.everyone)
        for name, source in sources.items()
    }
    # A run that is back only to finish writing must not spend its time on the same evaluation.
    is_needed = run.hooks_await_evaluation or not any(export.is_begun for export in exports.values())
    if job.data.eval is not None and not run.is_evaluated and is_needed:
        _evaluate(run)
    if math.isfinite(run.evaluation.get("eval_loss", 0.0)) or not run.is_evaluated:
        run.checkpoints.prune_at_end(step)
    return exports


def write_weights(run: Run, exports: dict[Path, SharedExport], how_to_go_on: str) -> bool:
    """Returns False if a signal or the time limit came first."""
    run.job.health.require_finite_weights(run.progress.step)  # an earlier release may have saved them
    for folder, export in exports.items():
        if not export.write(lambda: bool(run.stop)):
            checkpoint = run.checkpoints.folder.at(run.progress.step)
            log.info(f"Stopped while writing {folder}; {checkpoint} is whole. {how_to_go_on}")
            return False
    log.info(f"Done. The weights are in {run.output_dir / 'final'}.")
    return True


def _evaluate(run: Run) -> None:
    with run.job.world.expect_progress(run.job.plan.recipe.backend.timeout_s):
        run.evaluate()
    if not math.isfinite(run.evaluation["eval_loss"]):
        log.warning(
            "The held-out loss is not finite. Unless that data is at fault, these weights are ruined."
        )
