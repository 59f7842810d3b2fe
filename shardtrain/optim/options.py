"""The values that an optimizer's options may take."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

Options = Mapping[str, Any]


class Rule(NamedTuple):
    wanted: str
    accepts: Callable[[Any], bool]


def number(wanted: str, accepts: Callable[[Any], bool], kind: type = Real) -> Rule:
    return Rule(wanted, lambda value: isinstance(value, kind) and type(value) is not bool and accepts(value))


def whole(low: int, high: float = math.inf) -> Rule:
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    return number(f"a whole number {bounds}", lambda value: low <= value <= high, Integral)


def one_of(*choices: object) -> Rule:
    return Rule(f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def optional(rule: Rule) -> Rule:
    return Rule(f"None or {rule.wanted}", lambda value: value is None or rule.accepts(value))


def pair(first: Rule, second: Rule) -> Rule:
    def accepts(value: Any) -> bool:
        is_pair = isinstance(value, Sequence) and len(value) == 2
        return is_pair and first.accepts(value[0]) and second.accepts(value[1])

    return Rule(f"a pair of {first.wanted} and {second.wanted}", accepts)


def is_stack(shape: Sequence[int], options: Options) -> bool:
    """Whether a tensor's leading dimensions count separate matrices. Older saved groups lack the option."""
    return len(shape) > 2 and bool(options.get("stacked"))


SWITCH = one_of(None, True, False)
COUNT = whole(1)
POSITIVE = number("a number above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = number("a number of at least 0", lambda value: 0 <= value < math.inf)
FRACTION = number("a number in [0, 1]", lambda value: 0 <= value <= 1)
DECAY = number("a number in [0, 1)", lambda value: 0 <= value < 1)
BETAS = pair(DECAY, DECAY)
