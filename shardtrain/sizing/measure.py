"""Opens the data and the weightless model, and takes their measure."""

import torch

from shardtrain.config.plan import Plan
from shardtrain.sizing.choice.layouts import layouts
from shardtrain.sizing.choice.preview import preview
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.samples import largest_sample
from shardtrain.sizing.summary import JobSize
from shardtrain.sizing.table import memory_by_backend
from shardtrain.sizing.traced_models import TracedModels, with_a_runs_dropout
from shardtrain.training.hooks.choose import import_steering_code
from shardtrain.training.inputs import open_feed, open_recipe_data


def size_job(plan: Plan, gpu_memory: int | None) -> JobSize:
    recipe = plan.recipe
    data = open_recipe_data(recipe)
    feed, steps = open_feed(plan, data, rank=0, device=torch.device("cpu"))
    import_steering_code(recipe)
    samples = feed.order.samples_seen(steps) if feed.order and steps else 0
    sequences = samples * (2 if recipe.data.format == "preferences" else 1)
    tokens = sequences * (data.tokens_per_sample or 0) or None

    devices = Devices.of_size(gpu_memory or 0, recipe.backend.precision)
    traced_models = TracedModels(data, largest_sample(data), devices)
    choice = None if gpu_memory is None else preview(plan, traced_models, devices)
    plan = with_a_runs_dropout(plan)
    if recipe.leaves_layout_open:  # the table needs a layout: the choice, or else the plainest
        fitting = choice.options if choice and choice.fits else []
        plan = (fitting[0].layout if fitting else next(layouts(plan, devices, {}, 1))).plan
    model, memory = traced_models.size(plan), memory_by_backend(plan, traced_models, devices)
    return JobSize(plan, model, steps, feed.steps_per_epoch, tokens, data.ragged, memory, gpu_memory, choice)
