"""The reference: one process, whole tensors, `backward`, `clip_grad_norm_` and `step`.

It takes the model, the samples and the meaning of the recipe's keys from the trainer, and nothing that
touches a gradient or a weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.plan import Plan
from shardtrain.config.schema.optimizer import DeMoConfig
from shardtrain.config.schema.steering import SpikesConfig
from shardtrain.data.feed import MicroBatch
from shardtrain.data.sources import Data
from shardtrain.models.buffers import load_buffers, saved_buffers
from shardtrain.tasks import choose_task
from shardtrain.tasks.base import PlainStep, Task
from shardtrain.tasks.draws import pass_draws
from shardtrain.tasks.on_policy import OnPolicy
from shardtrain.training.passes import seed_update
from shardtrain.training.skipping import is_among
from shardtrain.update.groups import group_options
from shardtrain.update.methods import choose_method
from shardtrain.update.schedule import Scheduler, rates_at
from shardtrain.verify.rollouts import Draws, Replay, Rollouts
from shardtrain.verify.room import Room
from shardtrain.verify.simulated_replicas import SimulatedDeMo, SimulatedDiLoCo
from shardtrain.weights.blueprint import Blueprint

Step = Sequence[Sequence[MicroBatch]]  # the micro-batches of each replica that keeps its own gradient


@dataclass(frozen=True)
class Batches:
    steps: Sequence[Step]
    held_out: Sequence[MicroBatch]
    data: Data
    rollouts: Rollouts = field(default_factory=dict)  # to train on, in place of its own


@dataclass(frozen=True)
class Trajectory:
    losses: list[float]
    grad_norms: list[float]
    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    eval_loss: float | None
    draws: Draws


def train_plainly(
    plan: Plan,
    blueprint: Blueprint,
    batches: Batches,
    total_steps: int | None,
    room: Room,
    dtype: torch.dtype = torch.float32,
) -> Trajectory:
    recipe, model, device = plan.recipe, blueprint.module, room.device
    room.fill(blueprint)
    parameters = dict(model.named_parameters())
    groups: dict[str, dict[str, Any]] = {}
    for name, options in group_options(model, recipe.optimizer).items():
        groups.setdefault(repr(options), options | {"params": []})["params"].append(parameters[name])
    fast_bf16 = dtype != torch.float32 and device.type == "cuda"
    method = choose_method(recipe.optimizer, fast_bf16, recipe.seed)
    kind = SimulatedDeMo if isinstance(recipe.optimizer, DeMoConfig) else method.create
    create: Callable[..., Any] = partial(kind, **method.options)
    if recipe.sync.name is not None:
        create = partial(SimulatedDiLoCo, model, create, plan.replicas, recipe.sync, total_steps)
    with method.guard():
        optimizer = create(list(groups.values()))
        getattr(optimizer, "train", lambda: None)()
    scheduler = Scheduler(optimizer, list(groups.values()), method.options)
    task, draws = choose_task(recipe, model, blueprint.frozen), Draws()
    if isinstance(task, OnPolicy):
        task.prepare(plan, batches.data)
        task.trainer_state.max_steps = total_steps
        task.plain_source = Replay(task, batches.rollouts, draws, device, _autocast(device, dtype))

    losses, norms = list[float](), list[float]()
    for step, replicas in enumerate(batches.steps, 1):
        if is_among(step, recipe.train.skip_steps):
            if isinstance(optimizer, SimulatedDiLoCo):
                optimizer.step(trains=False)
            continue
        buffers = {name: buffer.clone() for name, buffer in saved_buffers(model).items()}
        sums, replica_norms = torch.zeros(2, dtype=torch.float64), []
        for replica, micro_batches in enumerate(replicas):
            model.zero_grad()
            beside = [micro for other in replicas if other is not micro_batches for micro in other]
            if isinstance(optimizer, SimulatedDiLoCo):
                optimizer.enter(replica)
                beside = []
            with room.computing():
                sums += _mean_gradient(plan, task, micro_batches, step, device, dtype, beside)
            limit = recipe.train.max_grad_norm or float("inf")
            replica_norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit).item())
            if plan.local_gradients:
                optimizer.take_gradients(replica)
        scheduler.apply(rates_at(recipe, step, total_steps))
        seed_update(plan, device, step)
        if _is_spike(fmean(replica_norms), norms, recipe.train.skip_spikes):
            load_buffers(model, buffers, device)
        else:
            with method.guard():
                optimizer.step()
        losses.append((sums[0] / sums[1].clamp(min=1e-30)).item())
        norms.append(fmean(replica_norms))
    with method.guard():
        getattr(optimizer, "eval", lambda: None)()
    weights = {name: p.detach().cpu() for name, p in parameters.items()}
    buffers = {name: buffer.to("cpu", copy=True) for name, buffer in saved_buffers(model).items()}
    if not batches.held_out:
        return Trajectory(losses, norms, weights, buffers, None, draws)
    model.eval()
    with torch.no_grad(), room.computing():
        total, count = _mean_gradient(plan, task, batches.held_out, 0, device, dtype)
    return Trajectory(losses, norms, weights, buffers, (total / count).item(), draws)


def _is_spike(norm: float, earlier: list[float], config: SpikesConfig | None) -> bool:
    recent = list(filter(None, earlier))
    if config is None or len(recent) < config.window:
        return False
    return norm > config.factor * median(recent[-config.window :])


def _autocast(device: torch.device, dtype: torch.dtype) -> Callable[[], Any]:
    return partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)


def _mean_gradient(
    plan: Plan,
    task: Task,
    micro_batches: Sequence[MicroBatch],
    step: int,
    device: torch.device,
    dtype: torch.dtype,
    beside: Sequence[MicroBatch] = (),
) -> Tensor:
    """Leaves the gradient of total / count in the model, and returns those two."""
    draws = partial(pass_draws, plan.recipe, task, step=step, device=device)
    autocast = _autocast(device, dtype)
    plain = PlainStep(
        step, plan.recipe.seed, micro_batches, beside, plan.train_batch_size, device, draws, autocast
    )
    total = count = 0.0
    for loss, share in task.plain_losses(plain):
        if torch.is_grad_enabled():
            loss.total.backward()
        total, count = total + share * loss.total.item(), count + share * float(loss.units)
    for parameter in task.model.parameters():
        if parameter.grad is not None:
            parameter.grad /= count or 1
    return torch.tensor([total, count], dtype=torch.float64)
