"""A plan moved to each of the other backends, for comparing them."""

from shardtrain.config.plan import Plan, resolve
from shardtrain.config.schema.backend import BACKENDS


def on_backend(plan: Plan, label: str) -> Plan:
    """Keeps each setting that applies there, and the replicas where they decide the result."""
    if label == plan.recipe.backend.label:
        return plan
    backend, (name, stage) = plan.recipe.backend, BACKENDS[label]
    changes: dict[str, object] = {
        "name": name,
        "stage": stage,
        "replicas": plan.dims.dp_outer if plan.local_gradients else None,
        "offload": "optimizer" if backend.offload == "all" else backend.offload,
        "deepspeed": {},
    }
    recipe = plan.recipe
    if backend.splits_weights:  # only fsdp does. More ranks now take samples, of the same micro-batches
        changes |= {"tensor_parallel": 1, "tensor_parallel_plan": {}, "expert_parallel": 1}
        batch = plan.resolved_recipe().batch.model_copy(update={"uneven": True})
        recipe = recipe.model_copy(update={"batch": batch})
    return resolve(recipe.model_copy(update={"backend": backend.model_copy(update=changes)}), plan.ranks)
