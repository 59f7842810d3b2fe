"""A few of a run's completions, for the report."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

MOST_STEPS, MOST_IN_A_STEP, MOST_CHARACTERS = 4, 8, 2000
_TITLES = {
    "fixed": "Replies to the fixed prompts",
    "eval": "Held-out completions",
    "train": "Training completions",
}


class Shown(NamedTuple):
    step: int
    prompt: str
    completion: str
    reward: float | None


def read_completions(path: Path) -> dict[str, list[Shown]]:
    """For each split, by its title: those of its last and first steps, and of some between."""
    splits: dict[str, dict[int, list[Shown]]] = defaultdict(lambda: defaultdict(list))
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = json.loads(text)
            reward = float(line["reward"]) if line.get("reward") is not None else None
            shown = Shown(int(line["step"]), _as_text(line["prompt"]), _as_text(line["completion"]), reward)
            own = splits[_TITLES[line["split"]]][shown.step]
        except (ValueError, TypeError, KeyError, AttributeError):  # a live run may be writing it
            continue
        if len(own) < MOST_IN_A_STEP:
            own.append(shown)
    return {
        title: [shown for step in _spread(sorted(splits[title])) for shown in splits[title][step]]
        for title in _TITLES.values()
        if title in splits
    }


def _spread(steps: list[int]) -> list[int]:
    chosen = {steps[place * (len(steps) - 1) // (MOST_STEPS - 1)] for place in range(MOST_STEPS)}
    return sorted(chosen, reverse=True)


def _as_text(content: Any) -> str:
    if not isinstance(content, str):
        parts = [(turn["role"], turn.get("content") or "", turn.get("tool_calls") or "") for turn in content]
        content = "\n".join(f"{role}: {said}{calls}" for role, said, calls in parts)
    content = content.encode(errors="replace").decode()
    return content if len(content) <= MOST_CHARACTERS else f"{content[:MOST_CHARACTERS]}…"
