"""The quickest layout that fits. They are tried in order of speed, so most are never traced."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from math import prod

from shardtrain.config.plan import Plan
from shardtrain.errors import UserError
from shardtrain.sizing.choice.layouts import Layout, layouts, possible_splits
from shardtrain.sizing.choice.peak import Peak, between_passes, predict_peak
from shardtrain.sizing.choice.shortages import Shortage, spared_by_all
from shardtrain.sizing.choice.speed import step_seconds
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.specimens import Specimens

UNKNOWN_ACTIVATIONS = 0.5  # of the room, which is left for them
LEANER = 0.9  # of the peak that ran out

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
        specimens: Specimens,
        devices: Devices,
        shortages: Sequence[Shortage] = (),
        resumes: bool = False,
    ) -> None:
        self._plan, self._specimens, self._devices = plan, specimens, devices
        self._shortages, self._resumes = shortages, resumes
        self._refused_splits: list[Mapping[str, int]] = []
        self._unsplit = list(layouts(plan, devices, {}, specimens.most_samples))
        # Two samples, since BatchNorm may refuse one.
        first = min(self._unsplit, key=lambda layout: abs(layout.plan.micro_batch_size - 2.1)).plan
        self._size, trace = specimens.size(first), specimens.trace(first)
        self.is_traced = trace is not None
        flops = trace.flops * first.dims.ranks_per_sample / first.micro_batch_size if trace else 0
        self._sample_flops = flops or 2 * self._size.elements * plan.recipe.data.seq_len
        self._unsplit.sort(key=self._seconds)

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

    def _leaner(self) -> list[Option]:
        least = min(shortage.held + shortage.activations for shortage in self._shortages)
        return self._best(1, lambda _, peak: peak.total <= LEANER * least)

    def leanest(self) -> list[Option]:
        """Whether it fits or not, unless it has run out too."""

        def needs(layout: Layout) -> tuple[bool, int, bool, int]:
            plan, held = layout.plan, between_passes(layout.plan, self._size)
            backend, lacks_host = plan.recipe.backend, held.offloaded > self._devices.host_memory
            keeps = not backend.activation_checkpointing
            return (
                lacks_host,
                plan.micro_batch_size,
                keeps,
                held.on_device + (not backend.reshard_after_forward),
            )

        layout = min(self._unsplit, key=needs)
        return [] if self._ran_out(layout) else [Option(layout, self.peak(layout), self._seconds(layout))]

    def peak(self, layout: Layout) -> Peak:
        trace = self._specimens.trace(layout.plan) if self.is_traced else None
        return predict_peak(
            layout.plan, self._specimens.size(layout.plan) if trace else self._size, trace, self._resumes
        )

    def _best(self, count: int, test: Test) -> list[Option]:
        found = list(islice(self._passing(self._unsplit, test), count))
        # Tensors, sequences and experts are split only where that is needed, and no further.
        for _, of_degree in groupby(sorted(possible_splits(self._plan, self._devices), key=_degree), _degree):
            if (found and _is_sound(found[0].layout.plan)) or not self.is_traced:
                break
            split = [each for splits in of_degree for each in self._split_layouts(splits)]
            limit = found[-1].seconds if len(found) == count else float("inf")
            quicker = sorted((each for each in split if self._seconds(each) < limit), key=self._seconds)
            found += islice(self._passing(quicker, test), count)
            found = sorted(found, key=lambda option: option.seconds)[:count]
        return found

    def _split_layouts(self, splits: Mapping[str, int]) -> list[Layout]:
        if self._is_refused(splits):
            return []
        return list(layouts(self._plan, self._devices, splits, self._specimens.most_samples))

    def _is_refused(self, splits: Mapping[str, int]) -> bool:
        """What does not divide by 4 does not by 8 either."""
        return any(
            all(splits.get(key, 1) >= size for key, size in refused.items())
            for refused in self._refused_splits
        )

    def _passing(self, candidates: list[Layout], test: Test) -> Iterator[Option]:
        for layout in candidates:
            if self._ran_out(layout) or self._is_refused(layout.splits) or not self._may_fit(layout, test):
                continue
            try:
                peak = self.peak(layout)
            except UserError:
                if not layout.splits:
                    raise
                self._refused_splits.append(layout.splits)
                continue
            room = self._devices.room * (1 if self.is_traced else UNKNOWN_ACTIVATIONS)
            if peak.total <= room and bool(peak.activations) == self.is_traced and test(layout, peak):
                yield Option(layout, peak, self._seconds(layout))

    def _may_fit(self, layout: Layout, test: Test) -> bool:
        """By the least that it could need, which takes no trace."""
        plan, devices = layout.plan, self._devices
        held = between_passes(plan, self._size)
        activations = self._specimens.least_activations(plan)
        state = max(0, held.weights + held.optimizer_state - held.offloaded)
        least = Peak(state + activations, activations, held.offloaded)
        fits = max(held.on_device, least.total) <= devices.room and held.offloaded <= devices.host_memory
        return fits and test(layout, least)

    def _ran_out(self, layout: Layout) -> bool:
        return any(shortage.is_of(layout, self._devices.memory) for shortage in self._shortages)

    def _seconds(self, layout: Layout) -> float:
        return step_seconds(layout.plan, self._size, self._sample_flops, self._devices)


def _degree(splits: Mapping[str, int]) -> int:
    return prod(splits.values())


def _is_sound(plan: Plan) -> bool:
    """It does without the host's memory, and has a sample for every rank."""
    return plan.recipe.backend.offload == "none" and plan.train_batch_size >= plan.batch.ranks
