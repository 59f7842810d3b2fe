"""A multimodal model's own processor: the tokens that stand for an image, and the image's tensors."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardtrain.errors import ShardtrainError, UserError, first_line
from shardtrain.extras import require
from shardtrain.hf import reloading
from shardtrain.hf.companions import copy_processor_files
from shardtrain.hf.files import fetch, read_json
from shardtrain.hub import hub_turn, split_revision

_FILES = ("processor_config.json", "preprocessor_config.json")
_OFFSETS = "text_replacement_offsets"
_BLANK_SIZE = (56, 56)

_in_this_process: WeakValueDictionary[str, "Processor"] = WeakValueDictionary()


def has_processor(source: str) -> bool:
    if any(fetch(source, name) for name in _FILES):
        return True
    config = fetch(source, "config.json")
    return config is not None and "pretrained_cfg" in read_json(config)  # as timm keeps it


class Processor:
    """Always with Pillow's image processor, so that the pixels do not depend on torchvision being there.

    `settings` replace that one's own.
    """

    def __init__(self, source: str, settings: Mapping[str, Any], trust_remote_code: bool) -> None:
        self.source, self._settings, self._is_trusted = source, dict(settings), trust_remote_code
        try:
            self._loaded = _load(source, self._settings, trust_remote_code)
            self.placeholder: str = self._loaded.image_token
            """What a chat template writes for an image."""
            self.blank = _white(_BLANK_SIZE)
            self._blank = self._call([[self.blank]])
            self.blank_text: str = self._blank[_OFFSETS][0][0]["replacement"]
            self.blank_ids: list[int] = self._blank["input_ids"][0]
            if others := [name for name in self._blank if not _is_understood(name, self._blank[name])]:
                raise ValueError(f"its {others[0]} depends on the text around an image")
        except ShardtrainError:
            raise
        except Exception as error:  # the hub client and the processors each have their own types
            reason = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
            raise UserError(
                f"{source} has no processor that can put images in a chat "
                f"({reason}). A recipe can name another in data.image_processor."
            ) from error
        _in_this_process[repr(self.__reduce__()[1])] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A batch of prompts refers to it, and should not bring a tokenizer from its worker each time."""
        return _found_again, (self.source, self._settings, self._is_trusted)

    @property
    def template(self) -> str | None:
        template = self._loaded.chat_template
        return template.get("default") if isinstance(template, Mapping) else template

    @cached_property
    def reserved(self) -> dict[int, str]:
        """The tokens, by their ids, in whose place the model puts features. No text may have them."""
        loaded = self._loaded
        ids = (*loaded.image_token_ids, *loaded.video_token_ids, *loaded.audio_token_ids)
        return {token: loaded.tokenizer.decode([token]) for token in ids if token is not None}

    def identity(self) -> Any:
        return [self._loaded.to_json_string(), self.template]

    def expansions(self, sizes: Sequence[tuple[int, int]]) -> list[str]:
        """For the images of one chat, the text that takes the place of each placeholder."""
        try:
            return [found["replacement"] for found in self._call([list(map(_white, sizes))])[_OFFSETS][0]]
        except Exception as error:  # it can raise anything, as for too narrow an image
            raise UserError(f"the model's processor refuses an image: {first_line(error)}") from error

    def inputs(self, ids_BT: Tensor, images: Sequence[Sequence[Any]]) -> dict[str, Tensor]:
        """What the model takes beside these tokens, for each row's Pillow images or else the blank."""
        output = self._call([list(own) for own in images if own]) if any(images) else self._blank
        tensors = {name: _in_fp32(value) for name, value in output.items() if isinstance(value, Tensor)}
        return tensors | _token_types(output, ids_BT)

    def save(self, folder: Path) -> None:
        """The source's own files, with the settings that differ."""
        copy_processor_files(self.source, folder)
        for name, section in zip(_FILES, ("image_processor", None), strict=True):
            if self._settings and (file := folder / name).exists():
                content = json.loads(file.read_bytes())
                (content.get(section, {}) if section else content).update(self._settings)
                file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def _call(self, images: list[list[Any]]) -> Any:
        """On placeholders alone: the chat around them has been tokenized, once and for all."""
        return self._loaded(
            text=[self.placeholder * len(own) for own in images],
            images=images,
            text_kwargs={"add_special_tokens": False, "padding": False, "return_tensors": None},
            return_text_replacement_offsets=True,
            images_kwargs={"return_tensors": "pt"},
        )


def _found_again(*arguments: Any) -> Processor:
    return _in_this_process.get(repr(arguments)) or Processor(*arguments)


def _in_fp32(tensor: Tensor) -> Tensor:
    """Llama 4's pixels come in bf16, whatever the type of the passes."""
    return tensor.float() if tensor.is_floating_point() else tensor


def _token_types(output: Mapping[str, Any], ids_BT: Tensor) -> dict[str, Tensor]:
    """Which tokens belong to an image, under the name that the model has for it."""
    fields = {}
    for name in [name for name in output if name.endswith("token_type_ids")]:
        fields[name] = types_BT = torch.zeros_like(ids_BT)
        for token, kind in set(zip(chain(*output["input_ids"]), chain(*output[name]), strict=True)):
            if kind:
                types_BT[ids_BT == token] = kind
    return fields


def _is_understood(name: str, value: Any) -> bool:
    of_text = name in ("input_ids", "attention_mask", _OFFSETS) or name.endswith("token_type_ids")
    return of_text or isinstance(value, Tensor)


def _white(size: tuple[int, int]) -> Any:
    return require("PIL.Image", "vision").new("RGB", size, "white")


def _load(source: str, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    require("transformers", "hf"), require("PIL", "vision")
    name, revision = split_revision(source)
    with hub_turn(source, "processor") as local:
        where = {"revision": revision, "trust_remote_code": trust_remote_code, "local_files_only": local}
        processor = reloading.load_processor(name, settings, **where)
    known = processor.image_processor.valid_kwargs.__annotations__
    for key in settings.keys() - known.keys():
        raise UserError(f"data.image_args.{key}: {source} has no such setting, only: {', '.join(known)}.")
    return processor
