"""The choice that a run would make on GPUs of some size, for `check-config`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from shardtrain.config.plan import Plan, aligned, resolve
from shardtrain.config.problems import InvalidConfig, counted
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.sizing.choice.layouts import Layout
from shardtrain.sizing.choice.search import Option, Search
from shardtrain.sizing.choice.wording import describe_peak, quantizing_advice, reason
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.traced_models import TracedModels, with_a_runs_dropout
from shardtrain.terminal import format_bytes

MOST_GPUS = 4096
OPENING = "backend.name=auto batch.micro_batch_size=fit"


@dataclass(frozen=True)
class ChoicePreview:
    plan: Plan  # as the user gave it
    devices: Devices
    options: list[Option]  # the best and the next, on more GPUs if need be
    why: list[str]
    drops_per_sample: bool = False
    in_four_bits: Option | None = None  # on the GPUs that were asked about

    @property
    def fits(self) -> bool:
        return bool(self.options) and self.options[0].layout.plan.world_size == self.plan.world_size

    def as_json(self) -> dict[str, Any]:
        options = [
            {
                "overrides": self._overrides(option.layout),
                "peak": option.peak.total,
                "offloaded": option.peak.offloaded,
                "relative_step_time": option.seconds / self.options[0].seconds,
            }
            for option in self.options
        ]
        best, following = (*options, None, None)[:2]
        advice = {"peak_with_nf4": self.in_four_bits.peak.total} if self.in_four_bits else {}
        if self.fits:
            return {"choice": best, "next_best": following} | advice
        needed = self.options[0].layout.plan.world_size if self.options else None
        return {"choice": None, "next_best": None, "gpus_needed": needed} | advice

    def lines(self) -> list[str]:
        return self._choice_lines() + quantizing_advice(self.in_four_bits, self.devices)

    def _choice_lines(self) -> list[str]:
        gpus = f"{counted(self.plan.world_size, 'GPU')} of {format_bytes(self.devices.memory)}"
        if not self.options:
            return [
                f"No layout fits on {gpus}, nor on any number up to {MOST_GPUS:,} that the recipe allows."
            ]
        best = self.options[0]
        if not self.fits:
            heading = f"No layout fits on {gpus}. On {best.layout.plan.world_size:,} GPUs, one would:"
        elif self.plan.recipe.leaves_layout_open:
            heading = f"On {gpus}, a run would choose:"
        else:
            heading = f"On {gpus}, a run with {OPENING} would choose:"
        rows = [*self._rows("choice", best), *(("", line) for line in self.why)]
        for other in self.options[1:]:
            longer = other.seconds / best.seconds - 1
            pace = (
                f"about {max(0.01, longer):.0%} longer" if longer >= 0 else "no longer, if the host keeps up"
            )
            rows += self._rows("next best", other, f"; a step {pace}")
        return [heading, *aligned(rows)]

    def _rows(self, label: str, option: Option, more: str = "") -> list[tuple[str, str]]:
        overrides = " ".join(self._overrides(option.layout))
        return [(label, overrides), ("", describe_peak(option.peak, self.devices) + more)]

    def _overrides(self, layout: Layout) -> list[str]:
        """With those that keep the batch's size, where it had followed from the micro-batch."""
        given, kept = self.plan.recipe.batch, []
        if not self.plan.recipe.leaves_layout_open:
            kept += [f"batch.train_batch_size={self.plan.train_batch_size}"] * (
                given.train_batch_size is None
            )
            kept += ["batch.grad_accum_steps=auto"] * (given.grad_accum_steps is not None)
            if self.plan.local_gradients and self.plan.recipe.backend.replicas is None:
                kept.append(f"backend.replicas={self.plan.replicas}")
        if self.drops_per_sample and given.dropout_per is None:  # a stated micro-batch would change the masks
            kept.append("batch.dropout_per=sample")
        return layout.overrides + kept


def preview(plan: Plan, traced_models: TracedModels, devices: Devices) -> ChoicePreview:
    opened = with_a_runs_dropout(plan if plan.recipe.leaves_layout_open else _opened(plan))
    in_four_bits = None
    for candidate in _on_more_and_more_ranks(opened):
        search = Search(candidate, traced_models, devices)
        options = search.best(2 if candidate is opened else 1)
        if candidate is opened:
            in_four_bits = search.in_four_bits(options[:1])
        if options:
            why = reason(options[0], search, traced_models, devices)
            return ChoicePreview(plan, devices, options, why, search.drops_per_sample, in_four_bits)
    return ChoicePreview(plan, devices, [], [], in_four_bits=in_four_bits)


def _opened(plan: Plan) -> Plan:
    """With `auto` and `fit`, and whatever else the recipe sets."""
    recipe = plan.recipe
    keys = recipe.backend.model_dump(exclude_unset=True, exclude={"stage", "deepspeed"}) | {"name": "auto"}
    backend = BackendConfig.model_validate(
        keys | ({"replicas": plan.replicas} if plan.local_gradients else {})
    )
    sizes = {"train_batch_size": plan.train_batch_size, "micro_batch_size": "fit", "grad_accum_steps": None}
    opened = recipe.model_copy(update={"backend": backend, "batch": recipe.batch.model_copy(update=sizes)})
    return resolve(opened, plan.ranks)


def _on_more_and_more_ranks(plan: Plan) -> Iterator[Plan]:
    """Twice as many each time, and the same global batch."""
    yield plan
    sizes = {"train_batch_size": plan.train_batch_size, "grad_accum_steps": None}
    recipe = plan.recipe.model_copy(update={"batch": plan.recipe.batch.model_copy(update=sizes)})
    size = plan.world_size
    while (size := 2 * size) <= MOST_GPUS:
        uneven = recipe.model_copy(update={"batch": recipe.batch.model_copy(update={"uneven": True})})
        with suppress(InvalidConfig):
            yield resolve(uneven if size > plan.train_batch_size else recipe, replace(plan.ranks, size=size))
