"""`activation_checkpointing: offload`: each block's input waits for the backward pass in host memory.

It leaves while its block computes, and returns while the block after it is recomputed. So the device holds
two of them at most, and the host never waits.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class HostLink:
    """Copies between a GPU and pinned memory, on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def host_tensor_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)

    def start_copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Returns what makes later kernels wait for it. Until that is called, both tensors must be kept."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event().wait


class InputOffload:
    def __init__(self, link: HostLink | None) -> None:
        """Without a `link`, as on a CPU, the inputs stay where they are."""
        self.link = link
        self._latest: Callable[[], _Input | None] = lambda: None

    def around(self, recomputed: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*arguments: Any, **keywords: Any) -> Any:
            if self.link is None or not (arguments and isinstance(arguments[0], Tensor)):
                return recomputed(*arguments, **keywords)
            with saved_tensors_hooks(partial(self._pack, arguments[0].shape, arguments[0].dtype), _unpack):
                return recomputed(*arguments, **keywords)

        return forward

    def _pack(self, shape: torch.Size, dtype: torch.dtype, tensor: Tensor) -> Any:
        """A block's other arguments, such as its mask, are shared with the other blocks."""
        if self.link is None or (tensor.shape, tensor.dtype) != (shape, dtype):
            return tensor.detach()
        if before := self._latest():
            before.leave_device()
        self._latest = weakref.ref(saved := _Input(tensor.detach(), self.link, self._latest))
        return saved


class _Input:
    def __init__(self, tensor: Tensor, link: HostLink, before: Callable[[], "_Input | None"]) -> None:
        self._link, self._device, self.before = link, tensor.device, before
        self._on_device: Tensor | None = tensor
        self._on_host = link.host_tensor_like(tensor)
        self._wait = link.start_copy(self._on_host, tensor)

    def leave_device(self) -> None:
        self._wait()
        self._on_device = None

    def fetch(self) -> Tensor:
        if self._on_device is None:
            self._on_device = torch.empty(self._on_host.shape, dtype=self._on_host.dtype, device=self._device)
            self._wait = self._link.start_copy(self._on_device, self._on_host)
        return self._on_device

    def take(self) -> Tensor:
        tensor = self.fetch()
        self.leave_device()
        if before := self.before():
            before.fetch()
        return tensor

    def __del__(self) -> None:
        if self._on_device is not None:  # its memory must not be handed out while a copy is under way
            self._wait()


def _unpack(saved: Any) -> Tensor:
    return saved.take() if isinstance(saved, _Input) else saved
