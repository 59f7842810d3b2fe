"""What a value of `data.format` has to provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardtrain.config.schema.data import DataConfig, Files
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.order.holdout import hold_out_spread
from shardtrain.data.preparing.files import Selection, select
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import Collate, Corpus, Samples


@dataclass(frozen=True)
class Purpose:
    """What the samples are for."""

    model: ModelConfig
    task: TaskConfig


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
    image_size: int | None = None
    """The side of every image, unless a processor decides it."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, purpose: Purpose) -> None:
        self.config, self.tokenizer, self.purpose = config, tokenizer, purpose

    @property
    def special_tokens(self) -> dict[str, int | None]:
        """The ids that frame and pad a text, where the model must know them."""
        return {}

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
