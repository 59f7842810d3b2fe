"""Calling a transformers language model a token at a time."""

from collections.abc import Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from shardtrain.extras import require
from shardtrain.hf import internals, traits
from shardtrain.hf.dry_run import has_state_of_its_own
from shardtrain.hf.token_limits import context_of, positions_of
from shardtrain.ops.key_values import KeyValues

_takes_a_cache: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def takes_a_cache(model: Any) -> bool:
    base = traits.without_peft(model)
    if base not in _takes_a_cache:
        has_argument = traits.runs_transformers_code(base) and "cache" in traits.argument_names(base)
        _takes_a_cache[base] = has_argument and not has_state_of_its_own(base)
    return _takes_a_cache[base]


def takes_positions(model: Any) -> bool:
    """Otherwise it may count them from a row's first column, which must then be no padding."""
    base = traits.without_peft(model)
    scales_by_column = getattr(traits.text_config(base), "attn_temperature_tuning", False)  # as Llama 4 does
    return "position_ids" in traits.argument_names(base) and not scales_by_column


def cached_elements(config: Any) -> int:
    """For each token of a row, at most."""

    def heads(layer: Any) -> int:
        return getattr(layer, "num_key_value_heads", None) or getattr(layer, "num_attention_heads", None) or 1

    return sum(
        2 * heads(layer) * traits.head_width(layer) for layer in traits.layer_configs(config) or [config]
    )


class CachedCalls:
    """The passes over some rows. Plain attention keeps its keys in `past`, and other layers their own state.

    transformers' dynamic cache is copied whole for each token, and its static one is read to its very end.
    """

    def __init__(self, model: Any, past: KeyValues) -> None:
        base = traits.without_peft(model)
        self._model, self._names = model, traits.argument_names(base)
        self._first_position = (positions_of(base.config) or 0) - (context_of(base) or 0)  # RoBERTa's is 2
        self._cache: Any = _over(past, base) if takes_positions(base) else None
        # Or a mixture of experts would work out its balancing loss, which takes no cache into account.
        balances = getattr(traits.text_config(base), "output_router_logits", False)
        self._settings = {"use_cache": True} | ({"output_router_logits": False} if balances else {})
        self._is_ours = self._cache is not None
        # Qwen-VL and its kin give an image's tokens positions of their own, which shifts the text's.
        self._body = base.base_model if hasattr(base.base_model, "rope_deltas") else None
        self._moved_B1: Tensor | None = None

    def __call__(
        self, ids_BT: Tensor, positions_BT: Tensor, mask_BT: Tensor, inputs: Mapping[str, Tensor]
    ) -> Tensor:
        """The last position's logits."""
        positions_BT = positions_BT if self._moved_B1 is None else positions_BT + self._moved_B1
        optional = {"position_ids": positions_BT + self._first_position, "logits_to_keep": 1}
        arguments = {name: value for name, value in optional.items() if name in self._names} | dict(inputs)
        if "position_ids" in self._names:  # otherwise there is no padding
            arguments["attention_mask"] = mask_BT
        if body := self._body if inputs else None:
            del arguments["position_ids"]
        output = self._model(ids_BT, cache=self._cache, **self._settings, **arguments)
        if body:
            self._moved_B1 = body.rope_deltas
        self._cache = output.cache
        return output.logits[:, -1]

    def select(self, rows_B: Tensor) -> None:
        if self._moved_B1 is not None:
            self._moved_B1 = self._moved_B1[rows_B]
        if not self._is_ours:
            self._cache.reorder_cache(rows_B)

    @property
    def writes_in_place(self) -> bool:
        return self._is_ours


def _over(past: KeyValues, model: Any) -> Any:
    """A cache that keeps its tensors in `past`. None unless the model's layers are all plain attention."""
    caches = require("transformers.cache_utils", "hf")
    usual = caches.DynamicCache(config=model.config).layers
    is_plain = all(type(layer) in (caches.DynamicLayer, caches.DynamicSlidingWindowLayer) for layer in usual)
    if not (usual and is_plain and internals.takes_attention_functions(model)):
        return None
    return caches.Cache([_layer_class()(past, index, layer.is_sliding) for index, layer in enumerate(usual)])


@cache
def _layer_class() -> type:
    from transformers.cache_utils import CacheLayerMixin

    class Layer(CacheLayerMixin):
        """A sliding layer keeps all its keys too, and the mask has its window."""

        is_compileable = True  # or transformers would wait for the GPU, to see if it can spare the mask

        def __init__(self, past: KeyValues, index: int, is_sliding: bool) -> None:
            super().__init__()
            self._past, self._index, self.is_sliding = past, index, is_sliding

        def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
            pass

        def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
            self.keys, self.values = self._past.write(self._index, key_states, value_states)
            self.is_initialized = True
            return self.keys, self.values

        def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
            return self._past.visible, 0

        def get_seq_length(self) -> Any:
            return self._past.column[0] if self._past.is_spread else 0

        def get_max_length(self) -> int:
            return self._past.is_real_BT.shape[1]

    return Layer
