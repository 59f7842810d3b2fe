"""A model's sizes and traces under each layout. Those take a second or so, and so are shared and spared."""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from shardtrain.config.plan import Plan
from shardtrain.data.sources import Data
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.model_size import ModelSize
from shardtrain.sizing.samples import collated_bytes
from shardtrain.sizing.trace import Trace
from shardtrain.sizing.traced_model import NeedsValues, TracedModel
from shardtrain.terminal import quietly

MOST_BATCH_BYTES = 2**28  # a traced micro-batch is collated for real


class _Setting(NamedTuple):
    """What a pass depends on, besides its size."""

    recomputes: bool | str
    casts_weights: bool
    splits: Hashable
    drops_per_sample: bool = False
    copies_weights: bool = False


class TracedModels:
    def __init__(self, data: Data, sample: Any | None, devices: Devices) -> None:
        """`sample`: the largest, if it could be read."""
        self._data, self._sample, self._devices = data, sample, devices
        self._built: dict[_Setting, TracedModel] = {}
        self._traces: dict[tuple[_Setting, int], Trace | None] = {}
        self.tokens_per_sample = data.tokens_per_sample or 1
        self.why_untraced = "the data's first samples could not be read" if sample is None else ""
        self.most_samples = max(
            1, MOST_BATCH_BYTES // max(1, 0 if sample is None else collated_bytes(data, sample))
        )

    def anew(self) -> "TracedModels":
        """For another model on the same data."""
        return TracedModels(self._data, self._sample, self._devices)

    def size(self, plan: Plan) -> ModelSize:
        return self._traced_model(plan).size(plan.dims)

    def trace(self, plan: Plan, samples: int | None = None) -> Trace | None:
        """Of its micro-batch, or of so many samples."""
        key = (setting := self._setting(plan)), (samples := samples or plan.micro_batch_size)
        if key not in self._traces and self._sample is not None:
            try:
                self._traces[key] = self._traced_model(plan).trace(
                    self._sample, samples, setting.drops_per_sample, setting.copies_weights
                )
            except NeedsValues as error:
                self._traces[key], self.why_untraced = None, f"a pass needs real values ({error})"
        return self._traces.get(key)

    def least_activations(self, plan: Plan) -> int:
        """From the traces so far: a share of the tokens takes at least that share of the memory."""
        mine, least = self._setting(plan), 0.0
        for (setting, samples), trace in self._traces.items():
            if trace and setting in (mine, mine._replace(splits=None)):
                ranks = 1 if setting == mine else plan.dims.ranks_per_sample
                least = max(least, trace.peak * min(1, plan.micro_batch_size / samples) / ranks)
        return int(least)

    def _traced_model(self, plan: Plan) -> TracedModel:
        if (
            setting := self._setting(plan)._replace(drops_per_sample=False, copies_weights=False)
        ) not in self._built:
            with quietly() if self._built else nullcontext():
                self._built[setting] = TracedModel(plan, self._data, self._devices)
        return self._built[setting]

    def _setting(self, plan: Plan) -> _Setting:
        backend, dims = plan.recipe.backend, plan.dims
        splits = dims.tp, dims.cp, dims.ep
        casts_weights = self._devices.precision != "fp32" and not backend.is_sharded
        casts_again = plan.grad_accum_steps > 1 or backend.activation_checkpointing == "selective"
        return _Setting(
            backend.activation_checkpointing,
            casts_weights,
            splits if max(splits) > 1 else None,
            drops_per_sample=plan.recipe.batch.dropout_per == "sample",
            copies_weights=casts_weights and casts_again and backend.offload == "none",
        )


def with_a_runs_dropout(plan: Plan) -> Plan:
    """A run tries the model first. Without that trial, its samples are taken to be independent."""
    batch = plan.recipe.batch
    if batch.dropout_per or batch.stated_micro_batch is not None:
        return plan
    batch = batch.model_copy(update={"dropout_per": "sample"})
    return replace(plan, recipe=plan.recipe.model_copy(update={"batch": batch}))
