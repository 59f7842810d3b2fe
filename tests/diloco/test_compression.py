"""The outer gradient in a few bits."""

import pytest
import torch
from torch import nn

from shardtrain.distributed.world import Group
from shardtrain.optim.quantized_sum import QuantizedSum, signs
from shardtrain.verify.simulated_replicas import _quantized

ALONE = Group((0,), 0, None)
# What the best even quantizer loses of a normal variable's variance (Max, 1960).
LOST = {1: 0.3634, 2: 0.1188, 4: 0.01154, 8: 0.0000877}


def received(gradients, bits):
    parameter = nn.Parameter(torch.empty(gradients[0].shape))
    compressor, results = QuantizedSum([parameter], bits=bits, replicas=ALONE), []
    for gradient in gradients:
        parameter.grad = gradient
        compressor.step()
        results.append(parameter.detach().clone())
    return torch.stack(results)


@pytest.mark.parametrize("bits", LOST)
@pytest.mark.parametrize("kind", ["normal", "constant", "rank one"])
def test_it_loses_no_more_than_the_best_even_quantizer_of_a_normal_variable(bits, kind):
    torch.manual_seed(0)
    gradient = {
        "normal": torch.randn(256, 256),
        "constant": torch.ones(256, 256),
        "rank one": torch.randn(256, 1) ** 3 * torch.randn(256),
    }[kind]
    lost = (received([gradient], bits)[0] - gradient).square().sum() / gradient.square().sum()
    assert lost < 1.3 * LOST[bits] + 2e-4  # at 8 bits, it is chance how far a few outliers are clipped


def test_what_is_lost_is_sent_later():
    torch.manual_seed(0)
    gradient = torch.randn(64, 64)
    behind = received([gradient] * 50, bits=2).sum(0) - 50 * gradient
    assert behind.norm() < 3 * gradient.norm()  # without error feedback, 50 × 0.1188 ** 0.5 = 17 times


@pytest.mark.parametrize("bits", LOST)
@pytest.mark.parametrize("shape", [(), (5,), (131,), (67, 3), (7, 7, 3)], ids=str)
def test_the_packed_bytes_mean_what_the_dense_formula_says(bits, shape):
    torch.manual_seed(0)
    gradients, error, expected = list(torch.randn(2, *shape)), torch.zeros(()), []
    for gradient in gradients:
        sent, error = _quantized(gradient, error, bits)
        expected.append(sent)
    torch.testing.assert_close(received(gradients, bits), torch.stack(expected))


def test_a_parameter_that_never_moves_stays_where_it_is():
    assert not received([torch.zeros(9, 5)] * 2, bits=1).any()


def test_the_signs_are_those_that_stored_residuals_were_made_with():
    assert signs(2, 4, torch.device("cpu")).tolist() == [[1, 1, -1, -1], [-1, 1, -1, 1]]
