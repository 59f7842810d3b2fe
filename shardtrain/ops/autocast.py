"""For code that casts by hand, where autocast would not, or would do it again and again."""

import torch
from torch import Tensor

COPY = "copy_for_this_step"  # an attribute of a weight


def autocast_dtype(tensor: Tensor, otherwise: torch.dtype | None = None) -> torch.dtype:
    """Autocast's type on the tensor's device. Where that is off, `otherwise` or the tensor's own."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return otherwise or tensor.dtype


def copy_of(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The copy in that type which an engine keeps for this step, if it does. Autograd does not see it."""
    copy = getattr(weight, COPY, None)
    return copy if copy is not None and copy.dtype == dtype else None


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """For code that works out its own gradients."""
    copy = copy_of(tensor, dtype)
    return tensor.to(dtype) if copy is None else copy
