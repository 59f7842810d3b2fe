"""The ledger of a translation: every key of the source is carried over, or left out for a stated reason."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from shardtrain.config.files.document import Document, leaves
from shardtrain.config.problems import Problem, shown
from shardtrain.config.splits import EXPERTS

T = TypeVar("T")
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list[float]: "a list",
}


@dataclass
class Translation:
    source: Document
    recipe: Document = field(default_factory=Document)
    problems: list[Problem] = field(default_factory=list)  # of the file, under its own tool
    outdated: list[Problem] = field(default_factory=list)  # its own tool refuses these, but we can read on
    left_out: list[Problem] = field(default_factory=list)  # the result is the same without these
    differences: list[Problem] = field(default_factory=list)  # carried over, but not exactly
    unsupported: list[Problem] = field(default_factory=list)  # features that shardtrain lacks
    auto: list[str] = field(default_factory=list)  # recipe keys whose values a training script fills in
    model_parallel: int = 1  # ranks that share each sample, and so count as one in the batch size
    processes: int | None = None
    machines: int = 1
    _read: set[str] = field(default_factory=set)

    def take(self, key: str, kind: type[T], least: float | None = None) -> T | None:
        """The value at `key`, coerced as leniently as DeepSpeed does; None if absent, "auto" or wrong."""
        value = self.source.get(key)
        self._read.add(key)
        if value is None:
            return None
        if value == "auto":
            self.leave_out(key, '"auto" is filled in by a training script, so the default applies')
            return None
        try:
            taken: Any = TypeAdapter(kind).validate_python(value.strip() if isinstance(value, str) else value)
        except ValidationError:
            self.refuse(key, f"expected {_TYPE_NAMES[kind]}, not {shown(value)}.")
            return None
        if isinstance(taken, float) and not math.isfinite(taken):
            self.refuse(key, f"expected a finite number, not {shown(value)}.")
        elif least is not None and taken < least:
            self.refuse(key, f"expected at least {least:g}, not {shown(value)}.")
        else:
            return taken
        return None

    def carry(self, key: str, kind: type[T], target: str, least: float | None = None) -> T | None:
        value = self.take(key, kind, least)
        if value is not None:
            self.put(target, value, key)
        self.mark_if_auto(key, target)
        return value

    def carry_split(self, key: str, target: str, size: int) -> None:
        if size > 1:
            self.put(target, size * self.recipe.get(target, 1), key)
            self.model_parallel *= 1 if target == EXPERTS else size

    def mark_if_auto(self, key: str, target: str) -> None:
        if self.source.get(key) == "auto":
            self.auto.append(target)

    def put(self, target: str, value: Any, because_of: str = "") -> None:
        self.recipe.set(target, value)
        if origin := self.source.origin(because_of):
            self.recipe.origins[target] = origin

    def refuse(self, key: str, message: str) -> None:
        self._note(self.problems, key, message, fatal=True)

    def warn(self, key: str, message: str) -> None:
        self.problems.append(Problem(key, message, self.source.origin(key), fatal=False))

    def ignored(self, key: str, reason: str) -> None:
        """A key that its own tool reads past in silence."""
        self.warn(key, f"{reason}.")
        self.leave_out(key, reason)

    def no_longer_read(self, key: str, message: str) -> None:
        self.outdated.append(Problem(key, message, self.source.origin(key)))

    def leave_out(self, key: str, reason: str) -> None:
        self._note(self.left_out, key, f"{reason}.")

    def differs(self, key: str, message: str) -> None:
        self._note(self.differences, key, message)

    def lacks(self, key: str, feature: str, advice: str = "") -> None:
        self._note(self.unsupported, key, f"shardtrain does not have {feature}.{advice}")

    def absorb(self, other: "Translation") -> None:
        """Add the notes on a file that this one refers to."""
        for name, notes in vars(other).items():
            if isinstance(notes, list):
                getattr(self, name).extend(notes)
        self.model_parallel *= other.model_parallel

    def unread(self, section: str = "") -> list[str]:
        """The keys under `section` that nothing has accounted for yet."""
        return [key for key, _ in leaves(self.source.section(section), section) if not self.is_read(key)]

    def is_read(self, key: str) -> bool:
        while key and key not in self._read:
            key = key.rpartition(".")[0]
        return bool(key)

    def _note(self, notes: list[Problem], key: str, message: str, fatal: bool = False) -> None:
        self._read.add(key)
        notes.append(Problem(key, message, self.source.origin(key), fatal))
