"""A model's tensors as `save_pretrained` would write them, by transformers' own reverse conversions.

The conversions run on tensors without storage. Most results are views of one tensor, such as an expert of a
stack, and are read from it a range at a time. The others are computed from the few tensors that they join.
"""

import copy
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf import internals
from shardtrain.hf.conversion import locate
from shardtrain.terminal import log
from shardtrain.weights.lazy import LazyTensor

Tensors = Mapping[str, LazyTensor]


def typical_keys(keys: Iterable[str]) -> list[str]:
    """One for all that differ only in their numbers, which is enough to tell how a model was stored."""
    return list({re.sub(r"\.\d+\.", ".", key): key for key in sorted(keys, reverse=True)}.values())


def config_from(values: Mapping[str, Any]) -> Any:
    """The config that a config.json holds, or None for a model type that transformers does not have."""
    kinds = require("transformers", "hf").CONFIG_MAPPING
    if values.get("model_type") not in kinds:
        return None
    return kinds[values["model_type"]].from_dict(internals.with_special_floats(dict(values)))


class StockClass:
    """The class of transformers that a config names, built without weights."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._dtype, self.name = model, dtype, type(model).__name__
        self._state: dict[str, Tensor] = model.state_dict()
        self._in_fp32 = [pattern.replace("*", ".*") for pattern in internals.kept_in_fp32(model, dtype)]

    @classmethod
    def named_in(cls, config: Mapping[str, Any], dtype: torch.dtype) -> "StockClass | None":
        """None for a class of the user's own, or of a model's own code."""
        if not config.get("architectures"):
            return None
        kind = getattr(require("transformers", "hf"), config["architectures"][0], None)
        if kind is None or (architecture := config_from(config)) is None:
            return None
        if not isinstance(architecture, kind.config_class):  # the language model of a multimodal config
            architecture = architecture.get_text_config()
        return cls(internals.on_meta(kind, architecture, dtype), dtype)

    def strangers(self, tensors: Tensors) -> list[str]:
        """In words: those that the class does not have, or has in another shape. Names are as in memory."""
        return _strangers(tensors, self._state)

    def misfits(self, stored: Tensors) -> list[str]:
        """In words: what `from_pretrained` would not find in files that hold these."""
        try:
            found, _ = locate(self._model, stored)
        except UserError as error:
            return [str(error)]
        spared = set(internals.never_saved(self._model))
        for target, source in self._model.all_tied_weights_keys.items():
            spared |= {target, source} if target in found or source in found else set()
        missing = [name for name in self._state if name not in found and name not in spared]
        return self.strangers(found) + [f"{name} is missing" for name in missing]

    def adapter_misfits(self, settings: Mapping[str, Any], stored: Tensors) -> list[str]:
        """In words: what peft would miss or pass over in an adapter's file that holds these."""
        peft = require("peft", "hf")
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            settings = peft.PeftConfig.from_peft_type(**copy.deepcopy(settings))
            adapted = peft.get_peft_model(copy.deepcopy(self._model), settings)
            needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            renamed = internals.as_peft_loads(adapted, {key: needed[key] for key in stored if key in needed})
        missing = [f"{key} is missing" for key in needed if key not in stored]
        lost = [f"it misreads the name {key}" for key in needed if key in stored and key not in renamed]
        return _strangers(stored, adapted.state_dict() | needed) + missing + lost

    def as_saved(
        self, tensors: Tensors, aliases: Mapping[str, str], carried: Tensors, like: Collection[str] | None
    ) -> dict[str, LazyTensor]:
        """`carried` are named as in their files already. `like` has typical keys of the source's files."""
        left_out = set(internals.never_saved(self._model))
        for target, source in self._model.all_tied_weights_keys.items():
            if aliases.get(target, target) == aliases.get(source, source):
                left_out.add(target)
        kept = {name: x.to(self._dtype_of(name)) for name, x in tensors.items() if name not in left_out}
        carried = {key: self._cast(key, tensor) for key, tensor in carried.items()}
        converted = _reverted(partial(internals.revert_conversions, self._model, like), kept) | carried
        if self.misfits(converted) and not self.misfits(plain := kept | carried):
            log.warning(
                f"transformers cannot read back its own names for a {self.name}, so they stay as they are."
            )
            return plain
        return converted

    def _cast(self, key: str, carried: LazyTensor) -> LazyTensor:
        is_plain = carried.dtype.is_floating_point and carried.dtype.itemsize > 1
        return carried.to(torch.float32 if self._stays_in_fp32(key) else self._dtype) if is_plain else carried

    def _stays_in_fp32(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._in_fp32)

    def _dtype_of(self, name: str) -> torch.dtype:
        stays = self._state[name].is_floating_point() and self._stays_in_fp32(name)
        return torch.float32 if stays else self._state[name].dtype


def _strangers(tensors: Tensors, known: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} is {list(tensor.shape)}, not {list(known[name].shape)}"
        if name in known
        else f"{name} is unexpected"
        for name, tensor in tensors.items()
        if name not in known or tensor.shape != known[name].shape
    ]


class _Ancestry(TorchFunctionMode):
    """Notes which inputs each tensor comes from, and keeps a view from being copied."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names: dict[Tensor, set[str]] = {tensor: {name} for name, tensor in inputs.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        result = (Tensor.reshape if func is Tensor.view else func)(*args, **kwargs or {})
        given = (self.names.get(x, ()) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        names = {name for some in given for name in some}
        for tensor in tree_leaves((result, args[0] if func is Tensor.__setitem__ else None)):
            if isinstance(tensor, Tensor):
                self.names[tensor] = names | self.names.get(tensor, set())
        return result


def _reverted(
    revert: Callable[[dict[str, Tensor]], dict[str, Tensor]], tensors: Tensors
) -> dict[str, LazyTensor]:
    inputs = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in tensors.items()}
    with _Ancestry(inputs) as ancestry:
        outputs = revert(dict(inputs))

    @lru_cache(maxsize=1)  # files are written in order
    def compute(names: frozenset[str]) -> dict[str, Tensor]:
        results = revert({name: tensors[name].whole() for name in names})
        return {key: result.reshape(-1) for key, result in results.items()}

    def read_computed(key: str, names: frozenset[str], start: int, stop: int) -> Tensor:
        return compute(names)[key][start:stop]

    reverted = {}
    for key, output in outputs.items():
        first, *others = names = frozenset(ancestry.names[output])
        if not others and output.untyped_storage() is inputs[first].untyped_storage():
            read = partial(_read_view, tensors[first], output)
        else:
            read = partial(read_computed, key, names)
        reverted[key] = LazyTensor(output.shape, output.dtype, read)
    return reverted


def _read_view(source: LazyTensor, view: Tensor, start: int, stop: int) -> Tensor:
    """Reads the part of `source` that lies under the view's rows."""
    if view.is_contiguous():
        return source.read(int(view.storage_offset()) + start, int(view.storage_offset()) + stop)
    width = view[0].numel()
    rows = view[start // width : -(-stop // width)]
    first = int(rows.storage_offset())
    span = 1 + sum((size - 1) * stride for size, stride in zip(rows.shape, rows.stride(), strict=True))
    values = source.read(first, first + span).contiguous().as_strided(rows.shape, rows.stride())
    return values.reshape(-1).narrow(0, start % width, stop - start)


def loader_of(model: Any, trust_remote_code: bool) -> str | None:
    """The name of transformers' class whose `from_pretrained` gives such a model."""
    if getattr(require("transformers", "hf"), type(model).__name__, None) is type(model):
        return type(model).__name__
    own = getattr(model.config, "auto_map", {}) if trust_remote_code else {}
    return next((auto for auto, name in own.items() if str(name).endswith(f".{type(model).__name__}")), None)
