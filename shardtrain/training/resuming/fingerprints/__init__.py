"""Fingerprints of what a recipe names and does not hold: code, files, and a model's config and weights.

They are part of a run's identity, each under words that say what it is of.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.format import MANIFEST
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.files.document import dotted
from shardtrain.config.schema.recipe import Recipe
from shardtrain.distributed.world import World
from shardtrain.hf.files import commit_of, fetch
from shardtrain.redaction import without_secrets
from shardtrain.storage import as_path
from shardtrain.training.resuming.fingerprints.code import code_digest, users_code
from shardtrain.training.resuming.fingerprints.files import files_digest, named_files, of_collection
from shardtrain.training.resuming.identity import Identity

_SECTIONS = {"model", "task", "data", "optimizer", "schedule"}
_CODE = re.compile(
    r"(?!model\.(predict|score)$)[\w.]*\.(factory|loss|encode|batch_loss|collate|function|tools\.\d+)"
)
_WRITTEN_TO = re.compile(
    r"(^|_)(cache|logs?|out|outputs?|save|scratch|te?mp)(_|$)|^(cache|log|out|tmp)[a-z]*(dir|file)$"
)
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_SAYS_NOTHING = {"_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache"}


def source_identity(recipe: Recipe, resumed: Checkpoint | None, world: World) -> Identity:
    """All ranks ask. Each looks at its own copy of the code, and the first one reads the files."""
    settings = dict(_texts(without_secrets(recipe.model_dump(mode="json", include=_SECTIONS))))
    references = [value for key, value in settings.items() if _CODE.fullmatch(key) and ":" in value]
    others = [each.factory for each in recipe.callbacks] + [recipe.model.predict, recipe.model.score]
    of_files = _of_models(recipe) | _of_arguments(settings, recipe, resumed) if world.is_first else {}
    return users_code(references, filter(None, others)) | world.everyone.gather(of_files)[0]


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(inner, dotted(key, name))


def _of_arguments(settings: dict[str, str], recipe: Recipe, resumed: Checkpoint | None) -> Identity:
    identity: Identity = {}
    for key, value in settings.items():
        name = re.sub(r"(\.\d+)+$", "", key).rpartition(".")[2].lower()
        if ".args." not in key or _WRITTEN_TO.search(name):
            continue
        words = f"what {key} names"
        if os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113  these take any text
            identity[words] = files_digest({"": Path(path)})
        elif (files := named_files(name, path, as_path(recipe.output_dir).expanduser())) is not None:
            identity[words] = of_collection(files, words, resumed)
    return identity


def _of_models(recipe: Recipe) -> Identity:
    model, identity = recipe.model, dict[str, Any]()
    for key, source in {"model.hf": model.source, "task.teacher": recipe.task.teacher}.items():
        if source is None:
            continue
        identity[f"the config of {key}"] = _settings_in(fetch(source, "config.json"))
        if not (folder := Path(source)).is_dir():
            continue
        for path in folder.glob("*_Pooling/config.json"):
            identity[f"the pooling of {key}"] = _settings_in(path)
        for path in sorted(folder.glob("*.py")) if model.trust_remote_code else ():
            identity[f"the code in {path.name} of {key}"] = code_digest(path)
    if model.source:
        identity["model.revision"] = commit_of(model.source)
    for index, reward in enumerate(recipe.task.rewards):
        identity |= _of_weights(f"task.rewards.{index}.model", Path(reward.model)) if reward.model else {}
    if model.init_from:
        identity |= _of_weights("model.init_from", as_path(model.init_from))
    elif model.hf and model.pretrained:
        identity |= _of_weights("model.hf", Path(model.hf))
    return identity


def _settings_in(config: Path | None) -> dict[str, Any]:
    with suppress(OSError, ValueError, AttributeError):  # loading the model has said what is wrong
        settings = json.loads(config.read_bytes()) if config else {}
        return {key: value for key, value in settings.items() if key not in _SAYS_NOTHING}
    return {}


def _of_weights(key: str, source: Path) -> Identity:
    """An earlier stage may be trained again in the same place. One that is gone has not changed."""
    if not source.is_dir():
        return {}
    folder = source / "final" if (source / "final").is_dir() else locate_checkpoint(source)
    files = [*folder.glob(MANIFEST)] or [path for pattern in _WEIGHTS for path in folder.glob(pattern)]
    return {f"the weights in {key}": files_digest({path.name: path for path in files})} if files else {}
