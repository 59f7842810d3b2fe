"""Which tokens a model takes, and how many at once. None where it sets no limit, or does not say."""

from typing import Any

from shardtrain.models.gpt import GPT


def vocabulary_of(model: Any) -> int | None:
    try:
        return len(model.get_input_embeddings().weight)
    except (AttributeError, NotImplementedError):  # CANINE hashes its characters, and has no such table
        return None


def context_of(model: Any) -> int | None:
    if isinstance(model, GPT):
        return model.positions.num_embeddings
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions is None or positions <= 0:  # XLNet says -1
        return None
    # RoBERTa and its kin count positions on from the padding's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return positions if padding is None else positions - padding - 1
