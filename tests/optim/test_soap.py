import pytest
import torch

from shardtrain.optim import SOAP
from tests.optim import naive
from tests.optim.support import ODD_SHAPES, assert_near, random_grads, random_tensors, train

ADAMW = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


def test_with_the_identity_basis_it_is_adamw():
    grads = random_grads(ODD_SHAPES, 10)
    expected = train(torch.optim.AdamW(random_tensors(ODD_SHAPES), **ADAMW), grads)
    assert_near(train(SOAP(random_tensors(ODD_SHAPES), max_preconditioner_dim=4, **ADAMW), grads), expected)


@pytest.mark.usefixtures("either_refresh")
def test_stacked_blocks_match_a_loop_over_blocks():
    merged = {(): (1,), (13,): (13,), (13, 8): (13, 8), (6, 12): (6, 12), (7, 1, 9, 3, 2): (7, 9, 6)}
    options = ADAMW | {"max_preconditioner_dim": 6, "precondition_frequency": 3}
    weights, grads = random_tensors(merged, dtype=torch.float64), random_grads(merged, 8, dtype=torch.float64)
    expected = [
        naive.blockwise(naive.soap, weight, history, merged[weight.shape], **options)
        for weight, *history in zip(weights, *grads, strict=True)
    ]
    assert_near(train(SOAP(weights, **options), grads), expected, 1e-9)


@pytest.mark.usefixtures("either_refresh")
def test_the_basis_converges_to_the_factors_eigenvectors():
    left, right = (torch.linalg.qr(matrix).Q for matrix in random_tensors([(4, 4), (4, 4)]))
    grad = left @ torch.diag(torch.tensor([8.0, 4.0, 2.0, 1.0])) @ right.T
    optimizer = SOAP([torch.zeros(4, 4)], max_preconditioner_dim=4, precondition_frequency=1)
    [param] = train(optimizer, [[grad]] * 20)
    for key, eigenvectors in [("basis0_4x4", left), ("basis1_4x4", right)]:
        assert_near((optimizer.state[param][key][0].T @ eigenvectors).abs(), torch.eye(4), 1e-4)


def test_it_beats_adamw_where_curvature_is_not_along_the_axes():
    rotation, target = random_tensors([(16, 16), (16, 16)])
    inputs = torch.linalg.qr(rotation).Q * torch.logspace(0, -2, 16)

    def final_error(optimizer_class, **options):
        weight = torch.zeros(16, 16)
        optimizer = optimizer_class([weight], lr=0.03, betas=(0.9, 0.99), weight_decay=0, **options)
        for _ in range(200):
            train(optimizer, [[(weight - target) @ inputs @ inputs.T]])
        return (weight - target).norm()

    assert final_error(SOAP, max_preconditioner_dim=16) < 0.5 * final_error(torch.optim.AdamW)
