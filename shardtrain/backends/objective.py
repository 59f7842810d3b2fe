"""The module that an engine wraps: a model together with its loss, precision and recomputation."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardtrain.config.schema.recipe import BackendConfig
from shardtrain.errors import UserError
from shardtrain.models.blocks import find_blocks
from shardtrain.models.losses import Loss, LossFunction

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        return torch.bfloat16 if has_bf16 else torch.float32
    if precision == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError(f"backend.precision: the {torch.cuda.get_device_name(device)} has no bf16. Use fp16.")
    return DTYPES[precision]


class Objective(nn.Module):
    """The loss runs inside this module's forward, where an engine has gathered all but the blocks."""

    def __init__(self, model: nn.Module, loss: LossFunction, config: BackendConfig, device: torch.device):
        super().__init__()
        self.model = model
        self.blocks = find_blocks(model, config.blocks)
        self.dtype = compute_dtype(config.precision, device)
        self._loss = loss
        self._autocast: Callable[[], Any] = nullcontext
        if self.dtype != torch.float32:
            self._autocast = partial(torch.autocast, device.type, self.dtype)
        self.watch_for_writes = False
        torch.backends.mha.set_fastpath_enabled(False)  # it reads weights behind the engines' backs
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # on a GPU it would move its weights away from the shards
                module.flatten_parameters = lambda: None  # type: ignore[method-assign]
        # Replacing `forward` keeps the parameters' names, and keeps the engines' hooks outside.
        for block in self.blocks or [model]:
            if config.activation_checkpointing:
                block.forward = _recomputed(block)
            if config.compile:
                compiler = "inductor" if config.compile is True else config.compile
                block.forward = torch.compile(block.forward, backend=compiler)

    def forward(self, batch: Any, samples: int, weight: float) -> tuple[Tensor, Loss]:
        """What to differentiate, and the loss as it is to be reported."""
        before = self._checksums() if self.watch_for_writes else {}
        with self._autocast():
            loss = self._loss(self.model, batch, samples)
        for name, checksum in (self._checksums() if before else {}).items():
            if checksum != before[name]:
                raise UserError(
                    f"model: the forward pass or the loss writes to the parameter {name}. A sharded backend "
                    "shows them a copy, so the write would be lost. Keep it in a buffer, or use ddp."
                )
        return loss.total * weight, loss._replace(total=loss.total.detach())

    def outside_blocks(self) -> dict[str, nn.Parameter]:
        inside = {id(parameter) for block in self.blocks for parameter in block.parameters()}
        return {name: p for name, p in self.model.named_parameters() if id(p) not in inside}

    def gathered_elements(self) -> int:
        """What a sharded engine must hold whole at once: all outside the blocks, a block, and the next."""
        blocks = [sum(parameter.numel() for parameter in block.parameters()) for block in self.blocks]
        return sum(parameter.numel() for parameter in self.outside_blocks().values()) + 2 * max(
            blocks, default=0
        )

    def _checksums(self) -> dict[str, float]:
        return {
            name: p.data.sum(dtype=torch.float32).nan_to_num().item()
            for name, p in self.outside_blocks().items()
        }

    def keep_norms_in_fp32(self, device: torch.device) -> None:
        """For engines that hold 16-bit parameters: these layers refuse to mix them with fp32 values."""
        kinds: tuple[type[nn.Module], ...] = (nn.modules.batchnorm._NormBase,)
        if device.type == "cpu":  # on a GPU, autocast does it for these
            kinds += (nn.LayerNorm, nn.GroupNorm)
        for module in self.model.modules():
            if isinstance(module, kinds):
                module.forward = _with_fp32_parameters(module)


def _recomputed(block: nn.Module) -> Callable[..., Any]:
    forward = block.forward
    has_statistics = any(isinstance(module, nn.modules.batchnorm._NormBase) for module in block.modules())
    contexts: dict[str, Any] = (
        {"context_fn": lambda: (nullcontext(), _KeepBuffers(block))} if has_statistics else {}
    )
    return partial(checkpoint, forward, use_reentrant=False, **contexts)


class _KeepBuffers:
    """Running statistics must not count a micro-batch again when it is recomputed."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block

    def __enter__(self) -> None:
        self._kept = [(buffer, buffer.clone()) for buffer in self._block.buffers()]

    def __exit__(self, *_: object) -> None:
        for buffer, value in self._kept:
            buffer.data.copy_(value)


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
