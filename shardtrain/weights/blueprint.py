"""A model before any engine has it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain.distributed.shard import even_range
from shardtrain.distributed.world import Group
from shardtrain.weights.four_bit import Quantization, rounded
from shardtrain.weights.frozen_base import FrozenBase
from shardtrain.weights.lazy import LazyTensor
from shardtrain.weights.match import parameters_of

# (a parameter's name, start, stop) -> that range of its flattened elements, on the host, as they are stored
WeightSource = Callable[[str, int, int], torch.Tensor]
Carried = Callable[[], dict[str, LazyTensor]]  # by their keys in the model's files
WORTH_SHARING = 2**16  # elements; fewer are read sooner than a collective returns


def sliced(read_whole: Callable[[str], torch.Tensor]) -> WeightSource:
    """For weights that exist whole anyway."""
    return lambda name, start, stop: read_whole(name).reshape(-1)[start:stop]


@dataclass(frozen=True)
class AdapterRecord:
    """How to fold one LoRA layer into its base weight."""

    scale: float
    transposed: bool
    weight: str  # the name of the parameter that it adapts


@dataclass(frozen=True)
class Blueprint:
    """A module whose parameters may have no storage yet, and where to get their values, one at a time.

    This is how a sharded backend avoids ever holding the whole model, and how a resume loads weights.
    """

    module: nn.Module
    weights: WeightSource
    adapters: dict[str, AdapterRecord] = field(default_factory=dict)
    save_config: Callable[[Path], None] | None = None
    base: FrozenBase | None = None  # the files of the weights under the adapters
    frozen: "Blueprint | None" = None  # a reference or a teacher, which the task consults
    carried: Carried = (
        dict  # tensors that the module does not hold and its export does, such as a vision tower
    )
    quantized: dict[str, Quantization] = field(
        default_factory=dict
    )  # frozen weights that are rounded to 4 bits
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of frozen ones that an engine holds so

    # Noted at once, because an engine replaces the parameters.
    shapes: dict[str, torch.Size] = field(init=False, default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(init=False, default_factory=dict)  # users' own, as mup sets
    _tied_names: dict[str, list[str]] = field(init=False, default_factory=dict)
    _unfilled_names: dict[int, str] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        for (name, parameter), (names, _) in zip(
            self.module.named_parameters(), parameters_of(self.module), strict=True
        ):
            self.shapes[name], self._tied_names[name] = parameter.shape, names
            self._unfilled_names[id(parameter)] = name
            if own := {key: value for key, value in vars(parameter).items() if not key.startswith("_is_hf_")}:
                self.attributes[name] = own

    def read_range(self, name: str, start: int, stop: int) -> torch.Tensor:
        """As the model computes with it, in fp32 unless `dtypes` has it. `weights` gives it as stored."""
        return self.computed_with(name).read(start, stop)

    def stored(self, name: str) -> LazyTensor:
        """Its ranges may come in a narrower type."""
        return LazyTensor(self.shapes[name], torch.float32, partial(self.weights, name))

    def computed_with(self, name: str, dtype: torch.dtype = torch.float32) -> LazyTensor:
        weight = rounded(self.stored(name), how) if (how := self.quantized.get(name)) else self.stored(name)
        return weight.to(self.dtypes.get(name, dtype))

    def read_weight(self, name: str) -> torch.Tensor:
        return self.read_range(name, 0, self.shapes[name].numel()).view(self.shapes[name])

    def fill(
        self,
        parameters: Iterable[nn.Parameter],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        readers: Group | None = None,
    ) -> None:
        """Give parameters their whole values. `readers` that all do so read a share of each large one."""
        for name, parameter in self._unfilled(parameters):
            length, weight = parameter.numel(), self.computed_with(name, dtype)
            if readers is None or readers.size == 1 or length < WORTH_SHARING:
                value = weight.read(0, length).to(device).contiguous()
            else:
                start, stop = even_range(length, readers.index, readers.size)
                share = torch.zeros(-(-length // readers.size), dtype=weight.dtype, device=device)
                share[: stop - start] = weight.read(start, stop)
                value = readers.concatenate(share)[:length]
            assign(parameter, value.view(parameter.shape))

    def allocate(
        self, parameters: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        """Give parameters memory without values, for an engine to cut its shards from."""
        for name, parameter in self._unfilled(parameters):
            assign(parameter, torch.empty(parameter.shape, dtype=self.dtypes.get(name, dtype), device=device))

    def _unfilled(self, parameters: Iterable[nn.Parameter]) -> Iterator[tuple[str, nn.Parameter]]:
        for parameter in parameters:
            name = self._unfilled_names.pop(id(parameter), None)
            if name is not None:
                yield name, parameter

    def keep_attributes(self, root: nn.Module) -> None:
        """Once an engine has replaced parameters under `root`: as it started, or as it first gathers them."""
        if not self.attributes:
            return
        places = {
            (self.module.get_submodule(path), key): attributes
            for name, attributes in self.attributes.items()
            for path, _, key in (alias.rpartition(".") for alias in self._tied_names[name])
        }

        def restore(within: nn.Module) -> None:
            members = set(within.modules())
            for (module, key), attributes in places.items():
                if module in members and (parameter := module._parameters.get(key)) is not None:
                    vars(parameter).update(attributes | vars(parameter))

        def at_first_call(module: nn.Module, _: object) -> None:
            restore(module)
            hooks.pop(module).remove()

        restore(root)
        gatherers = [module for module in root.modules() if module._forward_pre_hooks]
        hooks = {module: module.register_forward_pre_hook(at_first_call) for module in gatherers}

    def move_buffers(self, device: torch.device) -> None:
        for buffer in self.module.buffers():
            buffer.data = buffer.data.to(device)

    def forget_weights(self) -> None:
        """Once an engine has its shards, free whatever whole weights the source was holding."""
        del vars(self)["weights"]


def assign(parameter: nn.Parameter, value: torch.Tensor) -> None:
    """In place, so that ties hold."""
    value = value.detach()  # a parameter may not be a view
    if parameter.is_meta:
        filled = nn.Parameter(value, parameter.requires_grad)
        vars(filled).update(vars(parameter))
        torch.utils.swap_tensors(parameter, filled)
    else:
        parameter.data = value
