"""The table of `check-config --deep`: a rank's memory and traffic on each backend."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from shardtrain.backends.variants import on_backend
from shardtrain.config.plan import Plan
from shardtrain.config.problems import counted
from shardtrain.config.schema.backend import BACKENDS
from shardtrain.sizing.devices import USABLE_SHARE, Devices
from shardtrain.sizing.footprint import NoEstimate
from shardtrain.sizing.model_size import FP32, ModelSize
from shardtrain.sizing.peak import between_passes, predict_peak
from shardtrain.sizing.trace import Trace
from shardtrain.sizing.traced_models import TracedModels
from shardtrain.terminal import format_bytes, log

Row = dict[str, Any]  # its keys are public, in the JSON of check-config

COLUMNS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimizer",
    "exchange_buffers": "buffers",
    "activations": "activations",
    "total": "peak",
    "sent": "sent a step",
}
MOST_SAMPLES = 2**32  # in a micro-batch


def memory_by_backend(plan: Plan, traced_models: TracedModels, devices: Devices) -> dict[str, Row]:
    backend, rows = plan.recipe.backend, {}
    for label in [backend.label] if backend.splits_weights else BACKENDS:
        if label == "zero3" != backend.label and traced_models.size(plan).in_four_bits:
            continue
        with suppress(NoEstimate):
            rows[label] = _row(on_backend(plan, label), traced_models, devices)
    if any(row["activations"] is None for row in rows.values()):
        log.warning(f"Activations are left out: {traced_models.why_untraced}.")
    return rows


def _row(plan: Plan, traced_models: TracedModels, devices: Devices) -> Row:
    model, trace = traced_models.size(plan), traced_models.trace(plan)
    held, peak = between_passes(plan, model), predict_peak(plan, model, trace)
    row: Row = {key: size for key, size in asdict(held).items() if key != "in_update"} | {
        "exchange_buffers": held.exchange_buffers + peak.buffers,
        "sent": held.sent + (trace.sent * plan.grad_accum_steps if trace else 0),
        "offloaded": peak.offloaded,
        "activations": peak.activations or None,
        "total": peak.total,
    }
    if devices.memory:
        row["fits"] = peak.fits(devices)
        if trace and (doubled := traced_models.trace(plan, 2 * plan.micro_batch_size)):
            row["largest_micro_batch"] = _largest_micro_batch(plan, model, trace, doubled, devices)
    return row


def _largest_micro_batch(plan: Plan, model: ModelSize, trace: Trace, doubled: Trace, devices: Devices) -> int:
    """At this global batch or, beyond a rank's share of it, in one pass."""
    micro = plan.micro_batch_size
    share = micro * plan.grad_accum_steps

    def is_too_large(size: int) -> bool:
        resized = replace(plan, batch=replace(plan.batch, micro=size, accumulation=-(-share // size)))
        return not predict_peak(resized, model, trace.towards(doubled, size / micro - 1)).fits(devices)

    # A step of one pass can need less than one of two smaller passes, so the search starts from the share.
    fitting = next((size for size in (share, micro) if not is_too_large(size)), 0)
    sizes = range(fitting + 1, MOST_SAMPLES if fitting == share else share if fitting else micro)
    return fitting + bisect_left(sizes, True, key=is_too_large)


def table_lines(rows: dict[str, Row], plan: Plan, model: ModelSize, gpu_memory: int | None) -> list[str]:
    precision = "fp32" if model.width == FP32 else "16-bit"
    lines = [
        f"The fullest of {counted(plan.world_size, 'rank')}, in {precision} (* is this recipe):",
        f"{'':<8}" + "".join(f"{heading:>12}" for heading in COLUMNS.values()),
    ]
    for label in BACKENDS:
        title = f"{'*' if label == plan.recipe.backend.label else ' '} {label:<6}"
        if (row := rows.get(label)) is None:
            why = "cannot hold 4-bit weights" if model.in_four_bits else "has no estimate"
            lines.append(f"{title}  {'cannot split tensors or experts' if model.parts else why}")
            continue
        cells = "".join(f"{'?' if row[key] is None else format_bytes(row[key]):>12}" for key in COLUMNS)
        verdict = "" if "fits" not in row else "  fits" if row["fits"] else "  does not fit"
        if row.get("largest_micro_batch"):
            verdict += f"; micro-batch up to {row['largest_micro_batch']:,}"
        lines.append(f"{title}{cells}{verdict}")
    lines.append("The peak is what the device holds at one moment, and so can be less than the parts' sum.")
    if gpu_memory is not None:
        lines.append(f"To fit is to take at most {USABLE_SHARE:.0%} of {format_bytes(gpu_memory)}.")
        if any(row["activations"] is None for row in rows.values()):
            lines[-1] += " Half of that is left for the activations."
    return lines
