"""One estimate serves the table and the choice, with a GPU's kernels, at the sizes of the largest models."""

import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.sizing import size_job
from shardtrain.sizing.choice import search
from shardtrain.weights.weightless import without_weights
from tests.support.ranks import TASKS, finish, recipe, start, write_recipe

pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 8, "v_head_dim": 16}
DENSE = {
    "model": {"architecture": "llama", "args": SIZES | {"num_key_value_heads": 2}},
    "data": {"format": "text", "train": TASKS, "tokenizer": "bytes", "seq_len": 128},
    "batch": {"train_batch_size": 32, "micro_batch_size": "fit"},
    "backend": {"name": "auto"},
    "train": {"steps": 2},
}
PLAIN = recipe(DENSE, batch={"micro_batch_size": 1}, backend={"name": "fsdp"})


def sized(folder, content, *overrides, ranks=4, memory=None):
    return size_job(plan_recipe(write_recipe(folder, content), overrides, Ranks(ranks, "a test")), memory)


@pytest.mark.parametrize("megabytes", [2, 3])
def test_the_table_has_the_peak_of_the_choice(tmp_path, megabytes):
    choice = sized(tmp_path, DENSE, memory=megabytes * 10**6).as_json()["choice"]
    pasted = sized(tmp_path, DENSE, *choice["overrides"], memory=megabytes * 10**6)
    row = pasted.as_json()["memory"][pasted.plan.recipe.backend.label]
    assert (row["total"], row["fits"]) == (choice["peak"], True)
    assert row["largest_micro_batch"] >= pasted.plan.micro_batch_size
    assert any("quicker, but too large at" in line for line in pasted.lines())


def test_selective_recomputation_lies_between_the_others_and_is_chosen_there(tmp_path):
    content = recipe(DENSE, batch={"micro_batch_size": 8}, model={"args": SIZES | {"num_hidden_layers": 6}})
    kept, selective, recomputed = (
        sized(
            tmp_path, content, f"backend.activation_checkpointing={kind}", "backend.precision=bf16"
        ).as_json()["memory"]["fsdp"]["total"]
        for kind in ("false", "selective", "true")
    )
    assert kept > 1.2 * selective > 1.4 * recomputed
    large = "model.args.hidden_size=2048", "model.args.intermediate_size=8192", "data.seq_len=2048"
    choice = sized(tmp_path, content, *large, memory=11 * 10**9).as_json()["choice"]
    assert "backend.activation_checkpointing=selective" in choice["overrides"]


@pytest.mark.parametrize(
    ("architecture", "args"),
    [
        ("deepseek_v3", LATENT),  # its values are narrower than its keys
        ("llama", {"attention_dropout": 0.1}),
        ("mistral", {"num_key_value_heads": 2, "sliding_window": 64}),
    ],
)
def test_attention_that_a_gpu_fuses_grows_with_the_length_and_not_its_square(tmp_path, architecture, args):
    content = PLAIN | {"model": {"architecture": architecture, "args": SIZES | args}}
    short, long = (
        sized(tmp_path, content, f"data.seq_len={length}", ranks=1, memory=10**11).as_json()["memory"]["fsdp"]
        for length in (512, 2048)
    )
    assert 3 < long["activations"] / short["activations"] <= 4


def test_the_printed_overrides_keep_dropout_with_the_sample_and_its_memory_is_counted(tmp_path):
    content = recipe(DENSE, model={"args": SIZES | {"attention_dropout": 0.1}})
    choice = sized(tmp_path, content, memory=10**9).as_json()["choice"]
    *layout, dropout = choice["overrides"]
    per_sample, fused = (
        sized(tmp_path, content, "backend.precision=bf16", *keys).as_json()["memory"]["ddp"]["total"]
        for keys in (choice["overrides"], layout)
    )
    assert dropout == "batch.dropout_per=sample" and per_sample > 1.2 * fused
    assert per_sample == pytest.approx(choice["peak"], rel=0.1)


def test_chats_are_sized_by_the_longest_wherever_it_stands_and_not_by_the_context(tmp_path):
    def activations(context, *lengths):
        turns = ([("user", "?"), ("assistant", "a" * length)] for length in lengths)
        rows = ({"messages": [{"role": role, "content": text} for role, text in each]} for each in turns)
        (path := tmp_path / f"{len(lengths)}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        template = "{% for m in messages %}{{ m.content }};{% endfor %}"
        data = {"format": "chat", "train": str(path), "tokenizer": "bytes", "chat_template": template}
        found = sized(tmp_path, PLAIN | {"data": data}, f"model.args.max_position_embeddings={context}")
        return found.as_json()["memory"]["fsdp"]["activations"]

    assert activations(32768, *[10] * 300, 900, 10) == activations(1024, 900) > 5 * activations(1024, 10, 10)


def test_a_pass_that_cannot_be_traced_still_counts_what_fsdp_gathers(tmp_path, monkeypatch):
    traced = sized(tmp_path, PLAIN, "data.seq_len=2").as_json()["memory"]["fsdp"]
    monkeypatch.setattr("shardtrain.sizing.measure.largest_sample", lambda data: None)
    untraced = sized(tmp_path, PLAIN).as_json()["memory"]["fsdp"]
    assert untraced["activations"] is None
    assert untraced["total"] == pytest.approx(traced["total"], rel=0.1)


def test_a_split_is_chosen_before_weights_on_the_host_and_the_search_shows_progress(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(search, "SECONDS_BETWEEN_LINES", 0)
    wide = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
    content = recipe(DENSE, model={"args": SIZES | wide}, batch={"train_batch_size": 64})
    found = sized(tmp_path, content, ranks=64, memory=30 * 10**9).as_json()["choice"]
    assert found["offloaded"] == 0 and any("tensor_parallel" in each for each in found["overrides"])
    assert "Choosing a layout: trying backend.name=fsdp" in capsys.readouterr().err


@pytest.mark.slow
def test_deepseek_v3_is_sized_in_less_memory_than_one_layers_experts_take(tmp_path):
    np.save(tokens := tmp_path / "tokens.npy", np.arange(8193, dtype=np.uint32))
    content = PLAIN | {
        "model": {"architecture": "deepseek_v3", "args": {"num_hidden_layers": 4}},
        "data": {"format": "tokens", "train": str(tokens), "seq_len": 4096},
    }
    path, limited = write_recipe(tmp_path, content), ("sh", "-c", 'ulimit -d 4000000 && exec "$@"', "sh")
    status, output = finish(
        start(*limited, sys.executable, "-m", "shardtrain", "check-config", path, "--deep")
    )
    assert status == 0 and "?" not in output, output


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2**20))
        self.register_buffer("table", torch.zeros(2**20).add_(3))


def test_a_large_buffer_of_a_weightless_model_keeps_its_values():
    model = without_weights(Table)
    assert model.weight.is_meta and model.table.eq(3).all()
