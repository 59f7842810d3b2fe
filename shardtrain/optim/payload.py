"""What DeMo's replicas send each other in a step, packed into one buffer of bytes."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

VALUE_BYTES, INDEX_BYTES, FLAG_BYTES = 4, 2, 1


class Payload:
    """One row for each replica: every fp32 value, every 16-bit index, then a flag for each tensor written."""

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        """`counts` is the number of coefficients of each tensor."""
        self._bounds = [0, *itertools.accumulate(counts)]
        self.nbytes = sum(map(self.bytes_for, counts))
        # Rows must start on a multiple of four bytes to be read as floats. The padding is not sent.
        padded = self.nbytes + -self.nbytes % VALUE_BYTES
        self._hold(torch.zeros(1, padded, dtype=torch.uint8, device=device))

    @staticmethod
    def bytes_for(coefficients: int) -> int:
        return coefficients * (VALUE_BYTES + INDEX_BYTES) + FLAG_BYTES

    def write(self, position: int, values: Tensor, indices: Tensor) -> None:
        span = self._span(position)
        self._values[0, span] = values.flatten()
        self._indices[0, span] = indices.flatten()
        self._flags[0, position].fill_(1)

    def all_gather(self, group: dist.ProcessGroup | None) -> None:
        rows = self._rows.new_empty(dist.get_world_size(group), self._rows.shape[1])
        dist.all_gather(list(rows[:, : self.nbytes]), self._rows[0, : self.nbytes], group)
        self._hold(rows)

    def written(self, position: int) -> Tensor:
        """Whether any replica wrote this tensor."""
        return self._flags[:, position].bool().any()

    def read(self, position: int) -> tuple[Tensor, Tensor]:
        """A tensor's values and uint16 indices, as views of (replicas, count). Zeros if unwritten."""
        span = self._span(position)
        return self._values[:, span], self._indices[:, span]

    def _span(self, position: int) -> slice:
        return slice(self._bounds[position], self._bounds[position + 1])

    def _hold(self, rows: Tensor) -> None:
        values_end = self._bounds[-1] * VALUE_BYTES
        indices_end = values_end + self._bounds[-1] * INDEX_BYTES
        self._rows = rows
        self._values = rows[:, :values_end].view(torch.float32)
        self._indices = rows[:, values_end:indices_end].view(torch.uint16)
        self._flags = rows[:, indices_end : self.nbytes]
