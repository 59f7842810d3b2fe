"""Rules for the schedules of an optimizer's options."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import ValidationError

from shardtrain.config.problems import Problem, did_you_mean, shown
from shardtrain.config.schema.optimizer import BaseOptimizerConfig, FactoryConfig
from shardtrain.config.schema.schedule import OptionSchedule, locate_option

_SHAPE_THE_STATE = ("max_preconditioner_dim", "compression_chunk")


def schedule_problems(optimizer: BaseOptimizerConfig) -> Iterator[Problem]:
    for key, schedule in optimizer.all_schedules().items():
        name = key.partition("schedules.")[2]
        fault = _fault_in_shape(schedule)
        if key == "schedules.lr":
            fault = "the section `schedule` is the learning rate's. A group can have its own."
        if fault is None and not isinstance(optimizer, FactoryConfig):
            group = optimizer.groups[int(key.split(".")[1])] if key.startswith("groups") else None
            options = optimizer.options() | ((group and group.model_extra) or {})
            fault = _fault_in_option(type(optimizer), options, name, schedule)
        if fault:
            yield Problem(f"optimizer.{key}", fault)


def _fault_in_shape(schedule: OptionSchedule) -> str | None:
    given = set(schedule.model_dump(exclude_defaults=True))
    if schedule.points and given != {"points"}:
        return f"points gives the values themselves. Remove {min(given - {'points'})}."
    if schedule.points and any(a[0] >= b[0] for a, b in pairwise(schedule.points)):
        return "the steps in points must rise."
    if {"name", "factory"} <= given:
        return "give name or factory, not both."
    return None


def _fault_in_option(
    kind: type[BaseOptimizerConfig], options: dict[str, Any], name: str, schedule: OptionSchedule
) -> str | None:
    if (found := locate_option(name, options)) is None:
        return f"the optimizer has no such option.{did_you_mean(name, options)}"
    key, place = found
    value = options[key] if place is None else options[key][place]
    if isinstance(value, tuple):
        return f"is a pair. Name one of the two, such as {key.removesuffix('s')}1."
    if type(value) not in (int, float):
        return f"only a number can follow a schedule, and this is {shown(value)}."
    if key in _SHAPE_THE_STATE:
        return "it decides the shape of the optimizer's state, so it cannot change."
    if not value and not schedule.points:
        return f"this is a factor on {name}, which is 0. Give it a value, or use points."
    for _, point in schedule.points or ():
        pair = (
            [point if index == place else each for index, each in enumerate(options[key])]
            if name != key
            else []
        )
        try:
            kind.model_validate({key: pair or point})
        except ValidationError as invalid:
            return f"{point:g} is no value for {name}: {invalid.errors()[0]['msg'].lower()}."
    return None
