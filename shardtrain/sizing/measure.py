"""Opens the data and the weightless model, and takes their measure."""

import torch

from shardtrain.backends.variants import on_backend
from shardtrain.config.plan import Plan
from shardtrain.data.sources import open_data
from shardtrain.sizing.activations import Activations
from shardtrain.sizing.choice.layouts import layouts
from shardtrain.sizing.choice.preview import preview
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.samples import largest_sample
from shardtrain.sizing.specimens import Specimens
from shardtrain.sizing.summary import JobSize
from shardtrain.terminal import log
from shardtrain.training.inputs import open_feed
from shardtrain.training.steering import import_steering_code


def size_job(plan: Plan, gpu_memory: int | None) -> JobSize:
    recipe = plan.recipe
    data = open_data(recipe.data, recipe.model, recipe.task, seed=recipe.seed)
    feed, steps = open_feed(plan, data, rank=0, device=torch.device("cpu"))
    import_steering_code(recipe)
    samples = feed.order.samples_seen(steps) if feed.order and steps else 0
    sequences = samples * (2 if recipe.data.format == "preferences" else 1)
    tokens = sequences * (data.tokens_per_sample or 0) or None

    devices = Devices.of_size(gpu_memory or 0, recipe.backend.precision)
    specimens = Specimens(data, largest_sample(data), devices)
    choice = None if gpu_memory is None else preview(plan, specimens, devices)
    if recipe.leaves_layout_open:  # the table needs a layout: the choice, or else the plainest
        fitting = choice.options if choice and choice.fits else []
        plan = (fitting[0].layout if fitting else next(layouts(plan, devices, {}, 1))).plan
    model, micro = specimens.size(plan), plan.micro_batch_size
    # The passes take most of the time, and a second size serves only to find the largest that fits.
    activations = _try_activations(plan, specimens, [micro] if gpu_memory is None else [micro, 2 * micro])
    epoch = feed.steps_per_epoch
    return JobSize(plan, model, steps, epoch, tokens, data.ragged, activations, gpu_memory, choice)


def _try_activations(plan: Plan, specimens: Specimens, sizes: list[int]) -> dict[bool, Activations]:
    lines = {}
    for label in ["fsdp"] if plan.recipe.backend.splits_weights else ["ddp", "fsdp"]:
        traces = [trace for size in sizes if (trace := specimens.trace(on_backend(plan, label), size))]
        if len(traces) < len(sizes):
            log.warning(f"Activations are left out: {specimens.why_untraced}.")
            return {}
        lines[label == "fsdp"] = Activations.through(sizes, traces)
    return lines
