import pytest
import torch

from shardtrain.optim import Shampoo
from tests.optim import naive
from tests.optim.support import assert_near, load_cases, random_grads, random_tensors, train


@pytest.mark.usefixtures("either_refresh")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
@pytest.mark.parametrize("case", load_cases("shampoo"), ids=lambda case: case["name"])
def test_matches_distributed_shampoo(case, dtype, tolerance):
    def tensor(values):
        return torch.tensor(values, dtype=dtype).view(case["shape"])

    optimizer = Shampoo([tensor(case["weight"])], **case["options"])
    [weight] = train(optimizer, [[tensor(grad)] for grad in case["grads"]])
    assert_near(weight, tensor(case["final_weight"]), tolerance)


@pytest.mark.usefixtures("either_refresh")
def test_stacked_blocks_match_a_loop_over_blocks():
    merged = {(): (1,), (13,): (13,), (13, 8): (13, 8), (6, 12): (6, 12), (7, 1, 9, 3, 2): (7, 9, 6)}
    options = {
        "lr": 0.01,
        "betas": (0.8, 0.95),
        "eps": 1e-4,
        "weight_decay": 0.1,
        "max_preconditioner_dim": 6,
        "precondition_frequency": 2,
        "start_preconditioning_step": 3,
    }
    weights, grads = random_tensors(merged, dtype=torch.float64), random_grads(merged, 7, dtype=torch.float64)
    expected = [
        naive.blockwise(naive.shampoo, weight, history, merged[weight.shape], **options)
        for weight, *history in zip(weights, *grads, strict=True)
    ]
    assert_near(train(Shampoo(weights, **options), grads), expected, 1e-9)


def test_before_preconditioning_starts_it_is_adamw():
    options, grads = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}, random_grads([(9, 7)], 9)
    expected = train(torch.optim.AdamW(random_tensors([(9, 7)]), **options), grads)
    assert_near(train(Shampoo(random_tensors([(9, 7)]), **options), grads), expected)
