"""`shardtrain run`."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.cli.ranks import NprocOption, plan_quietly, ranks_to_start
from shardtrain.config.ranks import Ranks, detect_ranks
from shardtrain.errors import Stopped, UserError


def run(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    overrides: Overrides = None,
    nproc: NprocOption = None,
    resume: Annotated[
        str, typer.Option(metavar="auto|never|PATH", help="The checkpoint to go on from.")
    ] = "auto",
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Resume although the data, batch or optimizer changed.")
    ] = False,
    stop_after: Annotated[
        int | None, typer.Option(min=1, help="Save and stop once this step is done.")
    ] = None,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="Restart from the last checkpoint on failure.")
    ] = 0,
    profile: Annotated[
        bool, typer.Option("--profile", help="Write a profiler trace of a few steps.")
    ] = False,
    nnodes: Annotated[int, typer.Option(min=1, help="Nodes, each running this command.")] = 1,
    node_rank: Annotated[int, typer.Option(min=0, help="This node's number, from 0.")] = 0,
    rendezvous: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where node 0 listens.")] = None,
) -> None:
    """Train from a recipe, or resume its run."""
    gc.set_threshold(20_000)  # at Python's 700, collecting takes a good part of the time of the imports
    overrides = overrides or []
    local_ranks = ranks_to_start(nproc, wanted=nnodes > 1 or max_restarts > 0)
    if local_ranks is not None:
        host, port = _parse_rendezvous(rendezvous, nnodes, node_rank)
        plan_quietly(recipe, overrides, Ranks(local_ranks * nnodes, "--nproc", local_ranks))
        from shardtrain.distributed.launch import Cluster, launch

        cluster = Cluster(local_ranks, nnodes, node_rank, host, port)
        raise typer.Exit(launch(sys.argv[1:], cluster, max_restarts))

    plan = plan_quietly(recipe, overrides, detect_ranks(None if "RANK" in os.environ else nproc, "--nproc"))
    from shardtrain.distributed.rendezvous import restart_count
    from shardtrain.distributed.session import rank_session
    from shardtrain.training.run import RunOptions, run_recipe

    gc.freeze()  # or every full collection, also at the exit, would walk through all that was imported
    options = RunOptions(resume, allow_changes, stop_after, profile, restarted=restart_count() > 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to save, Ctrl-C ends it at once
    with rank_session(plan.recipe.backend.timeout_s) as world:
        undisturbed = run_recipe(plan, world, options)
    if not undisturbed:
        raise Stopped


def _parse_rendezvous(text: str | None, nodes: int, node_rank: int) -> tuple[str, int]:
    if node_rank >= nodes:
        raise UserError(f"--node-rank must be under --nnodes ({nodes}), not {node_rank}.")
    if text is None and nodes == 1:
        return "127.0.0.1", 0
    host, _, port = (text or "").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UserError("--rendezvous must be node 0's HOST:PORT, such as node0:29500, on every node.")
    return host.strip("[]"), int(port)
