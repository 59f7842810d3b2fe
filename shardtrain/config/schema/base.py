"""What the sections of a recipe share."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """A mapping in a recipe. The docstring under a field is its entry in the reference page."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


def subsections(section: type[Section]) -> dict[str, type[Section]]:
    """The sections inside it, alone or in a list or a mapping, by their keys."""

    def within(kind: Any) -> Iterator[type[Section]]:
        if isinstance(kind, type) and issubclass(kind, Section):
            yield kind
        for argument in get_args(kind):
            yield from within(argument)

    return {name: inner for name, field in section.model_fields.items() for inner in within(field.annotation)}


def _unquoted(value: Any) -> Any:
    """A number in quotes, as templates and JSON exporters write it."""
    is_number = isinstance(value, str) and re.fullmatch(
        r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)([eE][-+]?\d+)?", value
    )
    return float(value) if is_number else value


def _whole(value: Any) -> Any:
    value = _unquoted(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _auto_as_none(value: Any) -> Any:
    return None if _lower(value) == "auto" else value


AnyCase = BeforeValidator(_lower)
Number = BeforeValidator(_unquoted)
Whole = BeforeValidator(_whole)
Auto = BeforeValidator(_auto_as_none)  # `auto` and a missing key mean the same: None

Count = Annotated[int, Field(ge=1), Whole]
Natural = Annotated[int, Field(ge=0), Whole]
Positive = Annotated[float, Field(gt=0), Number]
NonNegative = Annotated[float, Field(ge=0), Number]
Fraction = Annotated[float, Field(ge=0, le=1), Number]
Reference = Annotated[str, Field(pattern=r"^.+:[\w.]+$")]  # file.py:name or package.module:name
