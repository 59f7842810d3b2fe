"""A LoRA run refers to its frozen weights by their hash. peft is the oracle for what its weights mean."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.cli.export import export
from shardtrain.errors import UserError
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all, weights_in

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

OLD = Path(__file__).parents[1] / "fixtures" / "format-1"
STILL = {"name": "sgd", "lr": 0.0}


@pytest.fixture
def lora(tmp_path):
    return {
        "model": {"hf": str(shutil.copytree(OLD / "llama", tmp_path / "llama")), "lora": {"r": 2}},
        "data": {"format": "tokens", "train": str(OLD / "tokens.npy"), "seq_len": 6, "tokenizer": "bytes"},
        "batch": {"train_batch_size": 4},
        "optimizer": {"lr": 0.01},
        "train": {"steps": 3},
    }


def adapter_of(run):
    assert run.error is None, run.error
    return load_file(run.folder / "final" / "adapter_model.safetensors")


def merged_by_peft(folder):
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.PeftModel.from_pretrained(model, folder).merge_and_unload().state_dict()


def starting_from(source, content, **model):
    return recipe(content, model={"init_from": str(source)} | model, optimizer=STILL, train={"steps": 1})


def alter(folder):
    weights = load_file(file := Path(folder, "model.safetensors"))
    weights["model.norm.weight"][-1] += 1
    save_file({name: weight.clone() for name, weight in weights.items()}, file, {"format": "pt"})


def test_a_checkpoint_holds_no_frozen_weight_and_resumes_on_other_layouts(lora, tmp_path):
    def leg(backend, stop_after):
        more = {"backend": BACKENDS[backend], "options": {"stop_after": stop_after}}
        return lora | more | {"output_dir": str(tmp_path / "legs")}

    runs = train_all(
        tmp_path, 2, {"whole": lora, "a": leg("fsdp", 1), "b": leg("zero3", 2), "c": leg("ddp", None)}
    )
    assert largest_gap(adapter_of(runs["c"]), adapter_of(runs["whole"])) < 1e-5
    keys = [key for file in tmp_path.glob("legs/checkpoints/*/rank-*") for key in load_file(file)]
    weights = [key for key in keys if key.startswith("weight/")]
    assert weights and all(".lora_" in key for key in weights)


def test_a_resume_refuses_other_frozen_weights_and_follows_moved_ones(lora, train_here, tmp_path):
    whole = train_here(lora, "whole")
    train_here(lora, stop_after=1)
    moved = shutil.copytree(lora["model"]["hf"], tmp_path / "elsewhere" / "llama")
    alter(lora["model"]["hf"])
    with pytest.raises(UserError, match=r"model.hf: .* does not have the frozen weights"):
        train_here(lora, allow_changes=True)
    resumed = train_here(recipe(lora, model={"hf": str(moved)}))
    assert "Resuming after step 1" in resumed.log
    assert largest_gap(adapter_of(resumed), adapter_of(whole)) == 0


def test_a_merged_export_reads_the_base_wherever_it_is(lora, train_here, tmp_path):
    run = train_here(lora)
    expected = merged_by_peft(run.folder / "final")
    moved = shutil.copytree(lora["model"]["hf"], tmp_path / "moved")
    alter(lora["model"]["hf"])
    with pytest.raises(UserError, match=r"gone or have changed.*--base"):
        export(run.folder, tmp_path / "merged", merge=True)
    export(run.folder, tmp_path / "merged", merge=True, base=str(moved))
    assert largest_gap(weights_in(tmp_path / "merged"), expected) < 1e-6


@pytest.mark.parametrize("part", [".", "final", "checkpoints/step-00000003", "by-peft"])
def test_a_stage_folds_the_adapters_in_or_goes_on_with_them(lora, train_here, part):
    first = train_here(lora, "first")
    shutil.copytree(first.folder / "final", first.folder / "by-peft")
    save_file(adapter_of(first), first.folder / "by-peft" / "adapter_model.safetensors")  # with no metadata
    whole = train_here(starting_from(first.folder / part, lora, lora=None), "whole")
    assert largest_gap(whole.weights, merged_by_peft(first.folder / "final")) < 1e-6
    again = train_here(starting_from(first.folder / part, lora), "again")
    assert largest_gap(adapter_of(again), adapter_of(first)) == 0
    with pytest.raises(UserError, match="alpha / r is 8 there, and 2 in the model"):
        train_here(starting_from(first.folder / part, lora, lora={"r": 2, "alpha": 4}), "other")


@pytest.mark.parametrize("part", [".", "checkpoints/step-00000003"])
def test_adapters_on_an_earlier_stage_have_that_as_their_base(lora, train_here, part):
    first = train_here(recipe(lora, model={"lora": None}), "first")
    second = recipe(lora, model={"init_from": str(first.folder / part)})
    train_here(second, "second", stop_after=1)
    final = train_here(second, "second").folder / "final"
    base = transformers.AutoModelForCausalLM.from_pretrained(first.folder / "final")
    expected = peft.PeftModel.from_pretrained(base, final).merge_and_unload().state_dict()
    assert str(first.folder) in (final / "adapter_config.json").read_text()
    for name, source in {"a": final, "b": final.parent}.items():
        assert largest_gap(train_here(starting_from(source, lora, lora=None), name).weights, expected) < 1e-6


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_checkpoint_is_a_start(lora, train_here, tmp_path, version):
    old = OLD.with_name(f"format-{version}") / "lora" / "checkpoints" / "step-00000003"
    export(old, tmp_path / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(OLD / "llama")
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict()
    alter(lora["model"]["hf"])  # it has all of its weights
    assert largest_gap(train_here(starting_from(old, lora, lora=None)).weights, expected) < 1e-6


def test_a_classifier_starts_from_a_language_model_and_names_the_head(lora, train_here, tmp_path):
    lora = recipe(lora, model={"args": {"vocab_size": 260}})  # bytes, and a classifier's special tokens
    first = train_here(recipe(lora, model={"lora": None}), "first")
    rows = [json.dumps({"text": text, "label": len(text) % 2}) for text in ("a", "bc", "def", "ghij")]
    (texts := tmp_path / "texts.jsonl").write_text("\n".join(rows))
    content = lora | {"data": {"format": "labelled", "train": str(texts), "seq_len": 6, "tokenizer": "bytes"}}
    run = train_here(starting_from(locate_checkpoint(first.folder), content, lora=None))
    assert "missing: score.weight" in run.log and "extra: lm_head.weight" in run.log
    assert torch.equal(run.weights["model.norm.weight"], first.weights["model.norm.weight"])


def test_a_classifier_is_written_whole_from_a_base_that_has_moved(lora, train_here, tmp_path):
    config = transformers.AutoConfig.from_pretrained(OLD / "llama", vocab_size=260)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(lora["model"]["hf"])
    rows = [json.dumps({"text": text, "label": len(text) % 2}) for text in ("a", "bc", "def", "ghij")]
    (texts := tmp_path / "texts.jsonl").write_text("\n".join(rows))
    content = lora | {"data": {"format": "labelled", "train": str(texts), "seq_len": 6, "tokenizer": "bytes"}}
    weights = train_here(content).weights
    (tmp_path / "run" / "final").rename(tmp_path / "taken")
    moved = shutil.move(lora["model"]["hf"], tmp_path / "elsewhere" / "llama")
    assert largest_gap(train_here(recipe(content, model={"hf": str(moved)})).weights, weights) == 0


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_a_base_whose_files_need_converting_is_read_as_the_run_read_it(lora, train_here, tmp_path, kind):
    """GPT-2's layers are transposed, and experts are saved one by one, but stacked in the model."""
    sizes = {"vocab_size": 256, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "qwen3_moe":
        sizes |= {
            "num_key_value_heads": 2,
            "moe_intermediate_size": 4,
            "num_experts": 3,
            "num_experts_per_tok": 2,
        }
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / kind)
    content = recipe(lora, model={"hf": str(tmp_path / kind)})
    first = train_here(content, "first")
    expected = merged_by_peft(first.folder / "final")
    export(first.folder, tmp_path / "merged", merge=True)
    assert largest_gap(weights_in(tmp_path / "merged"), expected) < 1e-6
    for name, source in {"a": first.folder, "b": first.folder / "final"}.items():
        assert (
            largest_gap(train_here(starting_from(source, content, lora=None), name).weights, expected) < 1e-6
        )
    again = train_here(starting_from(first.folder / "final", content), "again")
    assert largest_gap(adapter_of(again), adapter_of(first)) == 0
