"""From a chat's images to what the model takes: tokens in the text, and tensors in the batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from shardtrain.config.problems import counted
from shardtrain.data.formats.chat.image_files import name_of, read_image
from shardtrain.data.formats.chat.image_rows import RowImage
from shardtrain.data.formats.chat.messages import IMAGE
from shardtrain.data.formats.chat.rendering import Text
from shardtrain.data.formats.chat.samples import (
    AnyChat,
    PlacedImage,
    collate_chats,
    images_of,
)
from shardtrain.data.formats.chat.template import Template, Turn
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import NO_LOSS
from shardtrain.errors import UserError
from shardtrain.hf.processor import Processor
from shardtrain.hf.towers import BLANK_AT

Expansions = Callable[[tuple[tuple[int, int], ...]], list[str]]


class Vision:
    """What turns images into a model's inputs. Called with chats, it makes their batch."""

    def __init__(self, processor: Processor, tokenizer: Tokenizer, longest_side: int | None) -> None:
        self.processor, self.longest_side = processor, longest_side
        self.template = tokenizer.recipe_template or processor.template or tokenizer.chat_template
        if tokenizer.encode([processor.blank_text])[0].tolist() != processor.blank_ids:
            raise UserError(
                f"data.tokenizer: it gives an image other tokens than the processor of {processor.source} "
                "does. Use that model's own tokenizer."
            )
        self.padding = min(set(range(len(processor.reserved) + 1)) - processor.reserved.keys())

    def __call__(self, chats: Sequence[AnyChat]) -> dict[str, Any]:
        return self.added_to(collate_chats(chats), [images_of(chat) for chat in chats])

    def added_to(self, batch: Mapping[str, Any], images: Sequence[Sequence[PlacedImage]]) -> dict[str, Any]:
        """A batch of tokens and targets, with what each row's images add to it.

        One that has no image gets a blank after its end, where no token with a loss can see it: a sharded
        engine's collectives need every rank to run the same modules, the vision tower among them.
        """
        ids_BT, changed = self.without_strays(batch["input_ids"], images), {}
        if not any(images):
            width, blank = ids_BT.shape[1], torch.tensor(self.processor.blank_ids)
            ids_BT = F.pad(ids_BT, (0, len(blank)), value=self.padding)
            ids_BT[0, width:], targets_BT = blank, F.pad(batch["targets"], (0, len(blank)), value=NO_LOSS)
            scored = (targets_BT != NO_LOSS).flatten().nonzero().flatten()
            changed = {"targets": targets_BT, "scored": scored, BLANK_AT: torch.tensor(width)}
        return {**batch, "input_ids": ids_BT} | changed | self.inputs(ids_BT, images)

    def without_strays(self, ids_BT: torch.Tensor, images: Sequence[Sequence[PlacedImage]]) -> torch.Tensor:
        """Padding, or a token that the model wrote, must not be taken for an image's."""
        is_stray_BT = torch.isin(ids_BT, torch.tensor(list(self.processor.reserved)))
        for is_stray_T, own in zip(is_stray_BT, images, strict=True):
            for image in own:
                is_stray_T[image.start : image.stop] = False
        return ids_BT.masked_fill(is_stray_BT, self.padding)

    def inputs(
        self, ids_BT: torch.Tensor, images: Sequence[Sequence[PlacedImage]]
    ) -> dict[str, torch.Tensor]:
        """What the model takes beside these tokens, given each row's images."""
        decoded = self.decoded(image for own in images for image in own)
        return self.processor.inputs(ids_BT, [[decoded[image.key] for image in own] for own in images])

    def expanded(self, text: Text, expansions: Expansions | None = None) -> Text:
        """`text` has `RowImage`s. Each is decoded, so that none fails later, and gets its tokens."""
        where, placeholder = next((image.where for image in text.images), ""), self.processor.placeholder
        if not text.images:
            return text
        try:
            if (shown := text.text.count(placeholder)) != len(text.images):
                raise UserError(
                    f"the chat has {counted(len(text.images), 'image')}, and the chat template writes "
                    f"{placeholder} for {shown}. Use a template that renders each part of type `image`."
                )
            images = [self._checked(image.content) for image in text.images]
            written = (expansions or self.processor.expansions)(tuple(image.size for image in images))
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        return _written_out(text, placeholder, images, written)

    def require_plain(self, text: str, where: str) -> None:
        """The model would look for an image's features wherever it finds one of these tokens."""
        for token in filter(
            text.__contains__, (self.processor.placeholder, *self.processor.reserved.values())
        ):
            raise UserError(f"{where}: the text holds {token}, which the model keeps for images. Remove it.")

    def blank(self) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """As a prompt of its own."""
        image, ids = self.processor.blank, self.processor.blank_ids
        return ids, (PlacedImage(image, 0, image.size, 0, len(ids)),)

    def question(
        self, tokenizer: Tokenizer, turns: list[Turn], images: Sequence[Path], where: str
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """The tokens that ask for a reply to these turns, and the images, which begin the last one."""
        self.require_plain("".join(turn["content"] for turn in turns), where)
        turns = [*turns[:-1], turns[-1] | {"content": IMAGE * len(images) + turns[-1]["content"]}]
        rendered = Template(tokenizer, self.template, with_images=True).render(turns, {}, prompt=True)
        asked = self.expanded(Text(rendered, [], tuple(RowImage(where, image) for image in images)))
        ((ids, ends),) = tokenizer.encode_with_ends([asked.text])
        return ids.tolist(), in_tokens(asked, ends)

    def decoded(self, images: Iterable[PlacedImage]) -> dict[int, Any]:
        """Each once, by its key."""
        return {key: self._decoded(image) for key, image in {image.key: image for image in images}.items()}

    def _checked(self, content: Path | bytes) -> PlacedImage:
        decoded, key = read_image(content, self.longest_side)
        return PlacedImage(content, key, decoded.size, 0, 0)

    def _decoded(self, image: PlacedImage) -> Any:
        if not isinstance(image.content, bytes) and not hasattr(image.content, "read_bytes"):
            return image.content
        decoded, key = read_image(image.content, self.longest_side)
        if key != image.key:
            raise UserError(f"data: {name_of(image.content)} has changed since the run began. Put it back.")
        return decoded


def _written_out(
    text: Text, placeholder: str, images: Sequence[PlacedImage], expansions: Sequence[str]
) -> Text:
    """With each placeholder written out as the processor would, and the images placed by their characters."""
    expanded, *pieces = text.text.split(placeholder)
    trained, placed = text.trained, []
    for image, expansion, piece in zip(images, expansions, pieces, strict=True):
        start, growth = len(expanded), len(expansion) - len(placeholder)
        trained = [(a + growth * (a > start), b + growth * (b > start)) for a, b in trained]
        placed.append(image._replace(start=start, stop=start + len(expansion)))
        expanded += expansion + piece
    return Text(expanded, trained, tuple(placed))


def in_tokens(text: Text, ends: np.ndarray) -> tuple[PlacedImage, ...]:
    """The images of an expanded text, placed by its tokens, each of which `ends` at a character."""
    spans = (np.searchsorted(ends, (image.start, image.stop), "right").tolist() for image in text.images)
    return tuple(image._replace(start=a, stop=b) for image, (a, b) in zip(text.images, spans, strict=True))
