"""A model before any engine has it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

# (a parameter's name, start, stop) -> that range of its flattened elements, in fp32 on the host
WeightSource = Callable[[str, int, int], torch.Tensor]


def sliced(read_whole: Callable[[str], torch.Tensor]) -> WeightSource:
    """For weights that exist whole anyway."""
    return lambda name, start, stop: read_whole(name).reshape(-1)[start:stop]


@dataclass(frozen=True)
class Adapter:
    """How to fold one LoRA layer into its base weight."""

    scale: float
    transposed: bool


@dataclass
class Blueprint:
    """A module whose parameters may have no storage yet, and where to get their values, one at a time.

    This is how a sharded backend avoids ever holding the whole model, and how a resume loads weights.
    """

    module: nn.Module
    read_range: WeightSource
    attention_width: int = 0  # layers × width, for counting FLOPs; 0 where unknown
    adapters: dict[str, Adapter] = field(default_factory=dict)
    save_config: Callable[[Path], None] | None = None

    def __post_init__(self) -> None:
        self._names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        self.shapes = {name: parameter.shape for name, parameter in self.module.named_parameters()}
        self._filled: set[str] = set()

    def read_weight(self, name: str) -> torch.Tensor:
        return self.read_range(name, 0, self.shapes[name].numel()).view(self.shapes[name])

    def fill(
        self, parameters: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        """Give parameters their values, in place so that ties hold. Skips those that were filled before."""
        for parameter in parameters:
            name = self._names.get(id(parameter))
            if name is None or name in self._filled:
                continue
            self._filled.add(name)
            value = self.read_weight(name).to(device, dtype).contiguous()
            if parameter.is_meta:
                torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
            else:
                parameter.data = value

    def move_buffers(self, device: torch.device) -> None:
        for buffer in self.module.buffers():
            buffer.data = buffer.data.to(device)

    def forget_weights(self) -> None:
        """Once an engine has its shards, free whatever whole weights the source was holding."""
        del self.read_range
