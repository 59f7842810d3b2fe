"""A user's own Dataset or DataLoader, from `data.factory`."""

from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.loading.loader import seeded_sample
from shardtrain.data.samples import content_hash
from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory
from shardtrain.seeds import derive_seed, seed_host
from shardtrain.terminal import log


def call_factory(config: DataConfig, split: str, seed: int) -> tuple[Any, DataLoader[Any] | None]:
    """The split's dataset, or None; and the DataLoader that it came in, if it did."""
    assert config.factory is not None
    factory = load_factory(config.factory, "data.factory")
    # One seed for all ranks and both splits, so that a `random_split` inside always falls the same way.
    seed_host(derive_seed(seed, "data.factory"))
    with blame("data.factory", config.factory):
        made = factory(split, **config.args)
        if made is None and split != "train":
            return None, None
        source = f"data.factory: for '{split}', {config.factory} returned"
        loader = made if isinstance(made, DataLoader) else None
        dataset = made if loader is None else _dataset_of(loader, source)
        if not isinstance(dataset, IterableDataset):
            _check_map_style(dataset, source)
    return dataset, loader


def fingerprint(config: DataConfig, dataset: Any) -> int:
    assert config.factory is not None
    if isinstance(dataset, IterableDataset):
        return 0  # reading it might use it up; a resume checks the sample at its position instead

    def probe() -> int:
        indices = sorted({(len(dataset) - 1) * quarter // 4 for quarter in range(5)})
        return content_hash([seeded_sample(dataset, index, seed=0, epoch=0) for index in indices])

    with blame("data.factory", config.factory):
        # Samples with randomness that we cannot seed would make every resume look like a change of data.
        first, second = probe(), probe()
        return content_hash([len(dataset), first if first == second else None])


def warn_of_overrides(split: str, loader: DataLoader[Any], config: DataConfig, micro_batch_size: int) -> None:
    """Say which settings of a user's DataLoader the recipe replaces."""
    training = split == "train"
    shuffle, drop_last = config.shuffle and training, config.drop_last and training
    overrides = []
    if loader.batch_size is None:
        overrides.append(f"its {type(loader.batch_sampler).__name__} by micro-batches of {micro_batch_size}")
    elif loader.batch_size != micro_batch_size:
        overrides.append(f"batch_size={loader.batch_size} by micro-batches of {micro_batch_size}")

    in_order = isinstance(loader.dataset, IterableDataset) or type(loader.sampler) is SequentialSampler
    if shuffle or not in_order:
        theirs = f"its {type(loader.sampler).__name__}"
        if in_order or type(loader.sampler) is RandomSampler:
            theirs = f"shuffle={not in_order}"
        ours = "a shuffle from the recipe's seed (data.shuffle)" if shuffle else "the dataset's own order"
        overrides.append(f"{theirs} by {ours}")

    if loader.drop_last != drop_last:
        overrides.append(f"drop_last={loader.drop_last} by {drop_last}")
    if config.workers not in (None, loader.num_workers):
        overrides.append(f"num_workers={loader.num_workers} by data.workers")
    if overrides:
        log.warning(
            f"data.factory: in the '{split}' DataLoader, the recipe overrides {'; '.join(overrides)}."
        )


def _dataset_of(loader: DataLoader[Any], source: str) -> Any:
    if loader.batch_sampler is None:
        raise UserError(
            f"{source} a DataLoader with batch_size=None. Ready-made batches cannot be split over ranks: "
            "yield single samples, and batch them in a collate function."
        )
    if isinstance(loader.sampler, SubsetRandomSampler):  # a common way to keep held-out samples apart
        return Subset(loader.dataset, [int(index) for index in loader.sampler.indices])
    batches = loader.batch_sampler
    sampler: Any = batches.sampler if type(batches) is BatchSampler else batches
    is_in_order = isinstance(sampler, DistributedSampler | SequentialSampler)
    is_shuffle = type(sampler) is RandomSampler and not sampler.replacement
    draws_each_once = is_in_order or (is_shuffle and len(sampler) == len(sampler.data_source))
    if isinstance(loader.dataset, IterableDataset) or draws_each_once:
        return loader.dataset
    return _drawn_by(sampler, loader.dataset, source, in_batches=sampler is batches)


def _drawn_by(sampler: Any, dataset: Any, source: str, in_batches: bool) -> Any:
    """The recipe decides the order. A sampler may only choose samples: the same each time, once each."""
    size = len(dataset)
    first, second = (
        sorted(map(int, islice(chain.from_iterable(sampler) if in_batches else sampler, size + 1)))
        for _ in range(2)
    )
    if len(set(first)) == len(first) and (first == second or in_batches):
        # A batch sampler that leaves out others each time drops its short batches.
        return Subset(dataset, first) if first == second and len(first) < size else dataset
    raise UserError(
        f"{source} a DataLoader whose {type(sampler).__name__} draws some samples more often than others, "
        "which the recipe's order would undo. Repeat those in the dataset, or weight them in model.loss."
    )


def _check_map_style(dataset: Any, source: str) -> None:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, str | tuple | Mapping):
        kind = "None" if dataset is None else f"a {type(dataset).__name__}"
        raise UserError(
            f"{source} {kind}. Return a list of samples, a Dataset with __len__ and __getitem__, "
            "an IterableDataset or a DataLoader."
        )
    if len(dataset) == 0:
        raise UserError(f"{source} a dataset with no samples.")
