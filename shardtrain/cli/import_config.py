"""`shardtrain import-config`."""

from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.config.files.formats import format_of, read_config
from shardtrain.config.foreign.reading import import_recipe, translate
from shardtrain.errors import UserError
from shardtrain.terminal import log, printable


def import_config(
    file: Annotated[Path, typer.Argument(help="A DeepSpeed config or an accelerate config.")],
    overrides: Overrides = None,
    drop_unsupported: Annotated[
        bool, typer.Option("--drop-unsupported", help="Go on without features that shardtrain lacks.")
    ] = False,
) -> None:
    """Print the recipe sections that a DeepSpeed or accelerate config means. Notes go to stderr."""
    document = read_config(file)
    if format_of(document.values) == "recipe":
        raise UserError(f"{file} is neither a DeepSpeed config nor an accelerate config.")
    recipe, notes = import_recipe(translate(document, overrides or ()), drop_unsupported)
    print(printable(recipe), end="", flush=True)
    for label, note in notes:
        log.info("%s: %s", label, note)
