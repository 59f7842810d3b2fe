"""Pointing a blueprint at saved weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import isclose
from pathlib import Path
from typing import Any

import torch

from shardtrain.checkpoint.base_files import require_base
from shardtrain.checkpoint.export.adapters import is_in_plain_model
from shardtrain.checkpoint.export.contents import as_quantized
from shardtrain.checkpoint.saved import SavedWeights, open_saved
from shardtrain.config.schema.model import ModelConfig
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.hf.conversion import locate, model_named_in, names_in, plain_twin, renamed_for
from shardtrain.hf.factory import is_from_transformers
from shardtrain.hf.files import weight_files
from shardtrain.hf.heads import class_parameters
from shardtrain.hf.internals import ORIGINAL, factor_names, is_in_adapter, magnitude_name, plain_name
from shardtrain.hf.lora import with_first_magnitudes
from shardtrain.hf.towers import absent_towers, language_model_path
from shardtrain.hf.traits import is_transformers_class
from shardtrain.hub import split_revision
from shardtrain.models.buffers import load_buffers, saved_buffers, with_extra_state
from shardtrain.models.build import matches
from shardtrain.terminal import log
from shardtrain.training.init_from.fit import require_same_heads, review_classes, review_match
from shardtrain.weights.blueprint import Blueprint
from shardtrain.weights.files import tensors_in
from shardtrain.weights.frozen_base import FrozenBase
from shardtrain.weights.lazy import LazyTensor
from shardtrain.weights.match import Wanted, in_words, match, parameters_of


@dataclass(frozen=True)
class Loaded:
    blueprint: Blueprint
    base: FrozenBase | None  # of saved adapters, where it is now
    from_base: dict[str, str]  # the parameters that are read from it, and their names there


def load_weights(
    blueprint: Blueprint,
    saved: SavedWeights,
    config: ModelConfig,
    ranks: Group | None = None,
    as_start: bool = False,
) -> Loaded:
    """All of the model must be there, except that a start may have a new head, and `model.init_except`.

    Saved adapters are folded into a model that has none, and go on in one that has.
    """

    def plain(name: str) -> str:
        return plain_name(name) if blueprint.adapters else name

    require_same_heads(blueprint, saved, config)
    saved = _for_text(saved, blueprint.module)
    plain_model = _plain_model(blueprint, config)
    towers: dict[str, LazyTensor] = {}

    def renamed(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        towers.update(_of_towers(blueprint.module, tensors))
        rest = {key: tensor for key, tensor in tensors.items() if key not in towers}
        return rest if plain_model is None else renamed_for(plain_model, rest)

    tensors, base, in_base = _whole_model(blueprint, saved, config, ranks, renamed)
    factors = _same_adapters(blueprint, saved) if blueprint.adapters and saved.adapters else {}

    wanted = list(_wanted(blueprint))
    states = {plain(name): module for name, module in with_extra_state(blueprint.module).items()}
    known = {*tensors, *states, *saved.extra_state, *(name for names, _ in wanted for name in names)}
    skipped = _excepted(config.init_except if as_start else [], known)
    result = match(wanted, tensors, skipped, ranks)
    if result.extra:
        in_passing = _carried_by(saved, blueprint)
        result.extra[:] = [name for name in result.extra if name not in in_passing]
    result.missing.extend(states.keys() - saved.extra_state.keys() - skipped)
    result.extra.extend(saved.extra_state.keys() - states.keys() - skipped)
    review_match(result, blueprint.module, saved, config, as_start)
    found = result.found
    if order := review_classes(blueprint.module, saved, skipped, as_start):
        for name in set(map(plain, class_parameters(blueprint.module))) & found.keys():
            found[name] = found[name].reordered(order)

    parameters = {name: found[plain(name)] for name in blueprint.shapes if plain(name) in found} | factors
    own = blueprint.weights
    for name in [name for name in blueprint.shapes if name not in parameters and not is_in_adapter(name)][:1]:
        own(name, 0, 0)  # a pretrained model loads its buffers on the first read, and ours must come later
    buffers = {name: found[plain(name)] for name in saved_buffers(blueprint.module) if plain(name) in found}
    load_buffers(blueprint.module, {name: tensor.whole() for name, tensor in buffers.items()})
    for name in states.keys() - skipped:
        states[name].set_extra_state(saved.extra_state[name])

    def read_range(name: str, start: int, stop: int) -> torch.Tensor:
        return parameters[name].read(start, stop) if name in parameters else own(name, start, stop)

    def carried() -> dict[str, LazyTensor]:
        own = blueprint.carried()
        replaced = _of_towers(blueprint.module, own) if towers else {}
        return {key: tensor for key, tensor in own.items() if key not in replaced} | towers

    names_in_base = {id(tensor): name for name, tensor in in_base.items()}
    from_base = {name: names_in_base[id(x)] for name, x in parameters.items() if id(x) in names_in_base}
    from_base = {name: key for name, key in from_base.items() if ORIGINAL not in name}
    loaded = with_first_magnitudes(replace(blueprint, weights=read_range, carried=carried), factors)
    return Loaded(loaded, base, from_base)


def _whole_model(
    blueprint: Blueprint,
    saved: SavedWeights,
    config: ModelConfig,
    ranks: Group | None,
    renamed: Callable[[dict[str, LazyTensor]], dict[str, LazyTensor]],
) -> tuple[dict[str, LazyTensor], FrozenBase | None, dict[str, LazyTensor]]:
    """The saved tensors under the model's names; their base; and the tensors of that, if it has files."""
    base, tensors = saved.base, saved.tensors
    if saved.adapters and not blueprint.adapters and not saved.lacks_base:
        return renamed(_folded(tensors, saved)), base, {}
    if not saved.lacks_base:
        return (tensors := renamed(tensors)), base, {} if saved.adapters else tensors

    in_base: dict[str, LazyTensor] = {}
    if base is None:
        frozen = _own_weights(blueprint, saved, config)
    else:
        base = require_base(base, saved.path, config.source, ranks)
        if files := weight_files(base.folder):
            frozen = in_base = renamed(tensors_in(files))
        else:
            frozen = renamed(open_saved(Path(base.folder), ranks).tensors)
    tensors = renamed(tensors)
    # What the base has beyond this model was not in the saved one either, and a trained tensor replaces
    # its original under all of its names.
    kept = {name for names, _ in _wanted(blueprint) if tensors.keys().isdisjoint(names) for name in names}
    tensors |= {name: tensor for name, tensor in frozen.items() if name in kept}
    unused = saved.base.borrowed.values() if saved.base else ()
    tensors |= {name: frozen[name] for name in unused if name in frozen and name not in tensors}
    return tensors if blueprint.adapters else _folded(tensors, saved), base, in_base


def _carried_by(saved: SavedWeights, blueprint: Blueprint) -> set[str]:
    """The tensors that a run took from its source to its export, with no part in its model."""
    keys = set(blueprint.carried())
    if is_transformers_class(blueprint.module) and saved.settings and (saved.assets / "config.json").exists():
        with suppress(AttributeError, ValueError, TypeError):  # its class is not transformers'
            keys.update(locate(model_named_in(saved.assets), saved.tensors)[1])
    return keys


def _of_towers(model: Any, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    if not (absent := absent_towers(model)):
        return {}
    return {
        key: tensors[key]
        for key, name in names_in(plain_twin(model), tensors).items()
        if name.startswith(absent)
    }


def _for_text(saved: SavedWeights, model: Any) -> SavedWeights:
    """Older runs of a multimodal model had adapters on its towers, or held its language model alone."""
    if not (absent := absent_towers(model)):
        return saved
    body, inside = f"{model.base_model_prefix}.", f"{language_model_path(model)}."
    named = saved.configs.get("config.json", {}).get("architectures") or [type(model).__name__]
    is_alone = named != [type(model).__name__] and not any(
        key.startswith(inside) for key in (*saved.tensors, *saved.adapters)
    )

    def whole(name: str) -> str:
        return inside + name.removeprefix(body) if is_alone and name.startswith(body) else name

    tensors = {whole(name): tensor for name, tensor in saved.tensors.items()}
    adapters = {whole(name): each for name, each in saved.adapters.items() if not name.startswith(absent)}
    return replace(saved, tensors=tensors, adapters=adapters)


def _plain_model(blueprint: Blueprint, config: ModelConfig) -> Any:
    """What transformers' conversions go by. None for other models, whose names are exact."""
    module = blueprint.module
    if not is_from_transformers(module) or (config.factory and not is_transformers_class(module)):
        return None
    return plain_twin(module) if blueprint.adapters else module


def _own_weights(blueprint: Blueprint, saved: SavedWeights, config: ModelConfig) -> dict[str, LazyTensor]:
    """For an adapter that has no hash of its base, the recipe's model has to be that."""
    if saved.settings:
        raise UserError(
            f"{saved.path} has only the adapters, and the weights under them are in no file. "
            "Name the run or one of its checkpoints."
        )
    if not config.hf or not config.pretrained:
        raise UserError(f"{saved.path} is an adapter for {saved.base_name}. Name that model in model.hf.")
    if len({Path(split_revision(source)[0]).name for source in (saved.base_name or "", config.hf)}) > 1:
        log.warning(f"{saved.path} is an adapter for {saved.base_name}, and is used on {config.hf}.")
    own = {
        name: LazyTensor(x, torch.float32, partial(blueprint.read_range, name))
        for name, x in blueprint.shapes.items()
    }
    own[next(iter(own))].read(0, 0)  # which loads its buffers
    own |= {name: LazyTensor.of(x) for name, x in saved_buffers(blueprint.module).items()}
    return {plain_name(name): tensor for name, tensor in own.items() if is_in_plain_model(name)}


def _folded(tensors: dict[str, LazyTensor], saved: SavedWeights) -> dict[str, LazyTensor]:
    if absent := [name for name in saved.adapters if name not in tensors]:
        raise UserError(
            f"{saved.path} adapts weights that the model lacks:{in_words([], absent, [])}\n"
            "If the model only has another head, first write it whole with shardtrain export --merge."
        )
    tensors = as_quantized(tensors, saved.quantized)
    return tensors | {name: adapter.folded_into(tensors[name]) for name, adapter in saved.adapters.items()}


def _same_adapters(blueprint: Blueprint, saved: SavedWeights) -> dict[str, LazyTensor]:
    layers = {plain_name(adapter.weight): layer for layer, adapter in blueprint.adapters.items()}
    factors: dict[str, LazyTensor] = {}
    misfits = []
    for weight in [weight for weight in layers if weight in saved.adapters]:
        adapter, scale = saved.adapters[weight], blueprint.adapters[layers[weight]].scale
        up, down = factor_names(layers[weight])
        factors |= {up: adapter.up, down: adapter.down}
        if adapter.magnitude is not None:
            factors[magnitude_name(layers[weight])] = adapter.magnitude
        if (adapter.magnitude is not None) != (magnitude_name(layers[weight]) in blueprint.shapes):
            misfits.append(f"use_dora is {'false' if adapter.magnitude is None else 'true'} there")
        elif (shape := blueprint.shapes[down]) != adapter.down.shape or blueprint.shapes[
            up
        ] != adapter.up.shape:
            misfits.append(f"{down} is {list(adapter.down.shape)} there, and {list(shape)} in the model")
        elif not isclose(scale, adapter.record.scale):
            misfits.append(f"alpha / r is {adapter.record.scale:g} there, and {scale:g} in the model")
    missing = [layer for weight, layer in layers.items() if weight not in saved.adapters]
    extra = [weight.removesuffix(".weight") for weight in saved.adapters if weight not in layers]
    if details := in_words(missing, extra, misfits[:1]):
        raise UserError(
            f"The adapters in {saved.path} are not those of model.lora:{details}\n"
            "Use the same model.lora, or none, or name what shardtrain export --merge makes of them."
        )
    return factors


def _wanted(blueprint: Blueprint) -> Iterator[Wanted]:
    buffers: list[Wanted] = [
        ([name], None) for name in saved_buffers(blueprint.module)
    ]  # a model may resize one
    for names, shape in parameters_of(blueprint.module) + buffers:
        if not blueprint.adapters:
            yield names, shape
        elif plain := [plain_name(name) for name in names if is_in_plain_model(name)]:
            yield plain, shape


def _excepted(patterns: Sequence[str], names: set[str]) -> set[str]:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            examples = ", ".join(sorted(names)[:3])
            raise UserError(
                f"'{pattern}' in model.init_except matches no tensor. Names look like: {examples}."
            )
    return {name for name in names if any(matches(name, pattern) for pattern in patterns)}
