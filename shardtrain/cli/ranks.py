"""For commands that are both a launcher and what it launches."""

import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from shardtrain.config.plan import Plan, plan_recipe
from shardtrain.config.problems import InvalidConfig, counted
from shardtrain.config.ranks import Cluster, Ranks, detect_ranks, is_launched, local_rank, visible_gpus
from shardtrain.config.slurm import SlurmTask, slurm_task
from shardtrain.errors import UserError

NprocOption = Annotated[
    int | None, typer.Option(min=1, help="Ranks to start on this node. Default: every visible GPU, else 1.")
]


def cluster_to_start(
    nproc: int | None,
    nnodes: int | None = None,
    node_rank: int = 0,
    rendezvous: str | None = None,
    restarts: bool = False,
    min_nodes: int | None = None,
) -> Cluster | None:
    """None if this process is to be a rank itself. A launcher's variables win, then the flags, then Slurm."""
    if is_launched():
        if (nproc or (nnodes or 1) > 1 or restarts) and "SHARDTRAIN_LAUNCHER" not in os.environ:
            raise UserError(
                "A launcher has started this rank already (RANK is set), so --nproc, --nnodes and "
                "--max-restarts cannot apply. Give those numbers to the launcher."
            )
        return None
    if not (nnodes or node_rank or rendezvous) and (task := slurm_task()):
        return _cluster_under_srun(task, nproc, restarts)
    count, nodes = nproc or visible_gpus() or 1, nnodes or 1
    if min_nodes is not None:
        if node_rank:
            raise UserError("--node-rank: with --nnodes MIN:MAX, nodes are numbered as they join. Remove it.")
        return Cluster(count, nodes, 0, *_parse_rendezvous(rendezvous, nodes, 0), min_nodes)
    if count == nodes == 1 and not restarts:
        return None
    return Cluster(count, nodes, node_rank, *_parse_rendezvous(rendezvous, nodes, node_rank))


def plan_of_this_rank(recipe: Path, overrides: Sequence[str], nproc: int | None) -> Plan:
    """For a command on one node. Where it has ranks to start, it waits for them and exits."""
    if cluster := cluster_to_start(nproc):
        plan_quietly(recipe, overrides, cluster.ranks)
        from shardtrain.distributed.launch import launch

        raise typer.Exit(launch(sys.argv[1:], cluster))
    return plan_quietly(recipe, overrides, detect_ranks(None if "RANK" in os.environ else nproc, "--nproc"))


def parse_nodes(text: str | None) -> tuple[int | None, int | None]:
    """`--nnodes`: the fewest nodes, if it is a range, and the most."""
    if text is None:
        return None, None
    match [int(part) if part.strip().isdecimal() else 0 for part in text.split(":")]:
        case [nodes] if nodes > 0:
            return None, nodes
        case [fewest, most] if 0 < fewest <= most:
            return (fewest if fewest < most else None), most
    raise UserError(f"--nnodes must be a number of nodes, or MIN:MAX such as 2:4, not {text!r}.")


def plan_quietly(recipe: Path, overrides: Sequence[str], ranks: Ranks) -> Plan:
    """Every rank finds the same mistakes; one on each node is enough to say so."""
    try:
        return plan_recipe(recipe, overrides, ranks)
    except UserError:
        if local_rank() == 0:
            raise
        time.sleep(2)  # a launcher kills the others as soon as one rank exits
        raise UserError from None


def plan_elastic(recipe: Path, overrides: Sequence[str], cluster: Cluster) -> tuple[Plan, list[str]]:
    """The plan for the most nodes, and overrides that keep its batch size. Every count is checked."""
    largest = plan_recipe(recipe, [*overrides, "batch.uneven=true"], cluster.ranks)
    pinned = [f"batch.train_batch_size={largest.train_batch_size}", "batch.uneven=true"]
    if largest.recipe.batch.stated_micro_batch is not None:
        pinned.append("batch.grad_accum_steps=auto")
    for nodes in range(cluster.min_nodes or cluster.nodes, cluster.nodes):
        try:
            plan_recipe(recipe, [*overrides, *pinned], replace(cluster, nodes=nodes).ranks)
        except InvalidConfig as invalid:
            raise UserError(
                f"--nnodes: the recipe cannot run on {counted(nodes, 'node')}.\n{invalid}"
            ) from None
    return largest, pinned


def _cluster_under_srun(task: SlurmTask, nproc: int | None, restarts: bool) -> Cluster | None:
    """A node's only task starts a rank for each GPU. One of several is a rank."""
    if max(task.tasks_per_node) > 1:
        if nproc or restarts:
            raise UserError(
                "srun has started several tasks on a node, and each is a rank, so --nproc and --max-restarts "
                "cannot apply. Give srun --ntasks-per-node=1, or pass --nnodes 1 for a run in each task."
                if task.rank == 0
                else ""
            )
    elif nproc or restarts or visible_gpus() > 1:
        return Cluster(nproc or visible_gpus() or 1, len(task.tasks_per_node), task.node, *task.rendezvous())
    task.export()
    return None


def _parse_rendezvous(text: str | None, nodes: int, node_rank: int) -> tuple[str, int]:
    if node_rank >= nodes:
        raise UserError(f"--node-rank must be under --nnodes ({nodes}), not {node_rank}.")
    if text is None and nodes == 1:
        return "127.0.0.1", 0
    host, _, port = (text or "").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UserError(
            "--rendezvous must be node 0's HOST:PORT, such as node0:29500, on every node. "
            "Under srun, leave it out, with --nnodes and --node-rank."
        )
    return host.strip("[]"), int(port)
