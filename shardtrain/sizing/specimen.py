"""A weightless model, set up as one backend would set it up, to take its measure."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardtrain.backends.objective import Objective, is_lookup
from shardtrain.backends.precision import keep_norms_in_fp32
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.plan import Plan
from shardtrain.data.sources import Data
from shardtrain.errors import ShardtrainError
from shardtrain.models.attention import MasklessAttention, attend_through_this_module
from shardtrain.models.build import build_blueprint
from shardtrain.models.frozen import with_frozen_model
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.frozen import include_frozen
from shardtrain.sizing.kernels import attend_without_windows, gpu_kernels, normalise_in_fp32
from shardtrain.sizing.model_size import ModelSize, with_measured_state
from shardtrain.sizing.splits import Traffic, split_alone
from shardtrain.sizing.trace import Trace, Tracer, outline
from shardtrain.tasks import choose_task
from shardtrain.tasks.base import Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.training.inputs import shape_of
from shardtrain.update.groups import group_options
from shardtrain.update.methods import choose_method

HOST = torch.device("cpu")


class NeedsValues(Exception):
    """A pass cannot be traced, as when its code branches on a tensor's value."""


class Specimen:
    def __init__(self, plan: Plan, data: Data, devices: Devices) -> None:
        recipe, shape = plan.recipe, shape_of(data, plan.recipe)
        build = partial(build_blueprint, recipe.model, shape, recipe.seed, True)
        blueprint = with_frozen_model(recipe, shape, build, True)
        shapes = {name: parameter.shape for name, parameter in blueprint.module.named_parameters()}
        options, method = group_options(blueprint.module, recipe.optimizer), choose_method(recipe.optimizer)
        if hasattr(recipe.optimizer, "factory"):
            method = with_measured_state(method)

        backend = recipe.backend.model_copy(update={"precision": devices.precision, "compile": False})
        objective = Objective(choose_task(recipe, blueprint.module, blueprint.frozen), backend, HOST)
        if _attends_without_a_mask(objective.task) and (devices.are_gpus or not recipe.data.pack):
            attend_through_this_module(objective.model)  # transformers builds a mask for values it cannot see
            if devices.are_gpus and objective.dtype != torch.float32:
                attend_without_windows(objective.model)
        if devices.are_gpus and objective.dtype != torch.float32:
            normalise_in_fp32(objective)
        self._devices = devices
        self._backend, self._objective, self._collate = backend, objective, data.collate
        self._traffic = Traffic()
        split = partial(split_alone, config=backend, dims=plan.dims, traffic=self._traffic)
        self._split, self._frozen_split = split(objective), None
        ends = objective.untied_ends() if backend.blocks is None else []
        self._units = [*ends[:1], *objective.blocks, *ends[1:]]
        twice = {p for embedding in ends[:1] if not is_lookup(embedding) for p in embedding.parameters()}
        once = sum(p.numel() for p in objective.outside_blocks().values() if p not in twice)
        frozen = include_frozen(objective, backend, recipe.task_name == "dpo")
        if isinstance(beside := getattr(objective, "frozen", None), Objective):
            self._frozen_split = split(beside)
            frozen = replace(frozen, gathered=beside.gathered_elements())
        self._size = ModelSize(
            shapes,
            options,
            objective.gathered_elements(),
            once,
            method,
            objective.dtype.itemsize,
            outline(objective.model, self._units),
            frozen,
            averaged=recipe.train.ema is not None,
        )
        self._split_sizes: dict[ParallelDims, ModelSize] = {}

    def size(self, dims: ParallelDims) -> ModelSize:
        if self._split is None:
            return self._size
        if dims not in self._split_sizes:
            parts = self._split.sharded(dims)
            beside = self._frozen_split.sharded(dims).copies if self._frozen_split else 0
            self._split_sizes[dims] = replace(self._size, parts=replace(parts, copies=parts.copies + beside))
        return self._split_sizes[dims]

    def trace(self, sample: Any, samples: int) -> Trace:
        """Of a micro-batch of so many copies of `sample`."""
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
        try:
            batch = self._collate([sample] * samples)
            if self._backend.context_parallel > 1:
                batch = self._objective.task.to_device(batch, HOST)
            with self._kernels():
                return self._tracer.trace(batch, samples)
        except ShardtrainError as error:
            if error.__cause__ is None:  # otherwise it is a user's code that was blamed
                raise
            raise NeedsValues(str(error).partition("\n")[0]) from error
        except Exception as error:
            raise NeedsValues(f"{type(error).__name__}: {error}".partition("\n")[0]) from error

    def _kernels(self) -> AbstractContextManager[Any]:
        if self._devices.kernels == "gpu":
            return gpu_kernels(may_use_the_cpus=not self._devices.are_gpus)
        return sdpa_kernel(SDPBackend.MATH) if self._devices.kernels == "unfused" else nullcontext()

    @cached_property
    def _tracer(self) -> Tracer:
        # The unsharded engines keep fp32 weights, and a pass holds autocast's copies of them.
        weights = self._objective.dtype if self._backend.is_sharded else torch.float32
        if weights != torch.float32:
            keep_norms_in_fp32(self._objective, HOST)
        return Tracer(self._objective, weights, self._units, self._traffic)


def _attends_without_a_mask(task: Task) -> bool:
    is_known = type(task.model).__module__.startswith("transformers.models.")
    return is_known and isinstance(task, CausalLM) and MasklessAttention.of(task.model) is not None
