"""For commands that are both a launcher and what it launches."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.config.plan import Plan, plan_recipe
from shardtrain.config.ranks import Ranks, visible_gpus
from shardtrain.errors import UserError

NprocOption = Annotated[
    int | None, typer.Option(min=1, help="Ranks to start on this node. Default: every visible GPU, else 1.")
]


def ranks_to_start(nproc: int | None, wanted: bool = False) -> int | None:
    """None if this process is to be a rank itself. `wanted`: other flags need a launcher even for one."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        if (nproc is not None or wanted) and "SHARDTRAIN_LAUNCHER" not in os.environ:
            raise UserError(
                "A launcher has started this rank already (RANK is set), so --nproc, --nnodes and "
                "--max-restarts cannot apply. Give those numbers to the launcher."
            )
        return None
    count = nproc or visible_gpus() or 1
    return count if count > 1 or wanted else None


def plan_quietly(recipe: Path, overrides: Sequence[str], ranks: Ranks) -> Plan:
    """Every rank finds the same mistakes; one on each node is enough to say so."""
    try:
        return plan_recipe(recipe, overrides, ranks)
    except UserError:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            raise
        time.sleep(2)  # a launcher kills the others as soon as one rank exits
        raise UserError from None
