"""What is around an export's weights, and the cases in which other tools once computed something else."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from shardtrain.checkpoint.export import contents
from shardtrain.checkpoint.export.weights import Export
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.cli import main
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.errors import RunError, UserError
from shardtrain.hf.saving import StockClass
from shardtrain.inference.language_model import Generation, open_language_model
from shardtrain.inference.scoring import evaluate_saved
from shardtrain.sampling.decoders import Prefix
from shardtrain.verify.comparison import verify_backends
from shardtrain.weights.lazy import LazyTensor
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all, weights_in, write_recipe

peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
from tests.support import tiny_sources  # noqa: E402
from tests.support.tiny_sources import load, loss_of, save_source  # noqa: E402

FIXTURES = Path(__file__).parents[1] / "fixtures"


def export(*arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["export", *map(str, arguments)])


def assert_gives_the_runs_loss(name, model, run):
    assert loss_of(name, model, run.folder / "final") == pytest.approx(run.column("eval_loss")[-1], abs=2e-5)


@pytest.mark.parametrize("whole", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids="+".join)
def test_a_tied_module_that_is_trained_whole_is_so_on_both_sides_in_peft(train_here, tmp_path, whole):
    content = save_source(tmp_path, "qwen3")
    run = train_here(recipe(content, model={"lora": {"r": 2, "modules_to_save": whole}}))
    model = peft.PeftModel.from_pretrained(load("qwen3", tmp_path / "qwen3"), run.folder / "final")
    assert_gives_the_runs_loss("qwen3", model, run)
    again = train_here(recipe(content, model={"init_from": str(run.folder / "final")}), "again")
    assert again.column("loss") == pytest.approx(run.column("eval_loss"), abs=2e-5)


def test_an_adapter_for_a_changed_config_is_exported_with_it(train_here, tmp_path):
    args = {"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}}
    run = train_here(recipe(save_source(tmp_path, "llama"), model={"lora": {"r": 2}, "args": args}))
    assert_gives_the_runs_loss("llama", load("llama", run.folder / "final"), run)


def test_an_adapter_for_random_weights_is_exported_with_them(train_here, tmp_path):
    run = train_here(recipe(save_source(tmp_path, "llama"), model={"lora": {"r": 2}, "pretrained": False}))
    assert_gives_the_runs_loss("llama", load("llama", run.folder / "final"), run)
    assert (run.folder / "final" / "adapter" / "adapter_model.safetensors").exists()


def with_dora(source):
    settings = peft.LoraConfig(r=2, use_dora=True, target_modules="all-linear", modules_to_save=["lm_head"])
    return peft.get_peft_model(load("llama", source), settings)


def test_peft_loads_what_a_factory_wrapped_with_it(train_here, tmp_path):
    content, source = save_source(tmp_path, "llama"), str(tmp_path / "llama")
    content["model"] = {"factory": f"{__file__}:with_dora", "args": {"source": source}}
    run = train_here(content)
    model = peft.PeftModel.from_pretrained(load("llama", source), run.folder / "final")
    assert_gives_the_runs_loss("llama", model, run)
    again = train_here(recipe(content, model={"init_from": str(run.folder / "final")}), "again")
    assert again.column("loss") == pytest.approx(run.column("eval_loss"), abs=2e-5)


def with_another_layer(source):
    model = load("llama", source)
    model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Linear(16, 16))
    return model


def test_a_model_that_its_class_cannot_load_is_reported_before_step_1(train_here, tmp_path, monkeypatch):
    content = save_source(tmp_path, "llama")
    altered = {"factory": f"{__file__}:with_another_layer", "args": {"source": str(tmp_path / "llama")}}
    run = train_here(content | {"model": altered})
    assert run.log.index("model.norm.1.weight is unexpected") < run.log.index("step 1")
    assert "model.norm.1.weight" in run.weights
    monkeypatch.setattr(contents, "merged", lambda _, tensors: dict(list(tensors.items())[1:]))
    with pytest.raises(UserError, match=r"LlamaForCausalLM: model\.embed_tokens\.weight is missing"):
        train_here(content, "refused")
    assert not (tmp_path / "refused" / "metrics.jsonl").exists()


def test_an_adapter_that_peft_cannot_load_is_not_written(train_here, tmp_path, monkeypatch):
    content = recipe(save_source(tmp_path, "llama"), model={"lora": {"r": 2}})
    checkpoint = Checkpoint(locate_checkpoint(train_here(content).folder))
    monkeypatch.setattr(contents, "ADAPTER_PREFIX", "base_model.")
    with pytest.raises(RunError, match=r"peft would not load .*lora_A\.weight is unexpected"):
        Export(checkpoint)
    with pytest.raises(UserError, match="peft would not load"):
        train_here(content, "refused")
    assert not (tmp_path / "refused" / "metrics.jsonl").exists()


def test_a_weight_that_fp16_cannot_hold_is_not_written_as_infinity(train_here, tmp_path):
    content, file = save_source(tmp_path, "qwen3"), tmp_path / "qwen3" / "model.safetensors"
    weights = load_file(file)
    weights["model.layers.0.input_layernorm.weight"][3] = 1e5
    save_file(weights, file)
    with pytest.raises(RunError, match=r"input_layernorm\.weight reaches 1e\+05.*bf16"):
        train_here(recipe(content, export={"dtype": "fp16"}))
    assert not list((tmp_path / "run").glob("*final"))
    final = train_here(recipe(content, export={"dtype": "bf16"})).folder / "final"
    assert all(x.isfinite().all() for x in load_file(final / "model.safetensors").values())


@pytest.mark.parametrize("kind", ["MBartTokenizer", "MBart50Tokenizer"])
def test_mbart_starts_to_generate_as_it_was_trained(train_here, tmp_path, kind):
    content = save_source(tmp_path, "mbart", vocab_size=128)
    pieces = [
        (word, 0.0) for word in ("<s>", "<pad>", "</s>", "<unk>", *(f"▁{x}" for x in tiny_sources.WORDS[4:]))
    ]
    for file in (tmp_path / "mbart").glob("tokenizer*"):
        file.unlink()
    getattr(transformers, kind)(vocab=pieces).save_pretrained(tmp_path / "mbart")
    final = train_here(recipe(content, data={"src_lang": "en_XX", "tgt_lang": "fr_XX"})).folder / "final"
    model, tokenizer = load("mbart", final), transformers.AutoTokenizer.from_pretrained(final)
    batch = tokenizer(["a b"], text_target=["c"], return_tensors="pt")
    trained = model.prepare_decoder_input_ids_from_labels(batch.pop("labels"))[0].tolist()
    start = trained[: trained.index(tokenizer.convert_tokens_to_ids("fr_XX")) + 1]
    assert model.generate(**batch, max_new_tokens=4)[0, : len(start)].tolist() == start


def test_the_processor_and_the_tokenizer_are_the_sources(train_here, tmp_path):
    content, source = save_source(tmp_path, "llava"), tmp_path / "llava"
    images = transformers.CLIPImageProcessorPil(crop_size=8, size=8)
    transformers.LlavaProcessor(images, tiny_sources.tokenizer(), patch_size=4).save_pretrained(source)
    (source / "tokenizer.model").write_bytes(b"pieces")
    final = train_here(content).folder / "final"
    assert transformers.AutoProcessor.from_pretrained(final).patch_size == 4
    for name in ("processor_config.json", "tokenizer.model", "generation_config.json"):
        assert (final / name).read_bytes().strip() == (source / name).read_bytes().strip()


def edit(path, without=(), **values):
    content = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in without}
    path.write_text(json.dumps(content | values))
    return content | values


def test_a_tokenizer_gains_its_padding_and_nothing_of_how_it_was_called(train_here, tmp_path):
    content, source = save_source(tmp_path, "bert"), tmp_path / "bert"
    settings = edit(source / "tokenizer_config.json", without=["pad_token"])
    final = train_here(recipe(content, data={"seq_len": 3})).folder / "final"
    assert edit(final / "tokenizer_config.json") == settings | {"pad_token": "</s>"}
    assert edit(final / "tokenizer.json") == edit(source / "tokenizer.json")


def test_a_config_keeps_the_keys_that_older_tools_read(train_here, tmp_path):
    content = recipe(save_source(tmp_path, "llama"), export={"dtype": "fp16"})
    old = {"rope_theta": 5e5, "torch_dtype": "float32"}
    config = edit(tmp_path / "llama" / "config.json", without=["rope_parameters", "dtype"], **old)
    final = train_here(recipe(content, model={"args": {"rms_norm_eps": 0.1}})).folder / "final"
    assert edit(final / "config.json") == config | {"rms_norm_eps": 0.1, "torch_dtype": "float16"}


def test_a_source_in_bf16_comes_back_so_but_for_what_stays_in_fp32(train_here, tmp_path):
    content = save_source(tmp_path, "deepseek_v3", torch.bfloat16)
    steering = {"eval_every": 1, "best": {}, "ema": 0.9}
    run = train_here(recipe(content, export={"dtype": "source"}, train=steering))
    export(run.folder, run.folder / "by-hand", "--dtype=source")
    for name in ("final", "best", "ema", "by-hand"):
        tensors = load_file(run.folder / name / "model.safetensors")
        wide = {key.partition(".mlp.")[2] for key, x in tensors.items() if x.dtype != torch.bfloat16}
        assert wide == {"gate.e_score_correction_bias", "gate.weight"}
        assert load("deepseek_v3", run.folder / name).dtype == torch.bfloat16


def test_a_source_with_the_names_of_memory_keeps_them(train_here, tmp_path):
    content, file = save_source(tmp_path, "mixtral"), tmp_path / "mixtral" / "model.safetensors"
    save_file(stacked := {k: x.clone() for k, x in load("mixtral", file.parent).state_dict().items()}, file)
    assert load_file(train_here(content).folder / "final" / "model.safetensors").keys() == stacked.keys()


@pytest.mark.parametrize("name", ["mixtral", "qwen3_vl_moe", "nomic_bert"])
def test_any_range_of_a_converted_tensor_is_what_save_pretrained_writes(tmp_path, name):
    save_source(tmp_path, name)
    state, reads = load(name, tmp_path / name).state_dict(), []

    def lazy(tensor):
        def read(start, stop):
            reads.append((tensor.dim(), stop - start, tensor[0].numel()))
            return tensor.reshape(-1)[start:stop]

        return LazyTensor(tensor.shape, tensor.dtype, read)

    stock = StockClass.named_in(json.loads((tmp_path / name / "config.json").read_bytes()), torch.float32)
    saved = stock.as_saved({key: lazy(x) for key, x in state.items()}, {}, {}, None)
    expected = load_file(tmp_path / name / "model.safetensors")
    assert saved.keys() == expected.keys()
    for key, tensor in saved.items():
        size = tensor.shape.numel()
        pieces = [tensor.read(start, min(start + 50, size)) for start in range(0, size, 50)]
        assert torch.equal(torch.cat(pieces), expected[key].flatten()), key
    assert all(length <= 2 * expert for dim, length, expert in reads if dim == 3)


def test_the_card_has_the_facts_and_nothing_private(train_here, tmp_path):
    run = train_here(content := save_source(tmp_path, "bert"))
    card = (run.folder / "final" / "README.md").read_text()
    facts = yaml.safe_load("\n".join(line for line in card.splitlines() if line.startswith("    ")))
    assert (facts["base"], facts["task"], facts["data"]) == ("bert", "classification", ["rows.jsonl"])
    assert (facts["steps"], facts["optimizer.lr"], facts["batch.train_batch_size"]) == (1, 0.01, 4)
    assert facts["eval_loss"] == pytest.approx(run.column("eval_loss")[0], rel=1e-5)
    assert str(tmp_path) not in card
    content = save_source(tmp_path, "llama")
    content["data"] = {
        "factory": f"{__file__}:private",
        "args": {"url": "db://me:hunter22@db", "root": "rows"},
    }
    card = (train_here(content, "private").folder / "final" / "README.md").read_text()
    assert "test_exports.py:private" in card
    assert not any(text in card for text in ("hunter22", "db://", str(Path(__file__).parent)))


def private(split, url, root):
    return tiny_sources.samples(split)


@pytest.mark.parametrize("name", ["tied", "experts"])
def test_an_export_of_the_last_release_still_opens(train_here, world, tmp_path, name):
    folder = FIXTURES / "export-1" / name
    loss, tokens = (
        json.loads((folder.parent / "eval-losses.json").read_text())[name],
        FIXTURES / "format-1" / "tokens.npy",
    )
    content = {
        "model": {"hf": str(folder), "pretrained": False, "init_from": str(folder)},
        "data": {
            "format": "tokens",
            "train": str(tokens),
            "eval": str(tokens),
            "seq_len": 6,
            "tokenizer": "bytes",
        },
        "batch": {"train_batch_size": 4},
        "optimizer": {"name": "sgd", "lr": 1e-12},
        "train": {"steps": 1},
    }
    assert train_here(content).column("eval_loss") == pytest.approx([loss], abs=1e-5)
    plan = plan_recipe(write_recipe(tmp_path, content), [], detect_ranks(1))
    assert evaluate_saved(plan, world, folder)["eval_loss"] == pytest.approx(loss, abs=1e-5)
    written, writer = [], open_language_model(folder, None)
    writer.load()
    writer.write(Prefix([5, 6]), Generation(3), lambda token: bool(written.append(token)))
    theirs = load("llama", folder).generate(torch.tensor([[5, 6]]), max_new_tokens=3, do_sample=False)
    assert written == theirs[0, 2:].tolist()


def test_an_adapter_of_the_last_release_still_opens(train_here, world, tmp_path):
    folder, tokens = FIXTURES / "export-1" / "adapter", str(FIXTURES / "format-1" / "tokens.npy")
    loss = json.loads((folder.parent / "eval-losses.json").read_text())["adapter"]
    content = {
        "model": {"hf": str(FIXTURES / "format-1" / "llama")},
        "data": {"format": "tokens", "train": tokens, "eval": tokens, "seq_len": 6, "tokenizer": "bytes"},
        "batch": {"train_batch_size": 4},
        "optimizer": {"name": "sgd", "lr": 1e-12},
        "train": {"steps": 1},
    }
    merged = train_here(recipe(content, model={"init_from": str(folder)}), "merged")
    assert merged.column("eval_loss") == pytest.approx([loss], abs=1e-5)
    content["model"]["lora"] = {"r": 2, "target_modules": ["q_proj", "down_proj"]}
    plan = plan_recipe(write_recipe(tmp_path, content), [], detect_ranks(1))
    assert evaluate_saved(plan, world, folder)["eval_loss"] == pytest.approx(loss, abs=1e-5)
    assert train_here(content).column("eval_loss") != pytest.approx([loss], abs=1e-3)


def test_a_checkpoint_of_an_earlier_release_is_exported_with_the_usual_names(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1" / "experts", tmp_path / "run")
    export(run, tmp_path / "out")
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.3.w3.weight" in stored
    assert "lm_head.weight" not in stored
    checkpoint = Checkpoint(locate_checkpoint(run))
    expected = {
        name: checkpoint.read_weight(first) for name, first in checkpoint.manifest.model.stored_as.items()
    }
    assert largest_gap(weights_in(tmp_path / "out"), expected) == 0


@pytest.mark.slow
def test_three_ranks_write_what_one_process_does_also_in_several_files(tmp_path):
    content = recipe(
        save_source(tmp_path, "mixtral", intermediate_size=704),
        batch={"micro_batch_size": 1, "uneven": True},
        train={"steps": 2},
        export={"dtype": "bf16"},
    )
    legs = {
        "stopped": recipe(
            content, backend=BACKENDS["fsdp"], output_dir=str(tmp_path / "run"), options={"stop_after": 1}
        ),
        "run": recipe(content, backend=BACKENDS["ddp"]),
    }
    run = train_all(tmp_path, 3, legs)["run"]
    assert run.error is None
    export(run.folder, tmp_path / "parts", "--dtype=bf16", "--max-file-size=50kB")
    assert len(list((tmp_path / "parts").glob("model-*"))) > 2
    assert largest_gap(load("mixtral", tmp_path / "parts").state_dict(), run.weights) == 0
    assert loss_of("mixtral", load("mixtral", run.folder / "final").float(), None) == pytest.approx(
        run.column("eval_loss")[-1], rel=0.02
    )


def verified(content, world, tmp_path, capsys):
    plan = plan_recipe(write_recipe(tmp_path, content), [], detect_ranks(1))
    return verify_backends(plan, world, 1, ["ddp"]), capsys.readouterr().out


@pytest.mark.slow
def test_verify_loads_an_embedder_in_a_fresh_process(world, tmp_path, capsys):
    pytest.importorskip("sentence_transformers")
    is_sound, output = verified(save_source(tmp_path, "xlm-roberta"), world, tmp_path, capsys)
    assert is_sound
    assert "export: ok; in sentence-transformers" in output


@pytest.mark.slow
def test_verify_fails_if_peft_computes_something_else(world, tmp_path, capsys, monkeypatch):
    finish = Export.finish

    def with_half_the_scale(self, target):
        finish(self, target)
        settings = json.loads((path := target / "adapter_config.json").read_bytes())
        path.write_text(json.dumps(settings | {"lora_alpha": settings["lora_alpha"] / 2}))

    monkeypatch.setattr(Export, "finish", with_half_the_scale)
    content = recipe(save_source(tmp_path, "llama"), model={"lora": {"r": 2}})
    is_sound, output = verified(content, world, tmp_path, capsys)
    assert not is_sound
    assert "export: MISMATCH; in peft, its outputs are" in output


def other_source(folder, kind, **settings):
    """In the place of the tiny Llama, and so with its recipe."""
    content = save_source(folder, "llama")
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "llama")
    return content


def test_a_config_may_hold_an_infinity(train_here, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_heads": 2, "head_dim": 8, "chunk_size": 4}
    run = train_here(
        other_source(tmp_path, "mamba2", **tiny_sources.TOKENS, **sizes, state_size=4, n_groups=1)
    )
    model = load("llama", run.folder / "final")
    assert model.config.time_step_limit[1] == float("inf")
    assert_gives_the_runs_loss("llama", model, run)


def test_an_adapter_whose_names_peft_would_change_is_refused(train_here, tmp_path):
    sizes = tiny_sources.EXPERTS | {"shared_expert_intermediate_size": 8, "num_hidden_layers": 2}
    content = other_source(tmp_path, "laguna", **sizes)
    with pytest.raises(UserError, match=r"misreads the name .*shared_experts.*target_modules"):
        train_here(recipe(content, model={"lora": {"r": 2}}), "refused")
    run = train_here(recipe(content, model={"lora": {"r": 2, "target_modules": ["q_proj", "v_proj"]}}))
    model = peft.PeftModel.from_pretrained(load("llama", tmp_path / "llama"), run.folder / "final")
    assert_gives_the_runs_loss("llama", model, run)
