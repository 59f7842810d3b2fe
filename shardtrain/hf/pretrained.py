"""A pretrained model's weights, read from its files a range at a time."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.problems import counted, listed
from shardtrain.errors import UserError
from shardtrain.hf.conversion import locate
from shardtrain.hf.files import open_weights
from shardtrain.hf.heads import class_parameters, head_modules
from shardtrain.hf.init import SeededWeights
from shardtrain.hf.token_limits import vocabulary_of
from shardtrain.terminal import log
from shardtrain.weights.lazy import Stored, joined

_ELEMENTS_AT_ONCE = 2**22


class PretrainedWeights:
    """Nothing is downloaded until a weight is asked for.

    A classifier gets a new head where the files have none that fits. `class_order` gives each of its
    classes' places in the stored one. `is_altered`: the recipe changes the config, and so may add layers.
    """

    def __init__(
        self,
        model: Any,
        source: str,
        seed: int,
        classifies: bool,
        class_order: list[int] | None,
        is_altered: bool = True,
    ) -> None:
        self._twin = copy.deepcopy(model)  # it stays weightless and unwrapped when an engine takes the model
        self._source, self._seed = source, seed
        persistent = model.state_dict().keys()
        self._buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        self._token_rows = token_rows(model).keys()
        self._heads = tuple(f"{name}." for name in head_modules(model)) if classifies else ()
        self._class_order, self._is_altered = class_order, is_altered
        self._tied_to = {name: names for names in _names_by_parameter(model) for name in names}

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        if self._gaps:
            raise UserError(
                f"model.hf: {self._source} lacks {counted(len(self._gaps), 'weight')} of the model's body, "
                f"such as {self._gaps[0]}. To start them from random values, set model.pretrained: false, "
                "name its folder in model.init_from, and list them in model.init_except."
            )
        stored = self._checked.get(name)
        if stored is None:
            return self._new_weights(name, start, stop)
        if stop <= (held := stored.shape.numel()):
            return stored.read(start, stop).float()
        mean = _mean_row(stored)  # a new token starts as the average one, so no prediction changes much
        added = mean[torch.arange(max(start, held), stop) % len(mean)]
        return torch.cat([stored.read(min(start, held), held).float(), added])

    def new_modules(self) -> list[str]:
        """Those that the files have no weights for."""
        return _modules_of(self._lacking(self._checked))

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
        if self._heads:
            self._fit_head(found)
        for name, stored in found.items():
            self._require_shape(name, stored.shape, self._twin.get_parameter(name).shape)
        if missing := [name for name in self._lacking(found) if not name.startswith(self._heads)]:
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
    def _gaps(self) -> list[str]:
        """Matrices that the files' own config calls for, and that they lack. A head may well be new."""
        lacking, model = self._lacking(self._checked), self._twin
        body = {id(weight) for name, weight in model.base_model.named_parameters() if "pooler" not in name}
        weights = {} if self._is_altered else {name: model.get_parameter(name) for name in lacking}
        return [name for name, weight in weights.items() if weight.dim() == 2 and id(weight) in body]

    def _lacking(self, found: dict[str, Stored]) -> list[str]:
        """Less those that a model computes and never saves, such as Marian's sinusoidal positions."""
        computed = self._twin._keys_to_ignore_on_save or ()
        return [name for name in self._tied_to if name not in found and name not in computed]

    def _fit_head(self, found: dict[str, Stored]) -> None:
        replaced = ""
        for name in class_parameters(self._twin):
            if (stored := found.get(name)) is None:
                continue
            if stored.shape[0] != self._twin.config.num_labels:
                replaced = f", in place of the {counted(stored.shape[0], 'output')} of {self._source}"
                del found[name]
            elif self._class_order:
                row = stored.shape[1:]
                rows = [stored.part(place * row.numel(), row) for place in self._class_order]
                found[name] = joined(stored.shape, rows)
        if new := [name for name in self._lacking(found) if name.startswith(self._heads)]:
            log.info(f"model: a new head starts from the seed{replaced}: {listed(_modules_of(new), 'and')}.")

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
    if getattr(model, "main_input_name", "input_ids") != "input_ids" or not vocabulary_of(model):
        return {}
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    own = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return {name: p for name, p in model.named_parameters(remove_duplicate=False) if id(p) in own}


def _modules_of(parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in parameters))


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
