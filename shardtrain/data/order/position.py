"""Where a resumed run stands in its data, also when its batch size, weights or sources have changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardtrain.data.order.mixture import Cursor, Stage, first_stage
from shardtrain.data.order.steps import Order, OrderOrigin
from shardtrain.data.samples import TrainingSource

MIXTURE = "mixture"  # in a stored position


@dataclass(frozen=True)
class Saved:
    """What a checkpoint says of its data."""

    step: int
    position: dict[str, Any]
    batch_size: int
    """Of that step."""
    fingerprint: str = ""
    weights: Sequence[Any] = field(default_factory=list)
    """As `data.mixture` gave them."""


def stored_mixture(stage: Stage, samples: int) -> dict[str, Any]:
    return {MIXTURE: {"samples": samples, **stage.stored()}}


def order_at(
    saved: Saved, sources: Sequence[TrainingSource], size: int, order_of: Callable[..., Order]
) -> tuple[Order, Stage | None]:
    """The order that the checkpoint's run had, and its stage if that is known. Today's data has `size`."""
    stage, stored = None, saved.position.get(MIXTURE)
    alone = next((source for source in sources if source.fingerprint == saved.fingerprint), None)
    if stored:
        stage, size = Stage.from_stored(stored), stored["samples"]
    elif saved.step and saved.weights and sources:
        # An earlier release knew its sources by their places in the list.
        known = sources[: len(saved.weights)]
        stage = first_stage([source.id for source in known], saved.weights[: len(known)])
        size = sum(source.samples for source in known)
    elif alone:
        size = alone.samples
    order = order_of(range(size), saved.batch_size, origin=OrderOrigin.from_stored(saved.position))
    if alone and not stage:
        end = order.origin_after(saved.step)
        stage = Stage(end.samples_seen, (Cursor(alone.id, 1.0, (end.epoch - 1) * size + end.place, None),))
    return order, stage
