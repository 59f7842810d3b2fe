"""The datasets that a recipe's `data` section describes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, default_collate

from shardtrain.config.schema.data import DataConfig, Files
from shardtrain.data import images, user
from shardtrain.data.chat import collate_chats, collate_packs, open_chat_corpus
from shardtrain.data.holdout import hold_out_end, hold_out_spread
from shardtrain.data.mixture import Mixture
from shardtrain.data.packing import pack
from shardtrain.data.samples import Collate, Corpus, Samples, content_hash
from shardtrain.data.text import open_text_corpus
from shardtrain.data.tokenizer import Tokenizer, open_tokenizer
from shardtrain.data.tokens import open_token_corpus
from shardtrain.data.windows import collate_windows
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

    def save_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer's files, with the recipe's chat template. Bytes need none."""
        try:
            if self.tokenizer:
                self.tokenizer.save(folder)
        except UserError as error:  # a model that is fed ids may well have none, and its weights matter more
            log.warning(f"{folder} gets no tokenizer. {error}")


def open_data(
    config: DataConfig, *, seed: int, default_tokenizer: str | None, trust_remote_code: bool
) -> Data:
    """Read, check and prepare the data. Any number of processes may call this at once."""
    tokenizer = open_tokenizer(config.tokenizer or default_tokenizer, config.chat_template, trust_remote_code)
    if config.tokenizer:
        tokenizer.identity()  # a wrong name fails now, also where it is needed only to save the model
    data = _open_factory(config, seed) if config.factory else _open_files(config, tokenizer)
    if config.collate:
        data = replace(data, collate=load_factory(config.collate, "data.collate"), eval_collate=None)
    return data if config.format == "images" else replace(data, tokenizer=tokenizer)


def _open_factory(config: DataConfig, seed: int) -> Data:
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
    )


def _open_files(config: DataConfig, tokenizer: Tokenizer) -> Data:
    if config.mixture:
        training = {
            f"data.mixture.{index}.train": source.train for index, source in enumerate(config.mixture)
        }
    else:
        training = {"data.train": config.train or []}
    wanted = training | ({"data.eval": config.eval} if config.eval else {})

    classes = None
    if config.format == "images":
        found = {key: images.find_images(files, key) for key, files in wanted.items()}
        classes = images.class_names([found[key] for key in training])
        corpora = {key: images.open_image_corpus(found[key], classes, key, config) for key in wanted}
    else:
        corpora = {key: _token_reader(config, tokenizer)(files, key) for key, files in wanted.items()}

    trained, held_out = zip(*(_split(corpora[key], config) for key in training), strict=True)
    if config.eval:
        held_out = (_packed(corpora["data.eval"], "all", corpora["data.eval"].samples, config),)
    evaluated = [samples for samples in held_out if samples is not None]

    weights = [source.weight for source in config.mixture or []]
    content = [[corpora[key].digest, len(samples)] for key, samples in zip(training, trained, strict=True)]
    shape = [config.seq_len, config.pack, config.eval_fraction, [weight / sum(weights) for weight in weights]]
    return Data(
        train=Mixture(trained, weights) if weights else trained[0],
        eval=ConcatDataset(evaluated) if evaluated else None,
        collate=_collate(config),
        fingerprint=f"{content_hash([content, shape]):016x}",
        vocab_size=_largest([corpus.vocab_size for corpus in corpora.values()]),
        largest_token=_largest([corpus.largest_token for corpus in corpora.values()]),
        classes=classes,
    )


def _token_reader(config: DataConfig, tokenizer: Tokenizer) -> Callable[[Files, str], Corpus]:
    if config.format == "tokens":
        return partial(open_token_corpus, config=config)
    reader = open_chat_corpus if config.format == "chat" else open_text_corpus
    return partial(reader, config=config, tokenizer=tokenizer)


def _collate(config: DataConfig) -> Collate:
    if config.format == "chat":
        return collate_packs if config.pack else collate_chats
    return images.collate_images if config.format == "images" else collate_windows


def _split(corpus: Corpus, config: DataConfig) -> tuple[Samples, Samples | None]:
    """The samples to train on and to hold out. Packing comes second, so that it cannot change the choice."""
    if not config.eval_fraction:
        return _packed(corpus, "all", corpus.samples, config), None
    hold_out = hold_out_end if config.format in ("text", "tokens") else hold_out_spread
    train, held_out = hold_out(corpus.samples, config.eval_fraction)
    return _packed(corpus, "train", train, config), _packed(corpus, "eval", held_out, config)


def _packed(corpus: Corpus, part: str, samples: Samples, config: DataConfig) -> Samples:
    return pack(samples, [corpus.digest, part, config.eval_fraction], config) if config.pack else samples


def _largest(values: list[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)
