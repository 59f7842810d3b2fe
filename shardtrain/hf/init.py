"""New weights for a transformers model, by the model's own initialisation."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardtrain.errors import UserError
from shardtrain.hf import internals
from shardtrain.seeds import derive_seed
from shardtrain.weights.recording import StandIn, recording_truncated_normals, stand_in
from shardtrain.weights.seeded import CHUNK, Write, covers, draw_range


class SeededWeights:
    """Replays what `_init_weights` writes to a parameter, or draws it whole where that is not elementwise."""

    def __init__(self, model: Any, seed: int) -> None:
        self._twin = copy.deepcopy(model)  # it stays weightless and unwrapped when an engine takes the model
        self._seed = seed
        self._tied_to = getattr(model, "all_tied_weights_keys", {})

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        if start == stop:
            return torch.empty(0)
        name = self._tied_to.get(name, name)  # a tied head starts as the embedding, with its padding row
        if name in self.writes:
            return draw_range(self.writes[name], self._seed, name, start, stop)
        return self.draw_whole(name).reshape(-1)[start:stop].clone()

    @cached_property
    @torch.no_grad()
    def writes(self) -> dict[str, list[Write]]:
        """For each parameter that can be drawn by range. One pass initialises the whole model."""
        twin = copy.deepcopy(self._twin)
        stand_ins = {}
        for path, module in twin.named_modules():
            for name, parameter in list(module.named_parameters(path, False, remove_duplicate=False)):
                stand_ins[name] = module._parameters[name.rpartition(".")[2]] = stand_in(parameter.shape)
        with torch.random.fork_rng(devices=[]), recording_truncated_normals():
            for path, module in reversed(list(twin.named_modules())):  # a parent may rescale its children
                generator_before = torch.get_rng_state()
                try:
                    _initialise(twin, path)
                except Exception:  # it needs real values; drawing whole reports a true fault
                    drawn_whole = list(module.parameters())
                else:  # a small tensor's values follow whatever else its modules draw from its generator
                    drew = not torch.equal(generator_before, torch.get_rng_state())
                    drawn_whole = [p for p in module.parameters() if p.numel() <= CHUNK] if drew else []
                for parameter in drawn_whole:
                    if isinstance(parameter, StandIn):
                        parameter.recording.elementwise = False
        kept = dict(twin.named_parameters())  # an initialisation may put another in a parameter's place
        return {
            name: tensor.recording.writes
            for name, tensor in stand_ins.items()
            if tensor is kept.get(name)
            and tensor.recording.elementwise
            and covers(tensor.recording.writes, tensor.numel())
        }

    @torch.no_grad()
    def draw_whole(self, name: str) -> Tensor:
        """Initialises the modules around the parameter, while it alone is real."""
        *path, attribute = name.split(".")
        owner = self._twin.get_submodule(".".join(path))
        placeholder = getattr(owner, attribute)
        setattr(owner, attribute, nn.Parameter(torch.full(placeholder.shape, torch.nan)))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self._seed, name))
            try:
                for depth in range(len(path), -1, -1):
                    _initialise(self._twin, ".".join(path[:depth]))
            except NotImplementedError:  # it reads a neighbour, which has no values here
                getattr(owner, attribute).fill_(torch.nan)
            else:
                if getattr(owner, attribute).isnan().any() and hasattr(owner, "reset_parameters"):
                    owner.reset_parameters()
        value = getattr(owner, attribute).detach()
        setattr(owner, attribute, placeholder)
        if value.isnan().any():
            value = self._with_small_parameters.get_parameter(name).detach()
        if value.is_meta:
            raise UserError(f"model: the model's code does not say how to initialise {name}.")
        return value.float()

    @cached_property
    def _with_small_parameters(self) -> Any:
        """The model built anew, for the few values that only a layer's constructor knows."""

        def drop_if_large(module: nn.Module, name: str, value: nn.Parameter) -> Any:
            return nn.Parameter(value.to("meta")) if value.numel() > CHUNK else None

        with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(drop_if_large):
            torch.default_generator.manual_seed(derive_seed(self._seed))
            return type(self._twin)(copy.deepcopy(self._twin.config))


def _initialise(model: Any, path: str) -> None:
    """By the rules of the innermost model around the module: a vision tower has its own."""
    module = ruler = model
    for step in filter(None, path.split(".")):
        module = module._modules[step]
        ruler = module if hasattr(module, "initialize_weights") else ruler
    internals.initialise(ruler, module)
