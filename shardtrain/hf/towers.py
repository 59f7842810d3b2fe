"""The parts of a multimodal model that text does not pass through, such as its vision tower."""

from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from shardtrain.errors import UserError
from shardtrain.extras import require


class AbsentTower(nn.Module):
    """Stands where a tower was. Its weights go from their files to the export, and never to a device."""

    def forward(self, *_: object, **__: object) -> NoReturn:
        raise UserError("data: the model was built for text alone. For other inputs, give data.factory.")


def language_model_path(model: Any) -> str | None:
    """None unless the model is a language model with other modalities around it."""
    text = model.config.get_text_config()
    if type(text) is type(model.config) or getattr(model.config, "is_encoder_decoder", False):
        return None
    return next((path for path, part in _models_in(model) if type(part.config) is type(text)), None)


def other_modalities(model: Any) -> list[str]:
    """The modules beside the language model: the towers, and the projectors between them and it."""
    if (language_model := language_model_path(model)) is None:
        return []
    parent = language_model.rpartition(".")[0]
    for_text = {
        model.get_submodule(language_model),
        model.get_input_embeddings(),
        model.get_output_embeddings(),
    }
    return [
        f"{parent}.{name}".lstrip(".")
        for name, child in model.get_submodule(parent).named_children()
        if for_text.isdisjoint(child.modules())
        and (parent or next(_models_in(child), None))  # or it may be a head
    ]


def remove_towers(model: Any) -> None:
    """The projectors are small, and some models pass text through them. They stay, frozen."""
    for path in other_modalities(model):
        (part := model.get_submodule(path)).requires_grad_(False)
        if next(_models_in(part), None):
            model.set_submodule(path, AbsentTower())


def absent_towers(model: nn.Module) -> tuple[str, ...]:
    """What the names of their tensors begin with."""
    return tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, AbsentTower))


def _models_in(module: nn.Module) -> Iterator[tuple[str, Any]]:
    kind = require("transformers", "hf").PreTrainedModel
    return ((path, part) for path, part in module.named_modules() if isinstance(part, kind))
