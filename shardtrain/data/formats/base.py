"""What a value of `data.format` has to provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardtrain.config.schema.data import DEFAULT_SEQ_LEN, DataConfig, Files
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.order.holdout import held_out_groups, none_left, split_at
from shardtrain.data.preparing.cache import Writer, cached
from shardtrain.data.preparing.files import Selection, select
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import Collate, Corpus, Samples, content_hash


@dataclass(frozen=True)
class ModelTraits:
    """What the model asks of its inputs."""

    context: int | None = None
    """The most tokens in a sequence. None if it sets no limit, or does not say."""
    counts_end_tokens: bool = False
    """Whether all rows of a batch must have as many end tokens, as for a classifier of BART's kind."""
    prompts: tuple[str, str] = ("", "")
    """What an embedding model expects before a query, and before a document."""


@dataclass(frozen=True)
class Purpose:
    """What the samples are for."""

    model: ModelConfig
    task: TaskConfig
    traits: ModelTraits = ModelTraits()


class Split(NamedTuple):
    train: Samples
    held_out: Samples | None
    identity: Any = None
    """JSON that tells this split of a corpus from any other."""


class Format(ABC):
    suffixes: tuple[str, ...]
    """The kinds of file that it takes from a folder."""
    holds_tokens = True
    tokenizes = False
    """Whether the ids come from the recipe's tokenizer."""
    ragged = False
    """Whether a sample may hold fewer than `seq_len` tokens."""
    draws = False
    """Whether fetching a sample draws from NumPy's generator, which is then seeded for it."""
    classes: list[str] | None = None
    regression = False
    multi_label = False
    """Whether a sample may be of any number of the classes."""
    image_size: int | None = None
    """The side of every image, unless a processor decides it."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, purpose: Purpose) -> None:
        self.config, self.tokenizer, self.purpose = config, tokenizer, purpose

    @property
    def seq_len(self) -> int:
        """The tokens in a sample, or if `ragged`, the most that it may hold."""
        return self.config.seq_len or DEFAULT_SEQ_LEN

    @property
    def special_tokens(self) -> dict[str, int | None]:
        """The ids that frame and pad a text, where the model must know them."""
        return {}

    def select(self, files: Files, key: str) -> Selection:
        return select(files, key, self.suffixes)

    def survey(self, training: list[tuple[Any, Selection]]) -> None:  # noqa: B027
        """Learn what all sources must agree on, such as the classes, before any is opened.

        Each comes with its own reader, which may take its text from another field.
        """

    @abstractmethod
    def open(self, selection: Selection) -> Corpus: ...

    def hold_out(self, corpora: list[Corpus], fraction: float) -> list[Split]:
        """Each source's split. What one source holds out, no other trains on."""
        groups_copies = self.config.group_copies

        def build(writer: Writer) -> dict[str, Any]:
            keys = [self._group_keys(corpus.samples) for corpus in corpora]
            chosen = [held_out_groups(own, fraction, spares_large=groups_copies) for own in keys]
            for index, own in enumerate(keys):
                is_held_out = np.isin(own, np.concatenate(chosen) if groups_copies else chosen[index])
                if is_held_out.all():
                    raise none_left()
                writer.append(str(index), np.flatnonzero(is_held_out))
            return {}

        inputs = [type(self).__name__, [corpus.digest for corpus in corpora], fraction, groups_copies]
        entry = cached(self.config, "held_out", inputs, build)
        return [
            Split(*split_at(corpus.samples, entry.arrays[str(index)][:]), [entry.digest, index])
            for index, corpus in enumerate(corpora)
        ]

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        """Hashes of what a sample gives the model to go by, and of all of it."""
        return (key := content_hash(samples[index])), key

    def row_starts(self, samples: Any) -> np.ndarray:
        """The first sample of each row. A row's samples stay together, since they repeat each other."""
        return np.arange(len(samples))

    def _group_keys(self, samples: Samples) -> np.ndarray:
        """Samples with equal keys stay on one side."""
        keys = starts = self.row_starts(samples)
        if self.config.group_copies:
            both = np.fromiter((self.keys_of(samples, int(i)) for i in starts), np.dtype((np.int64, 2)))
            # Where all rows have one prompt, it is the replies that the model must not have seen.
            keys = both[:, 1] if (both[:, 0] == both[0, 0]).all() else both[:, 0]
        return np.repeat(keys, np.diff(starts, append=len(samples)))

    def packed(self, corpus: Corpus, samples: Samples, identity: Any) -> Samples:
        """A part of `corpus` as a batch counts it. `identity` is JSON that tells it from any other."""
        return samples

    def most_tokens(self, corpus: Corpus) -> int:
        """In a sequence of `corpus`, once it is packed."""
        return corpus.longest.tokens if corpus.longest else self.seq_len

    def augmented(self, samples: Samples) -> Samples:
        """The samples as they are trained on."""
        return samples

    def shown(self, batch: Any) -> list[tuple[str, bool]] | None:
        """A batch of one sample as pieces of text, and whether each has a loss. None for the usual way."""
        return None

    def save_preprocessing(self, folder: Path) -> None:  # noqa: B027
        """Write what, besides a tokenizer, prepares an input for the exported model."""

    @property
    @abstractmethod
    def collate(self) -> Collate:
        """A plain function, since workers may be sent it."""
