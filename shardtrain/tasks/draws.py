"""What decides the random draws of a training pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import MicroBatch
from shardtrain.models.dropout import SampleDropout
from shardtrain.seeds import derive_seed, seed_pass
from shardtrain.tasks.base import Task

_dropout_on = cache(SampleDropout)  # compiled blocks are tied to the object that they have seen


@contextmanager
def pass_draws(
    recipe: Recipe, task: Task, micro: MicroBatch, step: int, device: torch.device
) -> Iterator[None]:
    """Around a forward and backward pass. Step 0 stands for an evaluation."""
    if recipe.batch.dropout_per == "sample" and step:
        with sample_draws(_dropout_on(device), recipe.seed, task, micro, step, device):
            yield
    else:
        seed_pass(device, recipe.seed, step, micro.place_of(0))
        yield


@contextmanager
def sample_draws(
    dropout: SampleDropout, seed: int, task: Task, micro: MicroBatch, step: int, device: torch.device
) -> Iterator[None]:
    """Every pass of a step is seeded alike, so a draw for a whole pass, as LayerDrop's, is the step's."""
    seed_pass(device, seed, step, offset=-3)
    calls = task.samples_of_rows(micro.data, micro.samples) if micro.samples else [[0]]
    with dropout.applied([list(_keys(seed, step, micro, rows)) for rows in calls]):
        yield


def _keys(seed: int, step: int, micro: MicroBatch, samples: list[int]) -> Iterator[int]:
    rows: Counter[int] = Counter()
    for sample in samples:
        rows[sample] += 1
        yield derive_seed(seed, "dropout", step, micro.place_of(sample), rows[sample])
