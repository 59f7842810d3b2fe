"""The transformers model that writes text for a saved config."""

from collections.abc import Mapping
from typing import Any

import torch

from shardtrain.extras import require
from shardtrain.hf.heads import CAUSAL_LM, SEQ2SEQ, as_named
from shardtrain.hf.towers import for_sound, other_modalities, remove_towers


def weightless_writer(config: Any, generation: Mapping[str, Any] | None, sees_images: bool = False) -> Any:
    """None, if the config is of a model that writes no text."""
    transformers = require("transformers", "hf")
    kind = SEQ2SEQ if getattr(config, "is_encoder_decoder", False) else as_named(CAUSAL_LM, config)
    named = getattr(transformers, (config.architectures or [config.model_type])[0], None)
    if not kind.takes(config) or (named and not named.can_generate()):
        return None
    with require("accelerate", "hf").init_empty_weights():
        model = getattr(transformers, kind.auto_class).from_config(config, dtype=torch.float32)
    model.tie_weights()
    remove_towers(model, for_sound(model) if sees_images else other_modalities(model))
    if generation:
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model


def silence_warnings() -> None:
    require("transformers", "hf").logging.set_verbosity_error()
