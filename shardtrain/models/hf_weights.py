"""A pretrained model's weights, read from its files a range at a time."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.problems import counted
from shardtrain.errors import UserError
from shardtrain.models.hf_conversion import locate
from shardtrain.models.hf_files import open_weights
from shardtrain.models.hf_init import SeededWeights
from shardtrain.models.stored import Stored
from shardtrain.terminal import log

_ELEMENTS_AT_ONCE = 2**22


class PretrainedWeights:
    """Nothing is downloaded until a weight is asked for."""

    def __init__(self, model: Any, source: str, seed: int) -> None:
        self._twin = copy.deepcopy(model)  # it stays weightless and unwrapped when an engine takes the model
        self._source, self._seed = source, seed
        persistent = model.state_dict().keys()
        self._buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        self._token_rows = token_rows(model).keys()
        self._tied_to = {name: names for names in _names_by_parameter(model) for name in names}

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        stored = self._checked.get(name)
        if stored is None:
            return self._new_weights(name, start, stop)
        if stop <= (held := stored.shape.numel()):
            return stored.read(start, stop).float()
        mean = _mean_row(stored)  # a new token starts as the average one, so no prediction changes much
        added = mean[torch.arange(max(start, held), stop) % len(mean)]
        return torch.cat([stored.read(min(start, held), held).float(), added])

    def untie_what_differs(self, model: Any) -> None:
        """Where the config says tied and the files hold two tensors, transformers goes by the files."""
        for first, *others in _names_by_parameter(model):
            for name in others:
                if {first, name} <= self._stored.keys() and _differ(self._stored[first], self._stored[name]):
                    log.warning(f"{self._source} ties {name} to {first}, but they differ. They stay apart.")
                    path, _, attribute = name.rpartition(".")
                    apart = nn.Parameter(torch.empty_like(model.get_parameter(name)))
                    setattr(model.get_submodule(path), attribute, apart)
                    model.all_tied_weights_keys.pop(name, None)
                    for config in (model.config, model.config.get_text_config()):
                        config.tie_word_embeddings = False
                    self._tied_to[name] = [name]

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        tensors = open_weights(self._source)
        try:
            return locate(self._twin, tensors)
        except (ValueError, RuntimeError) as error:
            raise UserError(f"model.hf: cannot convert the tensors of {self._source}: {error}") from error

    @cached_property
    def _checked(self) -> dict[str, Stored]:
        """Each parameter's values, under all of its names. The model's buffers are loaded on the way."""
        found = {
            name: self._stored[key]
            for name, names in self._tied_to.items()
            if (key := next((key for key in names if key in self._stored), None))
        }
        if not found:
            raise UserError(
                f"model.hf: cannot load the weights of {self._source}: it has no model.safetensors or "
                "pytorch_model.bin for this model. Set model.pretrained: false to start from random weights."
            )
        for name, stored in found.items():
            self._require_shape(name, stored.shape, self._twin.get_parameter(name).shape)
        if missing := [name for name in self._tied_to if name not in found]:
            log.warning(
                f"{self._source} lacks {counted(len(missing), 'parameter')}, such as {missing[0]}. "
                "They start from random values."
            )
        for name in self._buffers.keys() & self._stored.keys():
            buffer, stored = self._buffers[name], self._stored[name]
            self._require_shape(name, stored.shape, buffer.shape)
            buffer.copy_(stored.whole())
        return found

    @cached_property
    def _new_weights(self) -> SeededWeights:
        return SeededWeights(self._twin, self._seed)

    def _require_shape(self, name: str, stored: torch.Size, wanted: torch.Size) -> None:
        grows = name in self._token_rows and stored[1:] == wanted[1:] and stored[0] < wanted[0]
        if stored != wanted and not grows:
            raise UserError(
                f"model.args: {name} is {list(stored)} in {self._source}, but these arguments make "
                f"it {list(wanted)}. Set model.pretrained: false to start from random weights."
            )


def token_rows(model: Any) -> dict[str, nn.Parameter]:
    """The parameters that have a row for each token, under all of their names."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    own = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return {name: p for name, p in model.named_parameters(remove_duplicate=False) if id(p) in own}


def _names_by_parameter(model: nn.Module) -> list[list[str]]:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return list(names.values())


def _differ(one: Stored, other: Stored) -> bool:
    ranges = _ranges(one.shape.numel(), _ELEMENTS_AT_ONCE)
    return one.shape != other.shape or not all(torch.equal(one.read(*r), other.read(*r)) for r in ranges)


def _mean_row(stored: Stored) -> Tensor:
    width = stored.shape[1:].numel()
    ranges = _ranges(stored.shape.numel(), max(1, _ELEMENTS_AT_ONCE // width) * width)
    sums = [stored.read(*r).view(-1, width).sum(0, dtype=torch.float64) for r in ranges]
    return (torch.stack(sums).sum(0) / stored.shape[0]).float()


def _ranges(elements: int, step: int) -> list[tuple[int, int]]:
    return [(start, min(start + step, elements)) for start in range(0, elements, step)]
