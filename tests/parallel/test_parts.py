"""The small parts of a step, each against its own oracle."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardtrain.config.schema.optimizer import AdamWConfig, MuonConfig, ShampooConfig
from shardtrain.config.schema.recipe import ScheduleConfig
from shardtrain.losses import cross_entropy
from shardtrain.models.blocks import find_blocks
from shardtrain.models.gpt import GPT
from shardtrain.update.groups import group_options
from shardtrain.update.loss_scale import GROWTH_INTERVAL, LossScale
from shardtrain.update.methods import choose_method
from shardtrain.update.routes import assign_buckets, cut_chunks
from shardtrain.update.schedule import lr_scale
from tests.support.ranks import TASKS, recipe
from tests.support.tasks import TwoHeads


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"warmup_steps": 2}, [0.5, 1, 1, 1, 1, 1]),
        ({"name": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"name": "cosine", "min_lr_ratio": 0.5}, [0.75 + math.cos(math.pi * n / 6) / 4 for n in range(6)]),
        ({"name": "wsd", "decay_steps": 4}, [1, 1, 1, 0.75, 0.5, 0.25]),
        ({"name": "cosine", "warmup_steps": 6}, [n / 6 for n in range(1, 7)]),
    ],
)
def test_schedules(config, expected):
    assert [lr_scale(ScheduleConfig(**config), step, 6) for step in range(1, 7)] == pytest.approx(expected)


def test_the_loss_scale_saves_the_keys_that_checkpoints_have():
    assert LossScale().state_dict().keys() == {"value", "dynamic", "good_steps", "hopeless_steps"}


def test_the_loss_scale_grows_back_after_an_overflow():
    scale = LossScale(8, dynamic=True)
    scale.record_skipped_step(loss_is_finite=True)
    assert (scale.value, scale.hopeless_steps) == (4, 0)
    for _ in range(GROWTH_INTERVAL):
        scale.record_good_step()
    assert scale.value == 8


def test_chunked_cross_entropy_has_torchs_value_and_gradient(monkeypatch):
    monkeypatch.setitem(cross_entropy.LOGITS_IN_A_CHUNK, "cpu", 20)
    logits = torch.randn(3, 5, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    targets = torch.tensor([[1, -100, 6, 0, -100]] * 3)
    ours = cross_entropy.cross_entropy_sum(logits, targets)
    theirs = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    assert "Chunked" in ours.grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(3 * ours, logits), torch.autograd.grad(3 * theirs, logits))


def small_gpt():
    return GPT(dim=8, layers=2, heads=2, vocab_size=9, context=8)


def test_the_gpt_sees_neither_the_future_nor_a_packed_neighbour():
    model, ids = small_gpt(), torch.tensor([[1, 2, 3, 4, 5]])
    torch.testing.assert_close(model(ids)[:, :3], model(ids[:, :3]))
    torch.testing.assert_close(model(ids, torch.tensor([[0, 1, 2, 0, 1]]))[:, 3:], model(ids[:, 3:]))


def test_blocks_are_repeated_layers_and_never_heads_or_tied_layers():
    model = small_gpt()
    assert find_blocks(model) == list(model.blocks)
    assert find_blocks(TwoHeads()) == []
    tied = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(3)))
    tied[0][0].weight = tied[1][0].weight
    assert find_blocks(tied) == [tied[2]]


def test_decay_and_muon_reach_hidden_matrices_only_unless_asked():
    model = small_gpt()
    hidden = {name for name, p in model.named_parameters() if name.startswith("blocks") and p.ndim == 2}
    options = group_options(model, MuonConfig(weight_decay=0.1))
    assert {name for name, own in options.items() if own["use_muon"]} == hidden
    assert {name for name, own in options.items() if "weight_decay" not in own} == hidden | {"head.weight"}
    everything = AdamWConfig(weight_decay=0.1, decay_norm_and_bias=True, decay_embeddings=True)
    assert not any(group_options(model, everything).values())


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(1, 700), max_size=3), min_size=1, max_size=8), st.integers(1, 12))
def test_owners_cover_every_element_once_and_are_balanced(shapes, ranks):
    shapes = {str(index): shape for index, shape in enumerate(shapes)}
    method = choose_method(ShampooConfig(max_preconditioner_dim=64))
    pieces = cut_chunks(shapes, {name: {} for name in shapes}, method)
    owners = assign_buckets(pieces, method, ranks, bucket_mb=0.4)
    for name, shape in shapes.items():
        own = sorted(
            (p.start, p.length) for buckets in owners for bucket in buckets for p in bucket if p.name == name
        )
        assert [start for start, _ in own] + [math.prod(shape)] == [0] + [
            start + length for start, length in own
        ]
    assert all(len(b) == 1 or sum(p.length for p in b) <= 100_000 for buckets in owners for b in buckets)
    loads = [sum(piece.cost for bucket in buckets for piece in bucket) for buckets in owners]
    assert max(loads) - min(loads) <= max(piece.cost for piece in pieces)


TEXT = {
    "model": {"name": "gpt", "args": {"dim": 8, "layers": 1, "heads": 1}},
    "data": {"format": "text", "train": TASKS, "seq_len": 8},
    "batch": {"train_batch_size": 4},
    "train": {"steps": 4},
}


def test_metrics_split_the_step_and_give_throughput(train_here):
    run = train_here(recipe(TEXT, logging={"peak_tflops": 1e-3}))
    parts = [run.column(f"{phase}_time_s") for phase in ("data", "passes", "exchange", "optimizer", "hooks")]
    seconds = run.column("step_time_s")
    assert list(map(sum, zip(*parts, strict=True))) == pytest.approx(seconds, abs=1e-5)
    assert run.column("tokens_per_s") == pytest.approx([32 / step for step in seconds])
    flops = 6 * (12 * 8 * 8 + 256 * 8) + 12 * 8 * 8
    assert run.column("mfu") == pytest.approx([32 * flops / 1e9 / step for step in seconds])


def test_profile_writes_a_trace(train_here):
    assert "aten::mm" in (train_here(TEXT, profile=True).folder / "profile" / "rank-0.json").read_text()


def test_a_piece_stays_on_the_rank_that_holds_it_as_far_as_balance_allows():
    method = choose_method(MuonConfig())
    pieces = cut_chunks(dict.fromkeys("abcd", (4, 4)), {name: {} for name in "abcd"}, method)
    owners = assign_buckets(pieces, method, 2, 1.0, homes=dict(zip(pieces, [1, 1, 1, 0], strict=True)))
    assert [sorted(piece.name for piece in buckets[0]) for buckets in owners] == [["c", "d"], ["a", "b"]]
