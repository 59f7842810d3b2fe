"""A trial before training: do samples give the same loss and gradients together as they do apart?

It runs in fp32 on a stand-in for the model, so its answer is the same on any backend and number of ranks.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import MicroBatch
from shardtrain.data.loading.loader import seeded_sample
from shardtrain.data.sources import Data
from shardtrain.models.buffers import uses_batch_statistics, written_buffers
from shardtrain.models.dropout import RowsAreNotSamples, SampleDropout
from shardtrain.preflight.fork import in_a_fork
from shardtrain.preflight.harness import Finding, is_large
from shardtrain.preflight.own_collectives import communicates, without_peers
from shardtrain.preflight.stand_in import stand_in
from shardtrain.seeds import generator_states, seed_host
from shardtrain.tasks import choose_task
from shardtrain.tasks.base import Task
from shardtrain.tasks.draws import sample_draws
from shardtrain.weights.blueprint import Blueprint

LOOKED_AT = 32  # samples, among which the short and the long ones are found
WRITES_TO_BUFFERS = "its passes write to buffers"
COMMUNICATES = "its passes call torch.distributed"
_MEET = "a sample's loss depends on the others in its micro-batch, on their padding, or on earlier passes"
_FEW = 8  # elements. In fewer, rounding cannot be told from a difference
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Invariance(Finding):
    """Its problem is why the result depends on the micro-batch, even with dropout per sample."""

    draws: bool = False  # whether the model draws random numbers at all


class TogetherAndApart(NamedTuple):
    """Some samples as one micro-batch, and as two."""

    together: MicroBatch
    apart: tuple[MicroBatch, MicroBatch]


def try_together_and_apart(
    recipe: Recipe, blueprint: Blueprint, data: Data, device: torch.device
) -> Invariance:
    """Users' code runs in a fork, unless it cannot finish there, as when it needs the GPU."""
    large = is_large(blueprint.module)  # it is then tried on two samples, by its loss alone
    peeked = data.first_epoch and data.first_epoch.peek(LOOKED_AT)  # not in a fork, which might use them up
    collate = partial(_guarded, _splits, data, peeked, recipe.seed, large)
    splits = ((recipe.data.factory or recipe.data.collate) and in_a_fork(collate)) or collate()
    if isinstance(splits, Invariance):
        return splits
    if recipe.model.has_users_code and communicates(recipe, blueprint, splits[0].together, device):
        return Invariance(COMMUNICATES, draws=True)
    if (recipe.model.factory or recipe.model.has_own_loss) and not large:
        finding = in_a_fork(_guarded, _try, recipe, blueprint, splits, _CPU, True, True)
        if finding is not None and (finding.is_certain or device == _CPU):
            return finding
    with without_peers():
        with suppress(torch.OutOfMemoryError):  # after it, its traceback no longer holds the memory
            return _guarded(_try, recipe, blueprint, splits, device, not large)
        return _guarded(_try, recipe, blueprint, splits, device, False)


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except RowsAreNotSamples:
        return Invariance("its dropout is not over rows of samples", draws=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # if the recipe is at fault, its first step will say how
        return Invariance(
            f"a trial of samples together and apart failed, with {error!r:.200}", is_certain=False, draws=True
        )


def _splits(
    data: Data, samples: list[Any] | None, seed: int, large: bool
) -> list[TogetherAndApart] | Invariance:
    if samples is None:
        indices = sorted({index * len(data.train) // LOOKED_AT for index in range(LOOKED_AT)})
        samples = [seeded_sample(data.train, index, seed, epoch=1) for index in indices]

    def collated(some: Sequence[Any], offset: int = 0) -> MicroBatch:
        return MicroBatch(data.collate(copy.deepcopy(list(some))), len(some), offset)

    def size(sample: Any) -> int:
        return sum(leaf.numel() for leaf in _tensors(collated([sample]).data))

    def split(short: list[Any], long: list[Any]) -> TogetherAndApart:
        return TogetherAndApart(collated(short + long), (collated(short), collated(long, len(short))))

    seed_host(seed)
    generators, ordered = generator_states(_CPU), sorted(samples, key=size) * 4
    middle, longest = len(samples) // 2, ordered[-1]
    # A long sample can drown what happens to a short one, and some models change their ways at a length.
    splits = [] if large else [split(ordered[:2], ordered[middle : middle + 2])]
    if large or size(longest) > size(ordered[middle]):
        splits.append(split(ordered[:1], [longest]))
    if generator_states(_CPU) != generators:
        return Invariance("its collate function draws random numbers")
    return splits


def _try(
    recipe: Recipe,
    blueprint: Blueprint,
    splits: list[TogetherAndApart],
    device: torch.device,
    with_gradients: bool,
    in_place: bool = False,
) -> Invariance:
    filled = stand_in(blueprint, device, recipe.seed, in_place)
    per_sample = recipe.batch.model_copy(update={"dropout_per": "sample"})
    task = choose_task(recipe.model_copy(update={"batch": per_sample}), filled.module, filled.frozen)
    if uses_batch_statistics(task.model):
        return Invariance("BatchNorm normalises each micro-batch by itself", draws=True)
    for each in filter(None, (task, task.frozen)):
        each.tune(device, lambda function: function)
    trial = _Trial(task, device, with_gradients)
    with _in_true_fp32(), written_buffers(task.model) as written:
        # Rounding may flip a ReLU, but will hardly do so again on the weights that `differs` has nudged.
        meet = any(trial.differs(split) and trial.differs(split) for split in splits)
    if written:
        return Invariance(WRITES_TO_BUFFERS, draws=trial.draws)
    if len(trial.other_draws) > 1:
        return Invariance("it draws random numbers for its samples, other than by dropout", draws=True)
    return Invariance(_MEET if meet else None, draws=trial.draws)


class _Trial:
    def __init__(self, task: Task, device: torch.device, with_gradients: bool) -> None:
        self._task, self._device = task, device
        self._learnt = [
            p for p in task.model.parameters() if p.requires_grad and p.numel() >= _FEW and with_gradients
        ]
        self._generator = torch.Generator()  # dropout's own, so that all other draws stand out
        self._dropout = SampleDropout(device, self._generator)
        self.draws = False
        self.other_draws: set[tuple[Any, ...]] = set()  # one kind, if they do not follow the samples

    def differs(self, split: TogetherAndApart) -> bool:
        """Each gradient is judged by itself, since Adam magnifies a small one."""
        together, one, other = map(self._pass, (split.together, *split.apart))
        loss_gap, *gaps = ((whole - a - b).norm() for whole, a, b in zip(together, one, other, strict=True))
        if not loss_gap <= 1e-5 * (one[0].abs() + other[0].abs()) + 1e-6:
            return True
        suspects = [index for index, gap in enumerate(gaps, 1) if gap > 1e-4 * together[index].norm()]
        if not suspects:
            return False
        # Some gradients are nothing but rounding. Those change as much with the weights' last bits.
        for parameter in self._learnt:
            parameter.data.mul_(1 + 1e-6)
        again = self._pass(split.together)
        return any(gaps[index - 1] > 20 * (together[index] - again[index]).norm() for index in suspects)

    def _pass(self, micro: MicroBatch) -> list[Tensor]:
        """The summed loss, and its gradients."""
        task, device = self._task, self._device
        unused = self._generator.manual_seed(0).get_state()
        with (
            sample_draws(self._dropout, 0, task, micro, 1, device),
            torch.set_grad_enabled(bool(self._learnt)),
        ):
            seeded = generator_states(device)
            batch = task.to_device(copy.deepcopy(micro.data), device)
            with _TorchDraws(device) as drawn:
                total = task.sum_over_samples(batch, micro.samples)
            after = generator_states(device)
            self._task.model.zero_grad()
            if total.requires_grad:
                total.backward()
        self.draws |= after != seeded or not self._generator.get_state().equal(unused)
        self.other_draws.add((after, *drawn.shapes))
        return [total.detach(), *(torch.zeros_like(p) if p.grad is None else p.grad for p in self._learnt)]


class _TorchDraws(TorchFunctionMode):
    """Notes the shapes that are drawn on a GPU, whose generator advances alike for most of them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._state = (
            partial(torch.cuda.get_rng_state, device) if device.type == "cuda" else torch.get_rng_state
        )
        self.shapes: list[torch.Size] = []

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self._state(), function(*args, **kwargs or {})
        if not self._state().equal(before):
            self.shapes += [tensor.shape for tensor in _tensors(result)]
        return result


def _tensors(tree: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(tree) if hasattr(tree, "keys") else tree)  # a tokenizer's batch is no dict
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


@contextmanager
def _in_true_fp32() -> Iterator[None]:
    """With cuDNN, convolutions and recurrent layers have only 10 bits."""
    uses_cudnn, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = uses_cudnn
        torch.set_float32_matmul_precision(precision)
