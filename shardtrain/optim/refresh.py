"""Recomputing the preconditioners of a batch of blocks: by which method, and what happens if it fails."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Data-centre GPUs, which multiply in float64 at no less than half their speed in float32. Others do so at
# a 32nd or a 64th.
FAST_FLOAT64 = {(7, 0), (8, 0), (9, 0), (9, 4), (10, 0)}


def prefers_products(factors: Tensor) -> bool:
    """Whether batched float64 arithmetic beats `eigh` and `qr` on these, with no loss of precision.

    CUDA decomposes a batch one matrix at a time, and `eigh` makes the host wait. A CPU does neither.
    """
    if not factors.is_cuda or factors.dtype != torch.float32:
        return False
    device = torch.cuda.get_device_properties(factors.device)
    return (device.major, device.minor) in FAST_FLOAT64


class Refresher:
    """Gives a block on which a method fails its last good preconditioner, and warns."""

    def __init__(self) -> None:
        self._unread: deque[tuple[torch.Event, Tensor, int]] = deque()

    def compute(
        self,
        decomposition: Callable[..., Tensor],
        products: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        last: Tensor,
    ) -> Tensor:
        """Either function of `inputs`. `products` must not raise, but gives a failed block NaN."""
        if not prefers_products(last):
            return _decompose(decomposition, inputs, last)
        result = products(*inputs)
        good = result.sum(dim=(1, 2), keepdim=True).isfinite()
        if good.is_cuda:
            verdict = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=True)
            verdict.copy_(good.all(), non_blocking=True)
            copied = torch.cuda.current_stream(good.device).record_event()
            self._unread.append((copied, verdict, last.shape[-1]))
        elif not good.all():
            _warn(last.shape[-1])
        return torch.where(good, result, last)

    def report_failures(self) -> None:
        """Of the refreshes that the device has finished. It never waits, so it may warn a step late."""
        while self._unread and self._unread[0][0].query():
            _, verdict, side = self._unread.popleft()
            if not verdict:
                _warn(side)


def _decompose(function: Callable[..., Tensor], inputs: Sequence[Tensor], last: Tensor) -> Tensor:
    """A block on which `function` fails is retried in float64."""
    if (result := _attempt(function, inputs)) is not None:
        return result
    if len(last) > 1:
        # torch does not say which blocks failed, and the others must not notice.
        halves = zip(*(tensor.chunk(2) for tensor in (last, *inputs)), strict=True)
        return torch.cat([_decompose(function, half, kept) for kept, *half in halves])
    if (result := _attempt(function, [tensor.double() for tensor in inputs])) is not None:
        return result.to(last.dtype)
    _warn(last.shape[-1])
    return last


def _attempt(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor | None:
    try:
        result = function(*inputs)
    except torch.linalg.LinAlgError:
        return None
    return result if result.sum().isfinite() else None


def _warn(side: int) -> None:
    warnings.warn(
        f"A factor of side {side} could not be decomposed, even in float64, so its block keeps "
        "the last good preconditioner. Look for infinite or NaN gradients.",
        RuntimeWarning,
        stacklevel=2,
    )
