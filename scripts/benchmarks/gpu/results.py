"""A check's result, and the file that collects them. The supervisor uses it before anything is installed."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any


class Status(StrEnum):
    MET = "met"
    MEASURED = "measured"  # a figure whose target is for another machine or size
    MISSED = "MISSED"
    UNPROVEN = "UNPROVEN"  # not checked, inconclusive, or a step overflowed
    FAILED = "FAILED"  # an exception, a crash or a time-out


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)


def append(path: Path, part: str, check: Check, machine: dict[str, Any]) -> None:
    """Each line names the machine, so that no figure is ever quoted without it."""
    with path.open("a") as file:
        file.write(json.dumps({"part": part, **asdict(check), **machine}) + "\n")


def read(path: Path) -> list[dict[str, Any]]:
    """Without a last line that is still being written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def in_a_line(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
