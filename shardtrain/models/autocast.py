"""For code that casts by hand, where autocast would not, or would do it again and again."""

import torch
from torch import Tensor


def autocast_dtype(tensor: Tensor, otherwise: torch.dtype | None = None) -> torch.dtype:
    """Autocast's type on the tensor's device. Where that is off, `otherwise` or the tensor's own."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return otherwise or tensor.dtype
