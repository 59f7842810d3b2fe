"""What a recipe's model can take, found from its config before the data is read."""

from contextlib import suppress
from typing import Any

from shardtrain.config.schema.model import GptArgs, ModelConfig
from shardtrain.hf.config import new_config, stored_config
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.heads import MASKED_LM
from shardtrain.hf.token_limits import context_of_encoder, positions_of
from shardtrain.hub import load_tokenizer

_UNSET_LENGTH = 10**9  # a tokenizer without a limit says 1e30


def architecture_of(config: ModelConfig) -> Any:
    """transformers' config. None for any other model."""
    if config.hf:
        return stored_config(config)
    return new_config(config, DataShape(seq_len=0)) if config.architecture else None


def declared_context(config: ModelConfig) -> int | None:
    """None where the model sets no limit, or does not say."""
    if config.name == "gpt":
        return GptArgs(**config.args).context
    if (architecture := architecture_of(config)) is None:
        return None
    if (positions := positions_of(architecture)) and MASKED_LM.takes(architecture):
        return context_of_encoder(architecture)
    if (
        positions is None and config.source
    ):  # T5's positions are relative, and its tokenizer knows what it was trained on
        with suppress(OSError, ValueError):
            if (
                length := load_tokenizer(config.source, config.trust_remote_code).model_max_length
            ) < _UNSET_LENGTH:
                return length
    return positions
