"""From the tensors in a model's files to its parameters, by transformers' own conversion mapping.

This is the one file that uses transformers' loading internals.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardtrain.extras import require

Sources = dict[str, list[Tensor]]  # a converter's inputs, by the pattern that their keys matched


@dataclass(frozen=True)
class Stored:
    """A parameter's values: `parts`, flattened and laid end to end."""

    shape: torch.Size
    parts: Callable[[], list[Tensor]]

    @classmethod
    def of(cls, shape: torch.Size, parts: list[Tensor]) -> "Stored":
        return cls(shape, lambda: parts)

    def read(self, start: int, stop: int) -> Tensor:
        values, first = torch.empty(stop - start), 0
        for part in self.parts() if stop > start else ():
            if (low := max(start, first)) < (high := min(stop, first + part.numel())):
                values[low - start : high - start] = part.reshape(-1)[low - first : high - first]
            first += part.numel()
        return values


def locate(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """What the files hold of the model's `state_dict`. No value is read."""
    loading = require("transformers.core_model_loading", "hf")
    mapping = require("transformers.conversion_mapping", "hf").get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix

    found: dict[str, Stored] = {}
    to_convert: dict[str, Sources] = defaultdict(lambda: defaultdict(list))
    for key in sorted(tensors, key=loading.dot_natural_key):  # so that expert 10 follows expert 9
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted and pattern is None:
            found[name] = Stored.of(tensors[key].shape, [tensors[key]])
        elif name in wanted:
            to_convert[name][pattern].append(tensors[key])
    for name, sources in to_convert.items():
        found |= _converted(model, name, by_pattern[next(iter(sources))], sources)
    return found


def _converted(model: Any, name: str, converter: Any, sources: Sources) -> dict[str, Stored]:
    """Stacking, joining and splitting by rows move no element past another, so they need not be done."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    lists = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
    first = lists[0][0]
    if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        shape = torch.Size([len(lists[0]), sum(len(parts[0]) for parts in lists), *first.shape[1:]])
        return {name: Stored.of(shape, [part for expert in zip(*lists, strict=True) for part in expert])}
    if steps == [("Concatenate", 0)]:
        parts = [part for parts in lists for part in parts]
        return {name: Stored.of(torch.Size([sum(map(len, parts)), *first.shape[1:]]), parts)}

    def convert(prepare: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        own = copy.deepcopy(converter)
        for pattern, parts in sources.items():
            own.collected_tensors[pattern] = [prepare(part) for part in parts]
        results = own.convert(name, model=model, config=model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}

    if steps in ([("Chunk", 0)], [("Split", 0)]):
        return {target: Stored.of(view.shape, [view]) for target, view in convert(Tensor.detach).items()}

    def convert_one(target: str) -> list[Tensor]:
        return [convert(lambda part: part.float() if part.is_floating_point() else part)[target]]

    shapes = convert(lambda part: part.to("meta"))
    return {target: Stored(value.shape, partial(convert_one, target)) for target, value in shapes.items()}
