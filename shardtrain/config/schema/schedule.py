"""How the learning rate, or any other option of the optimizer, changes over a run."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field

from shardtrain.config.schema.base import AnyCase, Count, Fraction, Natural, Number, Reference, Section

Point = Annotated[tuple[Count, Annotated[float, Number]], Field(strict=False)]


def share_of(count: int, share: float) -> int:
    """Rounded up, with `share` as it was written: in floats, 0.07 of 100 is more than 7."""
    return math.ceil(count * Decimal(str(share)))


class ScheduleConfig(Section):
    """The factor on the learning rate at each optimizer step."""

    name: Annotated[Literal["constant", "cosine", "linear", "wsd"], AnyCase] = "constant"
    """The shape after the warm-up. `wsd` is constant, then falls linearly for `decay_steps`."""
    factory: Reference | None = None
    """Your own shape, in place of `name`: `rate(step, steps, **args)` returns the factor."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `factory`."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises linearly; the last of them has the full rate."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a share of the run's steps, rounded up, in place of `warmup_steps`."""
    decay_steps: Count | None = None
    """`wsd` only. Default: the last fifth of the run."""
    min_lr_ratio: Fraction = 0.0
    """Where the decay ends, as a share of the full rate. Not for `constant`."""

    def warmup_of(self, steps: int) -> int:
        """The steps of the warm-up, in a run of `steps`."""
        return self.warmup_steps if self.warmup_ratio is None else share_of(steps, self.warmup_ratio)


class OptionSchedule(ScheduleConfig):
    """The values of one option, in `points`, or a factor on it, with the keys of `schedule`."""

    points: Annotated[list[Point], Field(min_length=1)] | None = None
    """`[step, value]` pairs, joined by straight lines. Before the first and after the last, it is level."""


def locate_option(name: str, options: Mapping[str, Any]) -> tuple[str, int | None] | None:
    """The key that a schedule's name stands for, and the place in it: `beta2` is the second of `betas`."""
    if name in options:
        return name, None
    if numbered := re.fullmatch(r"(.+)([1-9])", name):
        for key in (f"{numbered[1]}s", numbered[1]):
            if isinstance(options.get(key), list | tuple) and int(numbered[2]) <= len(options[key]):
                return key, int(numbered[2]) - 1
    return None
