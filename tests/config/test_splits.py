import pytest

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from tests.config.support import errors_of


def plan(path, size, *overrides, per_node=None, **backend):
    overrides += tuple(f"backend.{key}={value}" for key, value in backend.items())
    return plan_recipe(path, overrides, Ranks(size, "a test", per_node))


def test_tensors_and_sequences_divide_the_batch_and_experts_do_not(recipe):
    splits = {"tensor_parallel": 2, "context_parallel": 4, "expert_parallel": 8}
    laid_out = plan(recipe, 32, "batch.train_batch_size=48", name="fsdp", replicas=2, **splits)
    assert laid_out.dims == ParallelDims(dp_replicate=2, dp_shard=8, tp=2, cp=4, ep=8)
    assert laid_out.grad_accum_steps == 6
    text = "\n".join(laid_out.describe())
    assert "48 = 2 × 6 × 4 groups of 8 ranks" in text and "each sequence over 4 ranks" in text


def test_demo_gives_each_replica_whole_sequences(recipe):
    dims = plan(recipe, 8, "optimizer.name=demo", context_parallel=2).dims
    assert dims == ParallelDims(dp_outer=4, dp_replicate=2, cp=2)
    errors = errors_of(lambda: plan(recipe, 8, "optimizer.name=demo", context_parallel=2, replicas=8))
    assert "Use 1, 2 or 4" in errors["backend.replicas"].message


@pytest.mark.parametrize(
    ("backend", "key", "advice"),
    [
        ({"name": "ddp", "tensor_parallel": 2}, "tensor_parallel", "backend.name: fsdp"),
        ({"name": "deepspeed", "expert_parallel": 2}, "expert_parallel", "backend.name: fsdp"),
        ({"tensor_parallel": 3}, "tensor_parallel", "Use 1, 2, 4 or 8"),
        ({"tensor_parallel": 8, "per_node": 4}, "tensor_parallel", "inside a node. Use 1, 2 or 4"),
        ({"tensor_parallel": 4, "context_parallel": 4}, "context_parallel", "Use 1 or 2"),
        ({"tensor_parallel": 4, "replicas": 4}, "replicas", "Use 1 or 2"),
        ({"tensor_parallel": 2, "replicas": 2, "expert_parallel": 8}, "expert_parallel", "Use 1, 2 or 4"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_with_one_that_can(recipe, backend, key, advice):
    errors = errors_of(lambda: plan(recipe, 8, **({"name": "fsdp"} | backend)))
    assert list(errors) == [f"backend.{key}"] and advice in errors[f"backend.{key}"].message


@pytest.mark.parametrize("change", ["data.format=labelled", "model.loss=torch:sum"])
def test_sequences_are_split_only_for_the_language_models_own_losses(recipe, change):
    errors = errors_of(lambda: plan(recipe, 2, change, context_parallel=2))
    assert "causal_lm, dpo and distill" in errors["backend.context_parallel"].message
