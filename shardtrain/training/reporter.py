"""What a run says about itself. Every rank calls it; the first one writes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf, prod
from pathlib import Path

from shardtrain.config.plan import aligned
from shardtrain.config.problems import counted
from shardtrain.data.feed import StepBatch
from shardtrain.errors import RunError
from shardtrain.reporting.display import open_display, summarise_evaluation
from shardtrain.reporting.metrics import Metrics, MetricsLog
from shardtrain.reporting.throughput import Throughput, attended_length
from shardtrain.reporting.trackers import Trackers
from shardtrain.terminal import format_bytes, log
from shardtrain.training.job import Job
from shardtrain.training.resuming.state import why_unsaved
from shardtrain.training.sync_points import SyncPoint
from shardtrain.update.groups import Options
from shardtrain.update.updater import Outcome


def describe_parameters(
    shapes: Mapping[str, Sequence[int]], options: dict[str, Options], optimizer: str
) -> str:
    tensors, elements = Counter[str](), Counter[str]()
    for name, shape in shapes.items():
        if name not in options:
            taker = "frozen"
        else:
            taker = "AdamW" if options[name].get("use_muon") is False else optimizer
        tensors[taker] += 1
        elements[taker] += prod(shape)
    return "; ".join(
        f"{taker}: {elements[taker]:,} in {counted(tensors[taker], 'tensor')}" for taker in tensors
    )


class Reporter:
    def __init__(
        self, job: Job, output_dir: Path, resumed_step: int, make_room: Callable[[], None] = lambda: None
    ) -> None:
        """`make_room` is called before anything is written."""
        self._job, self._first_step = job, resumed_step + 1
        self._output_dir, self._make_room = output_dir, make_room
        self._log: MetricsLog | None = None
        self._has_reported = False
        self._unwritten: list[Callable[[Outcome], Metrics]] = []  # lines that await all ranks' outcome
        if not job.world.is_first:
            return
        recipe, world = job.plan.recipe, job.world
        epoch, steps = job.feed.steps_per_epoch, f"{job.steps:,}" if job.steps else "until the stream ends"
        rows = [
            (
                "device",
                f"{world.device.type}, passes in {str(job.backend.objective.dtype).removeprefix('torch.')}",
            ),
            ("parameters", describe_parameters(job.record.shapes, job.options, job.updater.method.name)),
            *([("needs", f"{found.needs} ({found.note})")] if (found := job.updater.finding) else []),
            ("steps", steps + (f" (an epoch has {epoch:,})" if epoch else "")),
        ]
        log.info("\n".join(aligned(rows)))
        self._throughput = Throughput(job.token_flops, world.device, world.size, recipe.logging.peak_tflops)
        self._trackers = Trackers(recipe.logging, output_dir, recipe.model_dump(mode="json"))
        self._display = open_display(job.steps, resumed_step)

    def begin(self) -> None:
        if self._job.world.is_first:
            self._open_log()

    def step(
        self,
        step: int,
        batch: StepBatch,
        outcome: Outcome,
        seconds: dict[str, float],
        meeting: SyncPoint | None,
    ) -> None:
        job = self._job
        more: Metrics = {**outcome.metrics, **batch.metrics}
        sent = job.updater.bytes_between_replicas(outcome.skipped)
        if sent is not None and step % job.plan.recipe.optimizer.metrics_log_interval == 0:
            more["sync_bytes"] = sent
        if job.updater.loss_scale.dynamic:
            more["loss_scale"] = job.updater.loss_scale.value
        if job.plan.dims.independent:  # it is one replica's, and the line is all replicas'
            more.pop("spike", None)
        if not self._has_reported and not outcome.skipped:
            self._has_reported = True
            self._report_optimizer()
        if not job.world.is_first:
            return
        length = attended_length(batch.micro_batches)
        self._unwritten.append(
            partial(self._line, step, batch.epoch, batch.samples_seen, length, seconds, more)
        )
        if meeting is None:
            self.begin()
            replicas = job.plan.replicas  # the others' throughput is taken to be this one's
            guess = replace(outcome, samples=replicas * outcome.samples, tokens=replicas * outcome.tokens)
            self._display.show(self._unwritten[-1](guess))
            return
        for line, of_all in zip(self._unwritten, meeting.outcomes, strict=True):
            metrics = line(of_all)
            if reason := self._why_skipped(metrics):
                log.warning(f"step {metrics['step']} is skipped{reason}.")
            self._record(metrics)
        self._unwritten.clear()
        self._display.show(metrics)

    def evaluation(self, step: int, results: Metrics) -> None:
        if self._job.world.is_first:
            self._record({"step": step} | results)
            log.info(f"step {step}  {summarise_evaluation(results)}")

    def note_arrivals(self) -> None:
        """At a meeting. Layers' norms come late from a GPU, so they have lines of their own."""
        if self._job.updater.layer_norms.have_arrived():
            self._write_layer_norms(inf)

    def lacks_evaluation(self) -> bool:
        """Of the step that the run resumes from. Every rank must ask."""
        world = self._job.world
        return world.everyone.gather(
            world.is_first and not self._open_log().has_evaluated(self._first_step - 1)
        )[0]

    def close(self) -> None:
        if self._job.world.is_first:
            with suppress(RunError):  # the run may be ending for want of room
                self._write_layer_norms(0 if self._unwritten else inf)
            self._display.close()
            self._trackers.close()
        if self._log is not None:
            self._log.close()

    def _line(
        self,
        step: int,
        epoch: int,
        seen: int,
        length: float,
        seconds: dict[str, float],
        more: Metrics,
        outcome: Outcome,
    ) -> Metrics:
        return {
            "step": step,
            "epoch": epoch,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": outcome.lr,
            "samples": seen,
            **more,
            **outcome.metrics,
            **self._throughput.measure(seconds, outcome.samples, outcome.tokens, length),
            **({"skipped": True} if outcome.skipped else {}),
        }

    def _open_log(self) -> MetricsLog:
        if self._log is None:
            self._make_room()
            self._log = MetricsLog(self._output_dir / "metrics.jsonl", self._first_step - 1)
        return self._log

    def _record(self, metrics: Metrics) -> None:
        self._write_layer_norms(metrics["step"] - ("loss" in metrics))
        self._write(metrics)

    def _write_layer_norms(self, last_step: float) -> None:
        for line in self._job.updater.layer_norms.lines(last_step):
            self._write(line)

    def _write(self, metrics: Metrics) -> None:
        self._open_log().write(metrics)
        self._trackers.log(metrics["step"], metrics)

    def _why_skipped(self, metrics: Metrics) -> str | None:
        spikes = self._job.plan.recipe.train.skip_spikes
        if metrics.get("passed_over"):
            return None
        if metrics.get("spike") and spikes:
            return (
                f": its gradient norm, {metrics['grad_norm']:.3g}, is over {spikes.factor:g} times the usual"
            )
        fault = "its loss or gradient is not finite" + (
            ", or is a spike" if spikes and self._job.plan.dims.independent else ""
        )
        if replicas := metrics.get("skipped_replicas", 0):
            return f" on {counted(replicas, 'replica')}: {fault}"
        return f": {fault}" if metrics.get("skipped") else None

    def _report_optimizer(self) -> None:
        """Optimizers make their state in their first step, so it is measured after that one."""
        job = self._job
        held = job.backend.mesh.in_step.gather(sum(local.state_bytes() for local in job.updater.optimizers))
        if len(held) <= 8:
            sizes = ", ".join(f"rank {rank}: {format_bytes(size)}" for rank, size in enumerate(held))
        else:
            sizes = f"{format_bytes(min(held))} to {format_bytes(max(held))} on a rank"
        log.info(f"optimizer state  {sizes}")
        if job.updater.finding is not None and (reason := why_unsaved(job)):
            log.warning(f"This optimizer cannot be resumed: {reason}. Only the weights can be saved.")
        if sent := job.updater.bytes_between_replicas():
            dense = 4 * sum(prod(job.record.shapes[name]) for name in job.options)
            log.info(
                f"A replica sends {format_bytes(sent)} a step, {dense / sent:.1f} times less than the "
                f"{format_bytes(dense)} of an all-reduce."
            )
