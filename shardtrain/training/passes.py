"""Forward and backward passes: a step's accumulation, and an evaluation."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_map

from shardtrain.config.plan import Plan
from shardtrain.config.schema.optimizer import FactoryConfig
from shardtrain.data.feed import MicroBatch
from shardtrain.errors import UserError
from shardtrain.reporting.metrics import Metrics
from shardtrain.seeds import derive_seed, seed_host
from shardtrain.training.buffers import agreed_buffers, buffers_restored
from shardtrain.training.job import Job
from shardtrain.update.census import Tally


def accumulate(job: Job, micro_batches: list[MicroBatch], step: int) -> Tally:
    backend, tally = job.backend, Tally(unused=set(job.options))
    for index, micro in enumerate(micro_batches, 1):
        seed_pass(job.world.device, job.plan.recipe.seed, step, micro.offset)
        batch, last = to_device(micro.data, job.world.device), index == len(micro_batches)
        # A rank with no rows still runs a pass at weight zero: the others are waiting in its collectives.
        weight = job.updater.loss_weight if micro.samples else 0.0
        with nullcontext() if micro.samples else buffers_restored(backend.objective.model):
            loss, unused = backend.train_pass(batch, micro.samples, weight, last)
        job.world.tick()
        if micro.samples:
            tally.total += loss.total
            tally.count += loss.units
            tally.samples += micro.samples
            tally.unused &= unused
            if isinstance(batch, Mapping) and "input_ids" in batch:
                tally.tokens += batch["input_ids"].numel()
    return tally


def evaluate(job: Job) -> Metrics:
    world, model = job.world, job.backend.objective.model
    sums = torch.zeros(5, dtype=torch.float64, device=world.device)
    total, count, samples, correct, graded = sums.unbind()
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with agreed_buffers(model, world):
        for micro in job.feed.evaluation():
            seed_pass(world.device, job.plan.recipe.seed, 0, micro.offset)
            loss = job.backend.eval_pass(to_device(micro.data, world.device), micro.samples)
            world.tick()
            if micro.samples:
                total += loss.total
                count += loss.units
                samples += micro.samples
                if loss.correct is not None:
                    correct += loss.correct
                    graded += loss.units
    for module, mode in modes.items():  # a user may have left some layers in evaluation mode on purpose
        module.training = mode
    world.everyone.sum_(sums)
    metrics = {"eval_loss": (total / count).item(), "eval_samples": int(samples)}
    return metrics | ({"eval_accuracy": (correct / graded).item()} if graded else {})


def require_packing_support(job: Job) -> None:
    """Not every architecture reads restarting positions as a boundary, so try it on two tiny samples."""

    def loss_after(neighbour: int) -> float:
        batch = {
            "input_ids": torch.tensor([[neighbour] * 3 + [1, 0]]),
            "position_ids": torch.tensor([[0, 1, 2, 0, 1]]),
            "targets": torch.tensor([[-100] * 3 + [0, 1]]),
            "scored": torch.tensor([3, 4]),
        }
        seed_pass(job.world.device, 0, 0, 0)
        return job.backend.eval_pass(to_device(batch, job.world.device), 1).total.item()

    if abs(loss_after(0) - loss_after(1)) > 1e-4:
        raise UserError("data.pack: this model lets packed chats attend to each other. Set data.pack: false.")


def seed_pass(device: torch.device, seed: int, step: int, offset: int) -> None:
    """Dropout depends on a micro-batch's place in the run, not on the rank that gets it."""
    seed_host(derived := derive_seed(seed, "pass", step, offset))
    if device.type == "cuda":
        torch.cuda.manual_seed(derived)


def seed_update(plan: Plan, device: torch.device, step: int) -> None:
    """A user's optimizer may draw random numbers, and the passes leave each rank's generator elsewhere."""
    if isinstance(plan.recipe.optimizer, FactoryConfig):
        seed_pass(device, plan.recipe.seed, step, offset=-1)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return tree_map(lambda leaf: _move(leaf, device), batch)


def _move(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.to(device, non_blocking=True)
    return leaf.to(device) if hasattr(leaf, "to") else leaf
