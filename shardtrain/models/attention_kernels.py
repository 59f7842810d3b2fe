"""Which of a GPU's attention kernels torch may take."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl
from torch.utils._pytree import tree_leaves

from shardtrain.hf.traits import may_drop_attention

# By the GPU's generation, the quickest first. Each is a package of its own: torch brings only FA2.
FLASH_VERSIONS = {9: ("FA3", "FA4"), 10: ("FA4",)}


class LengthWatch:
    """Keeps cuDNN's attention for batches of one length.

    torch prefers it on recent GPUs, where it is the quickest. But it builds a plan for each new shape, which
    takes about a second. FlashAttention and the memory-efficient kernel need none.
    """

    def __init__(self) -> None:
        self._seen: set[frozenset[torch.Size]] = set()
        self._has_gpu = torch.cuda.is_available()

    @contextmanager
    def choosing_for(self, batch: Any) -> Iterator[None]:
        """Around a pass. A compiled graph keeps the choice, and the second length is what makes a new one."""
        if not self._has_gpu:
            yield
            return
        if len(self._seen) < 2:
            tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
            self._seen.add(frozenset(tensor.shape[1:] for tensor in tensors if tensor.ndim > 1))
        was_allowed = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(was_allowed and len(self._seen) < 2)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_allowed)


def use_quickest_flash_attention(model: nn.Module, device: torch.device) -> None:
    """For the whole process, unless its user has chosen. The later versions have no dropout."""
    if current_flash_attention_impl() is not None or may_drop_attention(model):
        return
    for version in FLASH_VERSIONS.get(torch.cuda.get_device_capability(device)[0], ()):
        with suppress(ImportError, RuntimeError):  # it is not installed, or not for this torch
            activate_flash_attention_impl(version)
            return
