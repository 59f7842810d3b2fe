"""Other tools' tensor, sequence and expert parallelism."""

from shardtrain.config.foreign.translation import Translation
from shardtrain.config.splits import EXPERTS, SEQUENCES, TENSORS

# Of DeepSpeed's `expert_parallel`. With these set, the model is not the one that transformers computes.
_ROUTING = """expert_activation load_balance_coeff num_expert_groups num_limited_groups route_norm route_scale
    routed_scaling_factor score_apply score_func top_k"""


def carry_split(config: Translation, key: str, target: str, size: int) -> None:
    if size > 1:
        config.put(target, size * config.recipe.get(target, 1), key)
        config.model_parallel *= 1 if target == EXPERTS else size


def translate_deepspeed_splits(config: Translation) -> None:
    has_experts = config.take("expert_parallel.enabled", bool)
    for key, target in (
        ("tensor_parallel.autotp_size", TENSORS),
        ("sequence_parallel_size", SEQUENCES),
        ("expert_parallel.autoep_size", EXPERTS),
    ):
        size = config.take(key, int, least=0) or 1
        section = key.partition(".")[0]
        if size > 1 and (has_experts or target != EXPERTS):
            carry_split(config, key, target, size)
        elif config.source.get(section) is not None and not (has_experts and target == EXPERTS):
            config.leave_out(section, "it is switched off")
    for key in config.unread("expert_parallel"):
        if key.partition(".")[2] in _ROUTING.split() and config.source.get(key) not in (None, "auto"):
            config.differs(key, "the model routes as its own config says, which model.args can change.")
    for key in (*config.unread("tensor_parallel"), *config.unread("expert_parallel")):
        config.leave_out(key, "shardtrain splits a model by the model's own plan")


def move_to_fsdp(config: Translation) -> None:
    """The only backend that splits weights. The weights that a recipe trains do not depend on it."""
    recipe = config.recipe
    split = next(filter(recipe.get, (TENSORS, EXPERTS)), None)
    if split is None or (name := recipe.get("backend.name")) == "fsdp":
        return
    for key in ("backend.stage", "backend.deepspeed"):
        recipe.remove(key)
    recipe.set("backend.name", "fsdp")
    config.leave_out(f"backend.name: {name}", f"{split} needs fsdp, which takes its place and its tuning's")
