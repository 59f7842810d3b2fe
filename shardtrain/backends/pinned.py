"""Pinned host memory that locks no more than it holds.

torch's allocator rounds each tensor up to a power of two. Its setting against that is not in torch 2.11, and
in 2.13 hands out cached blocks that are too small.
"""

import mmap
import os
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardtrain.errors import RunError

CAN_PIN_IN_PLACE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
ALIGNMENT = 64  # bytes, as torch's own
_PORTABLE = 1  # cudaHostRegisterPortable


def host_tensors_like(tensors: Sequence[Tensor], gpu: torch.device | None = None) -> list[Tensor]:
    """Contiguous and unwritten. Those like a GPU's are pinned, in one piece; given a `gpu`, all are."""
    sizes = [-(-each.nbytes // ALIGNMENT) * ALIGNMENT if gpu or each.is_cuda else 0 for each in tensors]
    *offsets, total = accumulate(sizes, initial=0)
    pages = _LockedPages(total, gpu or next(x.device for x in tensors if x.is_cuda)) if total else None
    return [
        torch.frombuffer(pages, dtype=each.dtype, count=each.numel(), offset=offset).view(each.shape).detach()
        if size
        else torch.empty(each.shape, dtype=each.dtype)
        for each, offset, size in zip(tensors, offsets, sizes, strict=True)
    ]


def pin_in_place(tensors: Iterable[Tensor], gpu: torch.device) -> None:
    """Moves host tensors to pinned memory, with every view of their storage."""
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.numel()]
    old = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages]
    for storage, values, pinned in zip(storages, old, host_tensors_like(old, gpu), strict=True):
        storage._swap_data_ptr_(pinned.copy_(values).untyped_storage())  # type: ignore[attr-defined]


class _LockedPages(mmap.mmap):
    """The tensors in them keep them alive. They are shared memory, so a forked loader does not copy them."""

    _locked: tuple[int, torch.device, int] | None = None

    def __new__(cls, size: int, gpu: torch.device) -> "_LockedPages":
        pages = super().__new__(cls, -1, size)
        address = torch.frombuffer(pages, dtype=torch.uint8).data_ptr()
        with torch.cuda.device(gpu):  # a new thread would start CUDA on the first GPU
            if status := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
                raise RunError(
                    f"This node cannot pin {size / 1e9:.3g} GB more of its memory (CUDA error {status})."
                )
        pages._locked = address, gpu, os.getpid()
        return pages

    def __del__(self) -> None:
        if self._locked is not None and self._locked[2] == os.getpid():
            with torch.cuda.device(self._locked[1]):
                torch.cuda.synchronize()  # a copy may be under way
                torch.cuda.cudart().cudaHostUnregister(self._locked[0])
