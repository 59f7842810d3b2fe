"""What `--deep` says of frozen weights, and when `auto` speaks of 4 bits."""

import pytest

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.sizing.choice.search import Search
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.peak import predict_peak
from shardtrain.sizing.traced_models import TracedModels
from shardtrain.training.inputs import open_recipe_data
from tests.support.ranks import TASKS, write_recipe

pytest.importorskip("peft")

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}  # or Llama's defaults
LORA = {
    "model": {"architecture": "llama", "args": LLAMA_8B, "lora": {"r": 16}},
    "data": {"format": "text", "train": TASKS, "seq_len": 2048},
    "batch": {"train_batch_size": 2, "micro_batch_size": 1},
    "backend": {"name": "auto", "activation_checkpointing": True, "offload": "none"},
    "train": {"steps": 1},
}


def test_llama_8b_needs_19_gb_and_fits_8_in_nf4_which_auto_only_suggests(tmp_path):
    plan = plan_recipe(write_recipe(tmp_path, LORA), [], Ranks(1, "a test"))
    data, devices = open_recipe_data(plan.recipe), Devices.of_size(8 * 10**9, "bf16")
    search = Search(plan, traced := TracedModels(data, data.train[0], devices), devices)
    plain = search.quickest.plan
    assert 16e9 < predict_peak(plain, traced.size(plain), traced.trace(plain)).total < 19e9
    assert not search.best() and search.next()[0].layout.plan.recipe.model.quantize is None
    suggested = search.in_four_bits([])
    assert suggested.peak.fits(devices) and "backend.offload_embedding=true" in suggested.layout.overrides
    assert suggested.peak.total + suggested.peak.offloaded < 8e9
