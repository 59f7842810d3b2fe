"""`shardtrain show-data`."""

import sys
from collections.abc import Sized
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.config.loading import draft_recipe
from shardtrain.config.plan import aligned
from shardtrain.errors import UserError
from shardtrain.terminal import printable

_OPEN, _CLOSE = "⟦", "⟧"


def show_data(
    recipe_file: Annotated[Path, typer.Argument(metavar="RECIPE", help="The recipe whose data to show.")],
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option("--samples", "-n", min=0, help="How many samples to print.")] = 3,
    held_out: Annotated[bool, typer.Option("--eval", help="Print held-out samples instead.")] = False,
) -> None:
    """Print samples as the model reads them, with what gets a loss marked, and count the data."""
    recipe = draft_recipe(recipe_file, overrides or ()).finish()

    from shardtrain.data.preview import previews  # imports torch
    from shardtrain.training.inputs import open_recipe_data

    with redirect_stdout(sys.stderr):  # users' factories print as they load
        data = open_recipe_data(recipe)
        if held_out and data.eval is None:
            raise UserError("--eval: the recipe has no held-out data. Give data.eval or data.eval_fraction.")
        shown = list(previews(data, recipe.data, recipe.seed, held_out=held_out, count=samples))

    if any(run.trained for preview in shown for run in preview.runs):
        typer.echo(f"What gets a loss is between {_OPEN} and {_CLOSE}.\n")
    for title, runs in shown:
        typer.secho(printable(f"--- {title}"), bold=True)
        for text, trained in runs:
            text = printable(text)
            typer.echo(typer.style(_OPEN + text + _CLOSE, fg="green") if trained else text, nl=False)
        typer.echo("\n")

    rows = [
        (f"{split} samples", f"{len(dataset):,}" if isinstance(dataset, Sized) else "a stream")
        for split, dataset in (("training", data.train), ("held-out", data.eval))
        if dataset is not None
    ]
    for key, counts in data.counts.items():
        rows.append((key, ", ".join(f"{count:,} {name}" for name, count in counts.items())))
    if data.stop_tokens and data.tokenizer:
        tokens = (f"{data.tokenizer.decode([token])} ({token})" for token in data.stop_tokens)
        rows.append(("replies end at", ", ".join(tokens)))
    typer.echo(printable("\n".join(aligned(rows))))
