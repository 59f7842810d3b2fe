"""The choice for a job's ranks: made by the first for all, recorded, and made again if memory runs out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from shardtrain.backends.frozen_weights import CannotHoldFourBits
from shardtrain.backends.variants import on_backend
from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.checkpoint.format import BATCH_CUT
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import Plan, aligned
from shardtrain.data.sources import Data
from shardtrain.distributed import recovery
from shardtrain.distributed.world import World
from shardtrain.errors import RunError, ShardtrainError
from shardtrain.seeds import drawing_apart
from shardtrain.sizing.choice.layouts import SPLITS, with_settings
from shardtrain.sizing.choice.search import Search
from shardtrain.sizing.choice.shortages import MOST_RECOVERIES, Shortage
from shardtrain.sizing.choice.wording import describe_peak, describe_shortage, quantizing_advice, reason
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.footprint import NoEstimate
from shardtrain.sizing.peak import Peak, predict_peak
from shardtrain.sizing.samples import largest_sample
from shardtrain.sizing.traced_models import TracedModels
from shardtrain.storage import as_path
from shardtrain.terminal import log, quietly, warn_once
from shardtrain.training.inputs import open_recipe_data
from shardtrain.training.lifecycle import RunOptions, run_recipe
from shardtrain.training.memory_advice import OutOfMemory
from shardtrain.training.resuming.notes import LAYOUT_NOTE, read_note

_ADVICE = "Use more ranks or shorter samples, or leave more keys of `backend` and `batch` to be chosen."


class Chooser:
    """Every rank makes the same calls."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._chosen: Shortage | None = None  # what there would be to say, if it ran out
        self.record: dict[str, Any] = {}

    def choose(self, plan: Plan, data: Data, checkpoint: Checkpoint | None = None) -> Plan:
        world, output_dir = self._world, as_path(plan.recipe.output_dir).expanduser()
        is_own = checkpoint is not None and CheckpointFolder(output_dir).holds(checkpoint.path)
        earlier = read_note(output_dir / LAYOUT_NOTE, world) if is_own else {}
        known = earlier.get("out_of_memory", [])
        shortages = [Shortage(**each) for each in known + [x for x in recovery.findings() if x not in known]]
        is_pinned = checkpoint is not None and _cut_matters(checkpoint)
        if is_pinned:
            plan = _keeping_splits(plan, earlier.get("splits", {}))
        devices = Devices.at_hand(plan, world)
        decide = partial(_decide, plan, data, devices, shortages, checkpoint is not None, is_pinned)
        answer = world.everyone.from_first(decide)
        self.record = answer
        layout = with_settings(plan, answer["settings"])
        peak = Peak(answer["predicted_peak"], answer["activations"], 0)
        self._chosen = Shortage.of(layout, peak, devices.memory)
        return layout.plan

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Makes running out of memory a failure that the ranks start again from."""
        try:
            yield
        except OutOfMemory as error:
            if self._chosen is None:
                raise
            shortage = replace(self._chosen, rank=self._world.rank, in_pass=error.in_pass)
            message = f"{describe_shortage(shortage)}: {error.reason}"
            if (count := len(recovery.findings()) + 1) > MOST_RECOVERIES:
                raise RunError(f"{message}\nGiving up after {count} layouts. {_ADVICE}") from error
            message += f"\nStarting again with a leaner layout ({count} of at most {MOST_RECOVERIES} times)."
            raise recovery.Recoverable(str(error), message, asdict(shortage)) from error


def choose_and_run(plan: Plan, world: World, options: RunOptions) -> bool:
    """`run_recipe`, for a recipe that leaves its layout open."""
    with (chooser := Chooser(world)).recovering():
        return run_recipe(plan, world, replace(options, chooser=chooser))


def backends_that_fit(plan: Plan, world: World, labels: Sequence[str]) -> list[str]:
    """Of `labels`, the plan's own and those on which it would fit these GPUs. Every rank must ask."""
    devices, own = Devices.at_hand(plan, world), plan.recipe.backend.label
    if not devices.are_gpus or list(labels) == [own]:
        return list(labels)
    too_large = set()
    if world.is_first:
        # What is wrong with the recipe, every rank says when it starts to train.
        with (
            suppress(ShardtrainError),
            quietly(),
            drawing_apart(torch.device("cpu"), plan.recipe.seed, step=0),
        ):
            traced_models = TracedModels(data := open_recipe_data(plan.recipe), largest_sample(data), devices)
            too_large = {x for x in set(labels) - {own} if _is_too_large(plan, x, traced_models, devices)}
        warn_once.cache_clear()
    too_large = world.everyone.gather(too_large)[0]
    return [label for label in labels if label not in too_large]


def _is_too_large(plan: Plan, label: str, traced_models: TracedModels, devices: Devices) -> bool:
    try:
        moved = on_backend(plan, label)
        return not predict_peak(moved, traced_models.size(moved), traced_models.trace(moved)).fits(devices)
    except (NoEstimate, CannotHoldFourBits):
        return False


def _decide(
    plan: Plan, data: Data, devices: Devices, shortages: list[Shortage], resumes: bool, is_pinned: bool
) -> dict[str, Any]:
    with quietly(), drawing_apart(torch.device("cpu"), plan.recipe.seed, step=0):
        traced_models = TracedModels(data, largest_sample(data), devices)
        search = Search(plan, traced_models, devices, shortages, resumes)
        is_last_try = len(recovery.findings()) == MOST_RECOVERIES
        found = (is_last_try and search.leanest()) or search.next()
        if not found:
            raise RunError(_none_left(shortages[-1], is_pinned))
        why = reason(found[0], search, traced_models, devices, shortages)
        why += quantizing_advice(search.in_four_bits(found), devices)
    warn_once.cache_clear()  # nobody has heard those
    option = found[0]
    rows = [
        ("chosen", str(option.layout) or "what the recipe gives"),
        ("", describe_peak(option.peak, devices)),
    ]
    log.info("\n".join(aligned(rows + [("", line) for line in why])))
    return {
        "settings": option.layout.settings,
        "splits": {key: getattr(option.layout.plan.recipe.backend, key) for key in SPLITS},
        "why": why,
        "world_size": plan.world_size,
        "memory": devices.memory,
        "predicted_peak": option.peak.total,
        "activations": option.peak.activations,
        "out_of_memory": [*map(asdict, shortages)],
    }


def _cut_matters(checkpoint: Checkpoint) -> bool:
    return bool((cut := checkpoint.manifest.values.get(BATCH_CUT)) and cut["matters"])


def _keeping_splits(plan: Plan, splits: dict[str, int]) -> Plan:
    """A result that depends on the micro-batch depends on the splits too, so they are open no more."""
    backend = plan.recipe.backend
    free = set(SPLITS) - backend.model_fields_set if backend.name == "auto" else set()
    return plan.with_keys("backend", **{key: splits.get(key, 1) for key in free})


def _none_left(last: Shortage, is_pinned: bool) -> str:
    message = f"Out of memory: no layout is leaner than those that ran out. {_ADVICE}"
    if is_pinned and (micro := last.micro_batch_size) > 1:
        message += (
            f"\nThe result depends on the micro-batch, so it stayed at {micro}. To go on with "
            f"another result, give batch.micro_batch_size={micro // 2} batch.uneven=true."
        )
    return message
