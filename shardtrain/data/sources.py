"""The datasets that a recipe's `data` section describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate

from shardtrain.config.schema.data import DEFAULT_SEQ_LEN, DataConfig, Files
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.formats import FORMATS
from shardtrain.data.formats.base import Format, ModelTraits, Purpose, Split
from shardtrain.data.loading import user
from shardtrain.data.loading.stream_reader import StreamReader
from shardtrain.data.order.holdout import hold_out_spread
from shardtrain.data.order.mixture import Mixture
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.selections import announce, keep_apart, leave_out_other_splits
from shardtrain.data.preparing.tokenizer import Tokenizer, open_tokenizer
from shardtrain.data.samples import Collate, Corpus, content_hash
from shardtrain.errors import UserError
from shardtrain.factories import load_factory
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
    eval_digest: str | None = None
    """Of the files in `data.eval`."""

    @property
    def draws(self) -> bool:
        return self.files_format is not None and self.files_format.draws

    def with_held_out_limit(self, samples: int | None) -> "Data":
        """A stream has no first samples that are the same on any number of ranks, and stays whole."""
        if samples is None or self.eval is None or isinstance(self.eval, IterableDataset):
            return self
        return replace(self, eval=Subset(self.eval, range(min(samples, len(self.eval)))))

    def save_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer's files, with the recipe's chat template. Bytes need none."""
        try:
            if self.tokenizer:
                self.tokenizer.save(folder)
        except UserError as error:  # a model that is fed ids may well have none, and its weights matter more
            log.warning(f"{folder} gets no tokenizer. {error}")


def open_data(
    config: DataConfig,
    model: ModelConfig,
    task: TaskConfig,
    *,
    seed: int,
    traits: ModelTraits | None = None,
    reader: type[Format] | None = None,
) -> Data:
    """Read, check and prepare the data. Any number of processes may call this at once.

    `reader` is a task's own, in place of the format's usual one.
    """
    tokenizer = open_tokenizer(
        config.tokenizer or model.source, config.chat_template, model.trust_remote_code, config.special_tokens
    )
    if config.tokenizer:
        tokenizer.identity()  # a wrong name fails now, also where it is needed only to save the model
    if config.format is None:
        data = _open_factory(config, tokenizer, seed)
    else:
        kind = reader or FORMATS[config.format]
        data = _open_files(config, kind(config, tokenizer, Purpose(model, task, traits or ModelTraits())))
    if config.collate:
        data = replace(data, collate=load_factory(config.collate, "data.collate"), eval_collate=None)
    return data


def held_out_fingerprint(data: Data, config: DataConfig) -> str:
    """As `Data.fingerprint`, for a run that compares its evaluations. Others need not read those samples."""
    if config.format is None:
        return f"{user.fingerprint(config, data.eval):016x}"
    return f"{content_hash([data.eval_digest or data.fingerprint, config.stated_seq_len]):016x}"


def _open_factory(config: DataConfig, tokenizer: Tokenizer, seed: int) -> Data:
    train, train_loader = user.call_factory(config, "train", seed)
    held_out, eval_loader = user.call_factory(config, "eval", seed)
    if config.already_sharded and not any(isinstance(split, IterableDataset) for split in (train, held_out)):
        raise UserError(
            "data.already_sharded: applies to an IterableDataset only. "
            "Return the whole dataset on every rank, and remove this key."
        )
    if config.eval_fraction:
        if isinstance(train, IterableDataset):
            raise UserError(
                "data.eval_fraction: a stream has no length to take a share of. "
                "Return the held-out samples from the factory, for the split 'eval'."
            )
        if held_out is not None:
            raise UserError(
                "data.eval_fraction: the factory has an 'eval' split already. Use one or the other."
            )
        train, held_out = hold_out_spread(train, config.eval_fraction)

    loaders = {"train": train_loader, "eval": eval_loader}
    return Data(
        train,
        held_out,
        collate=default_collate if train_loader is None else train_loader.collate_fn,
        eval_collate=None if eval_loader is None else eval_loader.collate_fn,
        fingerprint=f"{user.fingerprint(config, train):016x}",
        loaders={split: loader for split, loader in loaders.items() if loader is not None},
        tokenizer=tokenizer,
        seq_len=config.seq_len or DEFAULT_SEQ_LEN,
    )


def _open_files(config: DataConfig, files_format: Format) -> Data:
    if config.mixture:
        training = {
            f"data.mixture.{index}.train": source.train for index, source in enumerate(config.mixture)
        }
    else:
        training = {"data.train": config.train or []}

    selections = _select(files_format, training, config.eval)
    files_format.survey([selections[key] for key in training])
    corpora = {key: files_format.open(selection) for key, selection in selections.items()}

    trained_on, fraction = [corpora[key] for key in training], config.eval_fraction
    splits = (
        files_format.hold_out(trained_on, fraction)
        if fraction
        else [Split(c.samples, None) for c in trained_on]
    )

    # Packing comes second, so that it cannot change what is held out.
    def packed(corpus: Corpus, samples: Any, part: str, split: Any = None) -> Any:
        return samples and files_format.packed(
            corpus, samples, [corpus.digest, part if split else "all", split]
        )

    parts = list(zip(trained_on, splits, strict=True))
    trained = [files_format.augmented(packed(c, split.train, "train", split.identity)) for c, split in parts]
    held_out = [packed(c, split.held_out, "eval", split.identity) for c, split in parts]
    if config.eval:
        held_out = [packed(corpora["data.eval"], corpora["data.eval"].samples, "all")]
    evaluated: list[Any] = [samples for samples in held_out if samples is not None]

    weights = [source.weight for source in config.mixture or []]
    content = [[corpora[key].digest, len(samples)] for key, samples in zip(training, trained, strict=True)]
    shares = [weight / sum(weights) for weight in weights]
    shape = [config.stated_seq_len, config.pack, fraction, shares]
    longest = [corpus.longest for corpus in trained_on if corpus.longest and not config.pack]
    most_tokens = max(map(files_format.most_tokens, corpora.values()))
    return Data(
        train=Mixture(trained, weights) if weights else trained[0],
        eval=ConcatDataset(evaluated) if evaluated else None,
        collate=files_format.collate,
        fingerprint=f"{content_hash([content, shape]):016x}",
        vocab_size=_largest([corpus.vocab_size for corpus in corpora.values()]),
        largest_token=_largest([corpus.largest_token for corpus in corpora.values()]),
        classes=files_format.classes,
        ragged=files_format.ragged,
        tokenized=files_format.tokenizes,
        stop_tokens=tuple(dict.fromkeys(token for key in training for token in corpora[key].stop_tokens)),
        counts={key: corpus.counts for key, corpus in corpora.items()},
        files_format=files_format,
        eval_digest=corpora["data.eval"].digest if config.eval else None,
        tokenizer=files_format.tokenizer if files_format.holds_tokens else None,
        tokens_per_sample=max(map(files_format.most_tokens, trained_on))
        if files_format.holds_tokens
        else None,
        seq_len=config.seq_len or min(files_format.seq_len, max(most_tokens, DEFAULT_SEQ_LEN)),
        longest=[each.sample for each in longest],
    )


def _select(files_format: Format, training: dict[str, Files], held_out: Files | None) -> dict[str, Selection]:
    selections = {key: files_format.select(files, key) for key, files in training.items()}
    trained = list(selections.values())
    if held_out:
        selections["data.eval"] = files_format.select(held_out, "data.eval")
    for selection in trained:
        leave_out_other_splits(selection, selections.get("data.eval"))
    if held_out:
        keep_apart(trained, selections["data.eval"])
    for selection in selections.values():
        announce(selection)
    return selections


def _largest(values: list[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)
