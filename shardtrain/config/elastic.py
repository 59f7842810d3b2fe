"""A recipe on a number of nodes that changes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardtrain.config.plan import Plan, plan_recipe
from shardtrain.config.problems import InvalidConfig, counted
from shardtrain.config.ranks import Cluster
from shardtrain.errors import UserError
from shardtrain.terminal import log


def plan_elastic(recipe: Path, overrides: Sequence[str], cluster: Cluster) -> tuple[Plan, list[str]]:
    """The plan for the most nodes, and overrides that keep its batch sizes. Every count is checked."""
    largest = plan_recipe(recipe, [*overrides, "batch.uneven=true"], cluster.ranks)
    fits = largest.recipe.batch.micro_batch_size == "fit"  # the ranks then choose anew, where that is safe
    pinned = [
        f"batch.train_batch_size={largest.train_batch_size}",
        f"batch.micro_batch_size={'fit' if fits else largest.micro_batch_size}",
        "batch.grad_accum_steps=auto",
        "batch.uneven=true",
    ]
    replicas = {largest.dims.dp_outer}
    for nodes in range(cluster.min_nodes or cluster.nodes, cluster.nodes):
        try:
            plan = plan_recipe(recipe, [*overrides, *pinned], replace(cluster, nodes=nodes).ranks)
        except InvalidConfig as invalid:
            raise UserError(
                f"--nnodes: the recipe cannot run on {counted(nodes, 'node')}.\n{invalid}"
            ) from None
        replicas.add(plan.dims.dp_outer)
    if len(replicas) > 1:
        log.warning(
            f"backend.replicas: it follows the nodes, from {min(replicas)} to {max(replicas)}, and the "
            "result depends on it. Set it to a number, to train the same model on any of them."
        )
    return largest, pinned
