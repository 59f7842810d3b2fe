"""The training loop."""

from collections.abc import Callable
from contextlib import closing

from shardtrain.checkpoint.manifest import Progress
from shardtrain.errors import RunError
from shardtrain.stopwatch import Stopwatch
from shardtrain.training.job import Job
from shardtrain.training.passes import accumulate, evaluate, seed_update
from shardtrain.training.reporter import Reporter
from shardtrain.training.saving import Checkpoints
from shardtrain.training.stopping import StopRequest
from shardtrain.update.schedule import lr_scale
from shardtrain.update.statistics import reduce_statistics


def train_steps(
    job: Job,
    progress: Progress,
    last_step: int | None,
    reporter: Reporter,
    checkpoints: Checkpoints,
    stop: StopRequest,
    after_step: Callable[[], None],
) -> bool:
    """Advance `progress` to `last_step` or the end of the data. Returns False if asked to stop before."""
    if last_step is not None and progress.step >= last_step:
        return True
    recipe, backend, updater = job.plan.recipe, job.backend, job.updater
    stopwatch = Stopwatch(job.world.device)
    with closing(job.feed.train(progress.step, progress.data_position)) as batches:
        for step, batch in enumerate(batches, progress.step + 1):
            stopwatch.lap("data")
            tally = accumulate(job, batch.micro_batches, step)
            shards = backend.gradients()
            tally.wants_stop, tally.doubt = bool(stop), backend.doubt()
            sums = reduce_statistics(shards, tally, backend.mesh, stopwatch)
            if sums.doubted:
                backend.refuse()
            scale = lr_scale(recipe.schedule, step, job.steps)
            seed_update(job.plan, job.world.device, step)
            outcome = updater.step(shards, sums, scale, stopwatch)
            backend.commit()
            stopwatch.lap("exchange")
            progress.step, progress.data_position = step, batch.position

            reporter.step(step, batch, outcome, stopwatch.read())
            _require_finite_steps(job, step)
            if recipe.train.eval_every and step % recipe.train.eval_every == 0 and job.data.eval is not None:
                reporter.evaluation(step, evaluate(job))
            checkpoints.save_if_due(progress)
            after_step()
            if step == last_step:
                break
            if outcome.stop:
                return False
            stopwatch.lap(None)
    return True


def _require_finite_steps(job: Job, step: int) -> None:
    in_a_row = job.updater.loss_scale.hopeless_steps
    if in_a_row >= job.plan.recipe.train.max_skipped_steps or in_a_row == step == job.steps:
        raise RunError(
            f"The loss or its gradient was not finite for {in_a_row} steps in a row, up to step {step}; they "
            "were skipped. Look for a NaN in the data or the loss, lower optimizer.lr, or leave fp16."
        )
