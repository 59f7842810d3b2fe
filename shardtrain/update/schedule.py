"""The learning rate's factor and the other scheduled options, as pure functions of the optimizer step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch

from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.schema.schedule import ScheduleConfig, locate_option
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory

SCHEDULES = "schedules"  # in a group: for an option's name, its schedule's key, and whether that gives values
_MOVED = "moved_by_schedule"  # in a group: the options that are now away from their own values


class Rates(NamedTuple):
    """What the schedules give one step."""

    lr_scale: float
    others: Mapping[str, float]  # each one's value or factor, by its key


UNSCHEDULED = Rates(1.0, {})


def lr_scale(config: ScheduleConfig, step: int, steps: int | None, key: str = "schedule") -> float:
    """For `step` from 1 to `steps`. A decay ends just after the last step, so that none has a rate of 0."""
    if steps is None and config.warmup_ratio:
        raise UserError(f"{key}.warmup_ratio: a stream has no length to take a share of. Give train.steps.")
    warmup_steps = config.warmup_of(steps or 0)
    if config.factory is not None:
        warmup = min(1.0, step / (warmup_steps or 1))
        return warmup * _users_scale(config.factory, config.args, step, steps, key)
    if step <= warmup_steps:
        return step / warmup_steps
    if config.name == "constant":
        return 1.0
    if steps is None:
        raise UserError(
            f"{key}.name: {config.name} must know its end, and a stream has no length. Give train.steps."
        )
    decay_steps = steps - warmup_steps
    if config.name == "wsd":
        decay_steps = min(decay_steps, config.decay_steps or max(1, steps // 5))
    progress = max(0, step - 1 - (steps - decay_steps)) / decay_steps
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.name == "cosine" else 1 - progress
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * remaining


def rates_at(recipe: Recipe, step: int, steps: int | None, ranks: Group | None = None) -> Rates:
    """Of `ranks`, the first one's count: a user's function may read a clock."""
    scale, schedules = lr_scale(recipe.schedule, step, steps), recipe.optimizer.all_schedules()
    values = [
        float(np.interp(step, [at for at, _ in schedule.points], [to for _, to in schedule.points]))
        if schedule.points
        else lr_scale(schedule, step, steps, f"optimizer.{key}")
        for key, schedule in schedules.items()
    ]
    if ranks and ranks.size > 1 and any(each.factory for each in (recipe.schedule, *schedules.values())):
        scale, *values = ranks.broadcast_(torch.tensor([scale, *values], dtype=torch.float64)).tolist()
    return Rates(scale, dict(zip(schedules, values, strict=True)))


class Scheduler:
    """Writes a step's options into an optimizer's groups.

    An option is left alone while its schedule gives its own value, since some optimizers adapt their `lr`.
    """

    def __init__(
        self, optimizer: Any, given: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
    ) -> None:
        """`given` are the groups, and `options` the other arguments, that the optimizer was made from."""
        self._optimizer = optimizer
        self._own = [
            {k: _number(v) for k, v in group.items() if k != "params"} for group in optimizer.param_groups
        ]
        stated = {
            id(p): {**options, **group} for group in given if SCHEDULES in group for p in group["params"]
        }
        for group, own in zip(optimizer.param_groups, self._own, strict=True):
            for wanted in filter(None, (stated.get(id(parameter)) for parameter in group["params"])):
                _require_schedulable(own, wanted)

    def apply(self, rates: Rates) -> None:
        lr_scale, values = rates
        for group, own in zip(self._optimizer.param_groups, self._own, strict=False):
            wanted = {"lr": own["lr"] * lr_scale} if isinstance(own.get("lr"), int | float) else {}
            for name, (key, gives_values) in own.get(SCHEDULES, {}).items() if values else ():
                option, place = locate_option(name, own) or (name, None)
                base = own[option] if place is None else own[option][place]
                value = values[key] if gives_values else base * values[key]
                if isinstance(base, int) and base > 1:  # a count. A 0 or a 1 may be a rate, written short
                    value = max(1, round(value))
                if place is not None:
                    pair = wanted.get(option, own[option])
                    value = type(pair)(value if index == place else each for index, each in enumerate(pair))
                wanted[option] = value
            moved = [option for option, value in wanted.items() if value != own[option]]
            for option in (*moved, *group.get(_MOVED, ())):
                if isinstance(group[option], torch.Tensor):
                    group[option].fill_(wanted.get(option, own[option]))
                else:
                    group[option] = wanted.get(option, own[option])
            if moved or _MOVED in group:
                group[_MOVED] = moved


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _require_schedulable(own: Mapping[str, Any], stated: Mapping[str, Any]) -> None:
    """`own` is a group as the optimizer has made it from the `stated` one."""
    for name, (key, gives_values) in stated[SCHEDULES].items():
        option, place = locate_option(name, own) or (name, None)
        value, given = (
            each[place] if place is not None and each else each
            for each in (own.get(option), stated.get(option))
        )
        if own.get(SCHEDULES) != stated[SCHEDULES]:
            fault = "the optimizer makes its groups anew, without the options that it is given"
        elif not isinstance(value, int | float) or isinstance(value, bool) or (given and not value):
            fault = f"the optimizer keeps no number {name} in its param_groups, where a schedule would set it"
        elif gives_values and given is not None and not math.isclose(value, given, rel_tol=1e-6):
            fault = f"the optimizer scales {name} for each group, which points would undo. Use a factor"
        else:
            continue
        raise UserError(f"optimizer.{key}: {fault}.")


def _users_scale(reference: str, args: dict[str, Any], step: int, steps: int | None, key: str) -> float:
    with blame(f"{key}.factory", reference):
        scale = load_factory(reference, f"{key}.factory")(step, steps, **args)
    if not isinstance(scale, SupportsFloat) or not 0 <= float(scale) < math.inf:
        raise UserError(
            f"{key}.factory: {reference} returned {scale!r} for step {step}. It must return the factor on "
            f"{'optimizer.lr' if key == 'schedule' else 'the option'}: a finite number, 0 or more."
        )
    return float(scale)
