"""What makes a run the same run: across a resume, and across the nodes of one job."""

from importlib.metadata import version
from pathlib import PurePath
from typing import Any, TypeVar

import torch
from pydantic import BaseModel
from torch.utils._pytree import tree_map

import shardtrain
from shardtrain.config.problems import shown
from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.schema.task import default_task
from shardtrain.distributed.rendezvous import name_ranks
from shardtrain.distributed.world import World
from shardtrain.errors import UserError
from shardtrain.models.reference_model import fingerprint
from shardtrain.redaction import without_secrets
from shardtrain.storage import as_path, is_url
from shardtrain.weights.blueprint import Blueprint

Identity = dict[str, Any]
Section = TypeVar("Section", bound=BaseModel)

# The fingerprint stands for what these point to, and the rest do not touch the samples.
_NOT_THE_DATA = {"train", "eval", "tokenizer", "cache_dir", "workers", "read_ahead"}
FINGERPRINT = "data (its fingerprint)"
_FROZEN = "task (the weights of its reference or teacher)"
BATCH_SIZE = "batch.train_batch_size"
RAMP = "batch.ramp"


def run_identity(recipe: Recipe, train_batch_size: int, data_fingerprint: str) -> Identity:
    """Dotted keys whose values decide the trained weights. Files may move without changing any."""
    return deciding_keys(recipe) | {FINGERPRINT: data_fingerprint, BATCH_SIZE: train_batch_size}


def frozen_identity(frozen: Blueprint | None, world: World) -> Identity:
    """No checkpoint holds a reference or a teacher, so a resume must find the same one. All ranks ask."""
    return {} if frozen is None else {_FROZEN: fingerprint(frozen, world.everyone)}


def deciding_keys(recipe: Recipe) -> Identity:
    sections = {
        "model": recipe.model.model_dump(mode="json", exclude={"predict", "score"}),
        "task": recipe.task.model_dump(mode="json"),
        "data": recipe.data.model_dump(mode="json", exclude=_NOT_THE_DATA),
        "optimizer": {"name": None}
        | recipe.optimizer.model_dump(mode="json", exclude={"metrics_log_interval"}),
        "sync": recipe.sync.model_dump(mode="json", exclude={"offload"}),
        "schedule": recipe.schedule.model_dump(mode="json"),
    }
    if recipe.task.name == default_task(recipe.data.format):  # spelling it out changes nothing
        sections["task"]["name"] = None
    if sections["optimizer"].get("needs", "elements") != "elements":  # the other values share their state
        sections["optimizer"]["needs"] = "tensors"
    if is_url(start := recipe.model.init_from or ""):  # as for a path, where it lies decides nothing
        sections["model"]["init_from"] = as_path(start).name
    sections["data"]["mixture"] = [source.weight for source in recipe.data.mixture or []]
    identity = {
        f"{section}.{key}": tree_map(_without_folder, value)
        for section, keys in sections.items()
        for key, value in keys.items()
    }
    return without_secrets(identity) | {
        "seed": recipe.seed,
        "train.max_grad_norm": recipe.train.max_grad_norm or None,
        "train.ema": recipe.train.ema,
        "train.skip_spikes": recipe.train.skip_spikes and dict(recipe.train.skip_spikes),
        RAMP: [dict(stage) for stage in recipe.batch.ramp],
    }


def steering_keys(recipe: Recipe) -> Identity:
    """These decide where a run ends, and not what a step does. They may change at a resume."""
    plain = without_secrets(recipe.model_dump(mode="json", include={"train", "callbacks"}))
    return tree_map(_without_folder, {"train.best": plain["train"]["best"], "callbacks": plain["callbacks"]})


def with_defaults(saved: Identity, recipe: Recipe) -> Identity:
    """A release that did not know a key ran as its default says. `recipe` gives today's keys."""
    sections = {name: _defaults(value) for name, value in recipe if isinstance(value, BaseModel)}
    defaults = deciding_keys(_defaults(recipe).model_copy(update=sections))
    if saved["optimizer.name"] != defaults["optimizer.name"]:  # its options were not the old one's
        defaults = {key: value for key, value in defaults.items() if not key.startswith("optimizer.")}
    inner = {
        key: _defaults(value).model_dump(mode="json") | saved[key]
        for section in sections
        for name, value in getattr(recipe, section)
        if isinstance(value, BaseModel) and isinstance(saved.get(key := f"{section}.{name}"), dict)
    }
    del defaults["model.revision"]  # it had some commit, and does not say which
    return defaults | saved | inner


def _defaults(section: Section) -> Section:
    """Keys that have no default keep their values."""
    required = {name for name, field in type(section).model_fields.items() if field.is_required()}
    return section.model_construct(**{name: getattr(section, name) for name in required})


def changes(before: Identity, after: Identity) -> dict[str, str]:
    """In the keys that both have. A user's optimizer has only the keys given, so there all of them count."""
    keys = [key for key in before if key in after]
    if before.get("optimizer.factory") and after.get("optimizer.factory"):
        keys += sorted(key for key in before.keys() ^ after.keys() if key.startswith("optimizer."))
    return {
        key: _in_words(key, before.get(key), after.get(key))
        for key in keys
        if before.get(key) != after.get(key)
    }


def _in_words(key: str, before: Any, after: Any) -> str:
    if not key.startswith(("the code ", "the config ", "the pooling ", "the weights ", "what ")):
        return f"{before} -> {after}"
    if not isinstance(before, dict):  # a digest says nothing to a reader
        return "is not the same"
    return ", ".join(
        f"{name} {shown(before.get(name))} -> {shown(after.get(name))}"
        for name in before | after
        if before.get(name) != after.get(name)
    )


def require_agreement(recipe: Recipe, micro_batch_size: int, identity: Identity, world: World) -> None:
    mine = identity | {
        "batch.micro_batch_size": micro_batch_size,
        **{f"backend.{key}": value for key, value in recipe.backend},
        **{f"train.{key}": value for key, value in recipe.train},
        **steering_keys(recipe),
        "the version of shardtrain": shardtrain.__version__,
        "the version of torch": str(torch.__version__),
    }
    if recipe.backend.name == "deepspeed":
        mine["the version of deepspeed"] = _installed("deepspeed")
    first, *others = world.everyone.gather(mine)
    differing = {rank: found for rank, theirs in enumerate(others, 1) if (found := changes(first, theirs))}
    if differing:
        details = "".join(f"\n  {key}: {change}" for key, change in next(iter(differing.values())).items())
        if FINGERPRINT in details and recipe.data.factory:
            details += "\ndata.factory must return the whole dataset on every rank; it is sharded for you."
        raise UserError(f"Rank 0 and {name_ranks(differing)} were not given the same job:{details}")


def _without_folder(value: Any) -> Any:
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except ModuleNotFoundError:
        return None
