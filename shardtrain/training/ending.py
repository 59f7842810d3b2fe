"""What follows the last step: a checkpoint, an evaluation, and unless the run is to go on, `final/`."""

import math
from enum import Enum, auto
from pathlib import Path

from shardtrain.checkpoint.export.all_ranks import SharedExport
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.terminal import log
from shardtrain.training.exporting import open_export
from shardtrain.training.run import Run

Exports = dict[Path, SharedExport]


class Halt(Enum):
    """Why no more steps are taken."""

    AT_THE_END = auto()
    PAUSED = auto()  # by --stop-after
    INTERRUPTED = auto()  # by a signal or the time limit


def wind_up(run: Run, halt: Halt) -> Exports:
    """Save and evaluate. Returns the folders of weights that are left to write: none, if it is to go on."""
    run.reporter.begin()  # if there was no step left to take
    if halt is Halt.AT_THE_END or run.is_over:
        return _conclude(run)
    run.checkpoints.save_now(run.progress)  # before an evaluation that may fail
    is_due = run.evaluation_is_due and not run.is_evaluated and run.progress.step > run.job.resumed_step
    if halt is Halt.PAUSED and is_due:
        _evaluate(run)
    return _conclude(run) if run.is_over else {}  # a hook may have ended it after all


def leave(run: Run, halt: Halt, exports: Exports, resume: str) -> bool:
    """Returns False if a signal or the time limit keeps the run from its end."""
    advice = "The same command resumes."
    if resume != "auto" or (halt is Halt.PAUSED and not exports):
        advice = "Run it again without --resume or --stop-after to go on."
    if exports:
        finished = undisturbed = _write_weights(run, exports, advice)
    else:
        finished, undisturbed = False, halt is Halt.PAUSED
        saved = run.checkpoints.folder.at(run.progress.step)
        log.info(f"Stopped after step {run.progress.step} and saved {saved}. {advice}")
    for hook in run.hooks:
        hook.at_end(finished)
    return undisturbed


def _conclude(run: Run) -> Exports:
    run.is_concluding = True
    job, step = run.job, run.progress.step
    checkpoint = run.checkpoints.save_now(run.progress)  # before an evaluation that may fail
    job.health.require_good_end(step)
    sources = {name: source for hook in run.hooks for name, source in hook.exports(checkpoint).items()}
    sources["final"] = Checkpoint(checkpoint)  # last, so that it stands for all of them
    exports = {
        (folder := run.output_dir / name): open_export(job, source, folder)
        for name, source in sources.items()
    }
    if job.data.eval is not None and not run.is_evaluated:
        _evaluate(run)
    for hook in run.hooks:
        hook.before_export()
    if math.isfinite(run.evaluation.get("eval_loss", 0.0)) or not run.is_evaluated:
        run.checkpoints.prune_at_end(step)
    else:
        log.warning("The held-out loss is not finite. Look for a NaN in that data, or a lack of targets.")
    return exports


def _write_weights(run: Run, exports: Exports, how_to_go_on: str) -> bool:
    """Returns False if a signal or the time limit came first."""
    run.job.health.require_finite_weights(run.progress.step)  # an earlier release may have saved them
    # A run that is back only to write has no other progress to show, and would be stopped here for ever.
    may_stop = run.progress.step > run.job.resumed_step
    for folder, export in exports.items():
        if not export.write(lambda: may_stop and bool(run.stop)):
            checkpoint = run.checkpoints.folder.at(run.progress.step)
            log.info(f"Stopped while writing {folder}; {checkpoint} is whole. {how_to_go_on}")
            return False
    log.info(f"Done. The weights are in {run.output_dir / 'final'}.")
    return True


def _evaluate(run: Run) -> None:
    with run.job.world.expect_progress(run.job.plan.recipe.backend.timeout_s):
        run.evaluate()
