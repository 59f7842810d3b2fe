"""A weightless model, set up as one backend would set it up, to take its measure."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardtrain.backends.frozen_weights import as_held, offloadable_embedding
from shardtrain.backends.objective import Objective, is_lookup
from shardtrain.backends.precision import keep_norms_in_fp32
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.plan import Plan
from shardtrain.data.sources import Data
from shardtrain.errors import ShardtrainError
from shardtrain.hf import traits
from shardtrain.hf.attention import MasklessAttention
from shardtrain.hf.internals import without_initialising
from shardtrain.models.build import build_blueprint
from shardtrain.models.dropout import RowsAreNotSamples
from shardtrain.models.gpt import GPT
from shardtrain.models.reference_model import with_frozen_model
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.kernels import TracedDropout, attend_without_a_mask, gpu_kernels, normalise_in_fp32
from shardtrain.sizing.model_size import ModelSize, with_measured_state
from shardtrain.sizing.reference_memory import frozen_bytes, include_frozen, reward_bytes
from shardtrain.sizing.splits import Traffic, split_alone
from shardtrain.sizing.trace import Trace, TracedLink, Tracer, outline
from shardtrain.tasks import choose_task
from shardtrain.tasks.base import Task
from shardtrain.training.inputs import shape_of
from shardtrain.update.groups import group_options
from shardtrain.update.methods import choose_method
from shardtrain.update.users.trial import settle_method

HOST = torch.device("cpu")
_OF_PLAIN_ROWS = {"input_ids", "targets", "labels", "scored"}


class NeedsValues(Exception):
    """A pass cannot be traced, as when its code branches on a tensor's value."""


class TracedModel:
    def __init__(self, plan: Plan, data: Data, devices: Devices) -> None:
        recipe, shape = plan.recipe, shape_of(data, plan.recipe)
        build = partial(build_blueprint, recipe.model, shape, recipe.seed, True)
        with without_initialising() if recipe.model.hf or recipe.model.architecture else nullcontext():
            blueprint = with_frozen_model(recipe, shape, build, True)
        shapes = {name: parameter.shape for name, parameter in blueprint.module.named_parameters()}
        options, method = group_options(blueprint.module, recipe.optimizer), choose_method(recipe.optimizer)
        if hasattr(recipe.optimizer, "factory"):
            method = replace(method, attributes=blueprint.attributes)
            method, _ = settle_method(method, recipe.optimizer, shapes, options, HOST)
            method = with_measured_state(method, shapes, options)

        shared = {"precision": devices.precision, "compile": False, "offload": "none"}  # by several layouts
        backend = recipe.backend.model_copy(update=shared | {"offload_embedding": False})
        task = choose_task(recipe, blueprint.module, blueprint.frozen)
        as_held(blueprint, task, recipe.model, backend, HOST)
        fixed, lookup = frozen_bytes(task.model), offloadable_embedding(task.model)
        objective = Objective(task, backend, HOST)
        if backend.activation_checkpointing == "offload" and devices.kernels != "cpu":
            objective.input_offload.link = TracedLink()
        if devices.are_gpus and objective.dtype != torch.float32:
            normalise_in_fp32(objective)
        self._devices, self._has_images = devices, data.has_images
        self._backend, self._objective, self._collate = backend, objective, data.collate
        self._traffic = Traffic()
        split = partial(split_alone, config=backend, dims=plan.dims, traffic=self._traffic)
        self._split, self._frozen_split = split(objective), None
        ends = objective.untied_ends() if backend.blocks is None else []
        self._units = [*ends[:1], *objective.blocks, *ends[1:]]
        twice = {p for embedding in ends[:1] if not is_lookup(embedding) for p in embedding.parameters()}
        once = objective.elements_of(p for p in objective.outside_blocks().values() if p not in twice)
        frozen = include_frozen(objective, recipe.model, backend)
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
            outline(objective, self._units),
            fixed,
            task.model.get_parameter(lookup).nbytes if lookup else 0,
            sum(shapes[name].numel() for name in blueprint.quantized),
            frozen,
            reward_bytes(recipe, devices),
            averaged=recipe.train.ema is not None,
        )
        objectives = [module for module in objective.modules() if isinstance(module, Objective)]
        self._maskless = [each.model for each in objectives if _may_attend_without_a_mask(each.task)]
        self._split_sizes: dict[ParallelDims, ModelSize] = {}

    def size(self, dims: ParallelDims) -> ModelSize:
        if self._split is None:
            return self._size
        if dims not in self._split_sizes:
            parts = self._split.sharded(dims)
            beside = self._frozen_split.sharded(dims).copies if self._frozen_split else 0
            self._split_sizes[dims] = replace(self._size, parts=replace(parts, copies=parts.copies + beside))
        return self._split_sizes[dims]

    def trace(self, sample: Any, samples: int, drops_per_sample: bool, copies_weights: bool) -> Trace:
        """Of a micro-batch of so many copies of `sample`."""
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
        try:
            batch = self._collate([sample] * samples)
            if self._backend.context_parallel > 1:
                batch = self._objective.task.to_device(batch, HOST)
            elif self._maskless and isinstance(batch, Mapping):
                batch = self._without_masks(batch)
            trace = partial(self._tracer.trace, batch, samples, copies_weights)
            with self._kernels():
                if drops_per_sample:
                    dropout = TracedDropout(self._devices.kernels != "cpu")
                    rows = self._objective.task.samples_of_rows(batch, samples)
                    with suppress(RowsAreNotSamples), dropout.applied(rows):
                        return replace(trace(), drops=dropout.has_drawn)
                return trace()
        except ShardtrainError as error:
            if error.__cause__ is None:  # otherwise it is a user's code that was blamed
                raise
            raise NeedsValues(str(error).partition("\n")[0]) from error
        except Exception as error:
            raise NeedsValues(f"{type(error).__name__}: {error}".partition("\n")[0]) from error

    def _without_masks(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        on_gpu = self._devices.kernels != "cpu"
        if (
            on_gpu and self._objective.dtype != torch.float32
        ):  # a pack's kernel holds what that of one sample does
            batch = {key: value for key, value in batch.items() if key != "position_ids"}
        if batch.keys() <= _OF_PLAIN_ROWS:
            for model in self._maskless:
                attend_without_a_mask(model, on_gpu)
        return batch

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
        return Tracer(self._objective, weights, self._units, self._traffic, self._has_images)


def _may_attend_without_a_mask(task: Task) -> bool:
    model = traits.without_peft(task.model)
    is_known = isinstance(model, GPT) or traits.is_transformers_class(model)
    is_causal = is_known and task.is_causal and not traits.is_no_causal_lm(model)
    return is_causal and MasklessAttention.of(model) is not None
