"""The training loop."""

from collections.abc import Callable
from contextlib import closing

from shardtrain.checkpoint.manifest import Progress
from shardtrain.stopwatch import Stopwatch
from shardtrain.training.job import Job
from shardtrain.training.passes import accumulate, evaluate, seed_update
from shardtrain.training.reporter import Reporter
from shardtrain.training.resuming.saving import Checkpoints
from shardtrain.training.stopping import StopRequest
from shardtrain.update.schedule import lr_scale
from shardtrain.update.statistics import Statistics, Tally, reduce_statistics
from shardtrain.update.updater import Outcome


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
    stopwatch = Stopwatch(job.world.device)
    with closing(job.feed.train(progress.step, progress.data_position)) as batches:
        for step, batch in enumerate(batches, progress.step + 1):
            stopwatch.lap("data")
            tally = accumulate(job, batch.micro_batches, step)
            tally.wants_stop = bool(stop)
            sums, outcome = _update(job, tally, step, stopwatch)
            progress.step, progress.data_position = step, batch.position

            reporter.step(step, batch, outcome, stopwatch.read())
            job.health.note(step, had_units=any(sums.counts))
            checkpoints.save_if_due(progress)  # before an evaluation that may fail
            if evaluation_is_due(job, step) and step != last_step and not sums.stop:  # those are saved first
                reporter.evaluation(step, evaluate(job))
            after_step()
            if step == last_step:
                break
            if sums.stop:
                return False
            stopwatch.lap(None)
    return True


def evaluation_is_due(job: Job, step: int) -> bool:
    every = job.plan.recipe.train.eval_every
    return every is not None and step % every == 0 and job.data.eval is not None


def _update(job: Job, tally: Tally, step: int, stopwatch: Stopwatch) -> tuple[Statistics, Outcome]:
    backend = job.backend
    shards, tally.doubt = backend.gradients(), backend.doubt()
    sums = reduce_statistics(shards, tally, backend.mesh, stopwatch)
    if sums.doubted:
        backend.refuse()
    seed_update(job.plan, job.world.device, step)
    outcome = job.updater.step(shards, sums, lr_scale(job.plan.recipe.schedule, step, job.steps), stopwatch)
    backend.commit()
    job.buffers.end(outcome.skipped)
    stopwatch.lap("exchange")
    return sums, outcome
