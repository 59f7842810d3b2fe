"""The chosen layout's predicted peak against the pretend device's count."""

import os
from unittest.mock import patch

import pytest

from scripts.benchmarks import layout_memory
from scripts.benchmarks.common import Settings, Skipped, on_ranks
from shardtrain.sizing.choice.for_ranks import backends_that_fit
from tests.pretend_cuda import pretend_environment
from tests.support.ranks import recipe

OFFLOADED = {"name": "fsdp", "offload": "all"}
AWKWARD = {
    "a shard is fetched in fp32": ("gpt with Muon", OFFLOADED | {"activation_checkpointing": True}),
    "replicas keep their sums": ("gpt with Muon", OFFLOADED | {"replicas": 2}),
    "a large unit is reduced early": ("convolutional", OFFLOADED | {"reshard_after_forward": False}),
    "owners' buckets are gone in a pass": ("gpt with Muon", {"name": "fsdp"}),
    "weights are cast once a step": ("dense", {"name": "ddp"}),
    "products are kept": ("dense", {"name": "fsdp", "activation_checkpointing": "selective"}),
    "experts are cast": ("experts", {"name": "ddp", "activation_checkpointing": "selective"}),
    "replicas share their steps": ("gpt with Muon", {"name": "ddp", "activation_checkpointing": True}),
}


@pytest.mark.slow
def test_the_choice_fits_at_once_and_its_peak_is_predicted_within_a_tenth(all_warm):
    try:
        figures = layout_memory.measure(Settings(toy=True))
    except Skipped as reason:
        pytest.skip(str(reason))
    ratios = [values[0] for name, values in figures.items() if name.endswith("predicted / counted")]
    assert ratios == pytest.approx([1, 1, 1], abs=0.1)
    assert figures["fit at once"] == [2]


def on_rank(world, folder, toy):
    figures = {}
    for name, (model, backend) in AWKWARD.items():
        content = recipe(layout_memory.recipes()[model], backend=backend, batch={"micro_batch_size": 2})
        figures[name] = next(layout_memory.try_at_random(content, 1, world, folder))
    content = recipe(
        layout_memory.recipes()["dense"], backend={"name": "fsdp"}, batch={"micro_batch_size": 1}
    )
    plan, _ = layout_memory.open_recipe(content, world, folder)
    with patch(
        "torch.cuda.mem_get_info", return_value=(5 * 10**6,) * 2
    ):  # ddp's weights and state take 6.2 MB
        assert backends_that_fit(plan, world, ["ddp", "fsdp"]) == ["fsdp"]
    assert backends_that_fit(plan, world, ["ddp", "fsdp"]) == ["ddp", "fsdp"]
    return figures


@pytest.mark.slow
def test_what_an_engine_holds_for_a_moment_is_predicted(all_warm):
    with patch.dict(os.environ, pretend_environment(gpus=2)):
        ratios = on_ranks(__name__, 2, Settings())
    assert ratios == pytest.approx(dict.fromkeys(AWKWARD, 1), abs=0.1)
