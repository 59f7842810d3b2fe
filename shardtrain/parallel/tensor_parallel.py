"""Layers that compute with their part of a weight, and sum or gather along `tp`.

The parts are plain tensors. A DTensor would cost more on the host than a small layer's arithmetic, and
would hide from FSDP nothing that it needs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.distributed.collectives import Parts, summed, with_summed_gradient
from shardtrain.distributed.world import Group
from shardtrain.hf.traits import without_adapters
from shardtrain.parallel import plan
from shardtrain.transforms import Transform, replace_forward

Forward = Callable[..., Tensor]


def split_layers(layers: Iterable[plan.Layer], tp: Group) -> None:
    inputs: dict[nn.Module, _SharedInput] = defaultdict(partial(_SharedInput, tp))
    for module, style, parent in sorted(layers, key=lambda layer: "rowwise" not in layer.style):
        base = without_adapters(module)
        if style in (plan.ROWWISE, plan.SPLIT_INPUT):
            if base.bias is not None:
                _run_through(base, _without_bias, base)
            parts = Parts.of(base.in_features, tp, -1) if style == plan.SPLIT_INPUT else None
            _run_through(module, _rowwise, module.forward, base, parts, inputs[parent])
        elif style in (plan.COLWISE, plan.GATHERED):
            module.output_parts = Parts.of(base.out_features, tp, -1)  # a head's loss looks for this
            gathered = module.output_parts if style == plan.GATHERED else None
            enter = inputs.get(parent) or (lambda shared: with_summed_gradient(shared, tp))
            _run_through(module, _colwise, module.forward, enter, gathered)
        elif style == plan.EMBEDDING:
            rows = Parts.of(module.num_embeddings, tp, 0)
            if module.padding_idx is not None:
                row = module.padding_idx - rows.start
                module.padding_idx = row if 0 <= row < rows.length else None
            _run_through(module, _embed, module.forward, rows)
        elif style == plan.LATENT:
            _run_through(module, _latent, module.forward, parent.qk_rope_head_dim, tp)


def _run_through(module: nn.Module, function: Forward, *first: Any) -> None:
    """torch.compile tells one `partial` from another by its address, and would compile every block anew."""
    replace_forward(module, Transform.SPLIT, lambda *others: function(*first, *others))


class _SharedInput:
    """Sibling layers that read one tensor, as q, k and v do, sum its gradient in one all-reduce."""

    def __init__(self, tp: Group) -> None:
        self.tp = tp
        self.last: tuple[Tensor, Tensor] | None = None  # until the row-wise layer that follows them

    def __call__(self, inputs: Tensor) -> Tensor:
        if not (inputs.requires_grad and torch.is_grad_enabled()):
            return inputs
        if self.last is None or self.last[0] is not inputs:
            self.last = inputs, with_summed_gradient(inputs, self.tp)
        return self.last[1]


def _colwise(forward: Forward, enter: Forward, gathered: Parts | None, inputs: Tensor, *loss: Any) -> Tensor:
    """A head that is given the arguments of its `loss` returns that, and its logits stay split."""
    outputs = forward(enter(inputs), *loss)
    return outputs if loss or gathered is None else gathered.whole(outputs)


def _rowwise(
    forward: Forward, base: Any, parts: Parts | None, shared: _SharedInput, inputs: Tensor
) -> Tensor:
    shared.last = None
    outputs = summed(forward(inputs if parts is None else parts.own(inputs)), shared.tp)
    return outputs if base.bias is None else outputs + base.bias.to(outputs.dtype)


def _without_bias(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return F.linear(inputs, layer.weight)


def _embed(forward: Forward, rows: Parts, ids: Tensor) -> Tensor:
    # An id beyond the vocabulary belongs to a rank at that end, and so is still an error.
    clamped = ids.clamp(0, sum(rows.sizes) - 1) - rows.start
    is_elsewhere = (clamped < 0) | (clamped >= rows.length)
    embedded = forward((ids - rows.start).masked_fill(is_elsewhere, 0))
    return summed(embedded.masked_fill(is_elsewhere[..., None], 0), rows.group)


def _latent(forward: Forward, rotary: int, tp: Group, inputs: Tensor) -> Tensor:
    """Latent attention gives every head the same rotary key, which passes no column-wise layer."""
    outputs = forward(inputs)
    return torch.cat([outputs[..., :-rotary], with_summed_gradient(outputs[..., -rotary:], tp)], -1)
