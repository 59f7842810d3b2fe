"""A job under way, with all that the loop, the hooks and the ending share."""

from dataclasses import dataclass, field
from pathlib import Path

from shardtrain.checkpoint.manifest import Progress
from shardtrain.reporting.metrics import Metrics
from shardtrain.storage.mirror import Mirror
from shardtrain.terminal import log
from shardtrain.training.evaluation import evaluate
from shardtrain.training.hooks.base import Hook
from shardtrain.training.job import Job
from shardtrain.training.reporter import Reporter
from shardtrain.training.resuming.notes import note_early_stop
from shardtrain.training.resuming.saving import Checkpoints
from shardtrain.training.stopping import StopRequest
from shardtrain.training.sync_points import SyncPoints


@dataclass
class Run:
    job: Job
    progress: Progress
    output_dir: Path
    mirror: Mirror  # of `output_dir`, for what needs a local folder
    reporter: Reporter
    checkpoints: Checkpoints
    stop: StopRequest
    hooks: list[Hook] = field(default_factory=list)
    sync_points: SyncPoints = field(default_factory=SyncPoints)
    ends_early: bool = False  # a hook has made this step the last
    is_concluding: bool = False  # which, for a stream, no count of steps shows
    evaluation: Metrics = field(default_factory=dict)  # the latest, with its step

    def start(self, hooks: list[Hook]) -> None:
        self.hooks = self.checkpoints.hooks = hooks
        if (resumed := self.job.resumed) is not None:
            for hook in hooks:
                hook.load(resumed)
            resumed.close()
        for hook in hooks:
            hook.at_start()

    def end_early(self, reason: str) -> None:
        """Make this step the last, also for a later attempt. It is noted before the step can be saved."""
        if self.ends_early or self.sync_points.puts_off(reason):
            return
        self.ends_early = True
        self.reporter.begin()
        if self.job.world.is_first:
            note_early_stop(self.output_dir, self.job.plan.recipe, self.progress.step, reason)
        log.info(f"Stopping early, after step {self.progress.step}: {reason}.")

    @property
    def is_over(self) -> bool:
        return self.ends_early or self.is_concluding or self.progress.step == self.job.steps

    @property
    def evaluation_is_due(self) -> bool:
        every, step = self.job.plan.recipe.train.eval_every, self.progress.step
        return every is not None and step > 0 and step % every == 0 and self.job.data.eval is not None

    @property
    def is_evaluated(self) -> bool:
        """Whether this process has evaluated this step."""
        return self.evaluation.get("step") == self.progress.step

    @property
    def hooks_await_evaluation(self) -> bool:
        return any(hook.awaits_evaluation() for hook in self.hooks)

    def evaluate(self) -> None:
        with self.job.with_shared_weights():
            results = evaluate(self.job)
        for hook in self.hooks:
            hook.extend_evaluation(results)
        self.reporter.evaluation(self.progress.step, results)
        self.evaluation = {"step": self.progress.step} | results
        for hook in self.hooks:
            hook.after_evaluation(results)
