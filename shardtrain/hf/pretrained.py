"""A pretrained model's weights, read from its files a range at a time."""

import copy
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.problems import counted, listed
from shardtrain.errors import UserError
from shardtrain.hf.conversion import locate
from shardtrain.hf.files import weight_files
from shardtrain.hf.heads import class_parameters, head_modules
from shardtrain.hf.init import SeededWeights
from shardtrain.hf.internals import never_saved
from shardtrain.hf.token_limits import vocabulary_of
from shardtrain.terminal import log
from shardtrain.weights.files import tensors_in
from shardtrain.weights.lazy import LazyTensor, joined
from shardtrain.weights.match import Match, in_words, match, parameters_of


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
        is_altered: bool,
    ) -> None:
        self._twin = copy.deepcopy(model)  # it stays weightless and unwrapped when an engine takes the model
        self._source, self._seed = source, seed
        persistent = model.state_dict().keys()
        self._buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        self._heads = tuple(f"{name}." for name in head_modules(model)) if classifies else ()
        self._class_order, self._is_altered = class_order, is_altered
        self._wanted = parameters_of(model)

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        if self._gaps:
            raise UserError(
                f"model.hf: {self._source} lacks {counted(len(self._gaps), 'weight')} of the model's body, "
                f"such as {self._gaps[0]}. To start them from random values, set model.pretrained: false, "
                "name its folder in model.init_from, and list them in model.init_except."
            )
        stored = self._match.found.get(name)
        return stored.read(start, stop) if stored else self._new_weights(name, start, stop)

    def new_modules(self) -> list[str]:
        """Those that the files have no weights for."""
        return _modules_of(self._match.missing)

    def untie_what_differs(self, model: Any) -> None:
        """Where the config says tied and the files hold two tensors, transformers goes by the files."""
        for (first, *others), _ in self._wanted:
            for name in (name for name in others if {first, name} <= self._stored.keys()):
                if not self._stored[name].differs_from(self._stored[first]):
                    del self._stored[name]
                    continue
                log.warning(f"{self._source} ties {name} to {first}, but they differ. They stay apart.")
                path, _, attribute = name.rpartition(".")
                apart = nn.Parameter(torch.empty_like(model.get_parameter(name)))
                setattr(model.get_submodule(path), attribute, apart)
                model.all_tied_weights_keys.pop(name, None)
                for config in (model.config, model.config.get_text_config()):
                    config.tie_word_embeddings = False
        self._wanted = parameters_of(model)

    @cached_property
    def _stored(self) -> dict[str, LazyTensor]:
        try:
            return locate(self._twin, tensors_in(weight_files(self._source)))[0]
        except UserError as error:
            raise UserError(f"model.hf: cannot load the weights. {error}") from error

    @cached_property
    def _match(self) -> Match:
        """The model's buffers are loaded on the way."""
        if not (tensors := dict(self._stored)):
            raise UserError(
                f"model.hf: cannot load the weights of {self._source}: it has no model.safetensors or "
                "pytorch_model.bin for this model. Set model.pretrained: false to start from random weights."
            )
        replaced = self._fit_head(tensors) if self._heads else ""
        for name, parameter in token_rows(self._twin).items():
            if name in tensors:
                tensors[name] = _grown(tensors[name], parameter.shape)
        computed = {*never_saved(self._twin), *self._buffers} - tensors.keys()
        result = match(
            [*self._wanted, *(([name], x.shape) for name, x in self._buffers.items())], tensors, computed
        )
        if result.misfits:
            raise UserError(
                f"model.args: the weights in {self._source} do not fit these arguments:"
                f"{in_words([], [], result.misfits)}\n"
                "Set model.pretrained: false to start from random weights."
            )
        if head := [name for name in result.missing if name.startswith(self._heads)]:
            log.info(f"model: a new head starts from the seed{replaced}: {listed(_modules_of(head), 'and')}.")
        if missing := [name for name in result.missing if name not in head]:
            log.warning(
                f"{self._source} lacks {counted(len(missing), 'parameter')}, such as {missing[0]}. "
                "They start from random values."
            )
        for name in self._buffers.keys() & result.found.keys():
            self._buffers[name].copy_(result.found[name].whole())
        return result

    @cached_property
    def _gaps(self) -> list[str]:
        """Matrices that the files' own config calls for, and that they lack. A head may well be new."""
        lacking, model = self._match.missing, self._twin
        body = {id(weight) for name, weight in model.base_model.named_parameters() if "pooler" not in name}
        weights = {} if self._is_altered else {name: model.get_parameter(name) for name in lacking}
        return [name for name, weight in weights.items() if weight.dim() == 2 and id(weight) in body]

    def _fit_head(self, tensors: dict[str, LazyTensor]) -> str:
        """Says what was replaced, if anything."""
        replaced = ""
        for name in tensors.keys() & class_parameters(self._twin):
            if (outputs := tensors[name].shape[0]) != self._twin.config.num_labels:
                replaced = f", in place of the {counted(outputs, 'output')} of {self._source}"
                del tensors[name]
            elif self._class_order:
                tensors[name] = tensors[name].reordered(self._class_order)
        return replaced

    @cached_property
    def _new_weights(self) -> SeededWeights:
        return SeededWeights(self._twin, self._seed)


def token_rows(model: Any) -> dict[str, nn.Parameter]:
    """The parameters that have a row for each token, under all of their names."""
    if getattr(model, "main_input_name", "input_ids") != "input_ids" or not vocabulary_of(model):
        return {}
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    own = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return {name: p for name, p in model.named_parameters(remove_duplicate=False) if id(p) in own}


def _grown(stored: LazyTensor, shape: torch.Size) -> LazyTensor:
    """A new token starts as the average one, so no prediction changes much."""
    if stored.shape[1:] != shape[1:] or stored.shape[0] >= shape[0]:
        return stored
    width = shape[1:].numel()

    @cache
    def mean() -> Tensor:
        sums = [piece.view(-1, width).sum(0, dtype=torch.float64) for piece in stored.pieces(width)]
        return (torch.stack(sums).sum(0) / stored.shape[0]).float()

    added = torch.Size([shape.numel() - stored.shape.numel()])
    return joined(
        shape, [stored, LazyTensor(added, torch.float32, lambda *ends: mean()[torch.arange(*ends) % width])]
    )


def _modules_of(parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in parameters))
