"""A pretrained model's weights, read from its files a range at a time."""

import copy
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.problems import counted, listed
from shardtrain.config.schema.model import ModelConfig
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.hf.config import stored_config
from shardtrain.hf.conversion import locate, names_in, plain_twin
from shardtrain.hf.files import weight_files
from shardtrain.hf.heads import class_parameters, head_modules
from shardtrain.hf.init import SeededWeights
from shardtrain.hf.internals import never_saved
from shardtrain.hf.token_limits import vocabulary_of
from shardtrain.hf.towers import absent_towers
from shardtrain.hf.unused import Unused, sort_unused
from shardtrain.terminal import log
from shardtrain.weights.files import tensors_in
from shardtrain.weights.lazy import LazyTensor, joined
from shardtrain.weights.match import Match, in_words, match, parameters_of
from shardtrain.weights.prequantized import FourBitTensor


class PretrainedWeights:
    """Nothing is downloaded until a weight is asked for.

    A classifier gets a new head where the files have none that fits. `class_order` gives each of its
    classes' places in the stored one.
    """

    def __init__(
        self, model: Any, config: ModelConfig, seed: int, classifies: bool, class_order: list[int] | None
    ) -> None:
        assert config.source is not None
        self._twin = copy.deepcopy(model)  # it stays weightless and unwrapped when an engine takes the model
        self._config, self._source, self._seed = config, config.source, seed
        persistent = model.state_dict().keys()
        self._buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        self._heads = tuple(f"{name}." for name in head_modules(model)) if classifies else ()
        self._class_order = class_order
        self._wanted = parameters_of(model)

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        if self._refusal:
            raise UserError(f"model.hf: {self._source} {self._refusal}")
        stored = self._match.found.get(name)
        return stored.read(start, stop) if stored else self._new_weights(name, start, stop)

    def carried(self) -> dict[str, LazyTensor]:
        return {key: self._files[key] for key in self._unused.carried}

    def new_modules(self) -> list[str]:
        """Those that the files have no weights for."""
        return _modules_of(self._match.missing)

    def in_four_bits(self) -> set[str]:
        """The parameters that the files hold so."""
        keys = [key for key, tensor in self._files.items() if isinstance(tensor, FourBitTensor)]
        return set(names_in(self._twin, keys).values())

    def untie_what_differs(self, model: Any, ranks: Group | None) -> None:
        """Where the config says tied and the files hold two tensors, transformers goes by the files.

        `ranks` all call this, and share the reading.
        """
        for (first, *others), _ in self._wanted:
            for name in (name for name in others if {first, name} <= self._stored.keys()):
                if not self._stored[name].differs_from(self._stored[first], ranks):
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
    def _files(self) -> dict[str, LazyTensor]:
        try:
            return tensors_in(weight_files(self._source))
        except UserError as error:
            raise UserError(f"model.hf: cannot load the weights. {error}") from error

    @cached_property
    def _located(self) -> tuple[dict[str, LazyTensor], list[str]]:
        return locate(self._twin, self._files)

    @property
    def _stored(self) -> dict[str, LazyTensor]:
        return self._located[0]

    @cached_property
    def _stored_config(self) -> Any:
        return stored_config(self._config.model_copy(update={"args": {}}))

    @cached_property
    def _as_stored(self) -> tuple[Any, bool]:
        """The model with its files' own config, and whether that names this class."""
        config = self._stored_config
        is_named = type(self._twin).__name__ in (config.architectures or ())
        own = config if type(config) is type(self._twin.config) else config.get_text_config()
        return plain_twin(self._twin, own), is_named

    @cached_property
    def _unused(self) -> Unused:
        if not (left := self._located[1]):
            return Unused()
        as_stored, is_named = self._as_stored
        return sort_unused(self._files, left, as_stored, absent_towers(self._twin), is_named)

    @cached_property
    def _match(self) -> Match:
        """The model's buffers are loaded on the way."""
        if not (tensors := dict(self._stored)):
            raise UserError(
                f"model.hf: cannot load the weights of {self._source}: it has no model.safetensors or "
                "pytorch_model.bin for this model. Set model.pretrained: false to start from random weights."
            )
        replaced = self._fit_head(tensors) if self._heads else ""
        if vocabulary := getattr(self._twin.config.get_text_config(), "vocab_size", None):
            for name, wanted in self._twin.state_dict().items():
                if name in tensors and vocabulary in wanted.shape:
                    tensors[name] = _grown(tensors[name], wanted.shape, vocabulary)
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
        for keys, fate in (
            (self._unused.carried, "carried to the export"),
            (self._unused.replaced, "left out"),
        ):
            if keys:
                log.info(
                    f"model: {counted(len(keys), 'tensor')} of {self._source}, such as {keys[0]}: {fate}."
                )
        for name in self._buffers.keys() & result.found.keys():
            self._buffers[name].copy_(result.found[name].whole())
        return result

    @cached_property
    def _refusal(self) -> str | None:
        if unapplied := self._unused.unapplied:
            return (
                f"has {counted(len(unapplied), 'tensor')} that its layers would ignore, such as "
                f"{unapplied[0]}. If it is quantized, name the unquantized model."
            )
        if dropped := self._needlessly_dropped():
            return (
                f"is a {self._stored_class}, and has {counted(len(dropped), 'tensor')} of a head that a "
                f"{type(self._twin).__name__} has no place for, such as {dropped[0]}. Choose the task.name "
                f"that trains that head or, to go on without it, set model.discard: "
                f"[{', '.join(dict.fromkeys(key.partition('.')[0] + '*' for key in dropped))}]."
            )
        if gaps := self._gaps():
            return (
                f"lacks {counted(len(gaps), 'weight')} of the model's body, such as {gaps[0]}. "
                "To start them from random values, set model.pretrained: false, "
                "name its folder in model.init_from, and list them in model.init_except."
            )
        return None

    def _needlessly_dropped(self) -> list[str]:
        """Another head gives way to a new one, and to a task that has none. So do the aids of pretraining."""
        if self._heads or self._match.missing or self._twin.base_model is self._twin:
            return []
        dropped = [
            key
            for key in self._unused.other_head
            if not any(fnmatchcase(key, pattern) for pattern in self._config.discard)
        ]
        return dropped if dropped and self._stored_class and "PreTraining" not in self._stored_class else []

    @property
    def _stored_class(self) -> str | None:
        return next(iter(self._stored_config.architectures or ()), None)

    def _gaps(self) -> list[str]:
        """Parameters that the files' own config calls for, and that they lack. A new head is none."""
        if not (lacking := [name for name in self._match.missing if not name.startswith(self._heads)]):
            return []
        model, is_named = self._as_stored
        own = set((model if is_named else model.base_model).parameters())
        called_for = {
            name for name, weight in model.named_parameters() if weight in own and "pooler" not in name
        }
        return [name for name in lacking if name in called_for]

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


def _grown(stored: LazyTensor, shape: torch.Size, vocabulary: int) -> LazyTensor:
    """A new token starts as the average one, so no prediction changes much."""
    axis = shape.index(vocabulary)  # a bias may be a matrix of one row
    row, width = shape[axis + 1 :], shape[axis + 1 :].numel()
    tokens = stored.shape.numel() // width
    if tokens >= vocabulary or stored.shape != (*[1] * axis, tokens, *row) or shape[:axis].numel() != 1:
        return stored

    @cache
    def mean() -> Tensor:
        sums = [piece.view(-1, width).sum(0, dtype=torch.float64) for piece in stored.pieces(width)]
        return (torch.stack(sums).sum(0) / tokens).float()

    added = torch.Size([shape.numel() - stored.shape.numel()])
    return joined(
        shape, [stored, LazyTensor(added, torch.float32, lambda *ends: mean()[torch.arange(*ends) % width])]
    )


def _modules_of(parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in parameters))
