"""The most that a rank holds in a step: a traced pass, with what the engine has at each moment of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from shardtrain.config.plan import Plan
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.sizing.footprint import Footprint, footprint, kept_sums
from shardtrain.sizing.model_size import FP32, ModelSize
from shardtrain.sizing.outer_step import with_outer_step
from shardtrain.sizing.trace import ROOT, Moment, Trace, Unit
from shardtrain.sizing.traffic import sum_width

_NONE = Unit(0, 0)


@dataclass(frozen=True)
class Peak:
    total: int
    activations: int  # 0 where they are unknown
    offloaded: int  # in host memory, and no part of the total

    @property
    def held(self) -> int:
        return self.total - self.activations


def between_passes(plan: Plan, model: ModelSize) -> Footprint:
    """Without what FSDP gathers, which comes and goes."""
    backend = plan.recipe.backend
    if backend.name == "fsdp":
        model, backend = (
            replace(model, gathered=0),
            backend.model_copy(update={"reshard_after_forward": True}),
        )
    return _footprint(plan, model, backend)


def _footprint(plan: Plan, model: ModelSize, backend: BackendConfig) -> Footprint:
    held = footprint(model, backend, plan.dims, plan.grad_accum_steps)
    assert held is not None
    return with_outer_step(held, model, plan)


def predict_peak(plan: Plan, model: ModelSize, trace: Trace | None, resumes: bool) -> Peak:
    backend, dims, passes = plan.recipe.backend, plan.dims, plan.grad_accum_steps
    if trace is None or backend.name == "deepspeed":
        whole = _footprint(plan, model, backend)
        activations = trace.peak if trace else 0
        return Peak(whole.on_device + activations, activations, whole.offloaded)

    held = between_passes(plan, model)
    gradients = (0 if backend.offload == "all" else held.gradients) + kept_sums(model, backend, dims)
    trainable = max(1, sum(unit.trainable for unit in trace.units.values()))
    has_buckets = backend.name == "ddp" and dims.dp > 1

    def yet_to_make(moment: Moment) -> int:
        made = moment.gradients
        if backend.name == "fsdp":  # a unit's become shards once it is through
            made -= moment.of_root + (moment.of_unit if moment.unit != ROOT else 0)
        return 0 if passes > 1 or has_buckets else gradients - gradients * made // trainable

    def in_pass(moment: Moment) -> int:
        if backend.name != "fsdp":
            return moment.live
        live = max(moment.live, moment.at_first + _fetching(plan, trace, moment))
        return live + _gathered(plan, trace, moment, model.width)

    extra = max(in_pass(moment) - yet_to_make(moment) for moment in trace.moments)
    if has_buckets and passes > 1:  # until its first all-reduce, DDP has gradients beside its buckets
        has_state = resumes or backend.offload != "none"
        extra += gradients if has_state else max(0, gradients - held.optimizer_state)
    if backend.name == "fsdp":
        for moment, live in _ends_of_units(trace):
            extra = max(extra, live + _while_reducing(plan, trace, moment, model.width) - yet_to_make(moment))
    return Peak(held.on_device + max(0, extra - held.in_update), trace.peak, held.offloaded)


def _gathered(plan: Plan, trace: Trace, moment: Moment, width: int) -> int:
    """FSDP's whole weights and gradients."""
    units, index, backend = trace.units, moment.unit, plan.recipe.backend
    unit = units[index] if index != ROOT else _NONE
    before = units[index - 1] if index > 0 else _NONE
    collects = plan.dims.dp_shard > 1  # a unit arrives in one buffer, and is copied out of it
    if backend.reshard_after_forward:
        whole = units[ROOT].elements + unit.elements
    elif plan.grad_accum_steps > 1 or index == ROOT:
        whole = sum(each.elements for each in units.values())
    else:
        whole = sum(units[earlier].elements for earlier in range(ROOT, index + 1))
    if not moment.is_backward:  # the buffer before is kept until this one has arrived
        buffers = unit.elements + before.elements if index != ROOT else units[len(units) - 2].elements
        return width * (whole + collects * buffers)
    arriving = before.elements if collects and backend.reshard_after_forward else 0
    leaving = units.get(index + 1, _NONE).trainable if index != ROOT else 0
    made = moment.of_root + (moment.of_unit if index != ROOT else 0)
    return width * (whole + arriving + made) + sum_width(plan.recipe.backend) * leaving


def _fetching(plan: Plan, trace: Trace, moment: Moment) -> int:
    """An offloaded shard comes to the device in fp32. It is cast there, and gone before its unit computes."""
    if plan.recipe.backend.offload != "all" or moment.unit == ROOT:
        return 0
    prefetched = trace.units[moment.unit - 1] if moment.is_backward and moment.unit else _NONE
    return FP32 * max(trace.units[moment.unit].elements, prefetched.elements) // plan.dims.dp_shard


def _ends_of_units(trace: Trace) -> Iterator[tuple[Moment, int]]:
    """Each unit's last moment in the backward pass, and what is alive after it. The root's is the last."""
    for moment, following in pairwise(trace.moments):
        if moment.is_backward and moment.unit not in (ROOT, following.unit):
            yield moment, following.at_first
    yield trace.moments[-1], 0
    yield trace.moments[-1]._replace(unit=ROOT), 0


def _while_reducing(plan: Plan, trace: Trace, moment: Moment, width: int) -> int:
    """A unit's gradients are copied into one buffer, which is summed into a new shard."""
    units, index, backend, dp_shard = trace.units, moment.unit, plan.recipe.backend, plan.dims.dp_shard
    if not backend.reshard_after_forward:
        whole = sum(
            unit.elements for each, unit in units.items() if plan.grad_accum_steps > 1 or each < index
        )
    elif index == ROOT:
        whole = 0
    else:  # the unit before is on its way
        whole = units[ROOT].elements + (units[index - 1].elements if index and dp_shard > 1 else 0)
    made, summed = units[index].trainable, sum_width(backend)
    of_root = moment.of_root if index != ROOT else 0
    return width * (whole + of_root) + summed * made + max(width * made, summed * made // dp_shard)
