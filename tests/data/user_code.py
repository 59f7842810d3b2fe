"""Datasets as users write them. Samples hold their own index, so that a test can tell who saw what."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


def numbers(split, size=10, eval_size=None):
    if split == "eval":
        return eval_size and list(range(eval_size))
    return list(range(size))


class Noisy(Dataset):
    def __init__(self, split, size=10, unseeded=False, broken=None):
        self.size, self.unseeded, self.broken = size, unseeded, broken

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.broken:
            raise KeyError("no such record")
        return torch.tensor([index, np.random.default_rng().random() if self.unseeded else noise()])


def noisy_collate(samples):
    return torch.stack(samples) + torch.tensor([0, noise()])


def broken_collate(samples):
    raise ValueError("cannot stack these")


def returning(split, what):
    return {"none": None, "empty": [], "pair": ([1], [2]), "batches": DataLoader([1], batch_size=None)}[what]


def halves(split):
    return random_split(range(10), [5, 5])[split == "eval"]


def subset_loader(split):
    return DataLoader(range(10), sampler=SubsetRandomSampler(range(7) if split == "train" else range(7, 10)))


def plain_loader(split, distributed=False, **options):
    sampler = DistributedSampler(range(10), num_replicas=2, rank=0) if distributed else None
    return DataLoader(range(10), sampler=sampler, **options) if split == "train" else None


class Opened(Dataset):
    """Needs its worker_init_fn, as a dataset that opens a file in each worker does."""

    handle = -1

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return [self.handle, os.getpid()]


def open_handle(worker_id):
    get_worker_info().dataset.handle = worker_id


def worker_loader(split):
    sign = 1 if split == "train" else -1
    return DataLoader(
        Opened(), 2, num_workers=2, worker_init_fn=open_handle, collate_fn=lambda rows: sign * np.array(rows)
    )


class Counting(IterableDataset):
    def __init__(self, ids, by_worker=False, noisy=False, unseeded=False):
        self.ids, self.by_worker, self.noisy, self.unseeded = ids, by_worker, noisy, unseeded

    def __iter__(self):
        worker = get_worker_info() if self.by_worker else None
        for index in self.ids[worker.id :: worker.num_workers] if worker else self.ids:
            if self.noisy or self.unseeded:
                yield torch.tensor([index, np.random.default_rng().random() if self.unseeded else noise()])
            else:
                yield index


def stream(split, size=10, **options):
    return Counting(range(size), **options)


def stream_of_rank(split, ids, **options):
    return Counting(ids[dist.get_rank() if dist.is_initialized() else 0], **options)


class OneShot(IterableDataset):
    def __init__(self, split):
        self.source = iter(range(10))

    def __iter__(self):
        return self.source


class BrokenStream(IterableDataset):
    def __init__(self, split):
        pass

    def __iter__(self):
        yield 0
        raise ConnectionError("the source went away")


def hub_stream(split):
    import datasets

    rows = datasets.Dataset.from_dict({"id": list(range(80))})
    return rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)


def ids(rows):
    return torch.tensor([row["id"] for row in rows])


def sampled(split, weighted):
    sampler = WeightedRandomSampler([9] + [1] * 9, 10) if weighted else [7, 2, 5]
    return DataLoader(range(10), sampler=sampler) if split == "train" else None
