"""`shardtrain prepare`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.config.loading import draft_recipe
from shardtrain.config.plan import aligned
from shardtrain.errors import RunError, Stopped, UserError
from shardtrain.storage import as_path
from shardtrain.terminal import printable


def prepare(
    recipe_file: Annotated[Path, typer.Argument(metavar="RECIPE", help="The recipe whose data to prepare.")],
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes to use. Default: one a core.")] = None,
) -> None:
    """Fill the data's cache without building a model. Nodes that share the cache share the work."""
    recipe = draft_recipe(recipe_file, overrides or ()).finish()
    if recipe.data.factory:
        raise UserError("data.factory: only a built-in data.format has anything to prepare.")

    from shardtrain.data.preparing.cache import default_root, finished_entries
    from shardtrain.data.preparing.pieces import MOST_WORKERS
    from shardtrain.training.inputs import open_recipe_data  # imports torch

    root = as_path(recipe.data.cache_dir) if recipe.data.cache_dir else default_root()

    def stop(*_: object) -> None:
        """Slurm's warning of the time limit. A job is requeued only if that gets it further."""
        if finished_entries(root) <= before:
            raise RunError("Time is up, and no piece of the data is finished. Ask for more time.")
        raise Stopped("Stopped. The finished pieces are kept, and the same command goes on from them.")

    before = finished_entries(root)
    limit, handler = MOST_WORKERS.set(workers), signal.signal(signal.SIGUSR1, stop)
    try:
        data = open_recipe_data(recipe)
    finally:
        signal.signal(signal.SIGUSR1, handler)
        MOST_WORKERS.reset(limit)
    rows = [
        (key, ", ".join(f"{n:,} {name}" for name, n in counts.items())) for key, counts in data.counts.items()
    ]
    typer.echo(printable("\n".join(aligned([*rows, ("cache", str(root))]))))
