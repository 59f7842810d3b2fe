"""Opens the data and the weightless model, and takes their measure."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from shardtrain.backends.objective import Objective
from shardtrain.backends.precision import keep_norms_in_fp32
from shardtrain.config.plan import Plan
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.data.sources import Data
from shardtrain.errors import ShardtrainError
from shardtrain.sizing.activations import Activations, estimate_activations
from shardtrain.sizing.frozen import include_frozen
from shardtrain.sizing.model_size import ModelSize, with_measured_state
from shardtrain.sizing.splits import Traffic, split_alone
from shardtrain.sizing.summary import JobSize
from shardtrain.tasks import choose_task
from shardtrain.terminal import log
from shardtrain.training.job import open_feed, open_task
from shardtrain.training.steering import import_steering_code
from shardtrain.update.groups import group_options
from shardtrain.update.methods import choose_method


def size_job(plan: Plan, gpu_memory: int | None) -> JobSize:
    recipe, host = plan.recipe, torch.device("cpu")
    data, blueprint = open_task(recipe, shapes_only=True)
    feed, steps = open_feed(plan, data, rank=0, device=host)
    shapes = {name: parameter.shape for name, parameter in blueprint.module.named_parameters()}
    options, method = group_options(blueprint.module, recipe.optimizer), choose_method(recipe.optimizer)
    if hasattr(recipe.optimizer, "factory"):
        method = with_measured_state(method)

    precision = recipe.backend.precision
    if precision == "auto" and (gpu_memory is not None or torch.cuda.is_available()):
        precision = "bf16"
    backend = recipe.backend.model_copy(update={"precision": precision, "compile": False})
    objective = Objective(choose_task(recipe, blueprint.module, blueprint.frozen), backend, host)
    split = partial(split_alone, config=backend, dims=plan.dims, traffic=(traffic := Traffic()))
    parts = split(objective)
    ends = objective.untied_ends() if backend.blocks is None else []
    resharded = {parameter for embedding in ends[:1] for parameter in embedding.parameters()}
    stays = sum(p.numel() for p in objective.outside_blocks().values() if p not in resharded)
    frozen = include_frozen(objective, backend, recipe.task_name == "dpo")
    if isinstance(beside := getattr(objective, "frozen", None), Objective):
        if (its := split(beside)) and parts:
            parts = replace(parts, copies=parts.copies + its.copies)
        frozen = replace(frozen, gathered=beside.gathered_elements())
    width = objective.dtype.itemsize
    model = ModelSize(
        shapes,
        options,
        objective.gathered_elements(),
        stays,
        method,
        width,
        frozen,
        recipe.train.ema is not None,
        parts,
    )
    import_steering_code(recipe)
    samples = feed.order.samples_seen(steps) if feed.order and steps else 0
    sequences = samples * (2 if recipe.data.format == "preferences" else 1)
    tokens = sequences * (data.tokens_per_sample or 0) or None
    micro = plan.micro_batch_size
    # The passes take most of the time, and a second size serves only to find the largest that fits.
    sizes = [micro] if gpu_memory is None else [micro, 2 * micro]
    activations = _try_activations(objective, backend, data, sizes, traffic)
    return JobSize(plan, model, steps, feed.steps_per_epoch, tokens, data.ragged, activations, gpu_memory)


def _try_activations(
    objective: Objective, backend: BackendConfig, data: Data, sizes: list[int], traffic: Traffic
) -> dict[bool, Activations]:
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    try:
        longest = _largest_sample(data)

        def batch_of(samples: int) -> Any:
            batch = data.collate([longest] * samples)
            return (
                objective.task.to_device(batch, torch.device("cpu"))
                if backend.context_parallel > 1
                else batch
            )

        estimate = partial(estimate_activations, objective, batch_of, sizes, traffic)
        # The unsharded engines keep fp32 weights, and a pass holds autocast's copies of them.
        if objective.dtype == torch.float32:
            return dict.fromkeys((False, True), estimate(torch.float32))
        unsharded = {} if backend.splits_weights else {False: estimate(torch.float32)}
        keep_norms_in_fp32(objective, torch.device("cpu"))
        return unsharded | {True: estimate(objective.dtype)}
    except ShardtrainError:
        raise
    except Exception as error:  # any code that branches on a tensor's value ends here
        reason = str(error).partition("\n")[0]
        log.warning(f"Activations are left out: a pass needs real values ({type(error).__name__}: {reason}).")
        return {}


def _largest_sample(data: Data) -> Any:
    """Of the first few hundred. The largest sample sets the peak, since a batch is padded to it."""
    samples: Iterable[Any]
    if isinstance(data.train, IterableDataset):
        samples = islice(data.train, 256)
    else:
        samples = (data.train[index] for index in range(min(256, len(data.train))))

    def elements(sample: Any) -> int:
        return sum(
            leaf.numel() for leaf in tree_leaves(data.collate([sample])) if isinstance(leaf, torch.Tensor)
        )

    return max(samples, key=elements)
