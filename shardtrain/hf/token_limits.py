"""Which tokens a model takes, and how many at once. None where it sets no limit, or does not say."""

from typing import Any

import torch

from shardtrain.extras import require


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


def context_of_encoder(architecture: Any) -> int | None:
    """It may keep some positions for itself, which only the built model knows."""
    with torch.device("meta"):
        return context_of(require("transformers", "hf").AutoModelForMaskedLM.from_config(architecture))


def positions_of(architecture: Any) -> int | None:
    positions = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None  # XLNet says -1
