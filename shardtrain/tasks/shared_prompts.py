"""Reading a preference's prompt once: a row is the prompt, the chosen reply, and then the rejected one.

The rejected reply is masked from the chosen one, and counts its positions on from the prompt. So each token
sees what it would see in a row of its own, and the shorter reply needs no padding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardtrain.hf.any_mask import longest_branching_row
from shardtrain.hf.task_traits import hidden_width
from shardtrain.losses.logits import IGNORED
from shardtrain.ops.autocast import autocast_dtype
from shardtrain.ops.shared_prefix import MASK_ALIGNMENT

_PROMPT, _CHOSEN, _REJECTED = range(3)


@dataclass(frozen=True)
class SharedPrompts:
    width: int
    longest: float
    alignment: int

    @classmethod
    def of(cls, model: Any, device: torch.device) -> "SharedPrompts | None":
        if not (longest := longest_branching_row(model)):
            return None
        alignment = MASK_ALIGNMENT if device.type == "cuda" else 1
        return cls(hidden_width(model), longest, alignment)

    def rearranged(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        """On the host. `scored` lists the same tokens in the same order. None if it would be no quicker."""
        if batch.keys() != {"input_ids", "targets", "scored"}:
            return None
        ids_2BT, targets_2BT = (batch[key].unflatten(0, (2, -1)) for key in ("input_ids", "targets"))
        _, pairs, length = ids_2BT.shape
        places_T, is_scored_2BT = torch.arange(length), targets_2BT != IGNORED
        shared_B = ((ids_2BT[0] == ids_2BT[1]) & ~is_scored_2BT[1]).cumprod(1).sum(1)
        ends_2B = (is_scored_2BT * (places_T + 1)).amax(2).maximum(shared_B)  # what follows predicts nothing
        merged = -(-int((ends_2B.sum(0) - shared_B).max()) // self.alignment) * self.alignment
        if max(length, merged) > self.longest or not self._is_quicker(merged, length):
            return None

        # Each token's place in the flattened result. The rejected row's prompt is left behind.
        is_reply_BT = places_T >= shared_B[:, None]
        is_kept_2BT = places_T < ends_2B[..., None]
        is_kept_2BT[1] &= is_reply_BT
        places_2BT = (torch.arange(pairs)[:, None] * merged + places_T).repeat(2, 1, 1)
        places_2BT[1] += (ends_2B[0] - shared_B)[:, None]

        def placed(values: Tensor, padding: int) -> Tensor:
            flat = torch.full((pairs * merged,), padding)
            flat[places_2BT[is_kept_2BT]] = values.expand_as(ids_2BT)[is_kept_2BT].long()
            return flat.view(pairs, merged)

        return {
            "input_ids": placed(ids_2BT, 0),
            "targets": placed(targets_2BT, IGNORED),
            "position_ids": placed(places_T, 0),
            "parts": placed(torch.stack([is_reply_BT * _CHOSEN, is_reply_BT * _REJECTED]), _PROMPT),
            "scored": places_2BT.flatten()[batch["scored"]],
        }

    def _is_quicker(self, merged: int, length: int) -> bool:
        """By a layer's multiplications. Under a mask, attention does twice the work, at half the speed."""
        return merged * (6 * self.width + 2 * merged) < 2 * length * (6 * self.width + length / 2)


def attention_mask(parts_BT: Tensor) -> Tensor:
    """(B, 1, T, T). To be added, and in the passes' type, so that no layer makes a copy of its own."""
    dtype = autocast_dtype(parts_BT, otherwise=torch.float32)
    is_seen_BTT = ((parts_BT != _REJECTED)[:, :, None] | (parts_BT != _CHOSEN)[:, None, :]).tril()
    return torch.zeros_like(is_seen_BTT, dtype=dtype).masked_fill_(~is_seen_BTT, -torch.inf)[:, None]
