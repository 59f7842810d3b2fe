"""What tensor and expert parallelism refuse, and who steps which expert. No other rank is needed."""

from itertools import chain

import pytest
import torch
from torch import nn

from shardtrain.config.schema.backend import BackendConfig
from shardtrain.distributed.shard import Range
from shardtrain.errors import UserError
from shardtrain.parallel.plan import plan_split
from shardtrain.update.routes import share_matrices
from tests.support.split_models import EXPERTS, SIZES, Attending

transformers = pytest.importorskip("transformers")


def weightless(kind, **changes):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("kind", "changes", "sizes", "message"),
    [
        (
            "llama",
            {"num_key_value_heads": 2},
            (4, 1),
            r"4 does not divide the 2 heads of .*k_proj. Use 1 or 2",
        ),
        ("llama", {"intermediate_size": 22}, (4, 1), r"the 22 outputs of .*gate_proj. Use 1 or 2"),
        ("bloom", {}, (2, 1), "BloomForCausalLM has no plan"),
        ("doge", {}, (2, 1), r"DogeAttention mixes its heads in both .*dt_proj and .* Use fsdp alone"),
        ("llama", {}, (1, 2), "LlamaForCausalLM has no experts"),
        ("qwen3_moe", EXPERTS | {"num_experts": 6}, (1, 4), r"the 6 experts of .* Use 1, 2, 3 or 6"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_with_what_would_work(kind, changes, sizes, message):
    backend = BackendConfig(name="fsdp", tensor_parallel=sizes[0], expert_parallel=sizes[1])
    with pytest.raises(UserError, match=message):
        plan_split(weightless(kind, **changes), backend)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({}, "name the layers in backend.tensor_parallel_plan"),
        ({"quarry": "colwise"}, "'quarry' matches no module. Names look like: out, query"),
        ({"norm": "colwise"}, "a LayerNorm, which cannot be split"),
        ({"embed": "rowwise"}, "embed and out share a parameter"),
    ],
)
def test_a_plan_that_does_not_fit_the_model_is_refused(plan, message):
    model = Attending()
    model.out.weight = model.embed.weight
    with pytest.raises(UserError, match=message):
        plan_split(model, BackendConfig(name="fsdp", tensor_parallel=2, tensor_parallel_plan=plan))


def test_a_star_in_a_plan_stands_for_one_level():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(nn.Linear(2, 2)))
    backend = BackendConfig(name="fsdp", tensor_parallel=2, tensor_parallel_plan={"*.0": "colwise"})
    assert plan_split(model, backend).cuts.keys() == {"1.0.weight", "1.0.bias"}


def test_replicas_share_out_the_experts_that_a_rank_holds_evenly():
    shapes = dict.fromkeys("abc", (16, 2, 5))
    shares = share_matrices([Range(name, 40, 80) for name in shapes], shapes, replicas=3)
    assert [sum(chunk.shape[0] for chunk in share) for share in shares] == [4, 4, 4]
    stepped = [(chunk.name, i) for chunk in chain(*shares) for i in range(chunk.start, chunk.stop)]
    assert sorted(stepped) == [(name, index) for name in shapes for index in range(40, 80)]
