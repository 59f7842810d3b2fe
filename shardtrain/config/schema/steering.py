"""The keys that steer a run while it trains."""

from typing import Annotated, Any, Literal

from pydantic import Field

from shardtrain.config.schema.base import AnyCase, Count, Positive, Reference, Section

StepRange = Annotated[tuple[Count, Count], Field(strict=False)]


class RampStage(Section):
    """Some steps at the start of a run that have a batch size of their own."""

    steps: Count
    """How many steps have this size."""
    train_batch_size: Count
    """Samples in each of them, over all ranks."""


class SpikesConfig(Section):
    """Skip a step whose gradient norm is far above the recent ones."""

    factor: Annotated[Positive, Field(gt=1)] = 5.0
    """A spike is a norm of more than this many times their median."""
    window: Annotated[Count, Field(ge=2, le=10_000)] = 20
    """How many steps count as recent. No step is skipped before there are so many."""


class BestConfig(Section):
    """Keep the weights with the best evaluation in `best/`, and maybe stop once there are no better ones."""

    metric: str = "eval_loss"
    """A key of an evaluation's line in metrics.jsonl."""
    mode: Annotated[Literal["min", "max"] | None, AnyCase] = None
    """Which end is the best. Default, only for a name that ends in `loss`: `min`."""
    patience: Count | None = None
    """End the run after this many evaluations in a row that are no better. Default: never."""


class CallbackConfig(Section):
    """An object of yours that is told how the run goes."""

    factory: Reference
    """`file.py:name` or `package.module:name`, called as `name(**args)` on every rank."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the factory."""
