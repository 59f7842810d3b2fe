"""The datasets that a recipe's `data` section describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from shardtrain.config.schema.data import DEFAULT_SEQ_LEN, DataConfig
from shardtrain.data.fingerprints import Fingerprints
from shardtrain.data.formats.base import Format
from shardtrain.data.loading import user
from shardtrain.data.loading.stream_reader import StreamReader
from shardtrain.data.preparing.commits import kept_commits
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import Collate, TrainingSource
from shardtrain.errors import UserError
from shardtrain.terminal import log


@dataclass(frozen=True)
class Data:
    train: Any
    """A map-style dataset or an IterableDataset."""
    eval: Any
    """Likewise, or None."""
    collate: Collate
    fingerprint: str
    """Changes with the training samples, and not with where their files lie."""
    vocab_size: int | None = None
    largest_token: int | None = None
    classes: list[str] | None = None
    eval_collate: Collate | None = None
    """Where the user's evaluation DataLoader brings its own."""
    loaders: dict[str, DataLoader[Any]] = field(default_factory=dict)
    """The user's DataLoaders, by split."""
    tokenizer: Tokenizer | None = None
    tokens_per_sample: int | None = None
    """The most tokens that a sample holds, in a built-in format of tokens."""
    ragged: bool = False
    """Whether a sample may hold fewer than that."""
    tokenized: bool = False
    """Whether `tokenizer` made the samples' ids, so that `vocab_size` is its own."""
    stop_tokens: tuple[int, ...] = ()
    """The ids that the model learns to end a reply with, at which generation should stop."""
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """For people: what each key's files hold."""
    seq_len: int = DEFAULT_SEQ_LEN
    """The tokens that the model must have room for."""
    longest: Sequence[Any] = ()
    """Of each ragged source, the sample with the most tokens."""
    first_epoch: StreamReader | None = None
    """Of a stream that has been looked into."""
    files_format: Format | None = None
    """What read the files, and knows more of them."""
    sources: Sequence[TrainingSource] = ()
    """In a built-in format."""
    selections: dict[str, Selection] = field(default_factory=dict)
    fingerprints: Fingerprints | None = None
    eval_sets: dict[str, int] = field(default_factory=dict)
    """The samples of each named set, in the order in which `eval` holds them."""
    is_probed: bool = False
    """Whether some files of ids have not been read through, and may hold more than `largest_token`."""
    has_images: bool = False
    """Whether some chats have images."""

    @property
    def draws(self) -> bool:
        return self.files_format is not None and self.files_format.draws

    @property
    def eval_spans(self) -> dict[str | None, range]:
        """Where each named set lies in a map-style `eval`. Without names, all of it is under None."""
        ends = zip(self.eval_sets.items(), accumulate(self.eval_sets.values()), strict=True)
        return {name: range(end - size, end) for (name, size), end in ends} or {None: range(len(self.eval))}

    def with_held_out_limit(self, samples: int | None) -> "Data":
        """A stream has no first samples that are the same on any number of ranks, and stays whole."""
        if samples is None or self.eval is None or isinstance(self.eval, IterableDataset):
            return self
        spans = self.eval_spans
        kept = Subset(self.eval, [index for span in spans.values() for index in span[:samples]])
        return replace(
            self, eval=kept, eval_sets={name: len(spans[name][:samples]) for name in self.eval_sets}
        )

    def commits(self) -> dict[str, str]:
        """Of the hub's datasets, by their names, as they were when they were prepared."""
        prints, commits = self.fingerprints, dict[str, str]()
        for key, selection in self.selections.items():
            commits |= kept_commits(prints.config, selection, prints.corpora[key].digest) if prints else {}
        return commits

    def known_by(self, fingerprint: str) -> "Data":
        """With the fingerprints that a checkpoint's release took, by reading all of a large corpus."""
        if self.fingerprints is None or not (former := self.fingerprints.former(fingerprint)):
            return self
        sources = zip(self.sources, former.samples, strict=True)
        return replace(
            self,
            fingerprint=fingerprint if former.of_training == fingerprint else self.fingerprint,
            sources=[replace(source, fingerprint=former.alone(key)) for source, key in sources],
        )

    def within_vocabulary(self, size: int | None) -> "Data":
        """Ids that were not all read beforehand are checked as they are batched."""
        if not (self.is_probed and size):
            return self
        return replace(self, collate=partial(_checked, self.collate, size))

    def save_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer's files, with the recipe's chat template. Bytes need none."""
        try:
            if self.tokenizer:
                self.tokenizer.save(folder)
        except UserError as error:  # a model that is fed ids may well have none, and its weights matter more
            log.warning(f"{folder} gets no tokenizer. {error}")


def held_out_fingerprint(data: Data, config: DataConfig) -> str:
    """As `Data.fingerprint`, for a run that compares its evaluations. Others need not read those samples."""
    if data.fingerprints is None:
        return f"{user.fingerprint(config, data.eval):016x}"
    return data.fingerprints.of_held_out(data.fingerprint)


def _checked(collate: Collate, vocabulary: int, samples: list[Any]) -> Any:
    batch = collate(samples)
    fields = [batch.get(key) for key in ("input_ids", "targets")] if isinstance(batch, dict) else []
    if fields and fields[0] is not None and fields[0].min() < 0:
        raise UserError(f"data: a file of token ids holds {int(fields[0].min())}, which is negative.")
    if (largest := max((int(ids.max()) for ids in fields if ids is not None), default=0)) >= vocabulary:
        raise UserError(
            f"data: token {largest} is beyond the model's vocabulary of {vocabulary}. "
            "Use the model's own tokenizer, or raise model.args.vocab_size."
        )
    return batch
