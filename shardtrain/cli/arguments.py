"""Arguments that several commands share."""

from typing import Annotated

import typer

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
