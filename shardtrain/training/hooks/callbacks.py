"""Users' callbacks. Each runs on every rank, and after each call the ranks agree on what it asked for."""

import signal
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, MappingProxyType
from typing import Any

from shardtrain.checkpoint.format import CALLBACK_STATE, CALLBACKS, StoredCallbacks
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Placement, Snapshot
from shardtrain.checkpoint.trees import Unsaveable, encode
from shardtrain.config.problems import did_you_mean, listed
from shardtrain.config.schema.steering import CallbackConfig
from shardtrain.data.feed import StepBatch
from shardtrain.distributed.shard import Range
from shardtrain.distributed.world import Group
from shardtrain.errors import ShardtrainError, Stopped, UserError
from shardtrain.factories import blame, load_factory
from shardtrain.metric_names import HELD_OUT, is_ours
from shardtrain.reporting.metrics import Metrics
from shardtrain.seeds import derive_seed
from shardtrain.terminal import log
from shardtrain.training.hooks.base import Hook
from shardtrain.training.hooks.view import Requests, RunView
from shardtrain.training.run import Run
from shardtrain.update.updater import Outcome

EVENTS = ("on_start", "on_step", "on_checkpoint", "on_evaluation", "on_end")
_MAY_LOG = ("on_step", "on_evaluation")
_MAY_STOP = (*_MAY_LOG, "on_checkpoint")


class Callbacks(Hook):
    may_end_the_run = True

    def __init__(self, run: Run, configs: Sequence[CallbackConfig]) -> None:
        self._run, self._world = run, run.job.world
        self._callbacks = [_Callback(f"callbacks.{index}", config) for index, config in enumerate(configs)]
        self._listeners = {
            event: [c for c in self._callbacks if hasattr(c.object, event)] for event in EVENTS
        }
        # By name and not by place, so that adding one does not hand another's state to it.
        self._stateful: dict[str, _Callback] = {}
        seen = Counter[str]()
        for callback in self._callbacks:
            seen[callback.name] += 1
            if hasattr(callback.object, "state_dict"):
                self._stateful[f"{callback.name} {seen[callback.name]}"] = callback
        self._last = StoredCallbacks(evaluated=0, added={})
        self._repeated_step: int | None = None  # whose on_checkpoint the start has repeated

    def load(self, checkpoint: Checkpoint) -> None:
        self._last.update(checkpoint.manifest.values.get(CALLBACKS, {}))
        states = checkpoint.read_tensors(CALLBACK_STATE)
        for name, callback in self._stateful.items():
            if name not in states:
                log.warning(
                    f"{callback.key}: the checkpoint has no state for {callback.name}, which starts anew."
                )
                continue
            with callback.blamed():
                callback.object.load_state_dict(states[name])

    def save(self, snapshot: Snapshot) -> None:
        """The first rank's state stands for all, since a resume may have other ranks."""
        snapshot.values[CALLBACKS] = dict(self._last)
        if self._world.is_first:
            states = {Range(name, 0, 1): callback.state() for name, callback in self._stateful.items()}
            snapshot.add_ranges(CALLBACK_STATE, states, Placement())

    def at_start(self) -> None:
        run, every = self._run, self._run.job.plan.recipe.train.checkpoint_every
        self._call("on_start")
        for callback in self._stateful.values():
            callback.state()  # or the first checkpoint would be the one to fail
        # A checkpoint cannot hold what came of its own call. One that only a stop made is not to count.
        step = run.progress.step
        was_planned = run.is_over or self._last["evaluated"] == step or (every and step % every == 0)
        if run.job.resumed is not None and was_planned:
            self._call("on_checkpoint", checkpoint=run.job.resumed.path)
            self._repeated_step = step

    def after_step(self, batch: StepBatch, outcome: Outcome) -> None:
        own = {"loss": outcome.loss, "grad_norm": outcome.grad_norm, "lr": outcome.lr}
        place = {"epoch": batch.epoch, "samples": batch.samples_seen}
        outcome.metrics.update(self._call("on_step", own | place | outcome.metrics))

    def after_checkpoint(self) -> None:
        if self._listeners["on_checkpoint"] and self._run.progress.step != self._repeated_step:
            self._call("on_checkpoint", checkpoint=self._run.checkpoints.save_now(self._run.progress))

    def awaits_evaluation(self) -> bool:
        return bool(self._listeners["on_evaluation"]) and self._last["evaluated"] != self._run.progress.step

    def extend_evaluation(self, results: Metrics) -> None:
        if (step := self._run.progress.step) != self._last["evaluated"]:
            self._last = StoredCallbacks(evaluated=step, added=self._call("on_evaluation", results))
        results |= self._last["added"]

    def at_end(self, finished: bool) -> None:
        checkpoint = self._run.checkpoints.folder.at(self._run.progress.step)

        def give_up(_number: int, _frame: FrameType | None) -> None:
            if self._world.activity is not None:  # all is saved, so there is no step to finish first
                raise Stopped(f"SIGTERM came during {self._world.activity}. The same command calls it again.")

        previous = signal.signal(signal.SIGTERM, give_up)
        try:
            self._call("on_end", self._run.evaluation, checkpoint, finished)
        finally:
            signal.signal(signal.SIGTERM, previous)

    def _call(
        self,
        event: str,
        metrics: Metrics | None = None,
        checkpoint: Path | None = None,
        finished: bool = False,
    ) -> dict[str, float]:
        """Returns the metrics that the callbacks add."""
        run, world, added = self._run, self._world, dict[str, float]()
        ranks = run.job.backend.mesh.in_step if event == "on_step" else world.everyone
        for callback in self._listeners[event]:
            known = MappingProxyType((metrics or {}) | added)
            view = RunView(
                run.progress.step,
                run.job.steps,
                world.rank,
                world.size,
                run.mirror.local,
                known,
                checkpoint,
                finished,
            )
            with world.expect_progress(run.job.plan.recipe.backend.timeout_s):
                with world.busy_with(f"{callback.key} ({callback.name}.{event})"):
                    mine = callback.call(event, view)
                requests = _agreed(mine, ranks)
            world.tick()
            added |= callback.named(requests.metrics, event, taken=known)
            if requests.stop is None:
                continue
            if event not in _MAY_STOP:
                raise UserError(f"{callback.key}: {event} cannot stop a run. {listed(_MAY_STOP)} can.")
            run.end_early(f"{callback.name} asked for it" + (f" ({requests.stop})" if requests.stop else ""))
        return added


def _agreed(mine: Requests, ranks: Group) -> Requests:
    """Any rank's stop or error is every rank's. Of two values for a metric, the lower rank's counts."""
    agreed = Requests()
    for theirs in [mine] if ranks.all_have(derive_seed(repr(mine))) else ranks.gather(mine):
        if theirs.error is not None:
            raise theirs.error
        agreed.metrics |= {
            name: value for name, value in theirs.metrics.items() if name not in agreed.metrics
        }
        agreed.stop = theirs.stop if agreed.stop is None else agreed.stop
    return agreed


class _Callback:
    def __init__(self, key: str, config: CallbackConfig) -> None:
        self.key, self._reference, self.name = key, config.factory, config.factory.rpartition(":")[2]
        factory = load_factory(config.factory, f"{key}.factory")
        with self.blamed():
            self.object = factory(**config.args)
        methods = [name for name in dir(self.object) if name.startswith("on_")]
        methods = [name for name in methods if callable(getattr(self.object, name))]
        if unknown := next((name for name in methods if name not in EVENTS), None):
            hint = did_you_mean(unknown, EVENTS) or f" Choose from {listed(EVENTS)}."
            raise UserError(f"{key}: {self.name}.{unknown} would never be called.{hint}")
        if not methods:
            raise UserError(f"{key}: what {self.name} returns has no method {listed(EVENTS)}.")
        if hasattr(self.object, "state_dict") != hasattr(self.object, "load_state_dict"):
            raise UserError(f"{key}: {self.name} needs both state_dict and load_state_dict, or neither.")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            with blame(self.key, self._reference):
                yield
        except SystemExit:
            raise UserError(f"{self.key}: {self.name} exits. To end a run, call run.stop().") from None

    def call(self, event: str, view: RunView) -> Requests:
        try:
            with self.blamed():
                getattr(self.object, event)(view)
        except ShardtrainError as error:
            view._requests.error = error
        return view._requests

    def state(self) -> Any:
        with self.blamed():
            state = self.object.state_dict()
        try:
            encode(state, store=lambda tensor: "")
        except Unsaveable as reason:
            raise UserError(f"{self.key}: {self.name} cannot be saved: {reason}.") from None
        return state

    def named(self, metrics: dict[str, float], event: str, taken: Container[str]) -> dict[str, float]:
        """Under the keys that they have in metrics.jsonl."""
        if metrics and event not in _MAY_LOG:
            raise UserError(f"{self.key}: {event} has no line to add metrics to. {listed(_MAY_LOG)} has.")
        if event == "on_evaluation":
            metrics = {HELD_OUT + name.removeprefix(HELD_OUT): value for name, value in metrics.items()}
        for name in metrics:
            if name in taken or (event == "on_step" and (is_ours(name) or name.startswith(HELD_OUT))):
                raise UserError(f"{self.key}: {self.name} logs {name}, a name that is taken. Choose another.")
        return metrics
