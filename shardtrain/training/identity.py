"""What makes a run the same run: across a resume, and across the nodes of one job."""

from importlib.metadata import version
from pathlib import PurePath
from typing import Any

import torch
from torch.utils._pytree import tree_map

import shardtrain
from shardtrain.config.plan import Plan
from shardtrain.distributed.rendezvous import name_ranks
from shardtrain.distributed.world import World
from shardtrain.errors import UserError

Identity = dict[str, Any]

# The fingerprint stands for what these point to, and the rest do not touch the samples.
_NOT_THE_DATA = {"train", "eval", "tokenizer", "cache_dir", "workers"}
_FINGERPRINT = "data (its fingerprint)"


def run_identity(plan: Plan, data_fingerprint: str) -> Identity:
    """Dotted keys whose values decide the trained weights. Files may move without changing any."""
    recipe = plan.recipe
    sections = {
        "model": recipe.model.model_dump(mode="json"),
        "data": recipe.data.model_dump(mode="json", exclude=_NOT_THE_DATA),
        "optimizer": {"name": None}
        | recipe.optimizer.model_dump(mode="json", exclude={"metrics_log_interval"}),
        "schedule": recipe.schedule.model_dump(mode="json"),
    }
    sections["data"]["mixture"] = [source.weight for source in recipe.data.mixture or []]
    identity = {
        f"{section}.{key}": tree_map(_without_folder, value)
        for section, keys in sections.items()
        for key, value in keys.items()
    }
    return identity | {
        "seed": recipe.seed,
        _FINGERPRINT: data_fingerprint,
        "batch.train_batch_size": plan.train_batch_size,
        "train.max_grad_norm": recipe.train.max_grad_norm or None,
    }


def changes(before: Identity, after: Identity) -> dict[str, str]:
    """A key that an older release did not know is no change; a user's optimizer has only the keys given."""
    keys = [key for key in before if key in after]
    if before.get("optimizer.factory") and after.get("optimizer.factory"):
        keys += sorted(key for key in before.keys() ^ after.keys() if key.startswith("optimizer."))
    return {
        key: f"{before.get(key)} -> {after.get(key)}" for key in keys if before.get(key) != after.get(key)
    }


def require_agreement(plan: Plan, identity: Identity, world: World) -> None:
    recipe = plan.recipe
    mine = identity | {
        "batch.micro_batch_size": plan.micro_batch_size,
        **{f"backend.{key}": value for key, value in recipe.backend},
        **{f"train.{key}": value for key, value in recipe.train},
        "the version of shardtrain": shardtrain.__version__,
        "the version of torch": str(torch.__version__),
    }
    if recipe.backend.name == "deepspeed":
        mine["the version of deepspeed"] = _installed("deepspeed")
    first, *others = world.everyone.gather(mine)
    differing = {rank: found for rank, theirs in enumerate(others, 1) if (found := changes(first, theirs))}
    if differing:
        details = "".join(f"\n  {key}: {change}" for key, change in next(iter(differing.values())).items())
        if _FINGERPRINT in details and recipe.data.factory:
            details += "\ndata.factory must return the whole dataset on every rank; it is sharded for you."
        raise UserError(f"Rank 0 and {name_ranks(differing)} were not given the same job:{details}")


def _without_folder(value: Any) -> Any:
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except ModuleNotFoundError:
        return None
