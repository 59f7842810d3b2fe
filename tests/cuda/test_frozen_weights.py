"""Frozen weights in 16 and 4 bits, and activations on the host: what the pretend device holds."""

import os
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from scripts.benchmarks import layout_memory
from scripts.benchmarks.common import Settings, on_ranks
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.sizing.peak import predict_peak
from shardtrain.training.inputs import open_task
from tests.pretend_cuda import pretend_environment
from tests.support.ranks import recipe

# Llama 8B's proportions, at a 32nd of its width.
SIZES = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8, "vocab_size": 4008}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}
LORA = {
    "model": {"architecture": "llama", "args": SIZES | HEADS, "lora": {"r": 1}},
    "data": {"format": "text", "train": __file__, "seq_len": 16, "workers": 0},
    "batch": {"micro_batch_size": 1},
    "backend": {"precision": "bf16", "activation_checkpointing": True},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "train": {"steps": 1},
}
NF4 = recipe(LORA, model={"quantize": "nf4"})
LONG = recipe(NF4, data={"seq_len": 256}, model={"args": SIZES | HEADS | {"vocab_size": 256}})
CASES = {
    "16 bits": LORA,
    "nf4": NF4,
    "embedding on the host": recipe(NF4, backend={"offload_embedding": True}),
    "sharded": recipe(NF4, backend={"name": "fsdp"}),
    "long": LONG,
    "long, inputs on the host": recipe(LONG, backend={"activation_checkpointing": "offload"}),
}


def on_rank(world, folder, toy):
    figures = {}
    for name, content in CASES.items():
        plan, traced_models = layout_memory.open_recipe(content, world, folder)
        predicted = predict_peak(plan, traced_models.size(plan), traced_models.trace(plan)).total
        counted = layout_memory.count_peak(plan, world)
        adapter = load_file(folder / "run" / "final" / "adapter" / "adapter_model.safetensors")
        figures[name] = [predicted, counted, torch.cat([x.flatten() for x in adapter.values()]).tolist()]
        blueprint, checkpoint = open_task(plan.recipe)[1], Checkpoint(locate_checkpoint(folder / "run"))
        for key in ("model.embed_tokens.weight", "model.layers.1.mlp.up_proj.base_layer.weight"):
            assert checkpoint.read_weight(key).equal(blueprint.stored(key).whole()), name
        world.everyone.barrier()
    return figures


@pytest.mark.slow
def test_they_take_the_memory_that_is_predicted_and_checkpoints_keep_them_exact(all_warm):
    with patch.dict(os.environ, pretend_environment(gpus=2)):
        figures = on_ranks(__name__, 2, Settings())
    predicted, counted, adapters = ({name: row[n] for name, row in figures.items()} for n in range(3))
    assert predicted == pytest.approx(counted, rel=0.1)
    linear, table = 8 * 128 * (3 * 448 + 2 * 128 + 2 * 32), 4008 * 128
    assert counted["16 bits"] < 2.5 * (linear + 2 * table)
    assert counted["16 bits"] - counted["nf4"] == pytest.approx((2 - 34 / 64) * linear, rel=0.1)
    assert counted["nf4"] - counted["embedding on the host"] == pytest.approx(2 * table, rel=0.05)
    for peaks in (counted, predicted):
        assert peaks["long"] - peaks["long, inputs on the host"] >= 5 * 256 * 128 * 2
    assert adapters["embedding on the host"] == adapters["nf4"]
    assert adapters["long, inputs on the host"] == adapters["long"]
