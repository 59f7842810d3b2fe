"""Keys for leaving steps out of a run."""

from typing import Annotated

from pydantic import Field

from shardtrain.config.schema.base import Count, Positive, Section

StepRange = Annotated[tuple[Count, Count], Field(strict=False)]


class SpikesConfig(Section):
    """Skip a step whose gradient norm is far above the recent ones."""

    factor: Annotated[Positive, Field(gt=1)] = 5.0
    """A spike is a norm of more than this many times their median."""
    window: Annotated[Count, Field(ge=2, le=10_000)] = 20
    """How many steps count as recent. No step is skipped before there are so many."""
