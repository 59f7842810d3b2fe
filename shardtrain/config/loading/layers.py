"""A recipe is a stack of layers: the files that it extends, its own file, then the command line."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardtrain.config.checks.kinds import RIVALS, stale_keys
from shardtrain.config.files.document import MAX_DEPTH, Document, dotted, refusal
from shardtrain.config.files.formats import format_of, read_config
from shardtrain.config.files.yaml_io import parse_yaml
from shardtrain.config.loading.paths import expand_user, is_file
from shardtrain.config.problems import InvalidConfig, Origin, Problem, listed, shown, warning

MAX_EXTENDS = 16
COMMAND_LINE = Origin()


def stack_layers(
    path: Path, overrides: Sequence[str], content: Document | None = None
) -> tuple[Document, list[Problem]]:
    command_line, problems = parse_overrides(overrides)
    document = Document()
    for layer in [*_files(path, content), command_line]:
        _normalise(layer)
        document, dropped = _lay_over(document, layer)
        problems += dropped
    document.origins[""] = Origin(path)
    _remove_nulls(document, document.values, "")
    return document, problems


def parse_overrides(overrides: Sequence[str]) -> tuple[Document, list[Problem]]:
    layer, problems = Document(), []
    for override in overrides:
        key, equals, text = override.partition("=")
        parts = key.strip().split(".")
        if not equals or not all(parts) or len(parts) > MAX_DEPTH:
            message = f"{shown(override)} is not KEY=VALUE, such as optimizer.lr=3e-4."
            problems.append(Problem("", message, COMMAND_LINE))
            continue
        try:
            value, origins = parse_yaml(text, None, dotted(*parts))
        except InvalidConfig as invalid:
            problems += invalid.errors
            continue
        for part in reversed(parts):
            value = {part: value}
        layer.values = merge(layer.values, value)
        layer.origins |= origins
    return layer, problems


def merge(base: Any, layer: Any) -> Any:
    """Mappings merge key by key, and anything else is replaced. Numbers as keys reach into a list."""
    if isinstance(base, dict) and isinstance(layer, dict):
        return base | {name: merge(base.get(name), value) for name, value in layer.items()}
    if isinstance(base, list) and isinstance(layer, dict):
        items = {str(index): item for index, item in enumerate(base)}
        if layer and layer.keys() <= items.keys():
            return list(merge(items, layer).values())
    return layer


def _files(path: Path, content: Document | None) -> list[Document]:
    """The `extends` chain that ends in `path`, its root first."""
    paths, documents = [path], [content or _read_recipe(path)]
    while (target := documents[-1].values.pop("extends", None)) is not None:
        origin = documents[-1].origin("extends")
        if not isinstance(target, str) or "\0" in target:
            raise refusal(origin, f"expected the path of one recipe, not {shown(target)}.", "extends")
        parent = paths[-1].parent / expand_user(target)
        if not is_file(parent):
            raise refusal(origin, f"there is no file {parent}.", "extends")
        if any(parent.samefile(child) for child in paths if is_file(child)):
            raise refusal(origin, f"makes a cycle: {' -> '.join(map(str, [*paths, parent]))}.", "extends")
        if len(paths) == MAX_EXTENDS:
            raise refusal(origin, f"the chain is longer than the limit of {MAX_EXTENDS} files.", "extends")
        paths.append(parent)
        documents.append(_read_recipe(parent))
    return documents[::-1]


def _read_recipe(path: Path) -> Document:
    document = read_config(path)
    if (tool := format_of(document.values)) != "recipe":
        raise refusal(
            Origin(path), f"This is a config for {tool}. `shardtrain import-config` turns it into a recipe."
        )
    return document


def _normalise(layer: Document) -> None:
    """Drop keys that only hold comments or anchors, and give the learning rate one spelling."""
    for name in [name for name in layer.values if name.startswith(("_", "x-", "$schema"))]:
        del layer.values[name]
    for section in layer.values:
        layer.remove(f"{section}._comment")
    optimizer = layer.section("optimizer")
    if "learning_rate" in optimizer and "lr" not in optimizer:
        optimizer["lr"] = optimizer.pop("learning_rate")
        layer.origins["optimizer.lr"] = layer.origins.get("optimizer.learning_rate", COMMAND_LINE)


def _lay_over(base: Document, layer: Document) -> tuple[Document, list[Problem]]:
    kept = copy.deepcopy(base)
    dropped: dict[str, list[str]] = {}
    # Dropping one key can orphan others: data.factory replaces data.format, on which data.train depends.
    for _ in range(2):
        merged = Document(merge(kept.values, layer.values))
        for key, cause in list(stale_keys(base, layer, merged)):
            if kept.get(key) is not None:
                if kept.get(key) != {} and layer.get(key) != kept.get(key):
                    dropped.setdefault(_written_cause(cause, layer), []).append(key)
                kept.remove(key)
    warnings = [
        warning(cause, f"drops the inherited {listed(keys, 'and')}.", layer.origin(cause) or COMMAND_LINE)
        for cause, keys in dropped.items()
    ]
    return Document(merge(kept.values, layer.values), base.origins | layer.origins), warnings


def _written_cause(cause: str, layer: Document) -> str:
    """`cause`, or the rival that `layer` wrote in its place."""
    for rivals in RIVALS:
        if cause in (dotted(rivals.section, name) for name in rivals.names) and rivals.given(layer):
            return dotted(rivals.section, rivals.given(layer)[0])
    return cause


def _remove_nulls(document: Document, values: dict[str, Any], prefix: str) -> None:
    """null resets a key to its default. In a file's `args` it is a value, for a factory that takes None."""
    for name, value in list(values.items()):
        key = dotted(prefix, name)
        if isinstance(value, dict):
            _remove_nulls(document, value, key)
        elif value is None and (".args." not in key or document.origin(key) == COMMAND_LINE):
            del values[name]
