"""One image on its way to a model: decoding, augmentation, and the model's own preprocessing."""

import json
import math
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hub import hub_turn, split_revision
from shardtrain.storage import path_or_file

_SMALLEST_CROP = 0.5  # of the area
_MOST_STRETCH = 4 / 3


def decode(path: Path) -> Any:
    """An upright Pillow image in RGB."""
    pillow = require("PIL.Image", "vision")
    try:
        with path_or_file(path) as source, pillow.open(source) as stored:
            return upright(stored)
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise UserError(f"{path}: cannot be read as an image ({error}). Replace or remove it.") from error


def upright(stored: Any) -> Any:
    """A Pillow image, decoded, turned as its camera says, and in RGB."""
    image = require("PIL.ImageOps", "vision").exif_transpose(stored)
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = require("PIL.Image", "vision").fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def resized(image: Any, size: tuple[int, int], box: tuple[float, ...] | None = None) -> Any:
    return image.resize(size, require("PIL.Image", "vision").Resampling.BILINEAR, box)


def augmented(image: Any, changes: Collection[str]) -> Any:
    """Of the same size. It draws from NumPy's global generator."""
    if "crop" in changes:
        area = np.random.uniform(_SMALLEST_CROP, 1)
        stretch = _MOST_STRETCH ** np.random.uniform(-1, 1)
        shares = np.minimum(1, [math.sqrt(area * stretch), math.sqrt(area / stretch)])
        corner = np.random.uniform(0, 1 - shares)
        box = np.minimum(1, [corner, corner + shares]) * image.size
        image = resized(image, image.size, tuple(box.flatten().tolist()))
    if "flip" in changes and np.random.random_sample() < 0.5:
        image = require("PIL.ImageOps", "vision").mirror(image)
    return image


def open_processor(name: str, key: str, trust_remote_code: bool) -> Any:
    """Always Pillow's, so that the pixels do not depend on whether torchvision is installed."""
    transformers, _ = require("transformers", "hf"), require("PIL", "vision")
    try:
        repository, revision = split_revision(name)
        with hub_turn(name, "image processor") as local:
            return transformers.AutoImageProcessor.from_pretrained(
                repository,
                revision=revision,
                backend="pil",
                trust_remote_code=trust_remote_code,
                local_files_only=local,
            )
    except Exception as error:  # the hub client and the processors each have their own types
        raise UserError(
            f"{key}: cannot load an image processor from {name}: {textwrap.shorten(str(error), 200)} "
            "Name an image model, or one with the preprocessing to use in data.image_processor."
        ) from error


def save_plain_processor(folder: Path, side: int) -> None:
    """Resizing to a square and dividing by 255, in transformers' words."""
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": side, "width": side},
        "do_convert_rgb": True,
        "do_normalize": False,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
