"""At a resume, a key that the recipe leaves out keeps the value that its checkpoint recorded.

So a default can change without changing a run that is under way. A key that was stated, and has since been
removed, is a change like any other.
"""

import re
from typing import Any

from shardtrain.checkpoint.format import LEFT_OUT, REPLICAS, SOURCES, STATE
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.files.document import dotted
from shardtrain.config.plan import Plan
from shardtrain.config.problems import listed, shown
from shardtrain.config.schema.base import Section
from shardtrain.config.schema.optimizer import DeMoConfig
from shardtrain.config.schema.recipe import SECTIONS, Recipe
from shardtrain.redaction import without_secrets
from shardtrain.terminal import log
from shardtrain.training.resuming.identity import Identity, deciding_keys


def left_out(recipe: Recipe) -> list[str]:
    """The keys that decide the result and that the recipe does not state."""
    stated = {dotted(name, key) for name in SECTIONS for key in getattr(recipe, name).model_fields_set}
    return [key for key in deciding_keys(recipe) if "." in key and key not in stated]


def recorded_identity(manifest: Manifest) -> Identity:
    """The checkpoint's identity, with its values as this release means them."""
    if LEFT_OUT in manifest.values:
        return manifest.identity
    identity = without_secrets(manifest.identity) | _comparable(manifest.values.get(SOURCES, {}))
    if identity.get("optimizer.needs") == "model":
        identity = identity | {"optimizer.needs": "tensors"}
    return identity | {
        key: then for key, then in _former_defaults(identity).items() if identity.get(key) is None
    }


def with_recorded_values(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """The recipe that goes on from `checkpoint`. The keys that it takes still count as left out."""
    manifest = checkpoint.manifest
    saved, today = recorded_identity(manifest), deciding_keys(recipe)
    former = [key for key, then in _former_defaults(saved).items() if saved.get(key) == then]
    both = set(manifest.values.get(LEFT_OUT, former)) & set(left_out(recipe))
    kept = {
        key: saved[key]
        for key in sorted(both)
        if saved[key] != today[key] and _is_same_kind(key.partition(".")[0], saved, today)
    }
    if recipe.backend.replicas is None and (replicas := _replicas_apart(recipe, checkpoint)):
        kept["backend.replicas"] = replicas
    if kept:
        values = (f"{key}: {shown(value)}" for key, value in kept.items())
        log.info(f"Keeping the checkpoint's {listed(values, 'and')}, which the recipe leaves out.")
    return recipe.model_copy(update={name: _updated(getattr(recipe, name), name, kept) for name in SECTIONS})


def replica_changes(plan: Plan, checkpoint: Checkpoint) -> dict[str, str]:
    before = _replicas_apart(plan.recipe, checkpoint)
    return {"backend.replicas": f"{before} -> {plan.replicas}"} if before not in (0, plan.replicas) else {}


def _former_defaults(saved: Identity) -> Identity:
    """The defaults that have changed since the releases whose checkpoints do not list what was left out."""
    of_text = {"data.add_bos": False} if saved.get("data.format") == "text" else {}
    return {"data.seq_len": 128, "data.group_copies": False} | of_text


def _comparable(sources: dict[str, str]) -> Identity:
    """Those releases knew a folder by its place, and a large file or an earlier stage by a part of it."""
    return {
        words: digest
        for words, digest in sources.items()
        if words.startswith("the code in ")
        or (words.startswith("what ") and re.fullmatch(r"\d{1,7} \w+", digest))
    }


def _is_same_kind(section: str, saved: Identity, today: Identity) -> bool:
    """The defaults of one optimizer, task or format say nothing about another."""
    switches = (dotted(section, name) for name in ("name", "format", "factory", "hf"))
    return all(saved.get(key) == today.get(key) for key in switches)


def _replicas_apart(recipe: Recipe, checkpoint: Checkpoint) -> int:
    """The count of replicas, if it decided the result and still does. Otherwise 0."""
    manifest = checkpoint.manifest
    if recipe.sync.name is not None:
        return len(manifest.values.get(REPLICAS, ()))
    is_demo = isinstance(recipe.optimizer, DeMoConfig) and manifest.identity["optimizer.name"] == "demo"
    return checkpoint.replicas(STATE) if is_demo else 0


def _updated(section: Section, name: str, kept: dict[str, Any]) -> Section:
    values = {
        key.removeprefix(f"{name}."): value for key, value in kept.items() if key.startswith(f"{name}.")
    }
    if not values:
        return section
    checked = section.model_validate(section.model_dump(exclude_unset=True) | values)
    stated = section.model_fields_set | (values.keys() if name == "backend" else set())  # `auto` must obey it
    return section.model_construct(stated, **dict(checked))
