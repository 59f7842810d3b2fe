"""`backend.context_parallel`: each rank of a group takes a slice of every row of a language model's batch."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.config.parallel_dims import divisors
from shardtrain.config.problems import listed
from shardtrain.distributed.collectives import summed
from shardtrain.distributed.device import pinned
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.hf import traits
from shardtrain.hf.attention import MasklessAttention, why_not_splittable
from shardtrain.hf.aux_loss import Sample, find_samples, has_extra_terms
from shardtrain.losses.cross_entropy import IGNORED
from shardtrain.models.gpt import GPT, Block
from shardtrain.ops.split_attention import SplitAttention
from shardtrain.seeds import derive_seed
from shardtrain.transforms import Transform, replace_forward

_SLICED = {"input_ids", "position_ids", "attention_mask"}


class SequenceSplit:
    def __init__(self, model: nn.Module, group: Group, tensor_ranks: int) -> None:
        """`model` is without peft's wrapper. `tensor_ranks` have divided its heads already."""
        require_splittable(model, group.size, tensor_ranks)
        self.group = group
        self._may_count_from_mask = _has_learnt_positions(model)
        self._balances = has_extra_terms(model)
        self.attention = MasklessAttention(traits.text_config(model))  # for the task to use in each pass
        for module in model.modules():
            if traits.scales_with_length(module):
                replace_forward(module, Transform.SPLIT, self._at_whole_length(module.forward))

    def take_slice(
        self, batch: Mapping[str, Tensor], targets_BT: Tensor, passed: set[str], device: torch.device
    ) -> dict[str, Any]:
        """From a whole batch on the host, to the device. `passed` are the fields that go to the model."""
        ids_BT = batch["input_ids"]
        if others := sorted(batch.keys() & passed - _SLICED):
            raise refusal(f"a batch's {', '.join(others)} cannot be cut along the sequence")
        if ids_BT.ndim != 2 or targets_BT.shape != ids_BT.shape:
            raise refusal("a batch needs `input_ids` of rows × tokens, and a target or label for each")
        (rows, length), group = ids_BT.shape, self.group
        positions_BT = batch.get("position_ids", torch.arange(length)).expand(rows, length)
        is_start_BT, is_real_BT = self._find_samples(batch, positions_BT, targets_BT)
        width = self._slice_width(length)
        padding = width * group.size - length  # it joins each row's last sample, which cannot see it

        def move(tensor: Tensor) -> Tensor:
            return pinned(tensor.contiguous(), device).to(device, non_blocking=True)

        def mine(whole_BT: Tensor, fill: int = 0) -> Tensor:
            return F.pad(whole_BT, (0, padding), value=fill).narrow(1, group.index * width, width)

        starts = F.pad(F.pad(is_start_BT, (0, padding)).flatten(), (0, 1), value=True).nonzero().flatten()
        is_real = None if is_real_BT is None else move(mine(is_real_BT))
        attention = SplitAttention(
            group, starts.tolist(), move(starts.int()), len(starts) > rows + 1, is_real
        )
        self._seed_slice(device)
        sliced = {
            "input_ids": mine(ids_BT),
            "position_ids": mine(positions_BT),
            "targets": mine(targets_BT, IGNORED),
            "targets_in_rows": (targets_BT != IGNORED).sum(),  # which spares an all-reduce
        }
        if "scored" in batch:
            sliced["scored"] = (sliced["targets"] != IGNORED).flatten().nonzero().flatten()
        moved: dict[str, Any] = {key: move(value) for key, value in sliced.items()}
        if self._balances:
            moved["samples"] = [self._own_part(sample, length) for sample in find_samples(batch, targets_BT)]
        return moved | {"split_attention": attention}

    def _own_part(self, sample: Sample, length: int) -> Sample:
        """From its place in a batch of rows of `length`, to that in the slice. It may be empty."""
        row, width = sample.start // length, self._slice_width(length)
        first = row * length + self.group.index * width
        start, stop = (row * width + min(max(edge - first, 0), width) for edge in (sample.start, sample.stop))
        return sample._replace(start=start, stop=stop)

    def add_up(self, part: Tensor) -> Tensor:
        """Over the slices. Each rank differentiates its own part, and the engine adds the gradients up."""
        return summed(part, self.group)

    def _slice_width(self, length: int) -> int:
        return -(-length // self.group.size)

    def _find_samples(
        self, batch: Mapping[str, Tensor], positions_BT: Tensor, targets_BT: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Where each starts and, if rows are padded on the left, what is not that padding."""
        if "attention_mask" not in batch:
            is_start = F.pad(positions_BT.diff() != 1, (1, 0), value=True)
            if not torch.equal(is_start[:, 1:], positions_BT[:, 1:] == 0):
                raise refusal("a batch's position_ids must count up, and start again at 0 for a new sample")
            return is_start, None
        is_seen = batch["attention_mask"] != 0
        if is_seen.shape != positions_BT.shape:
            raise refusal("a batch's attention_mask must be rows × tokens. Mark samples by position_ids")
        has_begun = is_seen.cummax(1).values
        is_needed = (is_seen | (targets_BT != IGNORED)).flip(1).cummax(1).values.flip(1)
        if (has_begun & is_needed & ~is_seen).any():
            raise refusal(
                "a batch's attention_mask hides tokens inside a row, or padding on the right that has "
                f"labels. Give such padding the label {IGNORED}"
            )
        is_start = F.pad(has_begun.diff(), (1, 0), value=True)
        if has_begun.all():
            return is_start, None
        if self._may_count_from_mask and "position_ids" not in batch:
            raise refusal("this model needs position_ids for rows that are padded on the left. Give them")
        return is_start, has_begun

    def _seed_slice(self, device: torch.device) -> None:
        """Or dropout would repeat its mask from slice to slice."""
        torch.default_generator.manual_seed(seed := derive_seed(torch.initial_seed(), self.group.index))
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _at_whole_length(self, rotary: Callable[..., Any]) -> Callable[..., Any]:
        def forward(hidden: Tensor, position_ids: Tensor, *others: Any, **options: Any) -> Any:
            longest = self.group.concatenate(position_ids.max()[None]).max()
            longest = longest.expand(*position_ids.shape[:-1], 1)
            tables = rotary(hidden, torch.cat([position_ids, longest], -1), *others, **options)
            return tables[:, :-1] if isinstance(tables, Tensor) else tuple(table[:, :-1] for table in tables)

        return forward


def refusal(reason: str) -> UserError:
    return UserError(
        f"backend.context_parallel: {reason}.\n"
        "With context_parallel: 1, backend.activation_checkpointing also makes room for long sequences."
    )


def require_splittable(model: Any, ranks: int, tensor_ranks: int) -> None:
    if type(model) is GPT:
        _require_whole_heads(cast(Block, model.blocks[0]).heads, ranks, 1)  # `tp` leaves it every head
        return
    if reason := why_not_splittable(model):
        raise refusal(reason)
    _require_whole_heads(traits.text_config(model).num_attention_heads, ranks, tensor_ranks)


def _has_learnt_positions(model: nn.Module) -> bool:
    return sum(isinstance(module, nn.Embedding) for module in model.modules()) > 1


def _require_whole_heads(heads: int, ranks: int, tensor_ranks: int) -> None:
    if (held := max(1, heads // tensor_ranks)) % ranks:
        left = f", of which tensor_parallel leaves a rank {held}" if tensor_ranks > 1 else ""
        raise UserError(
            f"backend.context_parallel: {ranks} does not divide the model's {heads} attention heads{left}. "
            f"Use {listed(divisors(held))}."
        )
