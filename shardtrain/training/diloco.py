"""DiLoCo's replicas go at their own pace, and meet to sync, save, evaluate or stop.

A meeting begins with a roll call, which each replica enters at a step that is due, or once it has heard of a
stop. It names the furthest step that any has reached. Those that are behind catch up, and all meet there.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple
from uuid import uuid4

import torch
import torch.distributed as dist

from shardtrain.checkpoint.format import SYNC_COURSE, StoredSyncCourse
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.config.problems import counted
from shardtrain.data.feed import StepBatch
from shardtrain.distributed.mesh import Mesh
from shardtrain.errors import UserError
from shardtrain.metric_names import SCHEDULED
from shardtrain.reporting.metrics import Metrics
from shardtrain.stopwatch import Stopwatch
from shardtrain.terminal import log
from shardtrain.training.hooks.base import Hook
from shardtrain.training.run import Run
from shardtrain.training.stopping import StopRequest
from shardtrain.training.sync_points import SyncPoint, SyncPoints
from shardtrain.update.diloco import DiLoCo
from shardtrain.update.statistics import Statistics, means
from shardtrain.update.updater import Outcome

POLL_INTERVAL_S = 0.5


class StepReport(NamedTuple):
    """One replica's step. It crosses the slow link, so it has only what the log needs."""

    total: float
    units: float
    grad_norm: float
    samples: int
    tokens: int
    skipped: bool
    metrics: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, sums: Statistics, outcome: Outcome) -> "StepReport":
        (total,), (units,) = sums.totals, sums.counts
        return cls(total, units, outcome.grad_norm, sums.samples, sums.tokens, outcome.skipped, sums.metrics)


class Report(NamedTuple):
    """What one replica tells the others, of the time since the last meeting."""

    steps: list[StepReport]
    is_finite: bool  # its weights; looked at only for a sync
    hopeless_steps: int
    data_position: dict[str, Any]


def merged(own: Outcome, of_replicas: Sequence[StepReport]) -> Outcome:
    """A step over all replicas. The figures leave out those that skipped it, unless all did."""
    if own.metrics.get("passed_over"):  # by all alike
        return own
    stepped = [step for step in of_replicas if not step.skipped]
    kept = stepped or of_replicas
    pairs: dict[str, tuple[float, float]] = {}
    for step in kept:
        for name, (total, count) in step.metrics.items():
            so_far, counted_so_far = pairs.get(name, (0.0, 0.0))
            pairs[name] = so_far + total, counted_so_far + count
    left_out = len(of_replicas) - len(kept)
    return replace(
        own,
        loss=sum(step.total for step in kept) / (sum(step.units for step in kept) or 1),
        grad_norm=fmean(step.grad_norm for step in kept),
        samples=sum(step.samples for step in of_replicas),
        tokens=sum(step.tokens for step in of_replicas),
        skipped=not stepped,
        metrics={key: value for key, value in own.metrics.items() if key.startswith(SCHEDULED)}
        | means(pairs)
        | ({"skipped_replicas": left_out} if left_out else {}),
    )


def choose_sync_points(run: Run) -> SyncPoints:
    agreement = run.job.updater.agreement
    return DiLoCoSyncPoints(run, agreement) if isinstance(agreement, DiLoCo) else SyncPoints()


class DiLoCoSyncPoints(SyncPoints, Hook):
    def __init__(self, run: Run, diloco: DiLoCo) -> None:
        self._run, self._job, self._diloco = run, run.job, diloco
        self._mesh, self._recipe = run.job.backend.mesh, run.job.plan.recipe
        self._relay = StopRelay(self._mesh, run.stop)
        self._steps: list[tuple[StepReport, Outcome]] = []  # since the last meeting
        self._agreed: tuple[int, bool] | None = None  # the next meeting's step, and whether to stop there
        self._failures = [0] * self._mesh.dp_outer.size  # syncs that left each out, since it last was well
        self._ending: str | None = None  # why a hook has asked for the end, which comes with a sync
        self._may_end = False
        self.hooks = [self]

    def kept(self) -> AbstractContextManager[None]:
        return self._relay.listening()

    def meet(
        self, sums: Statistics, outcome: Outcome, is_last: bool, stopwatch: Stopwatch
    ) -> SyncPoint | None:
        step, job = self._run.progress.step, self._job
        self._diloco.is_synced = False
        self._steps.append((StepReport.of(sums, outcome), outcome))
        syncs = step % self._recipe.sync.every == 0 or step == job.steps
        is_due = syncs or is_last or self._run.evaluation_is_due or self._run.checkpoints.is_due(step)
        if self._agreed is None and not (is_due or sums.stop):
            return None
        with job.world.waiting():  # for a replica that is slow. One that is stuck has a watchdog of its own
            meeting_step, stop = self._agreed = self._agreed or self._call_roll(step, sums.stop)
            if step < meeting_step:
                return None
            reports = self._exchange_reports(syncs)
            stopwatch.lap("exchange")
            if syncs:
                self._sync(step, reports, stopwatch)
        outcomes = [
            merged(own, [report.steps[index] for report in reports])
            for index, (_, own) in enumerate(self._steps)
        ]
        self._steps, self._agreed = [], None
        stopwatch.lap("exchange")
        return SyncPoint(outcomes, stop)

    def puts_off(self, reason: str) -> bool:
        self._ending = self._ending or reason
        return not self._may_end

    def at_start(self) -> None:
        self._end_if_asked()

    def after_step(self, batch: StepBatch, outcome: Outcome) -> None:
        self._end_if_asked()

    def after_checkpoint(self) -> None:
        self._end_if_asked()

    def after_evaluation(self, results: Metrics) -> None:
        self._end_if_asked()

    def save(self, snapshot: Snapshot) -> None:
        ending = None if self._diloco.is_synced else self._ending
        snapshot.values[SYNC_COURSE] = StoredSyncCourse(failures=list(self._failures), ending=ending)

    def load(self, checkpoint: Checkpoint) -> None:
        if stored := checkpoint.manifest.values.get(SYNC_COURSE):
            self._ending = stored["ending"]
            if len(stored["failures"]) == len(self._failures):
                self._failures = list(stored["failures"])

    def _call_roll(self, step: int, wants_stop: bool) -> tuple[int, bool]:
        if wants_stop:
            self._relay.announce()
        answers = torch.tensor([step, wants_stop], device="cpu")
        dist.all_reduce(answers, dist.ReduceOp.MAX, self._mesh.dp_outer.handle)
        return int(answers[0]), bool(answers[1])

    def _exchange_reports(self, syncs: bool) -> list[Report]:
        mine = Report(
            [report for report, _ in self._steps],
            not syncs or self._diloco.replica_is_finite(),
            self._job.updater.loss_scale.hopeless_steps,
            self._run.progress.data_position,
        )
        reports = self._mesh.dp_outer.gather(mine)
        # A user who says that the stream is whole may have noise in it that differs by rank.
        differ = any(report.data_position != mine.data_position for report in reports)
        if differ and self._recipe.data.already_sharded is None:
            raise UserError(
                f"data.factory: by step {self._run.progress.step}, the replicas' streams differ. "
                "Under sync, every rank must yield the same samples."
            )
        return reports

    def _sync(self, step: int, reports: Sequence[Report], stopwatch: Stopwatch) -> None:
        job, most = self._job, self._recipe.train.max_skipped_steps
        # One bad batch may happen to be the run's last. Two mean bad weights.
        limit = min(2, step, most) if step == job.steps else most
        faults = [_fault(report, limit) for report in reports]
        if all(faults):
            job.health.condemn(f"At step {step}, no replica is fit for a sync: the first {faults[0]}.")
            return
        self._diloco.sync([fault is None for fault in faults], stopwatch)
        job.adopt_weights()
        if faults[self._mesh.dp_outer.index]:
            job.updater.start_again()
        for replica, (report, fault) in enumerate(zip(reports, faults, strict=True)):
            if fault:
                self._failures[replica] += 1
                log.warning(
                    f"Replica {replica} {fault}, so the sync at step {step} leaves it out. "
                    "It goes on from the shared weights, with a new optimizer state."
                )
            elif not report.hopeless_steps:
                self._failures[replica] = 0
            if self._failures[replica] >= max(2, most):
                times = counted(self._failures[replica], "sync")
                job.health.condemn(f"Replica {replica} was left out of {times} without recovering.")

    def _end_if_asked(self) -> None:
        """A callback sees one replica's numbers, so one replica alone may have asked."""
        if self._steps or not any(hook.may_end_the_run for hook in self._run.hooks):
            return
        self._ending = next(filter(None, self._mesh.dp_outer.gather(self._ending)), None)
        if self._ending is not None and self._diloco.is_synced:
            self._may_end = True
            self._run.end_early(self._ending)


def _fault(report: Report, most_skipped: int) -> str | None:
    if not report.is_finite:
        return "has weights that are not finite"
    if report.hopeless_steps >= most_skipped:
        return f"has had no finite loss and gradient for {counted(report.hopeless_steps, 'step')}"
    return None


class StopRelay:
    """Passes one replica's wish to stop on to the others, with no collective for a step to wait in.

    The first rank of each replica watches a key of the rendezvous store, from a thread.
    """

    def __init__(self, mesh: Mesh, stop: StopRequest) -> None:
        self._store, self._stop = mesh.world.store, stop
        self._key = f"stop-{mesh.world.everyone.gather(uuid4().hex)[0]}"
        self._is_relay = mesh.dp_outer.size > 1 and mesh.in_step.index == 0

    def announce(self) -> None:
        if self._is_relay:
            self._store.set(self._key, "")

    @contextmanager
    def listening(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._listen, args=(done,), name="stop-relay", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
        thread.join()

    def _listen(self, done: threading.Event) -> None:
        if not self._is_relay:
            return
        with suppress(dist.DistError):  # the watchdog reports a store that is gone
            store = self._store.clone()  # type: ignore[attr-defined]  # the loop must not queue behind it
            while not self._stop.is_relayed and not done.wait(POLL_INTERVAL_S):
                self._stop.is_relayed = store.check([self._key])
