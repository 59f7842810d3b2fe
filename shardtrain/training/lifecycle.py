"""One rank's part in a run, from an empty or half-finished `output_dir` to `final/`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.checkpoint.manifest import Progress
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.loading import dump_recipe
from shardtrain.config.plan import Plan
from shardtrain.data.sources import Data
from shardtrain.distributed.world import World
from shardtrain.errors import RunError
from shardtrain.storage import as_path
from shardtrain.storage.mirror import Mirror
from shardtrain.storage.store import set_patience
from shardtrain.terminal import log
from shardtrain.training import ending
from shardtrain.training.diloco import choose_sync_points
from shardtrain.training.ending import Halt
from shardtrain.training.hooks.choose import choose_hooks, import_steering_code
from shardtrain.training.init_from.start import start_of
from shardtrain.training.inputs import describe_model, open_task
from shardtrain.training.job import Job, build_job
from shardtrain.training.loop import train_steps
from shardtrain.training.memory_advice import advise_on_memory
from shardtrain.training.micro_batch import micro_batch_changes, settle_micro_batch
from shardtrain.training.probes import probe_model
from shardtrain.training.profiling import profile_steps
from shardtrain.training.reporter import Reporter
from shardtrain.training.resuming import resume
from shardtrain.training.resuming.data import data_identity, recognised
from shardtrain.training.resuming.fingerprints import source_identity
from shardtrain.training.resuming.identity import Identity, frozen_identity, require_agreement, run_identity
from shardtrain.training.resuming.notes import LAYOUT_NOTE, stopped_early, write_note
from shardtrain.training.resuming.output_dir import anchored, claim, recipe_file, write_recipe
from shardtrain.training.resuming.recorded import replica_changes
from shardtrain.training.resuming.saving import open_checkpoints, require_saveable
from shardtrain.training.resuming.state import components
from shardtrain.training.run import Run
from shardtrain.training.stopping import StopRequest


class LayoutChooser(Protocol):
    record: dict[str, Any]

    def choose(self, plan: Plan, data: Data, checkpoint: Checkpoint | None) -> Plan: ...


@dataclass(frozen=True)
class RunOptions:
    resume: str = "auto"
    allow_changes: bool = False
    stop_after: int | None = None
    profile: bool = False
    restarted: bool = False  # by a launcher, after a failure
    held_out_limit: int | None = None  # of the samples in an evaluation
    is_settled: bool = False  # whether the plan has been through `settle_micro_batch`
    chooser: LayoutChooser | None = None  # for a recipe that leaves its layout open


def run_recipe(plan: Plan, world: World, options: RunOptions) -> bool:
    """Returns False if a signal or the time limit stopped the run early."""
    plan = anchored(plan)
    output_dir = as_path(plan.recipe.output_dir)
    set_patience(plan.recipe.backend.timeout_s / 2)  # the watchdog could not say what the run was waiting for
    with claim(output_dir, world) as mirror, advise_on_memory(plan):
        job, identity, progress = prepare(plan, world, options, output_dir)
        stop = StopRequest(job.plan.recipe.train.time_limit_s)
        with stop.listening():
            return _train(job, identity, progress, options, output_dir, mirror, stop)


def prepare(
    plan: Plan, world: World, options: RunOptions, output_dir: Path
) -> tuple[Job, Identity, Progress]:
    for problem in plan.warnings:
        log.warning(problem)
    checkpoint = resume.find_checkpoint(options.resume, options.restarted, output_dir, world)
    if checkpoint is not None:
        said = {problem.message for problem in plan.warnings}
        plan = resume.replan(plan, checkpoint)
        for problem in plan.warnings:
            if problem.message not in said:
                log.warning(problem)
    plan.require_stated_replicas()
    if options.chooser is None:
        log.info("\n".join(plan.describe()))

    import_steering_code(plan.recipe)
    data, blueprint = open_task(plan.recipe, start=start_of(plan.recipe, world.everyone, checkpoint))
    data = recognised(data, checkpoint).with_held_out_limit(options.held_out_limit)
    if not options.is_settled:
        plan, data = settle_micro_batch(plan, data, blueprint, world, checkpoint)
    if options.chooser is not None:
        plan = options.chooser.choose(plan, data, checkpoint)
        log.info("\n".join(plan.describe()))
    identity = run_identity(plan.recipe, plan.train_batch_size, data.fingerprint)
    identity |= source_identity(plan.recipe, checkpoint, world)
    require_agreement(plan.recipe, plan.micro_batch_size, identity, world)
    identity |= frozen_identity(blueprint.frozen, world)
    identity |= world.everyone.gather(data_identity(data, checkpoint))[0]
    if checkpoint is None:
        job, progress = build_job(plan, world, data, blueprint), Progress()
    else:
        keeps_state = resume.review_changes(
            checkpoint,
            plan.recipe,
            identity,
            describe_model(blueprint),
            options.allow_changes,
            micro_batch_changes(plan, checkpoint) | replica_changes(plan, checkpoint),
        )
        blueprint = replace(blueprint, weights=checkpoint.read_range)
        job = build_job(plan, world, data, blueprint, checkpoint)
        progress = replace(checkpoint.manifest.progress)
        resume.restore(components(job, with_optimizer=keeps_state), checkpoint, job.steps)
        if stopped_early(checkpoint, plan.recipe, output_dir, world):
            job = replace(job, steps=progress.step)
    probe_model(job)
    if world.is_first:
        CheckpointFolder(output_dir).clear_drafts()  # a killed run's may be what fills the disk
    if progress.step != job.steps:
        require_saveable(job, output_dir)
    world.everyone.barrier()
    return job, identity, progress


def _take_over(output_dir: Path, mirror: Mirror, job: Job, chooser: LayoutChooser | None) -> None:
    """As late as can be: a run that is refused in its first step must not move an earlier one's files."""
    try:
        recipe = recipe_file(output_dir)
        resume.make_room(output_dir, job.resumed, job.steps)
        mirror.download(resume.is_continued_log)
        write_recipe(recipe, dump_recipe(job.plan.resolved_recipe()))
        if chooser is not None:
            write_note(output_dir / LAYOUT_NOTE, chooser.record)
    except OSError as error:
        raise RunError(f"Cannot write in {output_dir}: {error.strerror}.") from error


def _train(
    job: Job,
    identity: Identity,
    progress: Progress,
    options: RunOptions,
    output_dir: Path,
    mirror: Mirror,
    stop: StopRequest,
) -> bool:
    checkpoints, first_step = open_checkpoints(job, identity, output_dir, mirror), progress.step
    take_over = partial(_take_over, output_dir, mirror, job, options.chooser)
    if job.plan.recipe.callbacks:
        mirror.download(resume.may_be_a_callbacks, most_bytes=256e6)  # a corpus may lie there too
    with (
        checkpoints.kept_through_failure(job.plan.recipe.backend.timeout_s),
        closing(Reporter(job, mirror.local, first_step, take_over)) as reporter,
    ):
        run = Run(job, progress, output_dir, mirror, reporter, checkpoints, stop)
        run.sync_points = choose_sync_points(run)
        run.start([*choose_hooks(run), *run.sync_points.hooks])
        halt = _take_steps(run, options)
        exports = ending.wind_up(run, halt)
    mirror.upload()  # an export's card quotes the log
    return ending.leave(run, halt, exports, options.resume)


def _take_steps(run: Run, options: RunOptions) -> Halt:
    job, world = run.job, run.job.world
    last_step = min(filter(None, (job.steps, options.stop_after)), default=None)
    ticking: AbstractContextManager[Callable[[], None]] = nullcontext(world.tick)
    if options.profile:
        steps_left = last_step and last_step - run.progress.step
        ticking = profile_steps(run.mirror.local / "profile", world.rank, steps_left)
    with ticking as tick, run.sync_points.kept(), world.expect_progress(job.plan.recipe.backend.timeout_s):
        is_due = run.evaluation_is_due and not run.is_over
        if is_due and (run.hooks_await_evaluation or run.reporter.lacks_evaluation()):
            run.evaluate()  # the checkpoint was saved before it
        if not train_steps(run, last_step, tick):
            return Halt.INTERRUPTED
    is_paused = options.stop_after is not None and options.stop_after <= run.progress.step
    return Halt.PAUSED if is_paused else Halt.AT_THE_END
