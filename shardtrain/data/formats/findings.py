"""What reading some rows has shown. It is cached with them, so that every run can tell its user."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from shardtrain.config.problems import counted
from shardtrain.data.preparing.row import some_fields
from shardtrain.data.preparing.text_files import Occurrences
from shardtrain.terminal import log


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    notes: Occurrences = field(default_factory=Occurrences)
    """Sentences on what was skipped or guessed."""
    unread: Occurrences = field(default_factory=Occurrences)
    """The fields that play no part."""
    left_out: Occurrences = field(default_factory=Occurrences)
    """What the chat template does not render."""


def warn_of_findings(key: str, facts: dict[str, Any]) -> None:
    for note, (count, first) in facts.get("notes", {}).items():
        log.warning(f"{first}{f' and {count - 1:,} more' if count > 1 else ''}: {note}")
    if unread := list(facts.get("unread", {}).items()):
        names = some_fields(f"'{name}' ({counted(count, 'row')})" for name, (count, _) in unread)
        log.warning(f"{key}: these fields are not trained on: {names}. The first is at {unread[0][1][1]}.")
    for what, (count, first) in facts.get("left_out", {}).items():
        log.warning(
            f"{key}: the chat template leaves out {what} in {counted(count, 'chat')}, first at {first}."
        )
