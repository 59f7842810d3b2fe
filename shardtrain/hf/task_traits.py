"""What the tasks ask of a model that may be one of transformers'."""

from typing import Any

from torch import nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.hf.config import stored_config
from shardtrain.hf.internals import is_in_adapter
from shardtrain.hf.traits import (
    has_one_output,
    runs_transformers_code,
    without_adapters,
    without_cache,
    without_peft,
)

_DROPOUT_RATES = ("p", "dropout", "attention_dropout")


def says_regression(model: nn.Module) -> bool | None:
    """As transformers reads a config. None where it leaves that to the labels."""
    config = getattr(model, "config", None)
    if problem := getattr(config, "problem_type", None):
        return problem == "regression"
    return has_one_output(model) or None


def class_names(model: nn.Module) -> list[str]:
    """In the order of its outputs. Empty if it has no config that names them."""
    names = getattr(getattr(without_peft(model), "config", None), "id2label", None) or {}
    return [str(name) for _, name in sorted(names.items())]


def without_generation(model: nn.Module) -> dict[str, bool]:
    """The arguments with which a decoder that classifies keeps nothing for a next token."""
    base = without_peft(model)
    return without_cache(base) if runs_transformers_code(base) else {}


def keep_own_padding_row(model: Any, config: ModelConfig) -> None:
    """An embedding's padding row never learns. Where the end token is made to pad, its row still has to."""
    if getattr(stored_config(config).get_text_config(), "pad_token_id", None) is None:
        without_adapters(model.get_input_embeddings()).padding_idx = None


def hidden_width(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[-1]


def reads_last_position(model: nn.Module) -> bool:
    """Whether a classifier goes by a row's last position, padding or not, as XLNet does."""
    summary = getattr(model, "sequence_summary", None) if runs_transformers_code(model) else None
    return getattr(summary, "summary_type", None) == "last"


def has_other_inputs(model: nn.Module) -> bool:
    """Whether it also sees images or the like. Such a model reads its embedding from outside that module."""
    return bool(getattr(getattr(model, "config", None), "sub_configs", None))


def chooses_modules(model: nn.Module) -> bool:
    """Whether a batch or a random draw decides which of its modules run."""
    return any("expert" in name or getattr(module, "layerdrop", 0) for name, module in model.named_modules())


def turn_dropout_off(model: nn.Module) -> bool:
    """Except an adapter's. Returns whether there was any."""
    rates: list[Any] = []
    for name, module in model.named_modules():
        if not is_in_adapter(name) and not isinstance(module, nn.RNNBase):  # cuDNN's could not train
            rates += [getattr(module, key, 0) for key in _DROPOUT_RATES if module.training]
            module.training = False
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
