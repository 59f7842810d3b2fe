"""Nested values that remember where each of them was written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardtrain.config.problems import InvalidConfig, Origin, Problem

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 10_000  # counted after aliases are expanded


@dataclass
class Document:
    """Keys are dotted paths, with list positions as numbers: `optimizer.groups.0.lr`."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)  # the empty key is the document itself

    def get(self, key: str, default: Any = None) -> Any:
        value: Any = self.values
        for part in key.split(".") if key else ():
            if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
                value = value[int(part)]
            elif isinstance(value, dict) and value.get(part) is not None:
                value = value[part]
            else:
                return default
        return value

    def section(self, key: str) -> dict[str, Any]:
        """The mapping at `key`; an empty one if something else is there."""
        value = self.get(key)
        return value if isinstance(value, dict) else {}

    def set(self, key: str, value: Any) -> None:
        parent, _, name = key.rpartition(".")
        if self.get(parent) is None:
            self.set(parent, {})
        container = self.get(parent)
        container[int(name) if isinstance(container, list) else name] = value

    def remove(self, key: str) -> None:
        parent, _, name = key.rpartition(".")
        self.section(parent).pop(name, None)

    def origin(self, key: str) -> Origin | None:
        """Where `key` was written, or else the nearest section around it."""
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins.get(key)

    def locate(self, problems: Iterable[Problem]) -> list[Problem]:
        """The problems with their origins, in the order in which a reader meets them."""
        located = [
            replace(problem, origin=problem.origin or self.origin(problem.key)) for problem in problems
        ]
        return sorted(
            located, key=lambda p: (str(p.origin.file), p.origin.line or 0) if p.origin else ("", 0)
        )


def dotted(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is not a mapping, under its dotted key."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from leaves(value, dotted(prefix, name))
        else:
            yield dotted(prefix, name), value


def refusal(origin: Origin | None, message: str, key: str = "") -> InvalidConfig:
    return InvalidConfig([Problem(key, message, origin)])


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise refusal(Origin(path), f"Cannot be read: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise refusal(Origin(path), f"The file is larger than the limit of {MAX_FILE_BYTES // 1024} KiB.")
    return content
