"""What the backends are held to: the plain loop's result, and how far rounding alone moves it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from shardtrain.backends.precision import compute_dtype
from shardtrain.config.batch import resolve_batch
from shardtrain.config.plan import Plan
from shardtrain.config.schema.optimizer import DeMoConfig
from shardtrain.data.feed import BatchLayout, Feed, MicroBatch, StepBatch
from shardtrain.data.grouped_feed import feed_for
from shardtrain.data.order.ramp import Ramp
from shardtrain.data.sources import Data
from shardtrain.distributed.world import World
from shardtrain.hf.traits import has_dropout
from shardtrain.training.inputs import open_task
from shardtrain.verify.plain_loop import Batches, Trajectory, train_plainly
from shardtrain.verify.rollouts import NEAR_TIE_IN_16_BITS, NEAR_TIE_IN_FP32, Rollouts
from shardtrain.verify.room import Room, free_the_device, rooms_for, where_it_fits
from shardtrain.weights.blueprint import sliced

LEAST_ALLOWED = 1e-4
LEAST_ALLOWED_IF_COMPRESSED = 0.03  # what a flipped sign in 0.1% of the weights comes to
INCONCLUSIVE = 0.5
# Two runs that differ by rounding end about equally far apart each time; this leaves room for chance.
NOISE_MARGIN = 5.0


@dataclass(frozen=True)
class Gap:
    """How far two trajectories are apart, in the order of the table's columns."""

    loss: float  # the largest over the steps, relative
    grad_norm: float  # likewise
    evaluation: float | None  # of the held-out loss, relative. None: there is nothing to compare
    buffers: float | None  # the largest distance between two, relative
    largest_weight: float  # absolute
    movement: float  # the distance between the weights, as a share of how far training moved them

    @classmethod
    def between(cls, run: Trajectory, reference: Trajectory, initial: dict[str, Tensor]) -> "Gap":
        apart = moved = largest = 0.0
        for name, weight in reference.weights.items():
            difference = (run.weights[name] - weight).double()
            apart += difference.square().sum().item()
            moved += (weight - initial[name]).double().square().sum().item()
            largest = max(largest, difference.abs().max().item() if difference.numel() else 0.0)
        least = 1.0 if reference.draws.rollouts else 0.0  # a policy's loss is zero but for rounding
        held_out = reference.eval_loss
        buffers = (_distance(run.buffers.get(name), buffer) for name, buffer in reference.buffers.items())
        return cls(
            _largest_relative(run.losses, reference.losses, least),
            _largest_relative(run.grad_norms, reference.grad_norms),
            None if held_out is None else _largest_relative([run.eval_loss or 0.0], [held_out]),
            max(buffers, default=None),
            largest,
            math.sqrt(apart / (moved or 1.0)),
        )

    def allowance(self, floor: float) -> "Gap":
        """What to tolerate, given that rounding alone made this gap."""
        movement = max(floor, NOISE_MARGIN * self.movement)
        # One number is too noisy a sample of the noise; weights that far apart can change these as much.
        loss, grad_norm, evaluation, buffers, *_ = (
            max(movement, NOISE_MARGIN * (gap or 0.0)) for gap in astuple(self)
        )
        return Gap(loss, grad_norm, evaluation, buffers, math.inf, movement)

    def within(self, allowed: "Gap") -> bool:
        return all((gap or 0.0) <= limit for gap, limit in zip(astuple(self), astuple(allowed), strict=True))


def _distance(buffer: Tensor | None, reference: Tensor) -> float:
    if buffer is None or buffer.shape != reference.shape:
        return math.inf
    differs = buffer != reference  # an infinity that both have is no distance
    apart = (buffer.double() - reference.double())[differs].norm().item()
    size = reference.double().nan_to_num(0, 0, 0).norm().item()
    return apart / max(size, 1.0) if math.isfinite(apart) else math.inf  # a mean may be zero but for rounding


def _largest_relative(values: list[float], references: list[float], least: float = 0.0) -> float:
    gaps = [abs(a - b) / (max(abs(b), least) or 1.0) for a, b in zip(values, references, strict=True)]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


class Reference:
    def __init__(self, plan: Plan, batches: Batches, total_steps: int | None, device: torch.device) -> None:
        dtype = compute_dtype(plan.recipe.backend.precision, device)
        self.is_fp16 = dtype == torch.float16
        blueprint = open_task(plan.recipe)[1]
        self._initial = {
            name: blueprint.read_weight(name).clone() for name, _ in blueprint.module.named_parameters()
        }
        self.notes = list(_notes_on_model(blueprint.module, plan.recipe.batch.dropout_per == "sample"))
        draws, rooms = has_dropout(blueprint.module), rooms_for(device)
        del blueprint

        def train(rollouts: Rollouts, room: Room, nudged: bool = False) -> Trajectory:
            blueprint = open_task(plan.recipe)[1]
            if nudged:
                blueprint = replace(blueprint, weights=sliced(lambda name: _nudged(self._initial[name])))
            given, passes_in = replace(batches, rollouts=rollouts), dtype if nudged else torch.float32
            return train_plainly(plan, blueprint, given, total_steps, room, passes_in)

        self._train_on = lambda rollouts: where_it_fits(rooms, partial(train, rollouts))
        self._trajectory = self._train_on({})
        self.near_tie = NEAR_TIE_IN_FP32 if dtype == torch.float32 else NEAR_TIE_IN_16_BITS
        free_the_device()
        rounded = self.gap(where_it_fits(rooms, partial(train, self._trajectory.draws.rollouts, nudged=True)))
        self.notes += filter(None, [rooms[0].note])
        self.draws_differently = draws and rooms[0].device != device
        compresses = isinstance(plan.recipe.optimizer, DeMoConfig) or plan.recipe.sync.compression_bits
        self.allowed = rounded.allowance(LEAST_ALLOWED_IF_COMPRESSED if compresses else LEAST_ALLOWED)
        cause = (
            "fp32 rounding"
            if dtype == torch.float32
            else f"precision: computing in {str(dtype).removeprefix('torch.')}"
        )
        self.notes.insert(
            0, f"The plain loop moves {rounded.movement:.1e} from itself through {cause} alone."
        )
        self.is_conclusive = self.allowed.movement <= INCONCLUSIVE
        if not self.is_conclusive:
            advice = "fewer --steps or a larger eps" if dtype == torch.float32 else "backend.precision=fp32"
            self.notes.append(f"That is too much for this check to prove anything. Try {advice}.")

    def flips_in(self, run: Trajectory) -> list[float]:
        """Of the run's draws. If they are not the plain loop's, that trains again, on the run's."""
        if not run.draws.are_among(self._trajectory.draws):
            free_the_device()
            self._trajectory = self._train_on(run.draws.rollouts)
        return self._trajectory.draws.flips

    def gap(self, run: Trajectory) -> Gap:
        return Gap.between(run, self._trajectory, self._initial)


def one_rank_micro_batch(plan: Plan) -> int:
    """What the recipe gives one rank, or under DeMo and DiLoCo, one rank for each replica."""
    given = plan.recipe.batch
    if given.stated_micro_batch is not None:
        return given.stated_micro_batch
    return resolve_batch(given.model_copy(update={"uneven": True}), plan.dims.dp_outer).micro


def reference_batches(plan: Plan, data: Data, feed: Feed, steps: int, world: World) -> Batches:
    """Dealt out afresh for one rank, which checks the sharding too. Some streams' must be collected."""
    recipe, replicas = plan.recipe, plan.dims.dp_outer

    def feed_of(replica: int, replicas: int) -> Feed:
        layout = BatchLayout(
            plan.train_batch_size,
            one_rank_micro_batch(plan),
            replica,
            replicas,
            replicas,
            ramp=Ramp.of(map(dict, recipe.batch.ramp)),
            by_length=bool(recipe.batch.group_by_length),
        )
        return feed_for(
            data, recipe.data, layout, seed=recipe.seed, device=world.device, epochs=recipe.train.epochs
        )

    def draw(feed: Feed) -> list[StepBatch]:
        with closing(feed.train()) as batches:
            return list(islice(batches, steps))

    def passes(batches: Iterable[StepBatch]) -> list[MicroBatch]:
        return [micro for batch in batches for micro in batch.micro_batches if micro.samples]

    held_out = [] if isinstance(data.eval, IterableDataset) else list(feed_of(0, 1).evaluation())
    streamed = [] if feed.order else draw(feed)
    if streamed and (replicas > 1 or streamed[0].position["sharded"]):
        drawn, width = world.everyone.gather(streamed)[:: plan.batch.sharing], plan.batch.ranks // replicas
    else:
        drawn, width = [draw(feed_of(replica, replicas)) for replica in range(replicas)], 1
    of_replicas = [
        [passes(step[first : first + width]) for first in range(0, len(step), width)]
        for step in zip(*drawn, strict=True)
    ]
    return Batches(of_replicas, held_out, data)


def _nudged(weight: torch.Tensor) -> torch.Tensor:
    """Moved by its last bit, after which every sum rounds differently, as it does in another order."""
    upwards = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    return weight.nextafter(torch.where(upwards, 2.0, 0.0) * weight)


def _notes_on_model(model: nn.Module, per_sample: bool) -> Iterator[str]:
    same = "Another micro_batch_size gives other weights."
    if not per_sample and has_dropout(model):
        yield f"The model has dropout, whose masks are drawn for each micro-batch. {same}"
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        yield f"The model has BatchNorm, which normalises each micro-batch by itself. {same}"
