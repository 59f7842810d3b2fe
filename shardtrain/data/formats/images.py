"""The `images` format: a folder for each class, decoded and resized once."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardtrain.config.schema.data import DataConfig, Files
from shardtrain.data.formats.base import Format
from shardtrain.data.preparing.cache import ArrayFile, Writer, cached
from shardtrain.data.preparing.files import entries, files_under, matches, signature, total_bytes
from shardtrain.data.preparing.progress import progress
from shardtrain.data.samples import Collate, Corpus, content_hash
from shardtrain.errors import UserError
from shardtrain.extras import require

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_IMAGES_AT_ONCE = 256


@dataclass(frozen=True)
class Images:
    pixels: ArrayFile
    labels: np.ndarray
    side: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        label, size = int(self.labels[index]), 3 * self.side**2
        return self.pixels[index * size : (index + 1) * size].reshape(3, self.side, self.side), label


class ImageFormat(Format):
    holds_tokens = False
    classes: list[str]

    def survey(self, training: Mapping[str, Files]) -> None:
        self._found = {key: find_images(files, key) for key, files in training.items()}
        self.classes = class_names(list(self._found.values()))

    def open(self, files: Files, key: str) -> Corpus:
        images = self._found.get(key) or find_images(files, key)
        return open_image_corpus(images, self.classes, key, self.config)

    @property
    def collate(self) -> Collate:
        return collate_images


def find_images(files: Files, key: str) -> dict[Path, str]:
    """Each image, and the name of its class."""
    found: dict[Path, str] = {}
    for entry in entries(files):
        if entry.startswith(("hf:", "builtin:")):
            raise UserError(f"{key}: the `images` format reads folders, not {entry}.")
        for match in matches(entry, key):
            images = files_under(match, _SUFFIXES) if match.is_dir() else [match]
            in_classes = {
                path: path.relative_to(match).parts[0] for path in images if match not in (path, path.parent)
            }
            # A glob such as `pets/*` matches the classes' own folders.
            found |= in_classes or {
                path: path.parent.name for path in images if path.suffix.lower() in _SUFFIXES
            }
    if not found:
        raise UserError(f"{key}: holds no image. Give a folder that has a folder of images for each class.")
    return found


def class_names(sources: list[dict[Path, str]]) -> list[str]:
    classes = sorted({name for images in sources for name in images.values()})
    if len(classes) == 1:
        raise UserError(
            f"data.train: all images are of one class, '{classes[0]}'. "
            "Give a folder that has a folder of images for each class."
        )
    return classes


def open_image_corpus(images: dict[Path, str], classes: list[str], key: str, config: DataConfig) -> Corpus:
    label_of = {name: label for label, name in enumerate(classes)}
    if unknown := sorted(set(images.values()) - set(classes)):
        raise UserError(
            f"{key}: the class '{unknown[0]}' has no folder in the training data. Add or remove it."
        )
    labels, paths = np.array([label_of[name] for name in images.values()]), list(images)

    def build(writer: Writer) -> dict[str, Any]:
        with progress(f"Resizing {key}", total_bytes(paths)) as advance, ThreadPoolExecutor() as threads:
            for first in range(0, len(paths), _IMAGES_AT_ONCE):
                some = paths[first : first + _IMAGES_AT_ONCE]
                for pixels in threads.map(partial(_decode, side=config.image_size), some):
                    writer.append("pixels", pixels)
                advance(total_bytes(some))
        return {}

    entry = cached(config, "images", [signature(paths), config.image_size], build)
    return Corpus(
        Images(entry.arrays["pixels"], labels, config.image_size), f"{entry.digest}-{content_hash(labels)}"
    )


def collate_images(samples: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = zip(*samples, strict=True)
    return torch.from_numpy(np.array(pixels, np.float32)).div_(255), torch.tensor(labels)


def _decode(path: Path, side: int) -> np.ndarray:
    pillow, operations = require("PIL.Image", "vision"), require("PIL.ImageOps", "vision")
    try:
        with pillow.open(path) as stored:
            image = operations.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # converting would clip it to white
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        resized = image.convert("RGB").resize((side, side), pillow.Resampling.BILINEAR)
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise UserError(f"{path}: cannot be read as an image ({error}). Replace or remove it.") from error
    return np.asarray(resized).transpose(2, 0, 1)
