"""The most that a rank holds in a step: a traced pass, with what the engine has at each moment of it.

This is the one estimate, for the table of `check-config --deep` and for the choice of a layout.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from shardtrain.config.plan import Plan
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.footprint import Footprint, footprint, kept_sums
from shardtrain.sizing.model_size import FP32, ModelSize
from shardtrain.sizing.outer_step import with_outer_step
from shardtrain.sizing.trace import ROOT, Moment, Trace, Unit
from shardtrain.sizing.traffic import sum_width

UNKNOWN_ACTIVATIONS = 0.5  # of the room, which is left for them
_NONE = Unit(0, 0)


@dataclass(frozen=True)
class Peak:
    total: int
    activations: int  # 0 where they are unknown
    offloaded: int  # in host memory, and no part of the total
    buffers: int = 0  # the most that the engine holds for a moment, such as FSDP's gathered weights

    @property
    def held(self) -> int:
        return self.total - self.activations

    def fits(self, devices: Devices) -> bool:
        room = devices.room * (1 if self.activations else UNKNOWN_ACTIVATIONS)
        return self.total <= room and self.offloaded <= devices.host_memory


def between_passes(plan: Plan, model: ModelSize) -> Footprint:
    held = footprint(model, plan.recipe.backend, plan.dims, plan.grad_accum_steps)
    if plan.recipe.logging.norms_every and plan.recipe.backend.offload == "none":
        before = FP32 * model.trainable // plan.dims.replica  # the weights, to tell the update's norm
        held = replace(
            held, exchange_buffers=held.exchange_buffers + before, in_update=held.in_update + before
        )
    return with_outer_step(held, model, plan)


def predict_peak(plan: Plan, model: ModelSize, trace: Trace | None, resumes: bool = False) -> Peak:
    """Without a `trace`, activations are left out."""
    backend, dims, passes = plan.recipe.backend, plan.dims, plan.grad_accum_steps
    held, trace = between_passes(plan, model), trace or model.outline
    offloaded = held.offloaded + trace.on_host
    if backend.name == "deepspeed":  # it keeps its gradients and buffers throughout
        return Peak(held.on_device + trace.peak + trace.copies, trace.peak, offloaded, trace.copies)

    gradients = (0 if backend.offload == "all" else held.gradients) + kept_sums(model, backend, dims)
    trainable = max(1, sum(unit.trainable for unit in trace.units.values()))
    has_buckets = backend.name == "ddp" and dims.dp > 1

    def yet_to_make(moment: Moment) -> int:
        made = moment.gradients
        if backend.name == "fsdp":  # a unit's become shards once it is through
            made -= moment.of_root + (moment.of_unit if moment.unit != ROOT else 0)
        return 0 if passes > 1 or has_buckets else gradients - gradients * made // trainable

    if backend.name == "fsdp":
        moments = list(_fsdp_moments(plan, trace, model.width))
    else:
        spare = 0
        if has_buckets and passes > 1:  # until its first all-reduce, DDP has gradients beside its buckets
            has_state = resumes or backend.offload != "none"
            spare = gradients if has_state else max(0, gradients - held.optimizer_state)
        moments = [(moment, moment.live, spare + trace.copies) for moment in trace.moments]
    extra = max(live + buffers - yet_to_make(moment) for moment, live, buffers in moments)
    total = held.on_device + max(0, extra - held.in_update)
    return Peak(total, trace.peak, offloaded, max(buffers for _, _, buffers in moments))


def _fsdp_moments(plan: Plan, trace: Trace, width: int) -> Iterator[tuple[Moment, int, int]]:
    """Each with the bytes of activations, and those of FSDP's buffers."""
    for moment in trace.moments:
        gathered = _gathered(plan, trace, moment, width)
        yield moment, moment.live, gathered
        if fetching := _fetching(plan, trace, moment, width):
            yield moment, moment.at_first, gathered + fetching
    for moment, live in _ends_of_units(trace):
        yield moment, live, _while_reducing(plan, trace, moment, width)


def _gathered(plan: Plan, trace: Trace, moment: Moment, width: int) -> int:
    """FSDP's whole weights and gradients."""
    units, index, backend = trace.units, moment.unit, plan.recipe.backend
    unit = units[index] if index != ROOT else _NONE
    before = units[index - 1] if index > 0 else _NONE
    collects = plan.dims.dp_shard > 1  # a unit arrives in one buffer, and is copied out of it
    if backend.reshard_after_forward:
        whole = units[ROOT].elements + unit.elements
    else:
        whole = trace.elements_up_to[len(units) - 2 if plan.grad_accum_steps > 1 or index == ROOT else index]
    if not moment.is_backward:  # the buffer before is kept until this one has arrived
        buffers = unit.elements + before.elements if index != ROOT else units[len(units) - 2].elements
        return width * (whole + collects * buffers)
    arriving = before.elements if collects and backend.reshard_after_forward else 0
    leaving = units.get(index + 1, _NONE).trainable if index != ROOT else 0
    made = moment.of_root + (moment.of_unit if index != ROOT else 0)
    return width * (whole + arriving + made) + sum_width(plan.recipe.backend) * leaving


def _fetching(plan: Plan, trace: Trace, moment: Moment, width: int) -> int:
    """An offloaded shard comes to the device as it is held, and is gone before its unit computes."""
    if plan.recipe.backend.offload != "all" or moment.unit == ROOT:
        return 0
    prefetched = trace.units[moment.unit - 1] if moment.is_backward and moment.unit else _NONE
    units = trace.units[moment.unit], prefetched
    return (
        max(width * unit.elements + (FP32 - width) * unit.trainable for unit in units) // plan.dims.dp_shard
    )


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
        whole = trace.elements_up_to.get(len(units) - 2 if plan.grad_accum_steps > 1 else index - 1, 0)
    elif index == ROOT:
        whole = 0
    else:  # the unit before is on its way
        whole = units[ROOT].elements + (units[index - 1].elements if index and dp_shard > 1 else 0)
    made, summed = units[index].trainable, sum_width(backend)
    of_root = moment.of_root if index != ROOT else 0
    return width * (whole + of_root) + summed * made + max(width * made, summed * made // dp_shard)
