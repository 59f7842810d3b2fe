"""What is wrong with a config: where, what, and what would work."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardtrain.errors import UserError
from shardtrain.redaction import redact


@dataclass(frozen=True)
class Origin:
    """Where a value was written. No file means the command line."""

    file: Path | None = None
    line: int | None = None

    @property
    def folder(self) -> Path:
        """What a path written here is relative to."""
        return self.file.parent.resolve() if self.file else Path.cwd()

    def __str__(self) -> str:
        if self.file is None:
            return "command line"
        return f"{self.file}:{self.line}" if self.line else str(self.file)


@dataclass(frozen=True)
class Problem:
    key: str  # dotted, with list positions as numbers; empty for a whole file
    message: str
    origin: Origin | None = None
    fatal: bool = True

    def __str__(self) -> str:
        where = f"{self.origin}  " if self.origin else ""
        text = f"{self.key}: {self.message}" if self.key else self.message
        return where + text.replace("\n", "\n" + " " * len(where))


class InvalidConfig(UserError):
    """Every problem that was found, so that one round of edits can fix them all."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(problems)
        self.errors = [problem for problem in problems if problem.fatal]
        self.warnings = [problem for problem in problems if not problem.fatal]

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


def warning(key: str, message: str, origin: Origin | None = None) -> Problem:
    return Problem(key, message, origin, fatal=False)


def raise_if_fatal(problems: Sequence[Problem]) -> None:
    if any(problem.fatal for problem in problems):
        raise InvalidConfig(problems)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    spellings = {choice.lower(): choice for choice in choices}
    word = word.lower()[:100]
    matches = difflib.get_close_matches(word, spellings, n=5, cutoff=cutoff)
    return next((spellings[match] for match in matches if _may_be_a_slip(word, match)), None)


def _may_be_a_slip(written: str, meant: str) -> bool:
    """Words that both have prove nothing: `pipeline_parallel` is no typo of `tensor_parallel`."""
    words = [re.findall(r"[^\W_]+", name) for name in (written, meant)]
    first, second = (
        "".join(word for word in own if word not in other) for own, other in (words, words[::-1])
    )
    is_short_form = first.startswith(second) or second.startswith(first)
    return is_short_form or difflib.SequenceMatcher(None, first, second).ratio() >= 0.75


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""
    match = nearest(word, choices)
    return f" Did you mean {match}?" if match else ""


def listed(items: Iterable[object], conjunction: str = "or") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def nearest_multiples(size: int, unit: int) -> str:
    """Those on both sides of `size`, to offer in its place."""
    below = size - size % unit
    return listed(filter(None, (below, below + unit)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "tch")) else "s")


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case dict():
            return "a mapping"
    text = redact(repr(value))
    return text if len(text) <= 60 else f"{text[:57]}..."
