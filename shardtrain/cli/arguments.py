"""Arguments that several commands share."""

from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from shardtrain.errors import UserError

Base = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="For LoRA: where the frozen weights are, if they have moved."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Keys to override, such as optimizer.lr=3e-4.", show_default=False
    ),
]


def size_in_bytes(text: str, flag: str) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise UserError(f"{flag}: '{text}' is not a size such as 500MB or 5GB.") from None
