"""Every use of transformers' and peft's private names. They were checked against the versions in `TESTED`.

It imports neither torch nor those two until a function needs them.
"""

import runpy
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardtrain.errors import RunError
from shardtrain.extras import require
from shardtrain.transforms import patched

TESTED = ("transformers>=5.27,<5.28", "peft>=0.21.3,<0.23")


def _private(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise _untested(error) from error


def private_module(name: str) -> Any:
    """One that its library does not document, such as `transformers.core_model_loading`."""
    library = name.partition(".")[0]
    require(library, "hf")
    if find_spec(name) is None:
        raise _untested(f"it has no {name}")
    return require(name, "hf")


def _untested(cause: object) -> RunError:
    wanted = " ".join(f"'{each}'" for each in TESTED)
    return RunError(f"This transformers or peft works in another way ({cause}). Run: pip install {wanted}")


# transformers

GROUPED_PRODUCT = "transformers::grouped_mm_fallback"  # the operator of stacked experts
_BALANCING_LOSS = "load_balancing_loss_func"  # a global in the file of each mixture of experts


def model_types(wanted: str) -> Collection[str]:
    """Enough of them to say whether `wanted` is one. Empty without transformers.

    Its table has nearly all, and is run alone: importing it would import torch, which takes seconds.
    """
    if (package := find_spec("transformers")) is None or package.origin is None:
        return ()
    with suppress(OSError, ImportError, KeyError):
        path = Path(package.origin).parent / "models" / "auto" / "auto_mappings.py"
        if wanted in (table := runpy.run_path(str(path))["CONFIG_MAPPING_NAMES"]):
            return table
    return require("transformers", "hf").CONFIG_MAPPING.keys()


def with_special_floats(values: Any) -> Any:
    """A copy of what a config.json holds. It spells an infinity, such as Mamba's limit, as a mapping."""
    return _private(require("transformers", "hf").PreTrainedConfig, "_decode_special_floats")(values)


def attention_name(config: Any) -> str:
    return _private(config, "_attn_implementation")


def set_attention_name(config: Any, name: str) -> None:
    attention_name(config)
    config._attn_implementation = name


@contextmanager
def with_attention(name: str, attend: Callable[..., Any], mask: Callable[..., Any]) -> Iterator[None]:
    """Inside, a config may name these functions. transformers has no way to take back a `register`."""
    transformers = require("transformers", "hf")
    interfaces = transformers.AttentionInterface, transformers.AttentionMaskInterface
    tables = [_private(interface, "_global_mapping") for interface in interfaces]
    tables[0][name], tables[1][name] = attend, mask
    try:
        yield
    finally:
        del tables[0][name], tables[1][name]


def takes_attention_functions(model: Any) -> bool:
    """Whether it declares that any registered function may attend for it, flash attention among them."""
    return _private(model, "_supports_flash_attn") and _private(model, "_supports_attention_backend")


def block_class_names(model: Any) -> Collection[str]:
    """Any model may declare them, and without them its blocks are found by their place."""
    return getattr(model, "_no_split_modules", None) or ()


def is_stacked_experts(module: Any) -> bool:
    """By transformers' interface: stacked weights, and tokens that come with their choices."""
    return hasattr(module, "has_gate") and hasattr(module, "_apply_gate")


def initialise(model: Any, module: Any) -> None:
    """Draws the module's own weights, by the model's rules."""
    _private(model, "_init_weights")(module)


def never_rescale(model: Any) -> None:
    """RWKV divides its weights in place in an evaluation's first pass, and they would be saved so."""
    for module in model.modules():
        if hasattr(module, "_rescale_layers"):
            module._rescale_layers = lambda: None


def without_initialising() -> AbstractContextManager[Any]:
    """transformers initialises even weights without storage, which is most of the time of building."""
    return _private(private_module("transformers.initialization"), "no_init_weights")()


def never_saved(model: Any) -> Collection[str]:
    """Parameters that a model computes, such as Marian's sinusoidal positions."""
    return _private(model, "_keys_to_ignore_on_save") or ()


def never_loaded(model: Any) -> Collection[str]:
    """Patterns of the keys that its files may have and that it does not use, such as a second head's."""
    return _private(model, "_keys_to_ignore_on_load_unexpected") or ()


def cached_file(repository: str, name: str, revision: str | None, local_files_only: bool) -> str | None:
    """None if the repository has no such file."""
    return private_module("transformers.utils.hub").cached_file(
        repository,
        name,
        revision=revision,
        local_files_only=local_files_only,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=not local_files_only,
    )


def kept_in_fp32(model: Any, dtype: Any) -> Collection[str]:
    """Shell patterns, found anywhere in a name, for the tensors that are never loaded in this dtype."""
    return _private(model, "_get_dtype_plan")(dtype).keys()


def on_meta(kind: Any, config: Any, dtype: Any) -> Any:
    """A model of this very class, with no storage, and with an attention that needs no other package."""
    with require("torch", "hf").device("meta"):
        return _private(kind, "_from_config")(config, dtype=dtype, attn_implementation="eager")


def revert_conversions(model: Any, source_keys: Collection[str] | None, state: dict[str, Any]) -> Any:
    """As `save_pretrained` does after loading files with such keys, or with None, for a new model."""
    loading, used = private_module("transformers.core_model_loading"), None
    if source_keys is not None:
        mapping = private_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
        for key in source_keys:
            loading.rename_source_key(key, renamings, converters)
        used = [entry for entry in mapping if entry.was_used()]
    with patched(model, "_weight_conversions", used):
        return _private(loading, "revert_weight_conversion")(model, state)


def with_cross_entropy(model: Any, function: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Inside, the model's `loss_function` is this one."""
    return patched(model, "_loss_function", function)


def balancing_loss(model: Any) -> Callable[..., Any] | None:
    return getattr(sys.modules[type(model).forward.__module__], _BALANCING_LOSS, None)


def with_balancing_loss(model: Any, function: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Inside, a model that has such a loss calls this one."""
    if balancing_loss(model) is None:
        return nullcontext()
    return patched(sys.modules[type(model).forward.__module__], _BALANCING_LOSS, function)


def collecting_outputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Lets transformers' hooks inside a compiled block collect what they do, such as the router's logits.

    They find their lists in a `ContextVar`, which breaks the graph, unless the whole model is compiled. This
    tells them that it is, and hands them empty lists, whose length would otherwise make each layer a version.
    """
    collector: Any = getattr(
        sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None
    )
    if not hasattr(collector, "global_var"):  # the graph breaks, and the result is the same
        return compiled

    def forward(*arguments: Any, **keywords: Any) -> Any:
        collected, before = collector.get() or {}, (collector.compiling, collector.global_var)
        # The hook for hidden states reads its list, to tell the first layer.
        own: dict[str, list[Any]] = {key: [] for key in collected if "hidden_states" not in key}
        collector.compiling, collector.global_var = True, collected | own
        try:
            result = compiled(*arguments, **keywords)
        finally:
            collector.compiling, collector.global_var = before
        for key, outputs in own.items():
            collected[key] += outputs
        return result

    return forward


# peft

MAGNITUDE = ".lora_magnitude_vector."  # in the name of DoRA's lengths
LORA_DOWN, LORA_UP = ".lora_A.", ".lora_B."  # in the names of an adapter's two factors
# It keeps a module that it trains whole beside the frozen original, under these names.
TRAINED_COPY, ORIGINAL = ".modules_to_save.default.", ".original_module."


def is_in_adapter(name: str) -> bool:
    """For a parameter or a module, such as the adapter's dropout."""
    return ".lora_" in name


def factor_names(layer: str) -> tuple[str, str]:
    """Up, then down."""
    return f"{layer}{LORA_UP}default.weight", f"{layer}{LORA_DOWN}default.weight"


def magnitude_name(layer: str) -> str:
    return f"{layer}{MAGNITUDE}default.weight"


def key_in_adapter_file(name: str) -> str:
    """Without peft's prefix."""
    key = name.replace(TRAINED_COPY, ".").replace(".default.", ".")
    return key.removesuffix(".weight") if MAGNITUDE in key else key


def as_peft_loads(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """It renames an adapter's tensors as transformers does those of an older checkpoint."""
    conversion = private_module("peft.utils.transformers_weight_conversion")
    convert = _private(conversion, "convert_peft_adapter_state_dict_for_transformers")
    return convert(model, model.peft_config["default"], tensors)


def _is_lora(layer: Any) -> bool:
    """By its class, since other people's adapters have the same attributes, with other types."""
    lora = sys.modules.get("peft.tuners.lora")
    return lora is not None and isinstance(layer, lora.LoraLayer)


def is_dora(layer: Any) -> bool:
    return _is_lora(layer) and bool(layer.use_dora.get("default"))


def is_plain_lora(layer: Any) -> bool:
    return _is_lora(layer) and "default" in layer.lora_A and not is_dora(layer)


def lora_parts(layer: Any) -> tuple[Any, Any, Any, float]:
    """Its dropout, its two linear layers in the order that they run, and its scale."""
    return layer.lora_dropout.default, layer.lora_A.default, layer.lora_B.default, layer.scaling["default"]


def leave_inputs_to_autocast(model: Any) -> None:
    """peft would make an fp32 copy of each adapter's input, which autocast then rounds to a third."""
    for layer in filter(is_plain_lora, model.modules()):
        layer.cast_input_dtype_enabled = False


def plain_name(name: str) -> str:
    """What a tensor is called in the model without adapters."""
    return name.replace(".base_layer", "").replace(TRAINED_COPY, ".").replace(ORIGINAL, ".")


def adapts_a_parameter(layer: Any) -> bool:
    """True for the adapter of stacked experts or their router, which rebuilds the weight in each call."""
    return _is_lora(layer) and hasattr(layer, "parameter_name")


def swaps_features(layer: Any) -> bool:
    """Whether such an adapter takes its experts' matrices as outputs × inputs."""
    return getattr(layer, "_did_swap_in_out_features", False)


@contextmanager
def adapters_disabled(model: Any) -> Iterator[None]:
    """peft's `disable_adapter`, without its changes to `requires_grad`, which an engine has built upon."""
    tuner_layer = _private(private_module("peft.tuners.tuners_utils"), "BaseTunerLayer")
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, tuner_layer):
                stack.enter_context(patched(layer, "_disable_adapters", True))
                if not layer.disable_adapters:
                    raise _untested("its adapters cannot be switched off")
        yield
