"""`train.best`: the weights with the best evaluation, and ending a run that finds no better ones.

The best step always has a checkpoint, which pruning spares. `best/` is written from it, so whatever a kill
interrupts can be done again.
"""

import math
import shutil
from pathlib import Path

from shardtrain.checkpoint.averaged import AveragedCheckpoint
from shardtrain.checkpoint.checksums import Damaged
from shardtrain.checkpoint.export import Export
from shardtrain.checkpoint.format import BEST, StoredBest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.saved import open_verified
from shardtrain.checkpoint.shared_export import SharedExport
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.config.checks.steering_rules import EMA_PREFIX
from shardtrain.config.problems import counted, listed
from shardtrain.config.schema.steering import BestConfig
from shardtrain.errors import UserError
from shardtrain.reporting.metrics import Metrics
from shardtrain.terminal import log
from shardtrain.training.hooks import Hook
from shardtrain.training.ongoing import Run
from shardtrain.training.resuming.notes import BEST_NOTE, read_note, write_note


class Best(Hook):
    def __init__(self, run: Run, config: BestConfig) -> None:
        if run.job.data.eval is None:
            raise UserError(
                "train.best: there is no held-out data. Have data.factory return some for 'eval'."
            )
        self._run, self._world, self._patience = run, run.job.world, config.patience
        self._metric, self._mode = config.metric, config.mode or "min"
        self._state = StoredBest(
            metric=self._metric,
            mode=self._mode,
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
        if (saved["metric"], saved["mode"]) == (self._metric, self._mode):
            state.update(saved)
        else:
            log.warning(
                f"train.best: it was the {saved['mode']} of {saved['metric']}, so the search starts anew."
            )
        # The checkpoint's own evaluation may have come after it, and been the best.
        step, note = run.progress.step, read_note(run.output_dir / BEST_NOTE, self._world)
        if note and run.checkpoints.has(step) and note == self._note(step, note.get("value")):
            state.update({"step": step, "value": note["value"], "waited": 0, "evaluated": step})
            state["only_for_best"] &= saved["step"] == step
        run.checkpoints.folder.spared_step = state["step"]
        self._is_written = state["step"] == 0

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values[BEST] = dict(self._state)

    def after_checkpoint(self) -> None:
        self._catch_up()

    def awaits_evaluation(self) -> bool:
        return self._state["evaluated"] != self._run.progress.step

    def after_evaluation(self, results: Metrics) -> None:
        if not self.awaits_evaluation():
            return
        run, state, value = self._run, self._state, self._value_in(results)
        state["evaluated"] = run.progress.step
        if self._is_better(value):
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
        elif finished and (folder := self._run.output_dir / "best").exists():
            log.info(
                f"The best {self._metric} was {value:.6g}, at step {step}. Those weights are in {folder}."
            )

    def _value_in(self, results: Metrics) -> float:
        if self._metric not in results and self._state["value"] is None:
            self._run.checkpoints.save_now(self._run.progress)
            raise UserError(
                f"train.best.metric: an evaluation has no {self._metric}. Choose from {listed(results)}. "
                "The run is saved, and resumes from here."
            )
        return results.get(self._metric, math.nan)

    def _is_better(self, value: float) -> bool:
        best = self._state["value"]
        return math.isfinite(value) and (
            best is None or (value < best if self._mode == "min" else value > best)
        )

    def _keep(self, value: float) -> None:
        run, former = self._run, self._state.copy()
        step, folder = run.progress.step, run.checkpoints.folder
        self._state.update(
            {"step": step, "value": value, "waited": 0, "only_for_best": not run.checkpoints.has(step)}
        )
        self._is_written = True  # or the save would set off a catch-up
        self._write(run.checkpoints.save_now(run.progress))
        folder.spared_step = step
        if former["only_for_best"] and self._world.is_first:
            folder.remove(former["step"])

    def _catch_up(self) -> None:
        """After a resume. Like all else, it waits until the run has shown that it can go on."""
        if self._is_written:
            return
        run, step, self._is_written = self._run, self._state["step"], True
        run.reporter.begin()
        note = read_note(run.output_dir / BEST_NOTE, self._world)
        has_folder = self._world.everyone.gather((run.output_dir / "best").exists())[0]
        if has_folder and note == self._note(step, self._state["value"]):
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
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        source = (AveragedCheckpoint if self._metric.startswith(EMA_PREFIX) else Checkpoint)(checkpoint)
        SharedExport(Export(source), new, world.everyone).write(wants_stop=never)
        if world.is_first:
            (output_dir / BEST_NOTE).unlink(missing_ok=True)
            if best.exists():
                best.rename(old)
            new.rename(best)
            write_note(output_dir / BEST_NOTE, self._note(self._state["step"], self._state["value"]))
            shutil.rmtree(old, ignore_errors=True)

    def _note(self, step: int, value: float | None) -> dict[str, object]:
        return {"step": step, "metric": self._metric, "mode": self._mode, "value": value}
