"""The quickest layout that fits. They are tried in order of speed, so most are never traced."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from math import prod

from shardtrain.config.plan import Plan
from shardtrain.errors import UserError
from shardtrain.sizing.choice.layouts import Layout, layouts, possible_splits
from shardtrain.sizing.choice.shortages import Shortage, spared_by_all
from shardtrain.sizing.choice.speed import step_seconds
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.peak import Peak, between_passes, predict_peak
from shardtrain.sizing.traced_models import TracedModels
from shardtrain.sizing.traffic import sum_width
from shardtrain.terminal import quietly

LEANER = 0.9  # of the peak that ran out
FINER = 0.75  # of the step time of a split that fits, which a finer one must beat
OFFLOAD_RISK = 1.25  # a factor on its step time, since the host's speed is the least known
SECONDS_BETWEEN_LINES = 5.0

Test = Callable[[Layout, Peak], bool]


@dataclass(frozen=True)
class Option:
    layout: Layout
    peak: Peak
    seconds: float


class Search:
    def __init__(
        self,
        plan: Plan,
        traced_models: TracedModels,
        devices: Devices,
        shortages: Sequence[Shortage] = (),
        resumes: bool = False,
    ) -> None:
        self._plan, self._traced_models, self._devices = plan, traced_models, devices
        self._shortages, self._resumes = shortages, resumes
        self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES
        self._unsplit = list(layouts(plan, devices, {}, traced_models.most_samples))
        # Two samples, since BatchNorm may refuse one.
        first = min(self._unsplit, key=lambda layout: abs(layout.plan.micro_batch_size - 2.1)).plan
        self._size, trace = traced_models.size(first), traced_models.trace(first)
        self.is_traced = trace is not None
        self.drops_per_sample = trace is not None and trace.drops
        self._refused_splits: list[Mapping[str, int]] = []
        if self.drops_per_sample:  # a rank would draw for its own part of a sample
            self._refused_splits += [{"tensor_parallel": 2}, {"context_parallel": 2}]
        if self._size.in_four_bits:
            self._refused_splits += [{"tensor_parallel": 2}, {"expert_parallel": 2}]
        elif plan.recipe.model.lora and plan.recipe.model.lora.use_dora:
            self._refused_splits += [{"tensor_parallel": 2}]
        flops = trace.flops * first.dims.ranks_per_sample / first.micro_batch_size if trace else 0
        self._sample_flops = flops or 2 * self._size.elements * traced_models.tokens_per_sample
        self._largest_unit = max(unit.trainable for unit in self._size.outline.units.values())
        if not self._size.lookup:
            self._unsplit = [x for x in self._unsplit if "backend.offload_embedding" not in x.settings]
        self._unsplit.sort(key=self._rank)

    @property
    def quickest(self) -> Layout:
        return self._unsplit[0]

    def best(self, count: int = 1) -> list[Option]:
        """The quickest few of those that fit, and would have where others ran out."""
        return self._best(
            count, lambda layout, peak: spared_by_all(self._shortages, layout, peak, self._devices.memory)
        )

    def next(self) -> list[Option]:
        """What to try: the best, or else one that needs less than all that ran out, or else the leanest."""
        return self.best() or (self._leaner() if self._shortages else []) or self.leanest()

    def in_four_bits(self, found: list[Option]) -> Option | None:
        """What would fit in nf4, unless what was `found` fits with its weights on the device."""
        plan, model = self._plan, self._plan.recipe.model
        is_served = any(x.peak.fits(self._devices) and not self._rank(x.layout)[0] for x in found)
        if is_served or self._size.in_four_bits or not model.lora or not plan.recipe.backend.holds_four_bits:
            return None
        with suppress(UserError), quietly():
            search = Search(
                plan.with_keys("model", quantize="nf4"), self._traced_models.anew(), self._devices
            )
            return next((x for x in search.best() if not (found and self._rank(x.layout)[0])), None)
        return None

    def _leaner(self) -> list[Option]:
        least = min(shortage.held + shortage.activations for shortage in self._shortages)
        return self._best(1, lambda _, peak: peak.total <= LEANER * least)

    def leanest(self) -> list[Option]:
        """Whether it fits or not, unless it has run out too."""

        def needs(layout: Layout) -> tuple[bool, int, tuple[bool, bool], int]:
            plan, held = layout.plan, between_passes(layout.plan, self._size)
            backend, lacks_host = plan.recipe.backend, held.offloaded > self._devices.host_memory
            keeps = not backend.recomputes_all, backend.activation_checkpointing != "offload"
            return (
                lacks_host,
                plan.micro_batch_size,
                keeps,
                held.on_device + (not backend.reshard_after_forward),
            )

        layout = min(self._unsplit, key=needs)
        return [] if self._ran_out(layout) else [Option(layout, self.peak(layout), self._seconds(layout))]

    def peak(self, layout: Layout) -> Peak:
        trace = self._traced_models.trace(layout.plan) if self.is_traced else None
        return predict_peak(
            layout.plan,
            self._traced_models.size(layout.plan) if trace else self._size,
            trace,
            self._resumes,
        )

    def _best(self, count: int, test: Test) -> list[Option]:
        found = list(islice(self._passing(self._unsplit, test), count))
        # Tensors, sequences and experts are split only where that is needed. No split makes the weights and
        # the optimizer's state smaller.
        is_needed = not (found and self._is_sound(found[0].layout.plan))
        if not (is_needed and self.is_traced and any(self._holds_state(x.plan) for x in self._unsplit)):
            return found
        for _, of_degree in groupby(sorted(possible_splits(self._plan, self._devices), key=_degree), _degree):
            if is_enough := bool(found) and self._is_sound(found[0].layout.plan):
                is_last, cost = self._rank(found[0].layout)
                limit = is_last, FINER * cost
            else:
                limit = self._rank(found[-1].layout) if len(found) == count else (True, float("inf"))
            split = [each for splits in of_degree for each in self._split_layouts(splits)]
            better = sorted((each for each in split if self._rank(each) < limit), key=self._rank)
            new = list(islice(self._passing(better, test), count))
            if (is_enough and not new) or (split and not better):  # a finer split would gain less still
                break
            found = sorted(found + new, key=lambda option: self._rank(option.layout))[:count]
        return found

    def _split_layouts(self, splits: Mapping[str, int]) -> list[Layout]:
        if self._is_refused(splits):
            return []
        self._report(" ".join(f"backend.{key}={size}" for key, size in splits.items()))
        return list(
            layouts(self._plan, self._devices, splits, self._traced_models.most_samples, self._may_fit)
        )

    def _is_refused(self, splits: Mapping[str, int]) -> bool:
        """What does not divide by 4 does not by 8 either."""
        return any(
            all(splits.get(key, 1) >= size for key, size in refused.items())
            for refused in self._refused_splits
        )

    def _passing(self, candidates: list[Layout], test: Test) -> Iterator[Option]:
        for layout in candidates:
            if self._ran_out(layout) or self._is_refused(layout.splits):
                continue
            if not (self._may_fit(layout) and test(layout, self._least(layout.plan))):
                continue
            self._report(str(layout))
            try:
                peak = self.peak(layout)
            except UserError:
                if not layout.splits:
                    raise
                self._refused_splits.append(layout.splits)
                continue
            if peak.fits(self._devices) and bool(peak.activations) == self.is_traced and test(layout, peak):
                yield Option(layout, peak, self._seconds(layout))

    def _report(self, trying: str) -> None:
        """A line now and then. Not through the log, which is kept quiet while models are built."""
        if time.monotonic() >= self._next_line:
            print(f"Choosing a layout: trying {trying}", file=sys.stderr, flush=True)
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def _may_fit(self, layout: Layout) -> bool:
        return self._holds_state(layout.plan) and self._least(layout.plan).total <= self._devices.room

    def _holds_state(self, plan: Plan) -> bool:
        held = between_passes(plan, self._size)
        return held.on_device <= self._devices.room and held.offloaded <= self._devices.host_memory

    def _least(self, plan: Plan) -> Peak:
        """A bound on its peak from below, which takes no new trace."""
        backend, held = plan.recipe.backend, between_passes(plan, self._size)
        activations = self._traced_models.least_activations(plan)
        # FSDP copies a unit's gradients into a buffer of their own, to sum them.
        reducing = (self._size.width + sum_width(backend)) * self._largest_unit * (backend.name == "fsdp")
        passing = max(activations, reducing // max(plan.dims.tp, plan.dims.ep))
        state = max(0, held.weights + held.optimizer_state - held.offloaded)
        return Peak(state + passing, activations, held.offloaded)

    def _is_sound(self, plan: Plan) -> bool:
        """It has a sample for every rank, and offloads no more than the recipe asks for."""
        chosen, given = plan.recipe.backend, self._plan.recipe.backend
        moves_inputs = chosen.activation_checkpointing == "offload" != given.activation_checkpointing
        is_as_given = chosen.offload == given.offload and not moves_inputs
        return is_as_given and plan.train_batch_size >= plan.batch.ranks

    def _rank(self, layout: Layout) -> tuple[bool, float]:
        """Weights on the host come last: every pass then depends on a link that a node's ranks share."""
        offload = layout.plan.recipe.backend.offload
        return offload == "all", self._seconds(layout) * (1 if offload == "none" else OFFLOAD_RISK)

    def _ran_out(self, layout: Layout) -> bool:
        return any(shortage.is_of(layout, self._devices.memory) for shortage in self._shortages)

    def _seconds(self, layout: Layout) -> float:
        return step_seconds(layout.plan, self._size, self._sample_flops, self._devices)


def _degree(splits: Mapping[str, int]) -> int:
    return prod(splits.values())
