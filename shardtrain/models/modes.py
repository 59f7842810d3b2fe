"""Training mode and evaluation mode. A model may override `train` to freeze a layer, or to drop a cache."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn


def begin_training(model: nn.Module) -> None:
    """As a plain loop's `model.train()`, except that layers which alone were put in eval mode stay so."""
    alone = {module for module in model.modules() if model.training and not module.training}
    model.train()
    _set_modes({module: module.training and module not in alone for module in model.modules()})


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    _set_modes(modes)


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Parents come first, since their `train` reaches their children."""
    for module, mode in modes.items():
        if module.training != mode:
            module.train(mode)
            module.training = mode
