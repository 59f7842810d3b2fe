"""From the tensors in a model's files to its parameters, by transformers' own conversion mapping."""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf.internals import never_loaded, private_module
from shardtrain.weights.lazy import LazyTensor, computed, joined

Sources = dict[str, list[LazyTensor]]  # a converter's inputs, by the pattern that their keys matched
ONCE_SAVED = (r"\.(inv_freq|position_ids|masked_bias)$", r"\.(attn|attention)\.bias$")  # now computed


def renamed_for(model: Any, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """As `from_pretrained` would convert them. Those that it would call unexpected keep their names."""
    found, left = locate(model, tensors)
    patterns = [*never_loaded(model), *ONCE_SAVED]
    return {key: tensors[key] for key in left if not any(re.search(p, key) for p in patterns)} | found


def plain_twin(model: Any, config: Any = None) -> Any:
    """A weightless model of its class, with all its towers and no adapters. `config` replaces its own."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(config or model.config))


def model_named_in(folder: Path) -> Any:
    """A weightless one of the class that the folder's config names."""
    transformers = require("transformers", "hf")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind = getattr(transformers, config.architectures[0])
    with torch.device("meta"):  # older runs saved a multimodal config beside its language model's class
        return kind(config if isinstance(config, kind.config_class) else config.get_text_config())


def names_in(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """What the model calls the tensor that each key of its files goes into, or would if it had one."""
    return {key: name for key, name, _, _ in _renamed(model, keys)}


def locate(model: Any, tensors: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], list[str]]:
    """What the files hold of the model's `state_dict`, and their other keys. No value is read."""
    found: dict[str, LazyTensor] = {}
    wanted, left = model.state_dict(), []
    to_convert: dict[str, tuple[Any, Sources]] = {}
    for key, name, pattern, converter in _renamed(model, tensors):
        if name not in wanted:
            left.append(key)
        elif pattern is None:
            found[name] = tensors[key]
        else:
            to_convert.setdefault(name, (converter, defaultdict(list)))[1][pattern].append(tensors[key])
    for name, (converter, sources) in to_convert.items():
        try:
            found |= _converted(model, name, converter, sources)
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot convert the saved tensors for a {type(model).__name__}: {error}"
            ) from error
    return found, left


def _renamed(model: Any, keys: Iterable[str]) -> Iterator[tuple[str, str, str | None, Any]]:
    """Each key and its name; and if it is converted, the pattern that it matches and that one's converter."""
    loading = private_module("transformers.core_model_loading")
    mapping = private_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix
    for key in sorted(keys, key=loading.dot_natural_key):  # so that expert 10 follows expert 9
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        yield key, name, pattern, by_pattern.get(pattern)


def _converted(model: Any, name: str, converter: Any, sources: Sources) -> dict[str, LazyTensor]:
    """Stacking, joining and splitting by rows move no element past another, so they need not be done."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    lists = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
    row = lists[0][0].shape[1:]
    if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        shape = [len(lists[0]), sum(parts[0].shape[0] for parts in lists), *row]
        return {name: joined(shape, [part for expert in zip(*lists, strict=True) for part in expert])}
    if steps == [("Concatenate", 0)]:
        parts = [part for parts in lists for part in parts]
        return {name: joined([sum(part.shape[0] for part in parts), *row], parts)}

    def convert(load: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
        own = copy.deepcopy(converter)
        for pattern, parts in sources.items():
            own.collected_tensors[pattern] = [load(part) for part in parts]
        results = own.convert(name, model=model, config=model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}

    def convert_to(target: str) -> Tensor:
        return convert(lambda part: part.whole().float())[target]

    targets = convert(lambda part: torch.empty(part.shape, device="meta"))
    if steps in ([("Chunk", 0)], [("Split", 0)]):
        firsts = itertools.accumulate((value.numel() for value in targets.values()), initial=0)
        return {target: lists[0][0].part(next(firsts), value.shape) for target, value in targets.items()}
    return {
        target: computed(x.shape, torch.float32, partial(convert_to, target)) for target, x in targets.items()
    }
