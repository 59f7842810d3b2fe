"""`shardtrain verify`."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.cli.ranks import NprocOption, cluster_to_start, plan_quietly
from shardtrain.config.ranks import detect_ranks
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
    overrides = overrides or []
    if cluster := cluster_to_start(nproc):
        plan_quietly(recipe, overrides, cluster.ranks)
        from shardtrain.distributed.launch import launch

        raise typer.Exit(launch(sys.argv[1:], cluster))

    plan = plan_quietly(recipe, overrides, detect_ranks(None if "RANK" in os.environ else nproc, "--nproc"))
    from shardtrain.distributed.session import rank_session
    from shardtrain.sizing.choice.for_ranks import backends_that_fit, settled
    from shardtrain.verify.comparison import verify_backends

    with rank_session(plan.recipe.backend.timeout_s) as world:
        plan = settled(plan, world)
        labels = [label.value for label in backend or BackendLabel]
        too_large = set(labels) - set(backends_that_fit(plan, world, labels))
        all_match = verify_backends(plan, world, steps, labels, too_large)
    raise typer.Exit(0 if all_match else 1)
