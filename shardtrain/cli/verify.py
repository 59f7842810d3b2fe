"""`shardtrain verify`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.cli.ranks import NprocOption, plan_of_this_rank
from shardtrain.config.schema.backend import BACKENDS

BackendLabel = StrEnum("BackendLabel", list(BACKENDS))  # type: ignore[misc]


def verify(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    overrides: Overrides = None,
    nproc: NprocOption = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: 5, or enough to precondition.")] = None,
    backend: Annotated[
        list[BackendLabel] | None, typer.Option(help="Only this one; may be repeated.")
    ] = None,
) -> None:
    """Train a few steps on each backend and compare with a plain one-process loop."""
    plan = plan_of_this_rank(recipe, overrides or [], nproc)
    from shardtrain.distributed.session import rank_session
    from shardtrain.sizing.choice.for_ranks import Chooser, backends_that_fit
    from shardtrain.verify.comparison import settled, verify_backends

    with rank_session(plan.recipe.backend.timeout_s) as world:
        plan, data = settled(plan, world)
        if plan.recipe.leaves_layout_open:
            plan = Chooser(world).choose(plan, data)
        labels = [label.value for label in backend or BackendLabel]
        too_large = set(labels) - set(backends_that_fit(plan, world, labels))
        all_match = verify_backends(plan, world, steps, labels, too_large, data)
    raise typer.Exit(0 if all_match else 1)
