"""The training loop."""

from collections.abc import Callable
from contextlib import closing

from shardtrain.stopwatch import Stopwatch
from shardtrain.training.job import Job
from shardtrain.training.ongoing import Run
from shardtrain.training.passes import accumulate, seed_update
from shardtrain.update.schedule import agreed_lr_scale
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
            tally = accumulate(job, batch.micro_batches, step)
            tally.wants_stop = bool(run.stop)
            sums, outcome = _update(job, tally, step, stopwatch)
            progress.step, progress.data_position = step, batch.position
            meeting = run.pace.meet(sums, outcome, step == last_step, stopwatch)
            for hook in run.hooks:
                hook.after_step(batch, outcome)
                stopwatch.lap("hooks")

            run.reporter.step(step, batch, outcome, stopwatch.read(), meeting)
            job.health.note(step, had_units=any(sums.counts))
            stops = meeting is not None and meeting.stop
            if meeting is not None:  # all ranks are at this step
                run.checkpoints.save_if_due(progress)  # before an evaluation that may fail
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
    shards, tally.doubt = backend.gradients(), backend.doubt()
    sums = reduce_statistics(shards, tally, backend.mesh, stopwatch)
    if sums.doubted:
        backend.refuse()
    seed_update(job.plan, job.world.device, step)
    lr_scale = agreed_lr_scale(job.plan.recipe.schedule, step, job.steps, backend.mesh.in_step)
    outcome = job.updater.step(shards, sums, lr_scale, stopwatch)
    backend.commit()
    job.buffers.end(outcome.skipped)
    stopwatch.lap("exchange")
    return sums, outcome
