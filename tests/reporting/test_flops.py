"""The FLOPs behind `mfu`, against those that torch counts in a pass."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from shardtrain.data.feed import MicroBatch
from shardtrain.models.gpt import GPT
from shardtrain.reporting.throughput import TokenFlops, attended_length
from shardtrain.weights.blueprint import Blueprint
from tests.hf.test_architectures import build

LENGTH = 12
IDS = torch.randint(3, 37, (1, LENGTH))


def counted(model, backward=True):
    """For a token. Unfused attention computes every score, and eager experts only the chosen ones."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output = model(IDS)
        if backward:
            getattr(output, "logits", output).sum().backward()
    return counter.get_total_flops() / LENGTH


def ours(model, frozen=None, **options):
    blueprint = Blueprint(model, None, frozen=frozen and Blueprint(frozen, None))
    return TokenFlops.of(blueprint, **options)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"head_dim": 32}),
        ("qwen3_moe", {"num_experts": 16}),
        ("qwen2_moe", {"sliding_window": 64}),
        ("mixtral", {"sliding_window": None}),
        ("granitemoe", {}),
        ("deepseek_v3", {"v_head_dim": 24}),
        ("lfm2", {}),
        ("gpt2", {}),
    ],
)
def test_it_is_what_a_pass_multiplies(name, changes):
    model = build(name, **changes)
    model.config._experts_implementation = "eager"
    assert ours(model).at(LENGTH) == pytest.approx(counted(model), rel=0.02)


def test_a_teacher_or_a_reference_adds_a_forward_pass():
    model, teacher = GPT(16, 2, 2, 37, LENGTH), build("qwen3")
    assert ours(model).at(LENGTH) == counted(model)
    added = ours(model, teacher).at(LENGTH) - counted(model)
    assert added == pytest.approx(counted(teacher, backward=False), rel=0.01)
    frozen = teacher.requires_grad_(False)
    added = ours(frozen, is_own_reference=True).at(LENGTH) - ours(frozen).at(LENGTH)
    assert added == pytest.approx(counted(frozen, backward=False), rel=0.01)


def test_a_token_attends_within_its_window_and_its_sample():
    windowed = ours(build("mistral"))
    assert windowed.at(2) < windowed.at(3) == windowed.at(1000)
    packed = {"input_ids": IDS[:, :6], "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3]])}
    assert attended_length([MicroBatch(packed, 1, 0)]) == (2 * 2 + 4 * 4) / 6
    assert attended_length([MicroBatch({"input_ids": IDS}, 1, 0)]) == LENGTH
