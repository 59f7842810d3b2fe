"""Which type the passes compute in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardtrain.errors import UserError
from shardtrain.transforms import Transform, replace_forward

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        return torch.bfloat16 if has_bf16 else torch.float32
    if precision == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError(f"backend.precision: the {torch.cuda.get_device_name(device)} has no bf16. Use fp16.")
    return DTYPES[precision]


def keep_norms_in_fp32(model: nn.Module, device: torch.device) -> None:
    """For engines that hold 16-bit parameters: these layers refuse to mix them with fp32 values."""
    kinds: tuple[type[nn.Module], ...] = (nn.modules.batchnorm._NormBase,)
    if device.type == "cpu":  # on a GPU, autocast does it for these
        kinds += (nn.LayerNorm, nn.GroupNorm)
    for module in model.modules():
        if isinstance(module, kinds):
            replace_forward(module, Transform.FP32_NORM, _with_fp32_parameters(module))


def _with_fp32_parameters(module: nn.Module) -> Callable[..., Any]:
    forward = module.forward
    names = [name for name, _ in module.named_parameters(recurse=False)]

    def upcast(*inputs: Any) -> Any:
        # An instance attribute hides the parameter without touching the table that the engine manages.
        vars(module).update({name: getattr(module, name).float() for name in names})
        try:
            return forward(*inputs)
        finally:
            for name in names:
                del vars(module)[name]

    return upcast
