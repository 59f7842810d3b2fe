"""The training loop."""

from collections.abc import Callable
from contextlib import closing
from math import nan

from shardtrain.stopwatch import Stopwatch
from shardtrain.training.job import Job
from shardtrain.training.passes import accumulate, seed_update
from shardtrain.training.run import Run
from shardtrain.training.skipping import is_among
from shardtrain.update.schedule import rates_at
from shardtrain.update.statistics import Statistics, Tally, reduce_statistics
from shardtrain.update.updater import Outcome


def train_steps(run: Run, last_step: int | None, tick: Callable[[], None]) -> bool:
    """Advance the run to `last_step`, or the end of the data. Returns False if asked to stop before."""
    job, progress = run.job, run.progress
    if run.ends_early or (last_step is not None and progress.step >= last_step):
        return True
    stopwatch = Stopwatch(job.world.device)
    with closing(job.feed.train(progress.step, progress.data_position)) as batches:
        for step, batch in enumerate(batches, progress.step + 1):
            stopwatch.lap("data")
            is_passed_over = is_among(step, job.plan.recipe.train.skip_steps)
            if is_passed_over:
                sums, outcome = _pass_over(job, bool(run.stop), step, stopwatch)
            else:
                tally = accumulate(job, batch.micro_batches, step)
                tally.wants_stop = bool(run.stop)
                sums, outcome = _update(job, tally, step, stopwatch)
            progress.step, progress.data_position = step, batch.position
            meeting = run.sync_points.meet(sums, outcome, step == last_step, stopwatch)
            for hook in run.hooks:
                hook.after_step(batch, outcome)
                stopwatch.lap("hooks")

            run.reporter.step(step, batch, outcome, stopwatch.read(), meeting)
            job.health.note(step, had_units=is_passed_over or any(sums.counts))
            stops = meeting is not None and meeting.stop
            if meeting is not None:  # all ranks are at this step
                for hook in run.hooks:
                    hook.at_sync_point()
                run.checkpoints.save_if_due(progress)  # before an evaluation that may fail
                run.reporter.note_arrivals()  # a save has waited for the GPU, and a kill must lose no line
                is_last = step == last_step or stops or run.ends_early  # those are saved first
                if run.evaluation_is_due and not is_last:
                    run.evaluate()
            tick()
            if step == last_step or run.ends_early:
                break
            if stops:
                return False
            stopwatch.lap(None)
    return True


def _update(job: Job, tally: Tally, step: int, stopwatch: Stopwatch) -> tuple[Statistics, Outcome]:
    backend = job.backend
    shards, tally.failed_checks = backend.gradients(), backend.failed_checks()
    sums = reduce_statistics(shards, tally, backend.mesh, stopwatch)
    if sums.check_failed:
        backend.refuse()
    seed_update(job.plan, job.world.device, step)
    rates = rates_at(job.plan.recipe, step, job.steps, backend.mesh.in_step)
    every = job.plan.recipe.logging.norms_every
    norms_of_step = step if every and step % every == 0 else None
    outcome = job.updater.step(shards, sums, rates, stopwatch, norms_of_step)
    backend.commit()
    job.buffers.end(outcome.skipped)
    stopwatch.lap("exchange")
    return sums, outcome


def _pass_over(job: Job, wants_stop: bool, step: int, stopwatch: Stopwatch) -> tuple[Statistics, Outcome]:
    """A step that trains nothing. The ranks still agree on whether to stop."""
    tally = Tally(agreed_names=job.metric_names, wants_stop=wants_stop)
    sums = reduce_statistics([], tally, job.backend.mesh, stopwatch)
    lr = job.updater.lr(rates_at(job.plan.recipe, step, job.steps, job.backend.mesh.in_step))
    return sums, Outcome(nan, nan, lr, samples=0, tokens=0, skipped=True, metrics={"passed_over": True})
