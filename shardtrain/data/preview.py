"""Samples as the model reads them, in words."""

from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from shardtrain.config.problems import counted
from shardtrain.config.schema.data import DataConfig
from shardtrain.data.formats.chat.preference_rows import SIDES
from shardtrain.data.formats.chat.samples import ImageChat
from shardtrain.data.formats.prompts import Prompt
from shardtrain.data.loading.loader import EVALUATION, BatchIndices, Loader
from shardtrain.data.loading.stream_reader import StreamReader
from shardtrain.data.loading.workers import Workers
from shardtrain.data.preparing.tokenizer import ByteTokenizer, Tokenizer
from shardtrain.data.samples import NO_LOSS
from shardtrain.data.sources import Data

_VALUES_SHOWN = 8


class TextSpan(NamedTuple):
    text: str
    trained: bool


class Preview(NamedTuple):
    title: str
    runs: list[TextSpan]


def previews(data: Data, config: DataConfig, seed: int, *, held_out: bool, count: int) -> Iterator[Preview]:
    """Samples spread evenly over a split, or the first of a stream, each collated as a batch of one."""
    dataset = data.eval if held_out else data.train
    collate = (data.eval_collate if held_out else None) or data.collate
    loader = Loader(dataset, collate, config, seed, pin=False, draws=data.draws)
    epoch = EVALUATION if held_out else 1
    batches: Iterator[Any]
    if isinstance(dataset, IterableDataset):
        samples = StreamReader(loader, Workers(0), epoch, ahead=count).take(count)
        indices = list(range(len(samples)))
        batches = (loader.collated([sample], epoch, index) for index, sample in enumerate(samples))
    else:
        count = min(count, len(dataset))
        indices = [place * len(dataset) // count for place in range(count)]
        batches = loader.load((BatchIndices(epoch, [index]) for index in indices), Workers(0), ahead=1)

    # Without a tokenizer of its own, a file of ids or a user's dataset is not known to hold bytes.
    is_text = config.tokenizer or data.tokenized or not isinstance(data.tokenizer, ByteTokenizer)
    for index, batch in zip(indices, batches, strict=True):
        title = f"sample {index + 1:,}"
        if data.has_images and (chats := _chats_with_images(dataset[index])):
            for side, chat in chats.items():
                yield Preview(
                    f"{title}{side}{_sizes(chat.in_reply.tolist())}", list(_with_images(chat, data))
                )
        elif data.files_format and not config.collate and (pieces := data.files_format.shown(batch)):
            yield Preview(title, [TextSpan(*piece) for piece in pieces])
        elif config.format == "preferences" and not config.collate:
            for side, ids, trained in _replies(batch):
                yield Preview(f"{title}, {side}{_sizes(trained)}", list(_runs(ids, trained, data.tokenizer)))
        elif tokens := _tokens(batch):
            ids, trained = tokens
            title += _sizes(trained)
            yield Preview(title, list(_runs(ids, trained, data.tokenizer if is_text else None)))
        else:
            if data.classes and not config.collate:
                title += f": {data.classes[int(batch[1])]}"
            yield Preview(title, [TextSpan("\n".join(_described(batch, "batch")), trained=False)])


def _sizes(trained: list[bool]) -> str:
    return f": {len(trained):,} tokens, {sum(trained):,} with a loss"


def _chats_with_images(sample: Any) -> dict[str, ImageChat]:
    """By what their titles add."""
    if type(sample) is tuple and isinstance(sample[0], int):  # a mixture's, after the number of its format
        sample = sample[1]
    if isinstance(sample, Prompt) and sample.images:
        sample = ImageChat(np.array(sample.ids), np.zeros(len(sample.ids), bool), sample.images)
    if isinstance(sample, ImageChat):
        return {"": sample}
    pair = zip(SIDES, sample if isinstance(sample, tuple) else (), strict=False)
    return {f", {side}": chat for side, chat in pair if isinstance(chat, ImageChat)}


def _with_images(chat: ImageChat, data: Data) -> Iterator[TextSpan]:
    def text(start: int, stop: int) -> Iterator[TextSpan]:
        ids, trained = chat.tokens[start:stop].tolist(), chat.in_reply[start:stop].tolist()
        return _runs(ids, trained, data.tokenizer) if ids else iter(())

    shown = 0
    for content, _, (width, height), start, stop in chat.images:
        name = "from the row" if isinstance(content, bytes) else content.name
        yield from text(shown, start)
        yield TextSpan(f"[image {name}, {width}×{height}: {counted(stop - start, 'token')}]", trained=False)
        shown = stop
    yield from text(shown, len(chat.tokens))


def _replies(batch: Any) -> Iterator[tuple[str, list[int], list[bool]]]:
    """A preference's two rows, less the padding."""
    for side, ids, targets in zip(SIDES, batch["input_ids"].tolist(), batch["targets"], strict=True):
        trained = [False, *(targets != NO_LOSS).tolist()]
        length = 1 + max((place for place, has_loss in enumerate(trained) if has_loss), default=0)
        yield side, ids[:length], trained[:length]


def _tokens(batch: Any) -> tuple[list[int], list[bool]] | None:
    """The ids, and for each whether predicting it has a loss. None unless that is what the batch holds."""
    if not isinstance(batch, Mapping):
        return None
    inputs, targets = batch.get("input_ids"), batch.get("targets", batch.get("labels"))
    if not (isinstance(inputs, torch.Tensor) and isinstance(targets, torch.Tensor)):
        return None
    if inputs.ndim != 2 or inputs.shape != targets.shape:
        return None
    ids, wanted = inputs[0].tolist(), targets[0].tolist()
    if "targets" not in batch:  # transformers' labels, which the model shifts
        return ids, [False, *(label != NO_LOSS for label in wanted[1:])]
    trained = [False, *(target != NO_LOSS for target in wanted)]
    return ([*ids, wanted[-1]], trained) if trained[-1] else (ids, trained[:-1])


def _runs(ids: list[int], trained: list[bool], tokenizer: Tokenizer | None) -> Iterator[TextSpan]:
    if tokenizer is not None and not 0 <= min(ids) <= max(ids) < tokenizer.vocab_size:
        tokenizer = None
    stop, shown = 0, 0
    for has_loss, group in groupby(trained):
        stop += len(list(group))
        # From the start each time, since a tokenizer may drop the space that begins a piece.
        text = tokenizer.decode(ids[:stop]) if tokenizer else " ".join(map(str, ids[:stop]))
        if stop < len(ids):
            text = text.rstrip("\ufffd")  # a character whose other bytes are in the next run
        yield TextSpan(text[shown:], has_loss)
        shown = len(text)


def _described(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _described(item, f"{name}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(islice(value, _VALUES_SHOWN)):
            yield from _described(item, f"{name}[{index}]")
    elif isinstance(value, torch.Tensor):
        first = value.to_dense().flatten()[:_VALUES_SHOWN].tolist()
        values = ", ".join(f"{number:.4g}" if isinstance(number, float) else str(number) for number in first)
        more = ", ..." if value.numel() > _VALUES_SHOWN else ""
        yield f"{name}: {str(value.dtype).removeprefix('torch.')} {list(value.shape)}: {values}{more}"
    else:
        yield f"{name}: {value!r:.200}"
