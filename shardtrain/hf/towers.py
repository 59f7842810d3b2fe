"""The parts of a multimodal model that text does not pass through, such as its vision tower."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from torch import nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.traits import text_config, without_peft

BLANK_AT = "blank_image_at"  # in a batch whose only image is a blank one: the column at which that starts


class AbsentTower(nn.Module):
    """Stands where a tower was. Its weights go from their files to the export, and never to a device."""

    def forward(self, *_: object, **__: object) -> NoReturn:
        raise UserError(
            "model: its towers were left off the device, because the data looked like text alone. To give it "
            "other inputs, set model.keep_towers: true."
        )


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


def idle_parts(model: Any, config: ModelConfig, data: DataShape) -> list[str]:
    """Those of its other modalities that this data has no use for."""
    if config.keep_towers or not (paths := other_modalities(model)):
        return []
    if data.chats_have_images:
        return for_sound(model)
    return paths if data.vocab_size is not None or data.is_text_alone() else []


def for_sound(model: Any) -> list[str]:
    """A vision tower may declare sound too, when it inherits the whole model's modalities."""

    def listens(part: nn.Module) -> bool:
        sees = model.get_encoder("image") in part.modules()
        return not sees and any("audio" in each.input_modalities for _, each in _models_in(part))

    return [path for path in other_modalities(model) if listens(model.get_submodule(path))]


def remove_towers(model: Any, paths: list[str]) -> None:
    """The projectors among `paths` are small, and some models pass text through them. They stay, frozen."""
    for path in paths:
        (part := model.get_submodule(path)).requires_grad_(False)
        if next(_models_in(part), None):
            model.set_submodule(path, AbsentTower())


def takes_images(model: Any) -> bool:
    return "image" in getattr(model, "input_modalities", ())


def language_model_beside_images(model: Any) -> tuple[Any, Any] | None:
    """With a vision tower: the module that puts its features among the tokens, and the language model."""
    model = without_peft(model)
    if not takes_images(model) or absent_towers(model.get_encoder("image")):
        return None
    path = language_model_path(model)
    return (model.get_submodule(path.rpartition(".")[0]), model.get_submodule(path)) if path else None


def steady_towers(model: Any) -> None:
    """Turns their dropout off, and has BatchNorm use its stored statistics.

    Their rows are images and not samples, so either would make a sample's loss depend on the others' images.
    """
    for path in other_modalities(model):
        model.get_submodule(path).eval()


def tower_parameters(model: Any) -> set[str]:
    """All that are not its language model's: the projectors' too, and such as an image's line break."""
    base = without_peft(model)
    if not text_config(base) or (path := language_model_path(base)) is None:
        return set()
    parts = base.get_submodule(path), base.get_input_embeddings(), base.get_output_embeddings()
    of_text = {id(parameter) for part in filter(None, parts) for parameter in part.parameters()}
    return {name for name, parameter in model.named_parameters() if id(parameter) not in of_text}


def kept_busy(model: Any, batch: Any) -> set[str]:
    """The parameters that a blank image reaches. If their gradient stays zero, they count as unused, and the
    optimizer leaves them alone, as it would if the blank were not there."""
    return tower_parameters(model) if isinstance(batch, Mapping) and BLANK_AT in batch else set()


def leave_unused(model: Any, batches: Sequence[Any]) -> None:
    """For a plain loop, after the backward passes over these batches: what `kept_busy` is for an engine."""
    for name in set.intersection(*(kept_busy(model, batch) for batch in batches)) if batches else ():
        if (parameter := model.get_parameter(name)).grad is not None and not parameter.grad.any():
            parameter.grad = None


def absent_towers(model: nn.Module) -> tuple[str, ...]:
    """What the names of their tensors begin with."""
    return tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, AbsentTower))


def _models_in(module: nn.Module) -> Iterator[tuple[str, Any]]:
    kind = require("transformers", "hf").PreTrainedModel
    return ((path, part) for path, part in module.named_modules() if isinstance(part, kind))
