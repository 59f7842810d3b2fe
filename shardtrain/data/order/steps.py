"""Which samples are in which step. Nothing here knows of ranks."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardtrain.data.order.mixture import Mixture
from shardtrain.data.order.permutation import permute
from shardtrain.data.samples import Samples
from shardtrain.errors import UserError
from shardtrain.seeds import derive_seed

_SAMPLES_PER_BLOCK = 4096  # indices are worked out for many steps at once, to spread NumPy's overhead


class OrderOrigin(NamedTuple):
    """Where a run stood when it took up its present batch size."""

    step: int = 0
    epoch: int = 1
    place: int = 0  # samples of that epoch
    samples_seen: int = 0

    # The keys are part of the checkpoint format, whatever the fields are called.
    def stored(self) -> dict[str, Any]:
        stored = {
            "step": self.step,
            "epoch": self.epoch,
            "place": self.place,
            "samples_seen": self.samples_seen,
        }
        return {"origin": stored} if self.step else {}

    @classmethod
    def from_stored(cls, position: dict[str, Any]) -> "OrderOrigin":
        stored = position.get("origin")
        return (
            cls(stored["step"], stored["epoch"], stored["place"], stored["samples_seen"]) if stored else cls()
        )


class Order:
    """The global batch of every step, as a pure function of the seed. Steps and epochs count from 1."""

    def __init__(
        self,
        dataset: Samples,
        train_batch_size: int,
        *,
        seed: int,
        shuffle: bool = True,
        drop_last: bool = False,
        origin: OrderOrigin | None = None,
    ) -> None:
        self._dataset, self._size, self._batch_size = dataset, len(dataset), train_batch_size
        self._seed = seed if shuffle else None
        self.samples_per_epoch = self._size - (self._size % train_batch_size if drop_last else 0)
        if self.samples_per_epoch == 0:
            raise UserError(
                f"data.drop_last: the {self._size} training samples do not fill one batch of "
                f"{train_batch_size}. Lower batch.train_batch_size, or set data.drop_last: false."
            )
        self.steps_per_epoch = -(-self.samples_per_epoch // train_batch_size)
        self._block_size = train_batch_size * max(1, _SAMPLES_PER_BLOCK // train_batch_size)
        self._block = lru_cache(maxsize=1)(self._compute_block)
        self.origin = origin or OrderOrigin()
        rest = self._size - self.origin.place
        self._rest = rest - (rest % train_batch_size if drop_last else 0)  # of the origin's epoch
        self._rest_steps = -(-self._rest // train_batch_size)

    @property
    def size(self) -> int:
        return self._size

    def epoch(self, step: int) -> int:
        return self._locate(step)[0]

    def last_step_of(self, epoch: int) -> int:
        return self.origin.step + self._rest_steps + (epoch - self.origin.epoch) * self.steps_per_epoch

    def samples_seen(self, step: int) -> int:
        """How many samples the steps up to and including `step` hold."""
        steps = step - self.origin.step
        if steps < self._rest_steps:
            return self.origin.samples_seen + steps * self._batch_size
        epochs, steps = divmod(steps - self._rest_steps, self.steps_per_epoch)
        return (
            self.origin.samples_seen + self._rest + epochs * self.samples_per_epoch + steps * self._batch_size
        )

    def origin_after(self, step: int) -> OrderOrigin:
        """For going on with another batch size."""
        return OrderOrigin(step, *self._locate(step + 1), self.samples_seen(step))

    def end_of(self, step: int) -> OrderOrigin:
        """The same within a ramp, whose next size may fit into what this one would drop."""
        epoch, place = self._locate(step)
        if (place := place + self._batch_size) >= self._size:
            epoch, place = epoch + 1, 0
        return OrderOrigin(step, epoch, place, self.samples_seen(step))

    def indices(self, step: int) -> list[int]:
        """The global batch of `step`."""
        epoch, place = self._locate(step)
        first = self.origin.place if epoch == self.origin.epoch else 0
        start = (place - first) % self._block_size
        return self._block(epoch, place - start)[start : start + self._batch_size]

    def _locate(self, step: int) -> tuple[int, int]:
        """Its epoch, and the place of its first sample in that."""
        steps = step - 1 - self.origin.step
        if steps < self._rest_steps:
            return self.origin.epoch, self.origin.place + steps * self._batch_size
        epochs, steps = divmod(steps - self._rest_steps, self.steps_per_epoch)
        return self.origin.epoch + 1 + epochs, steps * self._batch_size

    def _compute_block(self, epoch: int, start: int) -> list[int]:
        is_first = epoch == self.origin.epoch
        end = self.origin.place + self._rest if is_first else self.samples_per_epoch
        positions = np.arange(start, min(start + self._block_size, end))
        if isinstance(self._dataset, Mixture):
            seen = self.samples_seen(self.origin.step if is_first else self.last_step_of(epoch - 1))
            earlier = seen - (self.origin.place if is_first else 0)
            return self._dataset.draw(earlier + positions, self._seed).tolist()
        if self._seed is None:
            return positions.tolist()
        return permute(positions, self._size, derive_seed(self._seed, "order", epoch)).tolist()
