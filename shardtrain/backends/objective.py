"""The module that an engine wraps: a model together with its task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.backends.precision import compute_dtype
from shardtrain.backends.recomputation import recomputed
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.models.blocks import find_blocks
from shardtrain.tasks.base import Compiler, Loss, Task


class Objective(nn.Module):
    """The loss runs inside this module's forward, where an engine has gathered all but the blocks."""

    def __init__(self, task: Task, config: BackendConfig, device: torch.device):
        super().__init__()
        model = self.model = task.model
        self.task = task
        self.blocks = find_blocks(model, config.blocks)
        self.dtype = compute_dtype(config.precision, device)
        self.guard: Callable[[], Any] = nullcontext  # around the loss, while the weights are gathered
        self._autocast: Callable[[], Any] = nullcontext
        if self.dtype != torch.float32:
            self._autocast = partial(torch.autocast, device.type, self.dtype)
        torch.backends.mha.set_fastpath_enabled(False)  # it reads weights behind the engines' backs
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # on a GPU it would move its weights away from the shards
                module.flatten_parameters = lambda: None  # type: ignore[method-assign]
        compiler = _compiler(config.compile)
        self.assumed = task.tune(device, compiler)
        self._loss: Callable[[Any, int], Loss] = task.loss
        recomputes, selective = (
            config.activation_checkpointing,
            config.activation_checkpointing == "selective",
        )
        if recomputes and not self.blocks and not self.assumed.leaves_model_as_is:
            # The model is altered for the time of the loss's call, so it cannot be recomputed outside of one.
            self._loss, recomputes = recomputed(task.loss, model, selective), False
        # Replacing `forward` keeps the parameters' names, and keeps the engines' hooks outside.
        for block in self.blocks or [model]:
            # Sending tokens to experts breaks the graph, and then nothing in a `checkpoint` is compiled.
            if config.compile and config.splits_weights:
                block.forward = compiler(block.forward)
            if recomputes:
                block.forward = recomputed(block.forward, block, selective)
            if config.compile and not config.splits_weights:
                block.forward = compiler(block.forward)

    def forward(self, batch: Any, samples: int, weight: float) -> tuple[Tensor, Loss]:
        """What to differentiate, and the loss as it is to be reported."""
        with self.guard(), self._autocast():
            loss = self._loss(batch, samples)
        return loss.total * weight, loss._replace(total=loss.total.detach())

    @contextmanager
    def running(self, function: Callable[[Any, int], Loss]) -> Iterator[None]:
        """Inside, passes call `function` in place of the task's loss."""
        usual, self._loss = self._loss, function
        try:
            yield
        finally:
            self._loss = usual

    def outside_blocks(self) -> dict[str, nn.Parameter]:
        inside = {id(parameter) for block in self.blocks for parameter in block.parameters()}
        return {name: p for name, p in self.model.named_parameters() if id(p) not in inside}

    def untied_ends(self) -> list[nn.Module]:
        """A language model's embedding and head, if each can be gathered alone."""
        ends, outside = self.assumed.self_contained, set(self.outside_blocks().values())
        owned = {parameter for module in ends for parameter in module.parameters()}
        uses = sum(p in owned for _, p in self.model.named_parameters(remove_duplicate=False))
        return list(ends) if uses == len(owned) and outside.issuperset(owned) else []

    def gathered_elements(self) -> int:
        """What a sharded engine must hold whole at once: all outside the blocks, a block, and the next."""
        blocks = [sum(parameter.numel() for parameter in block.parameters()) for block in self.blocks]
        return sum(parameter.numel() for parameter in self.outside_blocks().values()) + 2 * max(
            blocks, default=0
        )


def is_lookup(module: nn.Module) -> bool:
    """Whether it only picks rows, so that its backward pass never reads its weight."""
    return type(module) is nn.Embedding and not module._forward_hooks


def _compiler(setting: bool | str) -> Compiler:
    if not setting:
        return lambda function: function
    return partial(torch.compile, backend="inductor" if setting is True else setting)
