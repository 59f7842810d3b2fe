"""`shardtrain eval`."""

import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.cli.ranks import NprocOption, plan_of_this_rank
from shardtrain.config.plan import aligned
from shardtrain.storage import as_path
from shardtrain.terminal import printable

# What only a step needs of the ranks.
_NO_STEPS = ("batch.uneven=true", "backend.replicas=null", "sync=null")


def eval(
    recipe: Annotated[Path, typer.Argument(help="The recipe, for its model, task and held-out data.")],
    overrides: Overrides = None,
    weights: Annotated[
        Path | None,
        typer.Option(help="A run, a checkpoint or an exported folder. Default: the recipe's output_dir."),
    ] = None,
    nproc: NprocOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object, as in metrics.jsonl.")] = False,
) -> None:
    """Evaluate trained weights on a recipe's held-out data."""
    plan = plan_of_this_rank(recipe, [*_NO_STEPS, *(overrides or [])], nproc)
    weights = as_path(
        weights or as_path(plan.recipe.output_dir).expanduser()
    ).absolute()  # a factory may change folder
    from shardtrain.distributed.session import rank_session
    from shardtrain.inference.scoring import evaluate_saved
    from shardtrain.sizing.choice.for_ranks import Chooser

    # Users' code and the engines print as they load.
    with redirect_stdout(sys.stderr), rank_session(plan.recipe.backend.timeout_s) as world:
        chooser = Chooser(world) if plan.recipe.leaves_layout_open else None
        results = evaluate_saved(plan, world, weights, chooser)
    if not world.is_first:
        return
    if as_json:  # which has no NaN
        print(json.dumps({key: x if x is None or math.isfinite(x) else None for key, x in results.items()}))
    else:
        rows = [
            (key, f"{x:.6g}" if isinstance(x, float) else str(x))
            for key, x in results.items()
            if x is not None
        ]
        print(printable("\n".join(aligned(rows))))
