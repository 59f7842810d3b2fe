"""One self-contained HTML page that compares runs."""

import base64
import io
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.config.files.document import leaves
from shardtrain.config.files.yaml_io import read_yaml
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.metric_names import HELD_OUT, LAYER_NORMS, SCHEDULED, is_ours
from shardtrain.redaction import with_placeholders
from shardtrain.reporting.completions import Shown, read_completions
from shardtrain.reporting.metrics import COMPLETIONS

MAX_POINTS = 600
LARGEST = 1e100  # a value beyond it counts as infinite: sums and axes would overflow
# Okabe and Ito's colours, which colour-blind readers can tell apart. Further runs repeat them in dashes.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
DASHES = ("solid", "dashed", "dotted")
CHARTS = {
    "loss": "Training loss",
    "eval_loss": "Held-out loss",
    "grad_norm": "Gradient norm, before clipping",
    "lr": "Learning rate",
    "samples_per_s": "Samples a second",
    "tokens_per_s": "Tokens a second",
    "peak_memory_mb": "Peak memory, MB",
}


class Style(NamedTuple):
    colour: str
    dashes: str


class Layers(NamedTuple):
    """A run's norms for each layer."""

    charts: dict[str, str]
    legend: list[tuple[str, str, tuple[float | None, ...]]]  # a layer, its colour and its last norms


@dataclass(frozen=True)
class LoggedRun:
    name: str
    series: dict[str, dict[int, float]]  # metric -> step -> value
    settings: dict[str, Any]  # the recipe, by dotted key
    completions: dict[str, list[Shown]] = field(default_factory=dict)

    def summary(self, held_out: Sequence[str] = ()) -> dict[str, float | None]:
        """`held_out`: further metrics to give the last value of."""

        def last(metric: str) -> float | None:
            return self.series[metric][max(self.series[metric])] if metric in self.series else None

        def values(metric: str) -> list[float]:
            return list(self.series.get(metric, {}).values())

        return {
            "Steps": max((max(steps) for steps in self.series.values()), default=0),
            "Samples": last("samples"),
            "Last loss": last("loss"),
            "Last held-out loss": last("eval_loss"),
            "Best held-out loss": min(values("eval_loss"), default=None),
            **{f"Last held-out {metric.removeprefix(HELD_OUT)}": last(metric) for metric in held_out},
            "Median samples/s": statistics.median(rates) if (rates := values("samples_per_s")) else None,
            "Time in steps, s": sum(values("step_time_s")) or None,
        }


def read_run(path: Path) -> LoggedRun:
    """`path` is a run's folder, or its metrics.jsonl."""
    metrics = path if path.is_file() else path / "metrics.jsonl"
    try:
        lines = metrics.read_bytes().splitlines()
    except OSError as error:
        raise UserError(f"{metrics}: {error.strerror}. Give the output_dir of a run.") from None
    series: dict[str, dict[int, float]] = {}
    for number, line in enumerate(lines, start=1):
        if record := _parse(line):
            step = record.pop("step")
            for metric, value in record.items():
                if isinstance(value, int | float) and abs(value) < LARGEST:
                    series.setdefault(metric, {})[step] = value
        elif line.strip() and number < len(lines):  # a live run may be writing the last one
            raise UserError(f"{metrics}:{number}  expected a JSON object with a step.")
    resolved = metrics.with_name("recipe.resolved.yaml")  # where recipe.yaml is the user's own
    recipe = resolved if resolved.exists() else metrics.with_name("recipe.yaml")
    settings = dict(leaves(with_placeholders(read_yaml(recipe).values))) if recipe.exists() else {}
    settings.pop("output_dir", None)
    name = str(metrics.parent if metrics.name == "metrics.jsonl" else metrics)
    return LoggedRun(name, series, settings, read_completions(metrics.with_name(COMPLETIONS)))


def render_report(runs: Sequence[LoggedRun]) -> str:
    styles = [
        Style(COLOURS[index % len(COLOURS)], DASHES[index // len(COLOURS) % len(DASHES)])
        for index in range(len(runs))
    ]
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    values = {
        key: [run.settings.get(key) for run in runs]
        for key in sorted(keys, key=lambda key: key.split(".")[0])
    }
    differing = {key: row for key, row in values.items() if any(value != row[0] for value in row)}
    logged = dict.fromkeys(metric for run in runs for metric in run.series)
    of_tasks = [metric for metric in logged if not is_ours(metric)]
    scheduled = [metric for metric in logged if metric.startswith(SCHEDULED)]
    charted = dict.fromkeys(["loss", "eval_loss", *of_tasks, *CHARTS, *scheduled])
    environment = require("jinja2", "plots").Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": _number, "setting": _setting}
    template = resources.files(__package__).joinpath("templates/report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        runs=list(zip(runs, styles, strict=True)),
        held_out=[metric for metric in of_tasks if metric.startswith(HELD_OUT)],
        charts={_title(metric): _chart(metric, runs, styles) for metric in charted if metric in logged},
        layers=[
            (run, style, found) for run, style in zip(runs, styles, strict=True) if (found := _layers(run))
        ],
        differing=differing,
        shared={key: row[0] for key, row in values.items() if key not in differing},
        max_points=MAX_POINTS,
    )


def thinned(
    series: dict[int, float], points: int = MAX_POINTS
) -> tuple[list[float], list[float], list[float], list[float]]:
    """The step, mean, least and most of each window. The extremes keep a spike visible in a long run."""
    steps = sorted(series)
    size = math.ceil(len(steps) / points)
    windows = [steps[start : start + size] for start in range(0, len(steps), size)]
    values = [[series[step] for step in window] for window in windows]
    mean = statistics.fmean
    return [*map(mean, windows)], [*map(mean, values)], [*map(min, values)], [*map(max, values)]


def _title(metric: str) -> str:
    if metric.startswith(SCHEDULED):
        return f"Schedule of {metric.removeprefix(SCHEDULED)}"
    split = "Held-out" if metric.startswith(HELD_OUT) else "Training"
    return CHARTS.get(metric, f"{split} {metric.removeprefix(HELD_OUT)}")


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step = record.get("step") if isinstance(record, dict) else None
    return record if isinstance(step, int) and abs(step) < 2**53 else None


def _chart(metric: str, runs: Sequence[LoggedRun], styles: Sequence[Style]) -> str:
    """An SVG image in base64. It holds no text from users: the page's table is its legend."""
    axes = _new_axes()
    for run, style in zip(runs, styles, strict=True):
        if metric in run.series:
            steps, means, least, most = thinned(run.series[metric])
            marker = "o" if len(steps) <= 25 else ""
            axes.plot(
                steps, means, color=style.colour, linestyle=style.dashes, linewidth=1.3, marker=marker, ms=3
            )
            if least != most:
                axes.fill_between(steps, least, most, color=style.colour, alpha=0.15, linewidth=0)
    low, high = axes.dataLim.intervaly
    if metric in ("loss", "eval_loss", "grad_norm") and 0 < 20 * low < high:
        axes.set_yscale("log")
    elif metric.endswith(("_per_s", "_mb", "lr")) and high > 0:
        axes.set_ylim(0, 1.05 * high)
    return _image(axes)


def _layers(run: LoggedRun) -> Layers | None:
    prefix = f"{LAYER_NORMS[0]}/"
    names = [metric.removeprefix(prefix) for metric in run.series if metric.startswith(prefix)]
    if not names:
        return None
    matplotlib = require("matplotlib", "plots")
    shades = matplotlib.colormaps["viridis"]
    colours = [matplotlib.colors.to_hex(shades(0.9 * index / len(names))) for index in range(len(names))]
    charts, last = {}, []
    for kind, title in zip(LAYER_NORMS, ("Weight", "Gradient", "Update"), strict=True):
        axes, of_layers = _new_axes(), [run.series.get(f"{kind}/{name}", {}) for name in names]
        for series, colour in zip(of_layers, colours, strict=True):
            if series:
                steps, means, *_ = thinned(series, max(20, MAX_POINTS * 20 // max(20, len(names))))
                axes.plot(steps, means, color=colour, linewidth=1, marker="o" if len(steps) == 1 else "")
        if axes.dataLim.intervaly[1] > 0:
            axes.set_yscale("log", nonpositive="mask")
        charts[f"{title} norm of each layer"] = _image(axes)
        last.append([series[max(series)] if series else None for series in of_layers])
    return Layers(charts, list(zip(names, colours, zip(*last, strict=True), strict=True)))


def _new_axes() -> Any:
    return require("matplotlib.figure", "plots").Figure(figsize=(5.4, 3.0), layout="constrained").subplots()


def _image(axes: Any) -> str:
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    image = io.BytesIO()
    axes.figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def _setting(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
