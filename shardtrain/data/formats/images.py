"""The `images` format: a folder for each class."""

import hashlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardtrain.config.schema.data import DataConfig, Files
from shardtrain.data.formats.base import Format, Purpose
from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing import pictures
from shardtrain.data.preparing.cache import ArrayFile, CacheEntry, Writer, cached
from shardtrain.data.preparing.files import (
    OTHER_KIND,
    Selection,
    entries,
    files_under,
    is_clutter,
    matches,
    signature,
    total_bytes,
)
from shardtrain.data.preparing.progress import progress
from shardtrain.data.preparing.selections import HELD_OUT_NAMES, TRAINING_NAMES
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import Collate, Corpus, Samples, content_hash
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf.processor import has_processor
from shardtrain.storage import is_url
from shardtrain.terminal import log

_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_SUFFIXES = (
    *_JPEG_SUFFIXES,
    ".png",
    ".avif",
    ".bmp",
    ".gif",
    ".pbm",
    ".pgm",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
_ADVICE = "Give a folder that has a folder of images for each class."
_IMAGES_AT_ONCE = 256


@dataclass(frozen=True)
class Images:
    """Resized once, and read from the cache."""

    pixels: ArrayFile
    labels: np.ndarray
    side: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        label, size = int(self.labels[index]), 3 * self.side**2
        return self.pixels[index * size : (index + 1) * size].reshape(3, self.side, self.side), label


@dataclass(frozen=True)
class ImageFiles:
    """Decoded when they are fetched, for a processor: at its sizes, a cache would outgrow the files."""

    paths: list[Path]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return pictures.decode(self.paths[index]), int(self.labels[index])


@dataclass(frozen=True)
class Augmented:
    images: Samples
    changes: list[str]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self.images[index]
        if not isinstance(image, np.ndarray):
            return pictures.augmented(image, self.changes), label
        image = require("PIL.Image", "vision").fromarray(image.transpose(1, 2, 0))
        return _channels_first(pictures.augmented(image, self.changes)), label


class ImageFormat(Format):
    suffixes = _SUFFIXES
    holds_tokens = False
    classes: list[str]

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, purpose: Purpose) -> None:
        super().__init__(config, tokenizer, purpose)
        self._class_of: dict[str, dict[Path, str]] = {}
        self._processor = self._open_processor()
        self.draws, self.image_size = bool(config.augment), None if self._processor else config.image_size

    def select(self, files: Files, key: str) -> Selection:
        selection = Selection(key)
        class_of = self._class_of[key] = {}
        for entry in entries(files):
            if entry.startswith(("hf:", "builtin:")) and not is_url(entry):
                raise UserError(f"{key}: the `images` format reads folders, not {entry}.")
            for match in matches(entry, key):
                class_of |= _images_in(match, selection)
        if not class_of:
            raise UserError(f"{key}: holds no image. {_ADVICE}")
        selection.sources = list(class_of)
        selection.skipped = {path: why for path, why in selection.skipped.items() if path not in class_of}
        return selection

    def survey(self, training: list[tuple[Any, Selection]]) -> None:
        self.classes = sorted({name for _, selection in training for name in self._names(selection)})
        if len(self.classes) == 1:
            raise UserError(f"data.train: all images are of one class, '{self.classes[0]}'. {_ADVICE}")

    def open(self, selection: Selection) -> Corpus:
        key, names, side = selection.key, self._names(selection), self.image_size
        label_of = {name: label for label, name in enumerate(self.classes)}
        if unknown := sorted(set(names) - set(self.classes)):
            raise UserError(
                f"{key}: the class '{unknown[0]}' has no folder in the training data. Add or remove it."
            )
        labels = np.array([label_of[name] for name in names])
        if side is None:
            entry = self._each_once(selection, "Checking", "checksums", _checksum)
        else:
            entry = self._each_once(selection, "Resizing", "pixels", partial(_square, side=side))
        return Corpus(
            Images(entry.arrays["pixels"], labels, side) if side else ImageFiles(selection.paths, labels),
            f"{entry.digest}-{content_hash(labels)}",
            counts={f"images of {name}": count for name, count in sorted(Counter(names).items())},
        )

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        content = samples.paths[index].read_bytes() if isinstance(samples, ImageFiles) else samples[index][0]
        return (key := key_of(content)), key

    def augmented(self, samples: Samples) -> Samples:
        return Augmented(samples, list(self.config.augment)) if self.config.augment else samples

    def save_preprocessing(self, folder: Path) -> None:
        if self._processor:
            self._processor.save_pretrained(folder)
        elif (folder / "config.json").exists():
            pictures.save_plain_processor(folder, self.config.image_size)

    @property
    def collate(self) -> Collate:
        return partial(collate_processed, processor=self._processor) if self._processor else collate_images

    def _open_processor(self) -> Any:
        config, model = self.config, self.purpose.model
        if not (name := config.image_processor or model.source):
            return None
        # A hub id is taken to have one, and loading it says if not.
        if not config.image_processor and Path(name).is_dir() and not has_processor(name):
            log.warning(
                f"model.hf: {name} has no image processor, so images are resized to data.image_size and "
                "scaled from 0 to 1. If it was trained otherwise, give data.image_processor."
            )
            return None
        key = "data.image_processor" if config.image_processor else "model.hf"
        processor = pictures.open_processor(name, key, model.trust_remote_code)
        if config.image_size != DataConfig.model_fields["image_size"].default:
            raise UserError(
                f"data.image_size: the image processor of {name} decides the size. Remove this key."
            )
        return processor

    def _each_once(
        self, selection: Selection, action: str, name: str, prepare: Callable[[Path], np.ndarray]
    ) -> CacheEntry:
        paths, title = selection.paths, f"{action} {selection.key}"

        def build(writer: Writer) -> dict[str, Any]:
            with progress(title, total_bytes(paths)) as advance, ThreadPoolExecutor() as threads:
                for first in range(0, len(paths), _IMAGES_AT_ONCE):
                    some = paths[first : first + _IMAGES_AT_ONCE]
                    for values in threads.map(prepare, some):
                        writer.append(name, values)
                    advance(total_bytes(some))
            return {}

        return cached(self.config, "images", [signature(paths), self.image_size], build)

    def _names(self, selection: Selection) -> list[str]:
        return [self._class_of[selection.key][path] for path in selection.paths]


def _images_in(match: Path, selection: Selection) -> dict[Path, str]:
    """Each image, and the name of its class. What is left out is noted in `selection`."""
    files = files_under(match) if match.is_dir() else [match]
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    selection.skipped |= {path: OTHER_KIND for path in files if path.suffix.lower() not in _SUFFIXES}
    class_of = {path: path.relative_to(match).parts[0] for path in images if match not in (path, path.parent)}
    if not class_of:  # a glob such as `pets/*` matches the classes' own folders
        return {path: path.parent.name for path in images}

    _refuse_splits(match, class_of, selection.key)
    selection.skipped |= {path: "outside any class's folder" for path in images if path not in class_of}
    folders = {path.name for path in match.iterdir() if path.is_dir() and not is_clutter(path.name)}
    if empty := sorted(folders - set(class_of.values())):
        log.warning(
            f"{selection.key}: no class is made of {', '.join(empty)} in {match}: "
            f"no file there ends in {', '.join(_SUFFIXES)}."
        )
    return class_of


def _refuse_splits(folder: Path, class_of: dict[Path, str], key: str) -> None:
    names = set(class_of.values())
    splits = sorted(name for name in names if name.lower() in TRAINING_NAMES | HELD_OUT_NAMES)
    # A train can also be a class, but then its images lie directly in its folder.
    nested = {name for path, name in class_of.items() if name in splits and path.parent.parent != folder}
    if len(splits) == len(names) or len(nested) > 1:
        training = next((name for name in splits if name.lower() in TRAINING_NAMES), splits[0])
        raise UserError(
            f"{key}: the folders in {folder} are splits ({', '.join(splits)}), not classes. "
            f"Give one, such as {folder / training}, as data.train, and another as data.eval."
        )


def collate_images(samples: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = zip(*samples, strict=True)
    return torch.from_numpy(np.array(pixels, np.float32)).div_(255), torch.tensor(labels)


def collate_processed(samples: list[tuple[Any, int]], processor: Any) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = zip(*samples, strict=True)
    pixels = [processor(image, return_tensors="pt")["pixel_values"][0] for image in images]
    if len({image.shape for image in pixels}) > 1:
        raise UserError("data.image_processor: the images differ in size after it. Name one that crops them.")
    return torch.stack(pixels), torch.tensor(labels)


def _channels_first(image: Any) -> np.ndarray:
    return np.asarray(image).transpose(2, 0, 1)


def _square(path: Path, side: int) -> np.ndarray:
    return _channels_first(pictures.resized(pictures.decode(path), (side, side)))


def _checksum(path: Path) -> np.ndarray:
    """Decoding it now also finds a broken file before training does."""
    pictures.decode(path)
    return np.frombuffer(hashlib.sha256(path.read_bytes()).digest()[:8], np.uint8)
