"""An IterableDataset over several ranks: sharded exactly once, ended together, resumed exactly.

A stream is either *whole*, the same on every rank, or *sharded* by the user. From a whole stream every rank
reads each global batch and keeps its cuts, so the run does not depend on the rank count. From a sharded one,
every rank reads and keeps its share.
"""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from shardtrain.data.loading.loader import EVALUATION, Loader
from shardtrain.data.loading.stream_reader import LostPlace, StreamReader, splits_by_worker
from shardtrain.data.loading.user import call_factory
from shardtrain.data.loading.workers import Workers
from shardtrain.data.order.batches import BatchLayout, MicroBatch, PassRange, StepBatch, even_share
from shardtrain.data.samples import content_hash
from shardtrain.errors import UserError
from shardtrain.terminal import log

_SAMPLES_COMPARED = 32
_SAY_WHICH = "Set it to true if each rank's stream has its own samples, or to false if all have the same."

Bookmarks = Callable[[int, int], Any]  # gives what was stored for one of so many streams, or None


@dataclass(frozen=True)
class Position:
    epoch: int
    samples_seen: int
    sharded: bool
    read: list[int]
    """Samples taken in this epoch: from the whole stream, or from each rank's."""
    last_samples: str = ""
    """A hash of the latest of them, by which a resume knows that it has found the place again."""

    # The keys are part of the checkpoint format, whatever the fields are called.
    def stored(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "samples_seen": self.samples_seen,
            "sharded": self.sharded,
            "read": list(self.read),
            "last_samples": self.last_samples,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Position":
        return cls(
            epoch=stored["epoch"],
            samples_seen=stored["samples_seen"],
            sharded=stored["sharded"],
            read=stored["read"],
            last_samples=stored["last_samples"],
        )


class Stream:
    """Every method uses collectives, so all ranks must call it."""

    def __init__(
        self, loader: Loader, workers: Workers, layout: BatchLayout, first_epoch: StreamReader | None = None
    ) -> None:
        self._opened = {1: first_epoch}
        self._loader, self._config, self._workers, self._layout = loader, loader.config, workers, layout
        self._reading: tuple[StreamReader, Position] | None = None
        self._last_bookmark: Any = None
        self._is_alone = layout.independent and layout.parts > 1
        if workers.count > 1 and not splits_by_worker(loader, workers):
            log.warning(
                f"data.factory: each of the {workers.count} workers would yield the same samples, so one is "
                "used. To use more, split the stream by torch.utils.data.get_worker_info()."
            )
            self._workers = replace(workers, count=1)

    def train(
        self, epochs: int | None, saved: dict[str, Any] | None, after_step: int, bookmarks: Bookmarks | None
    ) -> Generator[StepBatch, None, None]:
        """It finds its place at once, and not at the first step."""
        self._reading = (
            self._resume(Position.from_stored(saved), bookmarks) if saved else self._start(epoch=1)
        )
        reader, position = self._reading
        if position.sharded and self._is_alone:
            raise UserError(
                "data.already_sharded: the ranks would have to compare their streams in every step, and "
                "under sync no replica waits for another. Yield the whole stream on every rank."
            )
        return self._until_closed(self._steps(reader, position, epochs, after_step + 1))

    def bookmark(self) -> Any:
        """After the last step. None for a rank whose stream is an earlier rank's too."""
        if self._reading is None:
            return self._last_bookmark
        reader, position = self._reading
        rank = dist.get_rank() if dist.is_initialized() else 0
        if rank % self._layout.sharing if position.sharded else rank:
            return None
        return (bookmark := reader.bookmark()) and bookmark | {"samples_seen": position.samples_seen}

    def _until_closed(self, steps: Iterator[StepBatch]) -> Generator[StepBatch, None, None]:
        """The last checkpoint is saved after the workers have ended."""
        try:
            yield from steps
        finally:
            with suppress(Exception):  # the run may be ending because the stream has failed
                self._last_bookmark = self.bookmark()
            self._reading = None

    def _steps(
        self, reader: StreamReader, position: Position, epochs: int | None, number: int
    ) -> Generator[StepBatch, None, None]:
        while epochs is None or position.epoch <= epochs:
            while step := self._step(reader, position, self._layout.size_at(number), self._config.drop_last):
                (micro_batches, position), number = step, number + 1
                self._reading = reader, position
                yield StepBatch(micro_batches, position.epoch, position.samples_seen, position.stored())
            if not any(position.read):
                raise UserError(self._too_little(position.epoch, self._layout.size_at(number)))
            if self._config.drop_last:  # the reader is past the last step
                self._reading = None
            position = replace(position, epoch=position.epoch + 1, read=[0] * len(position.read))
            reader = self.reader(position.epoch)

    def evaluation(self) -> Iterator[MicroBatch]:
        reader, position = self._start(EVALUATION)
        while step := self._step(reader, position, self._layout.train_batch_size, drop_last=False):
            earlier = position.samples_seen
            micro_batches, position = step
            yield from (replace(batch, offset=earlier + batch.offset) for batch in micro_batches)
        if position.samples_seen == 0:
            raise UserError("data.factory: the 'eval' stream yields no sample. Return None if there is none.")

    def reader(self, epoch: int) -> StreamReader:
        """The one method that a rank may call alone."""
        return self._opened.pop(epoch, None) or StreamReader(
            self._loader, self._workers, epoch, ahead=self._layout.train_batch_size
        )

    def _start(self, epoch: int) -> tuple[StreamReader, Position]:
        reader, sharded = self.reader(epoch), self._config.already_sharded
        if sharded is None:
            sharded = self._layout.world_size > 1 and self._ranks_differ(reader, epoch)
        return reader, Position(epoch, 0, sharded, read=[0] * (self._layout.world_size if sharded else 1))

    def _ranks_differ(self, reader: StreamReader, epoch: int) -> bool:
        first = reader.peek(_SAMPLES_COMPARED)
        counts, hashes = self._gather(len(first), content_hash(first))
        if len(set(hashes)) == 1:
            return False
        # Unseeded noise also makes ranks differ. Only a stream that repeats itself can be judged.
        _, again = self._gather(0, content_hash(self.reader(epoch).peek(_SAMPLES_COMPARED)))
        if again != hashes:
            raise UserError(
                "data.already_sharded: the stream yields other samples each time that it is read, so the "
                f"ranks' streams cannot be compared. {_SAY_WHICH}"
            )
        of_non_empty = list(itertools.compress(hashes, counts))
        if len(set(of_non_empty)) < len(of_non_empty):
            raise UserError(f"data.already_sharded: only some ranks' streams start alike. {_SAY_WHICH}")
        return True

    def _resume(self, position: Position, bookmarks: Bookmarks | None) -> tuple[StreamReader, Position]:
        rank, world_size = self._layout.rank, self._layout.world_size
        if position.sharded and len(position.read) != world_size:
            raise UserError(
                f"data.factory: the stream shards itself, and was saved on {len(position.read)} ranks. "
                f"On {world_size}, samples would be lost or repeated. Resume on {len(position.read)}."
            )
        own = rank if position.sharded else 0
        if not (reader := self._reader_at(bookmarks and bookmarks(own, len(position.read)), position)):
            reader = self.reader(position.epoch)
            reader.skip(position.read[own])
        _, hashes = self._gather(0, reader.last_hash)
        if position.sharded:
            found = _summary(hashes) == position.last_samples
        else:
            found = all(_summary([of_rank]) == position.last_samples for of_rank in hashes)
        if not found:
            raise UserError(
                f"data.factory: after {sum(position.read):,} samples of epoch {position.epoch}, the stream "
                "is not where the checkpoint left it. A resume needs the same samples in the same order: "
                "the same data and workers, and no randomness but that of the global generators or a seed."
            )
        return reader, position

    def _reader_at(self, bookmark: Any, position: Position) -> StreamReader | None:
        if not bookmark or bookmark["samples_seen"] != position.samples_seen:
            return None
        # A state that was loaded may outlast the epoch, so it goes into a stream of its own.
        loader = replace(self._loader, dataset=call_factory(self._config, "train", self._loader.seed)[0])
        try:
            return StreamReader(
                loader, self._workers, position.epoch, ahead=self._layout.train_batch_size, bookmark=bookmark
            )
        except LostPlace as reason:
            log.warning(
                f"data.factory: the stream is read again from the start of its epoch, since {reason}."
            )
            return None

    def _step(
        self, reader: StreamReader, position: Position, size: int, drop_last: bool
    ) -> tuple[list[MicroBatch], Position] | None:
        """The next step's passes and the position after it, or None at the end of the epoch."""
        layout = self._layout
        samples = reader.take(self._share(size) if position.sharded else size)
        counts, hashes = [len(samples)], [reader.last_hash]
        if not self._is_alone:  # or the positions are compared at a sync
            counts, hashes = self._gather(len(samples), reader.last_hash)
        if not position.sharded:
            # A user who says that the stream is whole may have noise in it that differs by rank.
            if len(set(counts)) > 1 or (self._config.already_sharded is None and len(set(hashes)) > 1):
                raise UserError(
                    f"data.already_sharded: the ranks' streams were taken to be the same, but they differ "
                    f"after {position.read[0]:,} samples. {_SAY_WHICH}"
                )
            counts, hashes = counts[:1], hashes[:1]
        if sum(counts) < (size if drop_last else 1):
            return None

        if position.sharded:
            offset = sum(counts[: layout.rank])
            samples, cuts = self._cut_own_share(samples, counts)
        else:
            offset, cuts = 0, layout.cuts(len(samples))
        micro_batches = []
        for cut in cuts:
            place = position.samples_seen + offset + cut.start
            taken = samples[cut.start : cut.stop]
            if cuts[-1].filler:  # some are collated twice, and a collate function may take its samples apart
                taken = [copy(sample) for sample in taken]
            batch = self._loader.collated(taken, position.epoch, place)
            micro_batches.append(MicroBatch(self._loader.pinned(batch), cut.samples, offset + cut.start))
        return micro_batches, replace(
            position,
            samples_seen=position.samples_seen + sum(counts),
            read=[before + now for before, now in zip(position.read, counts, strict=True)],
            last_samples=_summary(hashes),
        )

    def _share(self, size: int) -> int:
        layout = self._layout
        if size < layout.world_size:
            raise UserError(
                f"batch.train_batch_size: in a batch of {size}, some of the "
                f"{layout.world_size} ranks would never read their stream. Use {layout.world_size} or more."
            )
        return len(even_share(size, layout.world_size, layout.rank))

    def _cut_own_share(self, samples: list[Any], counts: list[int]) -> tuple[list[Any], list[PassRange]]:
        layout = self._layout
        cuts = layout.micro_batches(range(len(samples)))
        if 0 in counts:  # a rank whose stream has ended borrows something to fill its passes with
            lent = [samples[: layout.micro_batch_size]]
            lender = counts.index(max(counts)) * layout.sharing
            dist.broadcast_object_list(lent, src=lender, device=torch.device("cpu"))
            samples = samples or lent[0]
        filler = PassRange(0, min(len(samples), layout.micro_batch_size), filler=True)
        passes = len(layout.micro_batches(range(max(counts))))
        return samples, cuts + [filler] * (passes - len(cuts))

    def _gather(self, count: int, hashed: int) -> tuple[list[int], list[int]]:
        """Every rank's count, and every rank's hash."""
        ranks, sharing = self._layout.world_size, self._layout.sharing
        if ranks * sharing == 1:
            return [count], [hashed]
        table = torch.zeros(2, ranks, sharing, dtype=torch.int64, device="cpu")
        place = self._layout.rank, dist.get_rank() % sharing
        table[0][place], table[1][place] = count, hashed
        dist.all_reduce(table)
        if (table != table[..., :1]).any():
            raise UserError(
                f"data.factory: each {sharing} consecutive ranks split the same samples, but their streams "
                f"differ. Return the whole stream on every rank, or shard it by rank // {sharing}."
            )
        counts, hashes = table[..., 0].tolist()
        return counts, hashes

    def _too_little(self, epoch: int, size: int) -> str:
        if epoch > 1:
            return (
                f"data.factory: the stream yields no batch in epoch {epoch}. "
                "Make its __iter__ start over each time, or train for one epoch."
            )
        if self._config.drop_last:
            return (
                f"data.drop_last: the stream does not fill one batch of {size}. "
                "Lower batch.train_batch_size, or set data.drop_last: false."
            )
        return "data.factory: the 'train' stream yields no sample."


def _summary(hashes: list[int]) -> str:
    return f"{content_hash(hashes):016x}"
