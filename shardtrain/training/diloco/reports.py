"""What replicas tell each other when they meet."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from shardtrain.metric_names import SCHEDULED
from shardtrain.update.statistics import Statistics, means
from shardtrain.update.updater import Outcome


class StepReport(NamedTuple):
    """One step of one replica."""

    total: float
    units: float
    grad_norm: float
    samples: int
    tokens: int
    skipped: bool
    metrics: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, sums: Statistics, outcome: Outcome) -> "StepReport":
        total, units = sums.totals[sums.own], sums.counts[sums.own]
        return cls(total, units, outcome.grad_norm, sums.samples, sums.tokens, outcome.skipped, sums.metrics)


class Report(NamedTuple):
    """One replica since the last meeting."""

    steps: list[StepReport]
    is_finite: bool  # its weights; looked at only for a sync
    hopeless_steps: int
    data_position: dict[str, Any]


def merged(own: Outcome, of_replicas: Sequence[StepReport]) -> Outcome:
    """A step over all replicas. The figures leave out those that skipped it, unless all did."""
    if own.metrics.get("passed_over"):  # by all alike
        return own
    stepped = [report for report in of_replicas if not report.skipped]
    counted = stepped or of_replicas
    pairs: dict[str, tuple[float, float]] = {}
    for report in counted:
        for name, (total, count) in report.metrics.items():
            so_far, counted_so_far = pairs.get(name, (0.0, 0.0))
            pairs[name] = so_far + total, counted_so_far + count
    left_out = len(of_replicas) - len(counted)
    return replace(
        own,
        loss=sum(report.total for report in counted) / (sum(report.units for report in counted) or 1),
        grad_norm=fmean(report.grad_norm for report in counted),
        samples=sum(report.samples for report in of_replicas),
        tokens=sum(report.tokens for report in of_replicas),
        skipped=not stepped,
        metrics={key: value for key, value in own.metrics.items() if key.startswith(SCHEDULED)}
        | means(pairs)
        | ({"skipped_replicas": left_out} if left_out else {}),
    )
