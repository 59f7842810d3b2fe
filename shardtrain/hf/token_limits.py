"""Which tokens a model takes, and how many at once. None where it sets no limit, or does not say."""

from contextlib import suppress
from typing import Any

import torch

from shardtrain.config.schema.model import GptArgs, ModelConfig
from shardtrain.extras import require
from shardtrain.hf.config import new_config, stored_config
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.heads import MASKED_LM
from shardtrain.hub import load_tokenizer

_UNSET_LENGTH = 10**9  # a tokenizer without a limit says 1e30


def vocabulary_of(model: Any) -> int | None:
    try:
        return len(model.get_input_embeddings().weight)
    except (AttributeError, NotImplementedError):  # CANINE hashes its characters, and has no such table
        return None


def context_of(model: Any) -> int | None:
    if not hasattr(model, "config"):
        return getattr(model, "context", None)  # as the built-in gpt has
    if (positions := positions_of(model.config)) is None:
        return None
    # RoBERTa and its kin count positions on from the padding's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return positions if padding is None else positions - padding - 1


def positions_of(architecture: Any) -> int | None:
    positions = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None  # XLNet says -1


def architecture_of(config: ModelConfig) -> Any:
    """transformers' config. None for any other model."""
    if config.hf:
        return stored_config(config)
    return new_config(config, DataShape(seq_len=0)) if config.architecture else None


def declared_context(config: ModelConfig) -> int | None:
    """From its config, before the data is read."""
    if config.name == "gpt":
        return GptArgs(**config.args).context
    if (architecture := architecture_of(config)) is None:
        return None
    if (positions := positions_of(architecture)) and MASKED_LM.takes(architecture):
        with torch.device("meta"):  # it may keep some positions for itself, which only the built model knows
            return context_of(require("transformers", "hf").AutoModelForMaskedLM.from_config(architecture))
    # T5's positions are relative, and its tokenizer knows what it was trained on.
    if positions is None and config.source:
        with suppress(OSError, ValueError):
            length = load_tokenizer(config.source, config.trust_remote_code).model_max_length
            return length if length < _UNSET_LENGTH else None
    return positions
