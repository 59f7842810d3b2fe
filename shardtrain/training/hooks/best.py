"""`train.best`: the weights with the best evaluation, and ending a run that finds no better ones.

The best step always has a checkpoint, which pruning spares. `best/` is written from it, so whatever a kill
interrupts can be done again.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.averaged import AveragedCheckpoint
from shardtrain.checkpoint.checksums import Damaged
from shardtrain.checkpoint.format import BEST, StoredBest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.saved import open_verified
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.config.problems import counted, listed
from shardtrain.config.schema.steering import BestConfig
from shardtrain.data.sources import held_out_fingerprint
from shardtrain.errors import UserError
from shardtrain.metric_names import EMA_PREFIX
from shardtrain.reporting.metrics import Metrics
from shardtrain.storage import remove_tree
from shardtrain.terminal import log
from shardtrain.training.exporting import open_export
from shardtrain.training.hooks.base import Hook
from shardtrain.training.resuming.notes import BEST_NOTE, read_note, write_note
from shardtrain.training.resuming.output_dir import set_aside
from shardtrain.training.run import Run


class Best(Hook):
    may_end_the_run = True

    def __init__(self, run: Run, config: BestConfig) -> None:
        if run.job.data.eval is None:
            raise UserError(
                "train.best: there is no held-out data. Have data.factory return some for 'eval'."
            )
        self._run, self._world, self._patience = run, run.job.world, config.patience
        self._metric, self._mode = config.metric, config.mode or "min"
        held_out = held_out_fingerprint(run.job.data, run.job.plan.recipe.data)
        held_out = self._world.everyone.gather(held_out)[0]
        # Values can be compared only while these stay the same.
        self._measure = {"metric": self._metric, "mode": self._mode, "held_out": held_out}
        self._state = StoredBest(
            metric=self._metric,
            mode=self._mode,
            held_out=held_out,
            step=0,
            value=None,
            only_for_best=False,
            waited=0,
            evaluated=0,
        )
        self._is_written = True  # whether `best/` is known to agree with the state

    def load(self, checkpoint: Checkpoint) -> None:
        run, state = self._run, self._state
        saved = checkpoint.manifest.values.get(BEST, state)
        if self._has_same_measure(saved):
            state.update(saved)
        else:
            data = "" if saved.get("held_out") == state["held_out"] else " on other held-out data"
            log.warning(
                f"train.best: it was the {saved['mode']} of {saved['metric']}{data}, "
                "so the search starts anew."
            )
        # The checkpoint's own evaluation may have come after it, and been the best.
        step, note = run.progress.step, self._read_note()
        if (
            note
            and run.checkpoints.has(step)
            and note["value"] is not None
            and note == self._note(step, note["value"])
        ):
            state.update({"step": step, "value": note["value"], "waited": 0, "evaluated": step})
            state["only_for_best"] &= saved["step"] == step
        run.checkpoints.folder.best_step = state["step"]
        self._is_written = state["step"] == 0

    def at_start(self) -> None:
        if not self._run.hooks_await_evaluation:
            self._announce_if_best()

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values[BEST] = dict(self._state)

    def after_checkpoint(self) -> None:
        if self._run.progress.step > self._run.job.resumed_step:
            self._catch_up()

    def awaits_evaluation(self) -> bool:
        return self._state["evaluated"] != self._run.progress.step

    def after_evaluation(self, results: Metrics) -> None:
        if not self.awaits_evaluation():
            self._announce_if_best()
            return
        run, state, value = self._run, self._state, self._value_in(results)
        state["evaluated"] = run.progress.step
        if self._is_better(value, than=state["value"]):
            self._keep(value)
            return
        state["waited"] += 1
        self._catch_up()
        if self._patience is not None and state["waited"] >= self._patience and not run.is_over:
            run.end_early(f"{self._metric} has not improved in {counted(state['waited'], 'evaluation')}")

    def exports(self, checkpoint: Path) -> dict[str, Checkpoint]:
        self._catch_up()  # there may have been no step left to take
        return {}

    def at_end(self, finished: bool) -> None:
        step, value = self._state["step"], self._state["value"]
        if finished and value is None:
            log.warning(f"train.best: {self._metric} was never finite, so there are no best weights.")
        elif finished and self._is_on_disk():
            folder = self._run.output_dir / "best"
            log.info(
                f"The best {self._metric} was {value:.6g}, at step {step}. Those weights are in {folder}."
            )

    def _announce_if_best(self) -> None:
        """An unbroken run would have saved this step for being the best, had a stop not done so first."""
        if self._run.checkpoints.has(self._state["step"]) and self._state["step"] == self._run.progress.step:
            self._run.checkpoints.announce()

    def _value_in(self, results: Metrics) -> float:
        if self._metric not in results and self._state["value"] is None:
            self._run.checkpoints.save_now(self._run.progress)
            raise UserError(
                f"train.best.metric: an evaluation has no {self._metric}. Choose from {listed(results)}. "
                "The run is saved, and resumes from here."
            )
        return results.get(self._metric, math.nan)

    def _is_better(self, value: float, than: float | None) -> bool:
        return math.isfinite(value) and (
            than is None or (value < than if self._mode == "min" else value > than)
        )

    def _has_same_measure(self, record: Mapping[str, Any]) -> bool:
        return all(record.get(key, value) == value for key, value in self._measure.items())

    def _is_on_disk(self) -> bool:
        output_dir = self._run.output_dir
        note = self._read_note()
        has_folder = self._world.everyone.gather((output_dir / "best").exists())[0]
        return has_folder and note == self._note(self._state["step"], self._state["value"])

    def _keep(self, value: float) -> None:
        run, former = self._run, self._state.copy()
        step, folder = run.progress.step, run.checkpoints.folder
        self._state.update(
            {"step": step, "value": value, "waited": 0, "only_for_best": not run.checkpoints.has(step)}
        )
        self._is_written = True  # or the save would set off a catch-up
        checkpoint = run.checkpoints.save_now(run.progress)
        run.checkpoints.announce()
        self._write(checkpoint)
        folder.best_step = step
        if former["only_for_best"] and self._world.is_first:
            folder.remove(former["step"])

    def _catch_up(self) -> None:
        """After a resume. Like all else, it waits until the run has shown that it can go on."""
        if self._is_written:
            return
        run, step, self._is_written = self._run, self._state["step"], True
        run.reporter.begin()
        if self._is_on_disk():
            return
        assert run.job.resumed is not None
        own = run.checkpoints.folder.at(step)
        path = self._world.everyone.gather(own if own.exists() else run.job.resumed.path.parent / own.name)[0]
        try:
            open_verified(path, self._world.everyone)
        except Damaged as damage:
            log.warning(f"train.best: {damage} So best/ is written only if a later step beats step {step}.")
        else:
            self._write(path)

    def _write(self, checkpoint: Path) -> None:
        world, output_dir = self._world, self._run.output_dir
        best, new, old = output_dir / "best", output_dir / ".best-new", output_dir / ".best-old"

        def never() -> bool:
            world.tick()
            return False

        for left_by_a_kill in (new, old) if world.is_first else ():
            remove_tree(left_by_a_kill)
        self._run.mirror.upload()  # the card quotes the log
        source = (AveragedCheckpoint if self._metric.startswith(EMA_PREFIX) else Checkpoint)(checkpoint)
        open_export(self._run.job, source, new).write(wants_stop=never)
        self._spare_an_earlier_search()
        if world.is_first:
            (output_dir / BEST_NOTE).unlink(missing_ok=True)
            if best.exists():
                best.rename(old)
            new.rename(best)
            write_note(output_dir / BEST_NOTE, self._note(self._state["step"], self._state["value"]))
            remove_tree(old)

    def _spare_an_earlier_search(self) -> None:
        """`best/` is replaced only by weights that are known to be as good."""
        output_dir = self._run.output_dir
        if not (note := self._read_note()) or not self._world.is_first:
            return
        is_known = self._has_same_measure(note) and note["value"] is not None
        if not is_known or self._is_better(note["value"], than=self._state["value"]):
            aside = set_aside(output_dir, [output_dir / "best", output_dir / BEST_NOTE])
            log.info(f"Moved the best weights of an earlier search to {aside}.")

    def _read_note(self) -> dict[str, Any]:
        """Its value is None if someone has edited that away."""
        note = read_note(self._run.output_dir / BEST_NOTE, self._world)
        value = note.get("value")
        return note and note | {
            "value": value if isinstance(value, int | float) and abs(value) < 1e308 else None
        }

    def _note(self, step: int, value: float | None) -> dict[str, object]:
        return {"step": step, **self._measure, "value": value}
