"""Each function gets lists with an entry for each completion, and returns a number or None for each."""

from operator import eq
from typing import Any


def correct(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The share of the answer's letters that stand in their places. `answer` is a column of the data."""
    return [sum(map(eq, text, right)) / len(right) for text, right in zip(completions, answer, strict=True)]


def letters(completions: list[str], **_: Any) -> list[float]:
    """Easy to earn a little of, which gets the learning started."""
    return [sum("a" <= character <= "z" for character in text) / 3 for text in completions]
