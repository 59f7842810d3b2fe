"""A GPU's kernels for a pass that is traced on the CPU, where torch would choose others that hold more."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.library import _scoped_library
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from shardtrain.hf.attention import attend_through_this_module
from shardtrain.models.dropout import LONGEST_KEPT, SampleDropout
from shardtrain.ops.autocast import autocast_dtype

aten = torch.ops.aten
WIDEST_HEAD = 256  # of flash attention


@contextmanager
def gpu_kernels(may_use_the_cpus: bool) -> Iterator[None]:
    """Only for tensors without storage. `may_use_the_cpus`: where a GPU has no fused attention kernel."""
    with _scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", partial(_attention, may_use_the_cpus), "AutogradCPU")
        library.impl("dropout", _dropout, "AutogradCPU")
        yield


def _attention(
    may_use_the_cpus: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Flash, else memory-efficient, else the kernel that holds every score, by torch's rules for CUDA."""
    if query.ndim == key.ndim == value.ndim == 4:
        if mask is None and _suits_flash(query, value):
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal)[0]
        is_aligned = not any(x.shape[-1] * x.itemsize % 16 for x in (query, value))
        if is_aligned and query.shape[1] == key.shape[1]:
            if mask is not None:  # each call makes its own additive copy
                mask = (
                    torch.where(mask, query.new_zeros(()), -torch.inf) if mask.dtype == torch.bool else mask
                )
                mask = mask.expand(*query.shape[:-1], key.shape[-2])
            arguments = query, key, value, mask, True, dropout, is_causal
            return aten._scaled_dot_product_efficient_attention(*arguments)[0]
    with sdpa_kernel([SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * may_use_the_cpus]):
        usual = aten.scaled_dot_product_attention.default
        return usual.decompose(query, key, value, mask, dropout, is_causal, **options)


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    return query.itemsize == 2 and query.shape[-1] == value.shape[-1] <= WIDEST_HEAD


def _dropout(inputs: Tensor, share: float, is_training: bool) -> Tensor:
    """Its mask takes a byte for each element, and the CPU's as many as the element does."""
    return torch.native_dropout(inputs, share, True)[0] if is_training and share else inputs


def normalise_in_fp32(model: nn.Module) -> None:
    """A GPU's autocast does, and the CPU's does not."""
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.GroupNorm):
            module.register_forward_pre_hook(lambda _, inputs: tuple(tensor.float() for tensor in inputs))


def attend_without_a_mask(model: Any, on_gpu: bool) -> None:
    """For good. transformers would build a mask for any batch whose values it cannot see."""
    attend_through_this_module(model, _attend_as_on_a_gpu if on_gpu else None)


def _attend_as_on_a_gpu(
    usual: Any, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Any:
    """There a window goes to the variable-length kernel, which holds what flash attention does.

    In fp32, grouped heads are repeated, since no fused kernel takes them.
    """
    is_16_bit = autocast_dtype(value).itemsize == 2
    if is_16_bit and query.shape[-1] == value.shape[-1] <= WIDEST_HEAD and not options.get("dropout"):
        options.pop("sliding_window", None)
    elif (
        not is_16_bit and not options.get("sliding_window") and (group := query.shape[1] // key.shape[1]) > 1
    ):
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return usual(module, query, key, value, *rest, **options)


class TracedDropout(SampleDropout):
    """Dropout for each sample, which notes whether it was used."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(torch.device("cpu"))
        self._on_gpu, self.has_drawn = on_gpu, False

    def _products(self, shape: torch.Size) -> Tensor:
        self.has_drawn = True
        return super()._products(shape)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float) -> Tensor:
        if self._on_gpu and key.shape[-2] > LONGEST_KEPT:
            return checkpoint(super()._attend, query, key, value, mask, p, use_reentrant=False)
        return super()._attend(query, key, value, mask, p)
