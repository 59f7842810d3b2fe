"""pydantic's findings, in a recipe's terms."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from shardtrain.config.files.document import Document, dotted
from shardtrain.config.problems import Problem, did_you_mean, listed, nearest, shown
from shardtrain.config.schema import backend
from shardtrain.config.schema.base import Section, subsections
from shardtrain.config.schema.optimizer import OPTIMIZERS, GroupConfig
from shardtrain.config.schema.recipe import SECTIONS

_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping of `key: value`",
    "finite_number": "a finite number",
    "float_type": "a number",
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "int_type": "a whole number",
    "less_than": "a number below {lt:g}",
    "less_than_equal": "at most {le:g}",
    "list_type": "a list",
    "literal_error": "{expected}",
    "model_type": "a mapping of `key: value`",
    "string_pattern_mismatch": "file.py:name or package.module:name",
    "string_too_short": "some text",
    "string_type": "text",
    "too_long": "a list of {max_length}",
    "too_short": "a list of at least {min_length}",
    "tuple_type": "a list",
}
# Other trainers' names for our keys, which no likeness of spelling would find.
_KNOWN_ELSEWHERE = {
    "batch_size": "batch.train_batch_size (all ranks) or batch.micro_batch_size (one pass)",
    "distributed_strategy": "backend.name",
    "fsdp_config": "backend.name: fsdp",
    "global_batch_size": "batch.train_batch_size",
    "gradient_accumulation_steps": "batch.grad_accum_steps",
    "gradient_checkpointing": "backend.activation_checkpointing",
    "gradient_clipping": "train.max_grad_norm",
    "load_in_4bit": "model.quantize: nf4",
    "max_steps": "train.steps",
    "mixed_precision": "backend.precision",
    "num_train_epochs": "train.epochs",
    "per_device_train_batch_size": "batch.micro_batch_size",
    "train_micro_batch_size_per_gpu": "batch.micro_batch_size",
    "zero_optimization": "backend.name: deepspeed",
    **{name: f"backend.name: {name}" for name in get_args(backend.Name)},
}


def validate(schema: type[Section], values: Any, prefix: str) -> tuple[Any, list[Problem]]:
    """The validated section, or None and the reasons."""
    try:
        return schema.model_validate(values), []
    except ValidationError as invalid:
        return None, list(_problems(invalid.errors(), schema, Document(values), prefix))


def unknown_key(key: str, known: Iterable[str]) -> Problem:
    section, _, name = key.rpartition(".")
    known = list(known)
    elsewhere = _keys_elsewhere(section) | _KNOWN_ELSEWHERE
    owners = [kind for kind, schema in OPTIMIZERS.items() if name in schema.model_fields]
    if section.startswith("optimizer") and owners:
        return Problem(key, f"is an option of {listed(owners, 'and')} only. Choose from {listed(known)}.")
    if name not in elsewhere and (near := nearest(name, known, cutoff=0.8)):
        hint = f" Did you mean {near}?"
    elif not section.endswith(".args") and (near := nearest(name, elsewhere, cutoff=0.85)):
        hint = f" Did you mean {elsewhere[near]}?"
    else:
        hint = did_you_mean(name, known) or f" Choose from {listed(known)}."
    return Problem(key, f"unknown key.{hint}")


def _keys_elsewhere(section: str) -> dict[str, str]:
    """Where each name belongs. One that several sections have, such as `factory`, is meant for this one."""
    homes = defaultdict(list)
    for home, schema in SECTIONS.items():
        for name in schema.model_fields:
            homes[name].append(dotted(home, name))
    return {name: listed(keys) for name, keys in homes.items() if len(keys) == 1 or not section}


def _problems(
    errors: list[ErrorDetails], schema: type[Section], document: Document, prefix: str
) -> Iterator[Problem]:
    by_key: dict[str, list[ErrorDetails]] = {}  # a union fails once for each of its members
    for error in errors:
        by_key.setdefault(_written_key(error, document), []).append(error)
    for written, failures in by_key.items():
        key, kind = dotted(prefix, written), failures[0]["type"]
        if kind == "extra_forbidden":
            owner = subsections(schema).get(written.partition(".")[0], schema)
            yield unknown_key(key, (schema if owner is GroupConfig else owner).model_fields)
        elif kind == "missing":
            yield Problem(key, "is missing.")
        elif not any(other.startswith(f"{written}.") for other in by_key):
            yield Problem(key, _mismatch(failures))


def _written_key(error: ErrorDetails, document: Document) -> str:
    """The error's location without the names of union members, which pydantic puts among the keys."""
    key = ""
    for part in error["loc"]:
        section = document.get(key)
        is_missing = error["type"] == "missing" and part == error["loc"][-1]
        if isinstance(part, int) or (isinstance(section, dict) and (part in section or is_missing)):
            key = dotted(key, part)
    return key


def _mismatch(failures: list[ErrorDetails]) -> str:
    value = failures[0]["input"]
    if any(failure["type"] not in _EXPECTED for failure in failures):
        return f"{failures[0]['msg']}."
    expected = listed(_EXPECTED[failure["type"]].format(**failure.get("ctx", {})) for failure in failures)
    message = f"expected {expected}, not {shown(value)}."
    if not isinstance(value, str):
        return message + (
            " Put it in quotes." if expected == "text" and isinstance(value, int | float) else ""
        )
    if value.lower() == "none":
        return f"{message} To leave it unset, write null."
    return message + did_you_mean(value, expected.split("'")[1::2])
