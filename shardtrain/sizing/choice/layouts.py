"""The layouts that a recipe leaves open. Each trains on the same global batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import gcd
from typing import Any

from shardtrain.config.parallel_dims import divisors
from shardtrain.config.plan import Plan, resolve
from shardtrain.config.problems import InvalidConfig
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.config.splits import sequence_problems
from shardtrain.sizing.devices import Devices

SPLITS = ("tensor_parallel", "context_parallel", "expert_parallel")
SPLIT_SIZES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Layout:
    plan: Plan
    settings: dict[str, Any]  # by dotted key: those that make the recipe this plan

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={str(value).lower()}" for key, value in self.settings.items()]

    @property
    def splits(self) -> dict[str, int]:
        return {key: self.settings[f"backend.{key}"] for key in SPLITS if f"backend.{key}" in self.settings}

    def __str__(self) -> str:
        return " ".join(self.overrides)


def layouts(
    plan: Plan,
    devices: Devices,
    splits: Mapping[str, int],
    most_samples: int,
    may_fit: Callable[[Layout], bool] = lambda _: True,
) -> Iterator[Layout]:
    """With these `splits`, and no more than so many samples in a pass, where that is open.

    A backend's micro-batches end at the first for which `may_fit` is false.
    """
    for backend in _backends(plan, devices, splits):
        sharing = plan.recipe.backend.model_copy(update=backend).ranks_per_sample
        for batch in _batches(plan, sharing, most_samples):
            settings = {f"backend.{key}": value for key, value in backend.items()}
            with suppress(InvalidConfig):
                layout = with_settings(plan, settings | {f"batch.{key}": size for key, size in batch.items()})
                if not may_fit(layout):
                    break
                yield layout


def possible_splits(plan: Plan, devices: Devices) -> Iterator[dict[str, int]]:
    """As far as the ranks allow. Whether the model does is found out later."""
    backend, node = plan.recipe.backend, devices.node_size(plan.ranks)
    free = [key for key in SPLITS if backend.name == "auto" and key not in backend.model_fields_set]
    if any(
        sequence_problems(
            backend.model_copy(update={"context_parallel": 2}), plan.recipe.model, plan.recipe.task_name
        )
    ):
        free = [key for key in free if key != "context_parallel"]
    for sizes in product(SPLIT_SIZES, repeat=len(free)):
        splits = {key: size for key, size in zip(free, sizes, strict=True) if size > 1}
        split = backend.model_copy(update=splits)
        divides = not any(plan.world_size % size for size in (split.ranks_per_sample, split.expert_parallel))
        if splits and divides and splits.get("tensor_parallel", 1) <= node:
            yield splits


def _backends(plan: Plan, devices: Devices, splits: Mapping[str, int]) -> Iterator[dict[str, Any]]:
    """DeepSpeed is not among them: each stage has an equal here that needs no other package."""
    given = plan.recipe.backend
    if given.name != "auto":
        yield {}
        return
    options: dict[str, list[Any]] = {
        "replicas": [plan.replicas] if plan.local_gradients else divisors(plan.world_size),
        "reshard_after_forward": [True, False],
        "activation_checkpointing": [False, "selective", True, *["offload"] * devices.are_gpus],
        "offload_embedding": [False, True] if devices.are_gpus and plan.recipe.model.lora else [False],
        "offload": ["none", "optimizer", "all"] if devices.are_gpus else ["none"],
    }
    options = {key: values for key, values in options.items() if not _is_set(given, key)}
    for name, *values in product(("ddp", "fsdp"), *options.values()):
        changes = {"name": name, **splits, **dict(zip(options, values, strict=True))}
        backend = given.model_copy(update=changes)
        if name == "ddp" and _needs_fsdp(backend):
            continue
        if changes.get("offload_embedding") and (backend.offload == "all" or backend.splits_weights):
            continue
        if not plan.local_gradients and changes.get("replicas") == (plan.world_size if name == "ddp" else 1):
            del changes["replicas"]  # so that the overrides hold on other ranks too
        yield {key: value for key, value in changes.items() if value != getattr(given, key)}


def _is_set(backend: BackendConfig, key: str) -> bool:
    return key in backend.model_fields_set and getattr(backend, key) is not None


def _needs_fsdp(backend: BackendConfig) -> bool:
    return backend.offload == "all" or not backend.reshard_after_forward or backend.reduce_dtype != "fp32"


def _batches(plan: Plan, sharing: int, most_samples: int) -> Iterator[dict[str, Any]]:
    given, size, ranks = plan.recipe.batch, plan.train_batch_size, plan.world_size // sharing
    if given.micro_batch_size != "fit":
        changes_size = given.train_batch_size is None and sharing != plan.batch.sharing
        yield {"train_batch_size": size} if changes_size else {}
        return
    if given.uneven:  # for each number of passes, the smallest that covers a rank's share
        share = -(-size // ranks)
        sizes = sorted({-(-share // passes) for passes in range(1, share + 1)})
    else:
        sizes = divisors(gcd(size, *(stage.train_batch_size for stage in given.ramp)) // ranks)
    yield from ({"micro_batch_size": micro} for micro in sizes if micro <= most_samples or micro == sizes[0])


def with_settings(plan: Plan, settings: dict[str, Any]) -> Layout:
    recipe, sections = plan.recipe, {}
    for name in ("backend", "batch"):
        keys = {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(name)}
        sections[name] = getattr(recipe, name).model_copy(update=keys)
    chosen = resolve(recipe.model_copy(update=sections), plan.ranks, plan.train_batch_size)
    # `given` tells the run that the micro-batch was not the user's, in case the result depends on it.
    batch = replace(chosen.batch, given=recipe.batch)
    return Layout(replace(chosen, batch=batch, warnings=plan.warnings), settings)
