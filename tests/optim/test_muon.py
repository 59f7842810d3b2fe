import pytest
import torch

from shardtrain.optim import Muon
from tests.optim.support import assert_identical, assert_near, random_grads, random_tensors, train

MATRICES = [(8, 8), (5, 12), (12, 5), (12, 5), (1, 7)]


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.8}, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}],
    ids=str,
)
def test_matrices_match_torch(options):
    options, grads = options | {"lr": 0.02, "weight_decay": 0.1}, random_grads(MATRICES, 5)
    expected = train(torch.optim.Muon(random_tensors(MATRICES), **options), grads)
    assert_near(train(Muon(random_tensors(MATRICES), **options), grads), expected)


@pytest.mark.parametrize("ns_precision", ["fp32", "auto"])
def test_in_full_precision_the_step_is_the_quintic_of_the_singular_values(ns_precision):
    [grad] = random_tensors([(5, 12)])
    left, values, right = torch.linalg.svd(grad.double() / grad.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    [weight] = train(Muon([torch.zeros(5, 12)], lr=1.0, ns_precision=ns_precision), [[grad]])
    assert_near(weight.double(), -(left * values) @ right, 1e-5)


def test_a_convolution_is_a_matrix_of_out_by_the_rest():
    [kernel], grads = random_tensors([(20, 2, 3, 3)]), random_grads([(20, 2, 3, 3)], 3)
    reference = torch.optim.Muon([kernel.flatten(1).clone()], lr=0.02, weight_decay=0)
    [expected] = train(reference, [[grad.flatten(1)] for [grad] in grads])
    assert_near(train(Muon([kernel]), grads)[0].flatten(1), expected)


@pytest.mark.parametrize(
    ("options", "adamw_lr"),
    [({}, 0.003), ({"adjust_lr_fn": "match_rms_adamw"}, 0.02), ({"adamw_lr_ratio": 0.5}, 0.01)],
)
def test_vectors_and_opted_out_matrices_follow_adamw(options, adamw_lr):
    shapes = [(), (7,), (6, 5)]
    scalar, vector, embedding = random_tensors(shapes)
    groups = [{"params": [scalar, vector]}, {"params": [embedding], "use_muon": False}]
    ours = Muon(groups, weight_decay=0.1, adamw_betas=(0.8, 0.9), adamw_eps=1e-3, **options)
    theirs = torch.optim.AdamW(random_tensors(shapes), adamw_lr, (0.8, 0.9), eps=1e-3, weight_decay=0.1)
    assert_near(train(ours, random_grads(shapes, 5)), train(theirs, random_grads(shapes, 5)))


def test_state_keys():
    optimizer = Muon([torch.zeros(2, 2), torch.zeros(2)], momentum=0.5, adamw_betas=(0.75, 0.5))
    matrix, vector = train(optimizer, [[torch.ones(2, 2), torch.ones(2)]])
    assert_identical(optimizer.state[matrix], {"momentum": torch.full((2, 2), 0.5)})
    assert_identical(
        optimizer.state[vector],
        {"step": 1, "momentum": torch.full((2,), 0.25), "second_moment": torch.full((2,), 0.5)},
    )


def test_forcing_a_vector_into_muon_is_refused():
    with pytest.raises(ValueError, match=r"needs matrices.*\(7,\)"):
        Muon([torch.zeros(7)], use_muon=True)
