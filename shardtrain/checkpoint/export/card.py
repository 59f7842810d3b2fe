"""The model card. It is made to be published, so it takes a chosen few of a run's settings."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import yaml

import shardtrain
from shardtrain.checkpoint.format import ORIGIN
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.schema.task import TASKS, default_task
from shardtrain.redaction import redact
from shardtrain.storage import is_url

_SETTINGS = ("model.lora", "model.quantize", "batch.", "optimizer.", "schedule.", "sync.", "train.", "seed")
_DATA_SETTINGS = ("data.format", "data.seq_len", "data.source_prefix", "data.src_lang", "data.tgt_lang")


def model_card(checkpoint: Checkpoint, library: str, is_adapter: bool) -> str:
    manifest, identity = checkpoint.manifest, checkpoint.manifest.identity
    base, commit = identity.get("model.hf"), identity.get("model.revision")
    header: dict[str, Any] = {"library_name": library, "tags": ["shardtrain"]}
    if commit and not identity.get("model.init_from"):  # the hub refuses a base that is not one of its own
        header |= {"base_model": base, "base_model_relation": "adapter" if is_adapter else "finetune"}
    task = identity.get("task.name") or default_task(identity.get("data.format"))
    of_task = tuple(f"task.{key}" for key in TASKS[task].keys) if task in TASKS else ()
    facts = {
        "base": base or identity.get("model.architecture") or identity.get("model.factory"),
        "commit": commit,
        "started from": identity.get("model.init_from"),
        "task": task,
        "data": manifest.values.get(ORIGIN, {}).get("data"),
        "steps": manifest.progress.step,
    }
    settings = {
        key: value
        for key, value in identity.items()
        if key.startswith(_SETTINGS + _DATA_SETTINGS + of_task)
        and not key.endswith(".args")  # what the user's code is called with may be private
        and (identity.get("sync.name") or not key.startswith("sync."))
    }
    sections = {"Training": facts, "Metrics": _metrics(checkpoint), "Settings": settings}
    lines = [
        "---",
        _as_yaml(header),
        "---",
        "",
        f"# A model trained with shardtrain {shardtrain.__version__}",
    ]
    for title, values in sections.items():
        if stated := {key: value for key, value in values.items() if value not in (None, [], {}, "")}:
            # Indented, so that no text of the user's can end the block.
            lines += ["", f"## {title}", "", *(f"    {line}" for line in _as_yaml(stated).splitlines())]
    return "\n".join(lines) + "\n"


def _metrics(checkpoint: Checkpoint) -> dict[str, Any]:
    """Of the checkpoint's step, if it is still in its run's folder."""
    found: dict[str, Any] = {}
    with (
        suppress(OSError),
        (checkpoint.path.absolute().parent.parent / "metrics.jsonl").open("rb") as file,
    ):
        for line in file:
            with suppress(ValueError, TypeError, KeyError):  # half a line, or one that the user added
                if (metrics := json.loads(line))["step"] == checkpoint.manifest.progress.step:
                    found |= metrics
    return {name: value for name, value in found.items() if "eval_" in name or name == "loss"}


def _as_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(_public(values), sort_keys=False, allow_unicode=True).rstrip()


def _public(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _public(inner) for key, inner in value.items() if key != "args"}
    if isinstance(value, list):
        return [*map(_public, value)]
    if isinstance(value, str):
        return redact(
            PurePath(value).name if value.startswith(("/", "~", "./", "../")) or is_url(value) else value
        )
    return float(f"{value:.6g}") if isinstance(value, float) else value
