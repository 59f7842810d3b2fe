"""A stack of matrices, such as fused experts, steps as its matrices would apart."""

import logging

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from shardtrain.config.schema.optimizer import AdamWConfig, DeMoConfig, MuonConfig, ShampooConfig, SOAPConfig
from shardtrain.optim import SOAP, DeMo, Muon, Shampoo, stacks
from shardtrain.update.groups import group_options
from tests.optim.support import assert_identical, assert_near, random_grads, random_tensors, train

BLOCKS = {"max_preconditioner_dim": 6, "precondition_frequency": 2}
OPTIONS = {
    Shampoo: {**BLOCKS, "start_preconditioning_step": 2, "eps": 1e-4},
    SOAP: BLOCKS,
    Muon: {"ns_precision": "fp32"},
    DeMo: {"compression_chunk": 6, "compression_topk": 3},
}
each_optimizer = pytest.mark.parametrize("cls", OPTIONS)


@each_optimizer
@pytest.mark.parametrize("shape", [(4, 6, 12), (3, 13, 7), (2, 3, 7, 5), (5, 2, 3), (3, 1, 7), (1, 7, 7)])
def test_a_stack_steps_as_an_optimizer_for_each_matrix_would(cls, shape, monkeypatch):
    monkeypatch.setattr(stacks, "batch_elements", lambda device: 150)  # so that a stack spans batches
    shapes = [shape, shape, (5, 4)]
    weights, grads = random_tensors(shapes, dtype=torch.float64), random_grads(shapes, 5, dtype=torch.float64)
    expected = [weight.clone() for weight in weights]
    for weight, *history in zip(expected, *grads, strict=True):
        for matrix, *own in zip(*(t.view(-1, *t.shape[-2:]) for t in (weight, *history)), strict=True):
            train(cls([matrix], weight_decay=0.1, **OPTIONS[cls]), [[grad] for grad in own])
    assert_near(train(cls(weights, weight_decay=0.1, stacked=True, **OPTIONS[cls]), grads), expected, 1e-9)


@each_optimizer
def test_a_state_dict_from_before_the_option_loads(cls):
    grads = random_grads([(6, 6, 6)], 4)
    first = cls(random_tensors([(6, 6, 6)]), **OPTIONS[cls])
    resumed = cls([param.clone() for param in train(first, grads[:2])], **OPTIONS[cls])
    saved = first.state_dict()
    del saved["param_groups"][0]["stacked"]
    resumed.load_state_dict(saved)
    assert_identical(train(resumed, grads[2:]), train(first, grads[2:]))


@pytest.mark.parametrize("cls", [Shampoo, SOAP, DeMo])
def test_state_that_took_a_stack_for_one_tensor_restarts_alone_and_says_so(cls):
    """Under DeMo, both states of this stack have the same shape."""
    shapes = [(6, 6, 6), (6, 6)]
    grads, unbroken = random_grads(shapes, 6), cls(random_tensors(shapes), **OPTIONS[cls])
    weights = [param.clone() for param in train(unbroken, grads[:3])]
    fresh, resumed = (cls([w.clone() for w in weights], stacked=True, **OPTIONS[cls]) for _ in range(2))
    resumed.load_state_dict(resumed.state_dict() | {"state": unbroken.state_dict()["state"]})
    with pytest.warns(RuntimeWarning, match=r"\(6, 6, 6\) parameter .* starts again"):
        stack, matrix = train(resumed, grads[3:])
    assert_near(stack, train(fresh, grads[3:])[0])
    assert_near(matrix, train(unbroken, grads[3:])[1])


class CausalConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.zeros(4, 4, 3))


def stacked_names(config):
    model = nn.ModuleDict(
        {
            "experts": nn.ParameterDict({"up": torch.zeros(4, 3, 5), "down": torch.zeros(4, 5, 3)}),
            "positions": nn.ParameterList([torch.zeros(1, 9, 4)]),
            "conv": nn.Conv1d(4, 4, 3, bias=False),
            "transposed": nn.ConvTranspose1d(4, 4, 3),
            "normed": weight_norm(nn.Conv1d(4, 4, 3)),
            "functional": CausalConv(),
            "image": nn.Conv2d(4, 4, 3),
            "norm": nn.LayerNorm((2, 3, 4)),
        }
    )
    options = group_options(model, config)
    return {name for name, own in options.items() if (config.options() | own).get("stacked")}


@pytest.mark.parametrize("config", [ShampooConfig, SOAPConfig, MuonConfig, DeMoConfig])
def test_experts_are_stacks_and_kernels_are_not_unless_the_recipe_says(config, caplog):
    caplog.set_level(logging.INFO, "shardtrain")
    assert stacked_names(config()) == {"experts.up", "experts.down"}
    assert "separate matrices: experts.down [4, 5, 3], and 1 more" in caplog.text
    groups = [{"match": "experts.up", "stacked": False}, {"match": "conv", "stacked": True}]
    assert stacked_names(config(groups=groups)) == {"experts.down", "conv.weight"}
    assert stacked_names(config(stacked=False)) == stacked_names(AdamWConfig()) == set()
