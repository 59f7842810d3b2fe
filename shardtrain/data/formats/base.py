"""What a value of `data.format` has to provide."""

from abc import ABC, abstractmethod
from typing import Any

from shardtrain.config.schema.data import DataConfig, Files
from shardtrain.data.order.holdout import hold_out_spread
from shardtrain.data.preparing.files import Selection, select
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import Collate, Corpus, Samples


class Format(ABC):
    suffixes: tuple[str, ...]
    """The kinds of file that it takes from a folder."""
    holds_tokens = True
    tokenizes = False
    """Whether the ids come from the recipe's tokenizer."""
    ragged = False
    """Whether a sample may hold fewer than `seq_len` tokens."""
    classes: list[str] | None = None

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer

    def select(self, files: Files, key: str) -> Selection:
        return select(files, key, self.suffixes)

    def survey(self, training: list[Selection]) -> None:  # noqa: B027
        """Learn what all sources must agree on, such as the classes, before any is opened."""

    @abstractmethod
    def open(self, selection: Selection) -> Corpus: ...

    def hold_out(self, samples: Samples, fraction: float) -> tuple[Samples, Samples]:
        """The samples to train on, and those to evaluate on."""
        return hold_out_spread(samples, fraction)

    def packed(self, samples: Samples, identity: Any) -> Samples:
        """One split's samples as a batch counts them. `identity` is JSON that tells it from any other."""
        return samples

    @property
    @abstractmethod
    def collate(self) -> Collate:
        """A plain function, since workers may be sent it."""
