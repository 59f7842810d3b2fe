"""Opening a recipe's `data` section: its factory, or its files in their formats."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, default_collate

from shardtrain.config.schema.data import DEFAULT_SEQ_LEN, DataConfig, Files, OwnFormat
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.fingerprints import Fingerprints
from shardtrain.data.formats import FORMATS
from shardtrain.data.formats.base import Format, ModelTraits, Purpose, Split
from shardtrain.data.formats.mixed import OfFormat, mixed_collate
from shardtrain.data.loading import user
from shardtrain.data.order.holdout import hold_out_spread
from shardtrain.data.order.mixture import Mixture
from shardtrain.data.preparing.commits import keep_commits
from shardtrain.data.preparing.files import Selection, entries
from shardtrain.data.preparing.selections import announce, keep_apart, leave_out_other_splits
from shardtrain.data.preparing.tokenizer import Tokenizer, open_tokenizer
from shardtrain.data.samples import TrainingSource
from shardtrain.data.sources import Data
from shardtrain.errors import UserError
from shardtrain.factories import load_factory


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
        purpose = Purpose(model, task, traits or ModelTraits())
        data = _open_files(config, lambda own: (reader or FORMATS[own.format or ""])(own, tokenizer, purpose))
    if config.collate:
        data = replace(
            data, collate=load_factory(config.collate, "data.collate"), eval_collate=None, is_probed=False
        )
    return data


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


def _open_files(config: DataConfig, reader_of: Callable[[DataConfig], Format]) -> Data:
    training, named = config.training_files, config.training_files | config.held_out_files
    alike = {
        key: own.model_dump_json(include=set(OwnFormat.model_fields), exclude_unset=True)
        for key, (_, own) in named.items()
    }
    readers = {kind: reader_of(named[key][1]) for kind, key in {alike[key]: key for key in named}.items()}
    formats = {key: readers[alike[key]] for key in named}

    selections = _select(
        {key: formats[key].select(files, key) for key, (files, _) in named.items()}, training
    )
    for reader in readers.values():
        reader.survey([(formats[key], selections[key]) for key in training])
    corpora = {key: formats[key].open(selection) for key, selection in selections.items()}
    for key, selection in selections.items():
        keep_commits(config, selection, corpora[key].digest)

    splits = {key: Split(corpora[key].samples, None) for key in training}
    for kind in config.formats if config.eval_fraction else ():
        keys = [key for key in training if formats[key].config.format == kind]
        of_kind = formats[keys[0]].hold_out([corpora[key] for key in keys], config.eval_fraction or 0)
        splits |= zip(keys, of_kind, strict=True)

    # Packing comes second, so that it cannot change what is held out.
    def packed(key: str, samples: Any, part: str, split: Any = None) -> Any:
        corpus = corpora[key]
        return samples and formats[key].packed(
            corpus, samples, [corpus.digest, part if split else "all", split]
        )

    trained = {k: formats[k].augmented(packed(k, s.train, "train", s.identity)) for k, s in splits.items()}
    held_out = {key: packed(key, s.held_out, "eval", s.identity) for key, s in splits.items() if s.held_out}
    held_out |= {key: packed(key, corpora[key].samples, "all") for key in config.held_out_files}
    longest: dict[str, Any] = {
        k: [each.sample] for k in training if (each := corpora[k].longest) and not config.pack
    }

    collates = {reader.config.format: reader.collate for reader in readers.values()}
    if len(collates) > 1:
        for samples in (trained, held_out, longest):
            for key, own in samples.items():
                samples[key] = OfFormat(own, list(collates).index(formats[key].config.format))

    def tokens_in(key: str) -> float | None:
        reader, corpus = formats[key], corpora[key]
        if not reader.ragged:
            return len(trained[key]) * reader.seq_len if reader.holds_tokens else None
        tokens = corpus.counts.get("tokens")
        return tokens and tokens * len(splits[key].train) / len(corpus.samples)

    prints = Fingerprints(config, corpora, {key: len(samples) for key, samples in trained.items()})
    sources = [
        TrainingSource(name, prints.id_of(key), prints.alone(key), len(trained[key]), tokens_in(key))
        for key, name in zip(training, _source_names(config), strict=True)
    ]
    train: Any = next(iter(trained.values()))
    if config.mixture:
        weights = [source.weight_at(1) for source in config.mixture]
        train = Mixture(list(trained.values()), weights, [source.id for source in sources])
    evaluated: list[Any] = list(held_out.values())
    names = config.eval if isinstance(config.eval, dict) else {}
    with_images = [key for key, corpus in corpora.items() if corpus.has_images]
    first = formats[[*with_images, *training][0]]
    most_tokens = {key: formats[key].most_tokens(corpora[key]) for key in named}
    return Data(
        train=train,
        eval=ConcatDataset(evaluated) if evaluated else None,
        eval_sets={name: len(held_out[f"data.eval.{name}"]) for name in names},
        collate=mixed_collate(list((collates | {first.config.format: first.collate}).values()))
        if len(collates) > 1
        else first.collate,
        fingerprint=prints.of_training,
        fingerprints=prints,
        sources=sources,
        selections=selections,
        vocab_size=_largest([corpus.vocab_size for corpus in corpora.values()]),
        largest_token=_largest([corpus.largest_token for corpus in corpora.values()]),
        is_probed=any(corpus.is_probed for corpus in corpora.values()),
        has_images=bool(with_images),
        classes=first.classes,
        ragged=any(reader.ragged for reader in readers.values()),
        tokenized=any(reader.tokenizes for reader in readers.values()),
        stop_tokens=tuple(dict.fromkeys(token for key in training for token in corpora[key].stop_tokens)),
        counts={key: corpus.counts for key, corpus in corpora.items()},
        files_format=first,
        tokenizer=first.tokenizer if first.holds_tokens else None,
        tokens_per_sample=max(most_tokens[key] for key in training) if first.holds_tokens else None,
        seq_len=config.seq_len
        or max(min(formats[key].seq_len, max(most_tokens[key], DEFAULT_SEQ_LEN)) for key in named),
        longest=[samples[0] for samples in longest.values()],
    )


def _select(selections: dict[str, Selection], training: Collection[str]) -> dict[str, Selection]:
    trained = [selection for key, selection in selections.items() if key in training]
    held_out = [selection for key, selection in selections.items() if key not in training]
    every_set = Selection("data.eval", [source for selection in held_out for source in selection.sources])
    for selection in trained:
        leave_out_other_splits(selection, every_set)
    for selection in held_out:
        keep_apart(trained, selection)
    for selection in selections.values():
        announce(selection)
    return selections


def _source_names(config: DataConfig) -> list[str]:
    """A source's own, or that of its file or folder, or where those are alike, its number."""

    def of_files(files: Files) -> str:
        plain = [
            part for part in re.split("[/:]", entries(files)[0]) if part and not re.search(r"[*?\[]", part)
        ]
        return re.sub(r"[^\w-]", "_", plain[-1].partition(".")[0]) if plain else ""

    mixture = config.mixture or []
    names = [source.name or of_files(source.train) for source in mixture]
    return [
        name if source.name or (name and not name.isdecimal() and names.count(name) == 1) else str(index)
        for index, (name, source) in enumerate(zip(names, mixture, strict=True))
    ] or ["train"]


def _largest(values: list[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)
