from pathlib import Path
from typing import Annotated

import typer

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks


def check_config(
    file: Path,
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
    world_size: int | None = None,
) -> None:
    """Check a recipe without importing torch."""
    plan = plan_recipe(file, overrides or (), detect_ranks(world_size))
    print(*plan.describe(), *plan.warnings, sep="\n")
