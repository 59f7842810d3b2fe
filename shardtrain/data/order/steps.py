"""Which samples are in which step. Nothing here knows of ranks."""

from functools import lru_cache

import numpy as np

from shardtrain.data.order.mixture import Mixture
from shardtrain.data.order.permutation import permute
from shardtrain.data.samples import Samples
from shardtrain.errors import UserError
from shardtrain.seeds import derive_seed

_SAMPLES_PER_BLOCK = 4096  # indices are worked out for many steps at once, to spread NumPy's overhead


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

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch + 1

    def samples_seen(self, step: int) -> int:
        """How many samples the steps up to and including `step` hold."""
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self.samples_per_epoch + steps * self._batch_size

    def indices(self, step: int) -> list[int]:
        """The global batch of `step`."""
        block, start = divmod((step - 1) % self.steps_per_epoch * self._batch_size, self._block_size)
        return self._block(self.epoch(step), block)[start : start + self._batch_size]

    def _compute_block(self, epoch: int, block: int) -> list[int]:
        start = block * self._block_size
        positions = np.arange(start, min(start + self._block_size, self.samples_per_epoch))
        if isinstance(self._dataset, Mixture):
            return self._dataset.draw((epoch - 1) * self.samples_per_epoch + positions, self._seed).tolist()
        if self._seed is None:
            return positions.tolist()
        return permute(positions, self._size, derive_seed(self._seed, "order", epoch)).tolist()
