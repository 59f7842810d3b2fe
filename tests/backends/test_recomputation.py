"""Recomputed and compiled blocks against plain ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import FlopCounterMode

from shardtrain.backends.activation_checkpoint import _policy, recomputed
from shardtrain.backends.objective import Objective
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.models.gpt import Block
from shardtrain.tasks.custom import UsersLoss

CPU = torch.device("cpu")


def gradients(total, model):
    return torch.autograd.grad(total, list(model.parameters()))


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_writes_in_place_dropout_and_batch_norm_come_out_as_without(selective, compiled):
    layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)
    plain, inputs = nn.Sequential(*layers, nn.Linear(8, 4), nn.Sigmoid()), torch.randn(5, 4)
    block = copy.deepcopy(plain)
    forward = recomputed(block.forward, block, selective)
    results = []
    for model, call in (
        (plain, plain),
        (block, torch.compile(forward, backend="aot_eager") if compiled else forward),
    ):
        torch.manual_seed(0)
        results.append((gradients(call(inputs).square().sum(), model), list(model.buffers())))
    torch.testing.assert_close(*results)


class Centred(nn.Module):
    """Writes to a buffer in place, and replaces a cache that it keeps track of in a plain attribute."""

    def __init__(self):
        super().__init__()
        self.width, self.scale = 0, nn.Parameter(torch.ones(4))
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("ramp", None, persistent=False)

    def forward(self, x):
        if self.width < x.shape[1]:
            self.width, self.ramp = x.shape[1], torch.arange(x.shape[1]) / 4
        self.centre.lerp_(x.detach().mean(0), 0.5)
        return ((x - self.centre + self.ramp) * self.scale).tanh()


STATEFUL = {
    "centred": Centred,
    "spectral": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("layer", STATEFUL)
def test_a_repeat_starts_from_the_calls_buffers_and_leaves_no_trace(layer, selective):
    results = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(4, 4), STATEFUL[layer](), nn.Tanh())
        call = recomputed(block.forward, block, selective) if recomputes else block
        twice = [gradients(call(call(torch.randn(5, 4))).square().sum(), block) for _ in range(2)]
        results.append((twice, list(block.buffers())))
    torch.testing.assert_close(*results)


def test_selective_repeats_no_product():
    block, inputs = Block(16, 2, 0.0), torch.randn(2, 6, 16)

    def flops(forward):
        total = forward(inputs, None, None).sum()
        with FlopCounterMode(display=False) as counter:
            total.backward()
        return counter.get_total_flops()

    assert (
        flops(block)
        == flops(recomputed(block.forward, block, True))
        < flops(recomputed(block.forward, block))
    )


def test_attention_that_draws_is_repeated_so_that_later_draws_stay_the_same():
    operator, heads = torch.ops.aten._scaled_dot_product_flash_attention.default, [None] * 3
    assert _policy(None, operator, *heads, 0.1, True) is CheckpointPolicy.PREFER_RECOMPUTE
    assert _policy(None, operator, *heads, 0.0, True) is CheckpointPolicy.MUST_SAVE


@pytest.mark.slow
@pytest.mark.parametrize("setting", [True, "selective"])
@pytest.mark.parametrize("asks_for_a_cache", [False, True])
def test_a_users_loss_may_pass_a_padding_mask(setting, asks_for_a_cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
    ids, mask = torch.randint(9, (2, 5)), torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])

    def loss(model, _):
        output = model(ids, attention_mask=mask, **{"use_cache": True} if asks_for_a_cache else {})
        if asks_for_a_cache:
            output = model(ids, F.pad(mask, (0, 5), value=1), past_key_values=output.past_key_values)
        return output.logits.square().mean()

    model, calls = copy.deepcopy(plain), []
    objective = Objective(UsersLoss(model, loss), BackendConfig(activation_checkpointing=setting), CPU)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    ours = gradients(objective(None, 1, 1.0)[0], model)
    torch.testing.assert_close(ours, gradients(loss(plain, None), plain))
    assert len(calls) == 2 and model.config.use_cache  # recomputed, or else called twice


@pytest.mark.slow
def test_more_kinds_of_block_than_torchs_limit_all_stay_compiled():
    torch.compiler.reset()
    counters.clear()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2 + n, 3 + n), nn.Tanh()) for n in range(10)))
    task = UsersLoss(model, lambda model, inputs: model(inputs).sum())
    with torch.no_grad():
        Objective(task, BackendConfig(compile="aot_eager"), CPU)(torch.ones(3, 2), 3, 1.0)
    assert counters["stats"]["unique_graphs"] == 10
