"""A model that a user's factory wrapped with peft, in any of its methods."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardtrain.extras import require


def is_from_peft(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def adapter_keys(model: Any, shapes: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """For each key that peft would save, its tensor among `shapes`. Nothing, if peft would compute some."""
    state = {name: torch.empty(tuple(shape), device="meta") for name, shape in shapes.items()}
    names = {tensor: name for name, tensor in state.items()}
    saved = require("peft", "hf").get_peft_model_state_dict(
        model, state, model.active_adapter, save_embedding_layers=False
    )
    return {key: names[x] for key, x in saved.items()} if all(x in names for x in saved.values()) else {}


def save_adapter_config(model: Any, folder: Path) -> None:
    model.active_peft_config.save_pretrained(str(folder))
