"""A model that a user's factory took from transformers."""

import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardtrain.errors import UserError
from shardtrain.hf.byte_tokenizer import save_byte_tokenizer
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.heads import CAUSAL_LM, kind_for, kind_of, name_classes


def is_from_transformers(model: Any) -> bool:
    modelling = sys.modules.get("transformers.modeling_utils")
    return modelling is not None and isinstance(model, modelling.PreTrainedModel)


def require_task_fit(model: Any, data: DataShape) -> None:
    """Only a class that is known to serve another task is refused: a subclass may do anything."""
    wanted, is_stock = kind_for(data, model.config), type(model).__module__.startswith("transformers.")
    if wanted == CAUSAL_LM or wanted.outputs == "embeddings":  # their losses take other classes too
        return
    if is_stock and kind_of(model) and not wanted.has_built(model):
        raise UserError(
            f"model.factory: {type(model).__name__} is not {wanted.in_words}. "
            f"Build it with {wanted.auto_class}, or give model.loss."
        )


def adopt(model: Any, data: DataShape, has_own_loss: bool) -> Callable[[Path], None]:
    """Fits the model's config to the data. Returns what writes it, so that the export loads."""
    config, kind = model.config, kind_of(model)
    if kind and kind.outputs == "classes" and (data.classes or data.regression):
        _name_classes(config, data, has_own_loss)
    if data.special_tokens and getattr(config.get_text_config(), "pad_token_id", None) is None:
        config.get_text_config().pad_token_id = data.special_tokens["pad_token_id"]
    config.architectures = [type(model).__name__]
    generation = getattr(model, "generation_config", None) if model.can_generate() else None

    def save_config(folder: Path) -> None:
        config.to_json_file(folder / "config.json")
        if generation is not None:
            generation.to_json_file(folder / "generation_config.json")
        if data.has_plain_bytes:
            save_byte_tokenizer(folder, data.chat_template)

    return save_config


def _name_classes(config: Any, data: DataShape, has_own_loss: bool) -> None:
    """A user's loss may read the outputs in any way, such as one logit for two classes."""
    wanted, named = len(data.classes) or 1, copy.deepcopy(config)
    if config.num_labels == wanted and name_classes(named, data) is None:
        config.id2label, config.label2id = named.id2label, named.label2id
        # Where it is unset, a class id as the label decides.
        if not has_own_loss and (data.regression or data.multi_label or config.problem_type):
            config.problem_type = named.problem_type
    elif has_own_loss:
        return
    elif config.num_labels == wanted:
        raise UserError(
            "model.factory: the model knows these classes in another order. Name it in model.hf, "
            f"which reorders its head, or build it with the order {', '.join(data.classes)}."
        )
    elif data.regression or config.num_labels < wanted:
        raise UserError(
            f"model.factory: the data needs {wanted} outputs, and the model has {config.num_labels}. "
            f"Build it with num_labels={wanted}."
        )
