"""Whether a model reads restarting positions as the boundary between two samples. Not every one does."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from shardtrain.tasks.cross_entropy import IGNORED


def leaks_between_samples(model: nn.Module, run_pass: Callable[[dict[str, Tensor]], object]) -> bool | None:
    """Exact: without a leak, a sample's loss has a gradient of zero for its neighbour's embeddings.

    `run_pass` goes forward and backward. None where the model has no embedding to watch.
    """
    batch = {
        "input_ids": torch.tensor([[1, 0, 1, 1, 0]]),
        "position_ids": torch.tensor([[0, 1, 2, 0, 1]]),
        "targets": torch.tensor([[IGNORED] * 3 + [0, 1]]),
        "scored": torch.tensor([3, 4]),
    }
    leaks: list[Tensor] = []

    def watch(_module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
        if embedded.shape[:2] != batch["input_ids"].shape:
            return embedded
        nothing = torch.zeros_like(embedded, requires_grad=True)  # the embedding itself may be frozen
        nothing.register_hook(lambda grad: leaks.append(grad[0, :3].nan_to_num().any()))
        return embedded + nothing

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(watch))
        run_pass(batch)
    return any(leaks) if leaks else None
