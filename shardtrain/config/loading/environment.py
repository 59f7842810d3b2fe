"""`${env:NAME}` and `${secret:NAME}` in the `args` of a recipe."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from shardtrain import redaction
from shardtrain.config.files.document import Document, dotted
from shardtrain.config.files.yaml_io import dump_yaml
from shardtrain.config.loading.layers import parse_overrides
from shardtrain.config.problems import Problem

_REFERENCE = re.compile(r"\$\{(env|secret):(\w+)\}")


def fill_from_environment(document: Document) -> list[Problem]:
    """Replace the references in place. From here on, no message shows the document's secrets."""
    problems = []
    for key, container, name in _texts(document.values, ""):
        if not (variables := [variable for _, variable in _REFERENCE.findall(container[name])]):
            continue
        if "args" not in key.split("."):
            problems.append(Problem(key, "only a value under `args` can come from the environment."))
        elif unset := [variable for variable in variables if not os.environ.get(variable)]:
            problems.append(Problem(key, f"needs the environment variable {unset[0]}, which is not set."))
        else:
            container[name] = _filled(container[name])
    found: dict[str, str] = {}
    redaction.with_placeholders(document.values, found)
    for secret in found.values():
        redaction.remember(secret)
    return problems


def overrides_with_placeholders(overrides: Sequence[str], found: dict[str, str]) -> list[str]:
    """For a command line that others can read. `found` gets the variables that it then needs."""

    def hidden(override: str) -> str:
        layer, key = parse_overrides([override])[0], override.partition("=")[0].strip()
        values = redaction.with_placeholders(layer.values, found)
        return override if values == layer.values else f"{key}={dump_yaml(Document(values).get(key))}"

    return [*map(hidden, overrides)]


def _filled(written: str) -> str:
    def unless_secret(match: re.Match[str]) -> str:
        kind, variable = match.groups()
        if kind == "env" and not redaction.is_secret(variable, os.environ[variable]):
            return os.environ[variable]
        redaction.remember(os.environ[variable])
        return f"${{secret:{variable}}}"

    value = _REFERENCE.sub(lambda match: os.environ[match[2]], written)
    redaction.remember_as_written(value, _REFERENCE.sub(unless_secret, written))
    return value


def _texts(container: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Each string's dotted key, what holds it, and its name or index there."""
    for name, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if isinstance(value, str):
            yield dotted(prefix, name), container, name
        elif isinstance(value, dict | list):
            yield from _texts(value, dotted(prefix, name))
