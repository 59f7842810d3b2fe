"""`shardtrain run`."""

import atexit
import gc
import os
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated

import typer

from shardtrain.cli.arguments import Overrides
from shardtrain.cli.ranks import NprocOption, cluster_to_start, parse_nodes, plan_elastic, plan_quietly
from shardtrain.config.plan import Plan
from shardtrain.config.ranks import Cluster, detect_ranks, local_rank
from shardtrain.distributed import recovery, stopped_in_set_up
from shardtrain.distributed.recovery import Restart
from shardtrain.errors import RunError, ShardtrainError, Stopped
from shardtrain.storage import as_path

if TYPE_CHECKING:
    from shardtrain.distributed.world import World
    from shardtrain.training.lifecycle import RunOptions


def run(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    overrides: Overrides = None,
    nproc: NprocOption = None,
    resume: Annotated[
        str, typer.Option(metavar="auto|never|PATH", help="The checkpoint to go on from.")
    ] = "auto",
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Resume although the recipe, code or data changed.")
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
    nnodes: Annotated[
        str | None,
        typer.Option(
            metavar="N|MIN:MAX", help="Nodes, each running this command. Default: those of srun, else 1."
        ),
    ] = None,
    node_rank: Annotated[int, typer.Option(min=0, help="This node's number, from 0.")] = 0,
    rendezvous: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where node 0 listens.")] = None,
) -> None:
    """Train from a recipe, or resume its run."""
    gc.set_threshold(20_000)  # at Python's 700, collecting takes a good part of the time of the imports
    overrides = overrides or []
    resume = str(as_path(resume))  # without a URL's credentials
    if recovery.findings():
        recovery.take_held_signals()
    elif "SHARDTRAIN_LAUNCHER" not in os.environ:  # which speaks for its ranks
        _fail_on_time_warning()
    # torch's C++ warns of every lost connection, with a stack trace, before we can say what was lost.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    restart = Restart.of_this_process()
    min_nodes, nodes = parse_nodes(nnodes)
    if cluster := cluster_to_start(nproc, nodes, node_rank, rendezvous, max_restarts > 0, min_nodes):
        raise typer.Exit(_launch(recipe, overrides, cluster, max_restarts))

    plan = plan_quietly(recipe, overrides, detect_ranks(None if "RANK" in os.environ else nproc, "--nproc"))
    from shardtrain.distributed.rendezvous import restart_count
    from shardtrain.distributed.session import rank_session
    from shardtrain.reporting.trackers import any_tracker_hangs
    from shardtrain.training.lifecycle import RunOptions

    gc.freeze()  # or every full collection, also at the exit, would walk through all that was imported
    options = RunOptions(resume, allow_changes, stop_after, profile, restarted=restart_count() > 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to save, Ctrl-C ends it at once
    status = RunError.exit_status
    try:
        with rank_session(plan.recipe.backend.timeout_s, restart) as world:
            undisturbed = _train(plan, world, options)
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # all is saved
        status = 0 if undisturbed else Stopped.exit_status
    except ShardtrainError as error:
        status = error.exit_status
        raise
    finally:
        if (
            any_tracker_hangs()
        ):  # its library would wait for it again, in an exit handler that runs after these
            atexit.register(os._exit, status)
            atexit.register(sys.stdout.flush)
    if not undisturbed:
        raise Stopped


def _train(plan: Plan, world: "World", options: "RunOptions") -> bool:
    if plan.recipe.leaves_layout_open:
        from shardtrain.sizing.choice.for_ranks import choose_and_run

        return choose_and_run(plan, world, options)
    from shardtrain.training.lifecycle import run_recipe

    return run_recipe(plan, world, options)


def _launch(recipe: Path, overrides: list[str], cluster: Cluster, max_restarts: int) -> int:
    if cluster.min_nodes is None:
        plan_quietly(recipe, overrides, cluster.ranks)
        from shardtrain.distributed.launch import launch

        return launch(sys.argv[1:], cluster, max_restarts)
    plan, pinned = plan_elastic(recipe, overrides, cluster)
    from shardtrain.distributed.elastic import launch_elastic

    return launch_elastic([*sys.argv[1:], *pinned], cluster, max_restarts, plan.recipe.backend.timeout_s)


def _fail_on_time_warning() -> None:
    """Until training starts and takes the signal over. By default it would kill without a word."""
    pid = os.getpid()

    def fail(number: int, _frame: FrameType | None) -> None:
        if local_rank() == 0 and os.getpid() == pid:  # a forked worker inherits the handler
            print(stopped_in_set_up(number), file=sys.stderr, flush=True)
        os._exit(RunError.exit_status)

    signal.signal(signal.SIGUSR1, fail)
