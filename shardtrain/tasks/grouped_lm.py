"""A language model that reads a prompt once for all of its completions in a batch."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardtrain.distributed.device import pinned
from shardtrain.hf import traits
from shardtrain.hf.any_mask import longest_branching_row
from shardtrain.hf.attention import MasklessAttention, why_not_splittable
from shardtrain.hf.task_traits import has_other_inputs
from shardtrain.losses.logits import IGNORED
from shardtrain.models.gpt import GPT
from shardtrain.ops.autocast import autocast_dtype
from shardtrain.ops.shared_prefix import SharedPrefixes
from shardtrain.tasks.base import Forward, Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.transforms import Compiler

WORTH_SHARING = 0.8  # of the padded batch's tokens, at most: attention under a mask is slower


class GroupedLM(CausalLM):
    """Takes the batches of `collate_completions`, and any other as `CausalLM` does."""

    may_share_prompts = False  # set before `tune`
    _sharing: MasklessAttention | None = None
    _longest = 0.0  # of the rows that may share

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        if self.may_share_prompts and not self._has_extra_terms:
            self._longest = _longest_sharing_row(self._base)
            self._sharing = MasklessAttention.of(self._base) if self._longest else None
        return super().tune(device, compiler)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        if "prompts" not in batch:
            return super().to_device(batch, device)
        rows = {key: value for key, value in batch.items() if key != "prompts"}
        if (shared := self._shared(rows, batch["prompts"])) is None:
            return super().to_device(pinned(rows, device), device)
        return Task.to_device(self, pinned(shared, device), device)

    def _shared(self, rows: Mapping[str, Tensor], prompts: list[Any]) -> dict[str, Any] | None:
        """`scored` lists the same tokens in the same order. Each row keeps its prompt's last token."""
        ids_BT, targets_BT = rows["input_ids"], rows["targets"]
        width = ids_BT.shape[1]
        if self._sharing is None or width > self._longest:
            return None
        lengths = ((targets_BT != IGNORED) * torch.arange(1, width + 1)).amax(1).tolist()
        layout = SharedPrefixes.of(prompts, [len(prompt.ids) - 1 for prompt in prompts], lengths, width)
        if len(layout.origins_N) > WORTH_SHARING * ids_BT.numel():
            return None
        ids_1N, targets_1N = (each.flatten()[layout.origins_N][None] for each in (ids_BT, targets_BT))
        return {
            "input_ids": ids_1N,
            "targets": targets_1N,
            "position_ids": (layout.origins_N % width)[None],
            "scored": (targets_1N[0] != IGNORED).nonzero()[:, 0],
            "shared_prefixes": layout,
        }

    def _arguments(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        is_shared = "shared_prefixes" in batch
        if self._sharing:
            self._sharing.use(is_shared)
        if not is_shared:
            return super()._arguments(batch)
        positions = batch["position_ids"]
        attention = batch["shared_prefixes"].attention(autocast_dtype(positions, otherwise=torch.float32))
        return {"position_ids": positions, "split_attention": attention} | traits.without_cache(self.model)


def _longest_sharing_row(model: Any) -> float:
    """0 unless its tokens meet only in attention, and that can be handed to `SharedPrefixAttention`."""
    if type(model) is GPT:
        return math.inf
    is_plain = traits.is_transformers_class(model) and not has_other_inputs(model)
    return longest_branching_row(model) if is_plain and why_not_splittable(model) is None else 0
