"""One rank's part in a run, from an empty or half-finished `output_dir` to `final/`."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from shardtrain.checkpoint.export import Export
from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.checkpoint.manifest import Progress
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.shared_export import SharedExport
from shardtrain.config.loading import dump_recipe
from shardtrain.config.plan import Plan
from shardtrain.distributed.world import World
from shardtrain.errors import RunError
from shardtrain.terminal import log
from shardtrain.training.job import Job, build_job, describe_model, open_task
from shardtrain.training.loop import evaluation_is_due, train_steps
from shardtrain.training.memory_advice import advise_on_memory
from shardtrain.training.passes import evaluate, require_packing_support
from shardtrain.training.profiling import profile_steps
from shardtrain.training.reporter import Reporter
from shardtrain.training.resuming import resume
from shardtrain.training.resuming.identity import Identity, require_agreement, run_identity
from shardtrain.training.resuming.output_dir import claim, recipe_file, write_recipe
from shardtrain.training.resuming.saving import open_checkpoints, require_saveable
from shardtrain.training.resuming.state import components
from shardtrain.training.stopping import StopRequest


@dataclass(frozen=True)
class RunOptions:
    resume: str = "auto"
    allow_changes: bool = False
    stop_after: int | None = None
    profile: bool = False
    restarted: bool = False  # by a launcher, after a failure
    held_out_limit: int | None = None  # of the samples in an evaluation


def run_recipe(plan: Plan, world: World, options: RunOptions) -> bool:
    """Returns False if a signal or the time limit stopped the run early."""
    output_dir = Path(plan.recipe.output_dir).expanduser()
    with claim(output_dir, world), advise_on_memory(plan):
        job, identity, progress = prepare(plan, world, options, output_dir)
        stop = StopRequest(job.plan.recipe.train.time_limit_s)
        with stop.listening():
            return _train(job, identity, progress, options, output_dir, stop)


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
    log.info("\n".join(plan.describe()))

    data, blueprint = open_task(plan.recipe)
    data = data.with_held_out_limit(options.held_out_limit)
    identity = run_identity(plan.recipe, plan.train_batch_size, data.fingerprint)
    require_agreement(plan.recipe, plan.micro_batch_size, identity, world)
    if checkpoint is None:
        job, progress = build_job(plan, world, data, blueprint), Progress()
    else:
        keeps_state = resume.review_changes(
            checkpoint, plan.recipe, identity, describe_model(blueprint), options.allow_changes
        )
        blueprint.read_range = checkpoint.read_range
        job = build_job(plan, world, data, blueprint, checkpoint)
        progress = replace(checkpoint.manifest.progress)
        resume.restore(components(job, with_optimizer=keeps_state), checkpoint, job.steps)
    if plan.recipe.data.pack:
        require_packing_support(job)
    if world.is_first:
        CheckpointFolder(output_dir).clear_drafts()  # a killed run's may be what fills the disk
    if progress.step != job.steps:
        require_saveable(job, output_dir)
    world.everyone.barrier()
    return job, identity, progress


def _take_over(output_dir: Path, job: Job) -> None:
    """As late as can be: a run that is refused in its first step must not move an earlier one's files."""
    try:
        recipe = recipe_file(output_dir)
        resume.make_room(output_dir, job.resumed, job.steps)
        write_recipe(recipe, dump_recipe(job.plan.resolved_recipe()))
    except OSError as error:
        raise RunError(f"Cannot write in {output_dir}: {error.strerror}.") from error


def _train(
    job: Job, identity: Identity, progress: Progress, options: RunOptions, output_dir: Path, stop: StopRequest
) -> bool:
    world, first_step, timeout_s = job.world, progress.step, job.plan.recipe.backend.timeout_s
    checkpoints = open_checkpoints(job, identity, output_dir)
    last_step = min(filter(None, (job.steps, options.stop_after)), default=None)
    with checkpoints.kept_through_failure(timeout_s), ExitStack() as stack:
        reporter = Reporter(job, output_dir, progress.step, partial(_take_over, output_dir, job))
        stack.enter_context(closing(reporter))
        after_step: Callable[[], None] = world.tick
        if options.profile:
            steps_left = last_step and last_step - progress.step
            after_step = stack.enter_context(profile_steps(output_dir / "profile", world.rank, steps_left))
        with world.expect_progress(timeout_s):
            if (
                0 < first_step != job.steps
                and evaluation_is_due(job, first_step)
                and reporter.lacks_evaluation()
            ):
                reporter.evaluation(first_step, evaluate(job))  # the last attempt ended before it
            undisturbed = train_steps(job, progress, last_step, reporter, checkpoints, stop, after_step)
        reporter.begin()  # if there was no step left to take
        paused = options.stop_after is not None and options.stop_after <= progress.step != job.steps
        checkpoint = checkpoints.save_now(progress)  # before an evaluation that may fail
        was_due = evaluation_is_due(job, progress.step) and progress.step > first_step
        if paused and was_due:
            _evaluate(job, reporter, progress.step)
        if paused or not undisturbed:
            log.info(
                f"Stopped after step {progress.step} and saved {checkpoint}. {_how_to_go_on(options, paused)}"
            )
            return undisturbed

        job.health.require_good_end(progress.step)
        final = output_dir / "final"
        export = SharedExport(Export(Checkpoint(checkpoint)), final, world.everyone)
        just_evaluated = was_due and progress.step != last_step  # the loop did not know that a stream ended
        # A run that is back only to finish `final/` must not spend its time on the same evaluation.
        evaluates = job.data.eval is not None and not just_evaluated and not export.is_begun
        if not evaluates or _evaluate(job, reporter, progress.step):
            checkpoints.prune_at_end(progress.step)
    job.health.require_finite_weights(progress.step)  # an earlier release may have saved them
    if finished := export.write(lambda: bool(stop)):
        log.info(f"Done. The weights are in {final}.")
    else:
        log.info(f"Stopped while writing {final}; {checkpoint} is whole. {_how_to_go_on(options, paused)}")
    return finished


def _evaluate(job: Job, reporter: Reporter, step: int) -> bool:
    """Outside the loop. Returns whether the loss is finite."""
    with job.world.expect_progress(job.plan.recipe.backend.timeout_s):
        reporter.evaluation(step, results := evaluate(job))
    if not (is_finite := math.isfinite(results["eval_loss"])):
        log.warning(
            "The held-out loss is not finite. Unless that data is at fault, these weights are ruined."
        )
    return is_finite


def _how_to_go_on(options: RunOptions, paused: bool) -> str:
    if options.resume != "auto" or paused:
        return "Run it again without --resume or --stop-after to go on."
    return "The same command resumes."
