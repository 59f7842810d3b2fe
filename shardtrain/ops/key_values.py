"""A cache of keys and values that is allocated once, and written in place."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from shardtrain.ops.autocast import autocast_dtype


class KeyValues:
    """It takes left-padded prompts, is spread over the rows that continue them, and then takes single tokens.

    Between two calls of `reveal` or `keep`, no shape or address changes and the host counts nothing. So a GPU
    could replay those tokens' passes as a graph.
    """

    def __init__(self, is_real_BT: Tensor) -> None:
        self.is_real_BT = is_real_BT
        self.visible = is_real_BT.shape[1]  # the columns that attention reads
        self.column = torch.zeros(1, dtype=torch.long, device=is_real_BT.device)  # of the pass's first token
        self.is_spread = False
        self._layers: dict[int, list[Tensor]] = defaultdict(list)  # the keys and the values, (B, H, T, K)

    @property
    def mask_BT(self) -> Tensor:
        return self.is_real_BT[:, : self.visible]

    def write(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the layer's keys and values so far."""
        if not self.is_spread:
            self._layers[layer] = [new.to(autocast_dtype(value)) for new in (key, value)]
            return key, value
        keys, values = (
            held.index_copy_(2, self.column, new.to(held.dtype))[:, :, : self.visible]
            for held, new in zip(self._layers[layer], (key, value), strict=True)
        )
        return keys, values

    def spread(self, prompts_B: Tensor, tokens: int) -> None:
        """Give each row its prompt's, and room for so many more tokens."""
        width = self.visible
        for pair in self._layers.values():
            for index, held in enumerate(pair):
                pair[index] = held.new_empty(len(prompts_B), held.shape[1], width + tokens, held.shape[3])
                pair[index][:, :, :width] = held[prompts_B]
        self.is_real_BT = torch.nn.functional.pad(self.is_real_BT[prompts_B], (0, tokens))
        self.column, self.is_spread = self.column + width - 1, True

    def reveal(self, tokens: int) -> None:
        """Before so many passes. A mask hides their columns until then, but would not hide a NaN."""
        for pair in self._layers.values() if tokens > 1 else ():
            for held in pair:
                held[:, :, self.visible : self.visible + tokens] = 0
        self.visible += tokens

    def advance(self) -> None:
        """Before each pass."""
        self.is_real_BT.index_fill_(1, self.column.add_(1), True)

    def keep(self, rows: Sequence[int]) -> None:
        """Only the rows that change their place are copied."""
        if moves := [(place, row) for place, row in enumerate(rows) if place != row]:
            places, movers = torch.tensor(moves, device=self.column.device).T
            self.is_real_BT[places] = self.is_real_BT[movers]
            for pair in self._layers.values():
                for held in pair:
                    held[places, :, : self.visible] = held[movers, :, : self.visible]
        self.is_real_BT = self.is_real_BT[: len(rows)]
        for pair in self._layers.values():
            pair[:] = (held[: len(rows)] for held in pair)
