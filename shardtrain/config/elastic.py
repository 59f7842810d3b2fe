"""A recipe on a number of nodes that changes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardtrain.config.plan import Plan, plan_recipe
from shardtrain.config.problems import InvalidConfig, counted
from shardtrain.config.ranks import Cluster
from shardtrain.errors import UserError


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
