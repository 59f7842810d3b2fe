"""Telling a draw that rounding has flipped from a fault.

One flipped token changes all that follows, so a run cannot be held to the plain loop's own completions. The
plain loop trains on the run's instead. It reads each whole, without a cache, and makes each draw again.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from shardtrain.models.modes import evaluating
from shardtrain.reporting.metrics import COMPLETIONS
from shardtrain.sampling.draws import shortfalls
from shardtrain.sampling.peers import Peers
from shardtrain.sampling.rollouts import Rollout
from shardtrain.sampling.sampler import ModelSampler
from shardtrain.tasks.on_policy import OnPolicy, Wanted, rows_of

# In nats. A draw with other noise or weights loses by several, and one in a few does.
NEAR_TIE_IN_FP32, NEAR_TIE_IN_16_BITS = 0.01, 1.0

Rollouts = Mapping[tuple[int, int], Rollout]  # by the step, which is 0 for the held-out ones, and the index


@dataclass
class Draws:
    """What a run sampled."""

    rollouts: dict[tuple[int, int], Rollout] = field(default_factory=dict)
    flips: list[float] = field(default_factory=list)  # by how much the plain loop would have drawn otherwise

    def are_among(self, other: "Draws") -> bool:
        theirs = {place: rollout.completion_ids for place, rollout in other.rollouts.items()}
        return all(theirs.get(place) == rollout.completion_ids for place, rollout in self.rollouts.items())


def read_draws(folder: Path) -> Draws:
    draws, names = Draws(), [each.name for each in fields(Rollout)]
    for line in (
        map(json.loads, path.read_bytes().splitlines()) if (path := folder / COMPLETIONS).exists() else ()
    ):
        place = line["step"] if line["split"] == "train" else 0, line["index"]
        draws.rollouts[place] = Rollout(**{name: line[name] for name in names if name in line})
    return draws


class Replay:
    """The plain loop's source of rollouts. Those that it is not given, it samples."""

    def __init__(
        self,
        task: OnPolicy,
        given: Rollouts,
        draws: Draws,
        device: torch.device,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._task, self._given, self._device, self._autocast = task, given, device, autocast
        self._draws = draws

    @torch.no_grad()
    def __call__(self, wanted: Sequence[Wanted]) -> list[Rollout]:
        model, known = self._task.model, {**self._given}
        missing = [each for each in wanted if (each.step, each.place) not in known]
        with evaluating(model), self._autocast():
            prompts, keys = [each.prompt for each in missing], [each.key for each in missing]
            sampled = self._task.author.roll_out(
                prompts, keys, Peers(), ModelSampler(model, self._device, torch.float32)
            )
            known |= {
                (each.step, each.place): rollout for each, rollout in zip(missing, sampled, strict=True)
            }
            return [self._drawn_again(each, copy.deepcopy(known[each.step, each.place])) for each in wanted]

    def _drawn_again(self, wanted: Wanted, rollout: Rollout) -> Rollout:
        task, sampling = self._task, self._task.author.sampling
        batch = task.to_device(rows_of([wanted.prompt], [rollout]) | {"terms": {}}, self._device)
        (logits_NV, tokens_N), _ = task.read_logits(
            batch, lambda logits, targets: (logits.computed(), targets)
        )
        positions_N, keys_N = batch["scored"] + 1, torch.full_like(tokens_N, wanted.key)
        self._draws.flips += filter(
            None, shortfalls(logits_NV, keys_N, positions_N, sampling, tokens_N).tolist()
        )
        logprobs_NV = (logits_NV / sampling.temperature).log_softmax(1)
        rollout.logprobs = logprobs_NV.gather(1, tokens_N[:, None])[:, 0].tolist()
        self._draws.rollouts[wanted.step, wanted.place] = rollout
        return rollout
