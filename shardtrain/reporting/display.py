"""Progress for people: a live bar on a terminal, plain lines anywhere else."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from shardtrain.config.problems import counted
from shardtrain.metric_names import HELD_OUT, is_ours
from shardtrain.reporting.metrics import Metrics
from shardtrain.terminal import log, printable

SECONDS_BETWEEN_LINES = 10.0


def summarise(metrics: Metrics) -> str:
    parts = [f"loss {metrics['loss']:.4f}", *_of_the_task(metrics), f"grad norm {metrics['grad_norm']:.3g}"]
    if metrics["lr"] is not None:
        parts.append(f"lr {metrics['lr']:.2e}")
    unit = "tokens" if "tokens_per_s" in metrics else "samples"
    rate = metrics[f"{unit}_per_s"]
    parts.append(f"{rate:,.0f} {unit}/s" if rate >= 10 else f"{rate:.2g} {unit}/s")
    if "mfu" in metrics:
        parts.append(f"MFU {metrics['mfu']:.0%}")
    return "  ".join(parts)


def summarise_evaluation(results: Metrics) -> str:
    samples = counted(results["eval_samples"], "sample")
    return "  ".join([f"held-out loss {results['eval_loss']:.4f}", *_of_the_task(results), f"on {samples}"])


def _of_the_task(metrics: Metrics) -> list[str]:
    named = {key.removeprefix(HELD_OUT): value for key, value in metrics.items() if not is_ours(key)}
    return [
        f"{printable(name)} {value:{'.2%' if name == 'accuracy' and 0 <= value <= 1 else '.4g'}}"
        for name, value in named.items()
        if isinstance(value, float)
    ]


class PlainLines:
    def __init__(self, steps: int | None) -> None:
        self._steps = steps
        self._next_line_at = 0.0

    def show(self, metrics: Metrics) -> None:
        if time.monotonic() >= self._next_line_at or metrics["step"] == self._steps:
            self._next_line_at = time.monotonic() + SECONDS_BETWEEN_LINES
            log.info(
                f"step {metrics['step']}{f'/{self._steps}' if self._steps else ''}  {summarise(metrics)}"
            )

    def close(self) -> None:
        pass


class LiveBar:
    def __init__(self, steps: int | None, resumed_step: int) -> None:
        columns = (
            MofNCompleteColumn(),
            BarColumn(None),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._progress = Progress(
            *columns, console=Console(stderr=True, soft_wrap=True), refresh_per_second=4
        )
        self._task = self._progress.add_task("", total=steps, completed=resumed_step)
        self._progress.start()
        self._progress.console.show_cursor()  # a rank that is killed could not give it back

    def show(self, metrics: Metrics) -> None:
        self._progress.update(self._task, completed=metrics["step"], description=summarise(metrics))

    def close(self) -> None:
        self._progress.stop()


def open_display(steps: int | None, resumed_step: int) -> PlainLines | LiveBar:
    return LiveBar(steps, resumed_step) if sys.stderr.isatty() else PlainLines(steps)
