"""`check-config --deep` for split tensors, sequences and experts."""

import json

import pytest

from shardtrain.backends.variants import on_backend
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.errors import UserError
from shardtrain.sizing import size_job
from tests.support.forked import module_on_ranks
from tests.support.ranks import TASKS, recipe, write_recipe

pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DENSE = {
    "model": {"architecture": "llama", "args": SIZES | HEADS},
    "data": {"format": "text", "train": TASKS, "tokenizer": "bytes", "seq_len": 8},
    "batch": {"micro_batch_size": 1},
    "backend": {"name": "fsdp"},
    "train": {"steps": 2},
}
MIXTURE = recipe(DENSE, model={"architecture": "qwen3_moe", "args": SIZES | HEADS | EXPERTS})
CASES = {
    "tensors": recipe(DENSE, backend={"tensor_parallel": 2}),
    "experts": recipe(MIXTURE, backend={"expert_parallel": 2}, optimizer={"name": "muon"}),
}


def planned(folder, content, ranks):
    return plan_recipe(write_recipe(folder, content), [], Ranks(ranks, "a test"))


def sized(folder, content, ranks):
    return size_job(planned(folder, content, ranks), None).as_json()["memory"]


@pytest.mark.slow
def test_weights_and_state_are_within_a_tenth_of_a_real_ranks(tmp_path):
    module_on_ranks(2, "tests.support.live_bytes", *(write_recipe(tmp_path, c, n) for n, c in CASES.items()))
    for name, content in CASES.items():
        real, (estimate,) = (
            json.loads((tmp_path / f"{name}.json").read_text()),
            sized(tmp_path, content, 2).values(),
        )
        for key in ("weights", "optimizer_state"):
            assert estimate[key] == pytest.approx(real[key], rel=0.1), (name, key)


def test_a_quarter_of_a_sequence_takes_about_a_quarter_of_the_activations(tmp_path):
    gpt = {"name": "gpt", "args": {"dim": 64, "layers": 2, "heads": 4}}
    long = recipe(DENSE | {"model": gpt}, data={"seq_len": 512})
    whole, split = (sized(tmp_path, recipe(long, backend={"context_parallel": n}), 4)["ddp"] for n in (1, 4))
    assert 0.25 <= split["activations"] / whole["activations"] <= 0.35
    # In each layer, a rank trades three quarters of its q, k, v and output, and then their gradients.
    assert split["sent"] - whole["sent"] == pytest.approx(2 * 0.75 * 4 * 2 * (128 * 64 * 4), rel=1e-3)


@pytest.mark.parametrize("key", ["tensor_parallel", "context_parallel", "expert_parallel"])
def test_a_model_that_cannot_be_split_is_refused_without_a_run(tmp_path, key):
    with pytest.raises(UserError, match=f"backend.{key}: 3 does not divide"):
        sized(tmp_path, recipe(MIXTURE, backend={key: 3}), 3)


def test_other_backends_are_verified_on_the_same_batches_with_whole_weights(tmp_path):
    splits = {"tensor_parallel": 2, "context_parallel": 2}
    moved = on_backend(planned(tmp_path, recipe(DENSE, backend=splits), 4), "zero2")
    assert (moved.dims.tp, moved.dims.cp, moved.train_batch_size, moved.micro_batch_size) == (1, 2, 1, 1)
