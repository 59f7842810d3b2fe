"""The model that is trained is the one that transformers loads from the same files."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.errors import UserError
from shardtrain.hf.blueprint import hf_blueprint
from shardtrain.inference.language_model import open_language_model
from shardtrain.inference.scoring import evaluate_saved
from shardtrain.models import build
from tests.support.ranks import BACKENDS, recipe, train_all, write_recipe

transformers, tokenizers, peft = map(pytest.importorskip, ("transformers", "tokenizers", "peft"))

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", "user", "assistant", *"abcdefghi"]
TEXT = "a b c d e f g h i"
IDS = torch.arange(7, 16)[None]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = SIZES | {"vocab_size": 16, "initializer_range": 0.3, "pad_token_id": 0}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
BART = {"vocab_size": 16, "d_model": 16, "init_std": 0.3, "dropout": 0.0, "pad_token_id": 0} | {
    f"{half}_{key}": 2 for half in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")
}
BERT = ENCODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
SECTIONS = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [2, 1, 1],
    "partial_rotary_factor": 1.0,
}
QWEN = {"text_config": DECODER | {"rope_parameters": SECTIONS}, "vision_config": QWEN_VISION}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}
MULTIMODAL = {
    "gemma3": {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 1},
    "llava": {"text_config": DECODER, "vision_config": VISION},
    "mistral3": {"text_config": DECODER, "vision_config": VISION},
    "qwen2_5_vl": QWEN,
    "qwen3_vl": QWEN | {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}},
    "qwen3_5": QWEN | {"text_config": QWEN["text_config"] | LINEAR},
}
WHOLE = transformers.AutoModelForImageTextToText


def saved(folder, auto_class, model_type, **settings):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(settings))  # a config writes in the mappings that it is given
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    model.save_pretrained(folder / "base")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token", "mask_token"), WORDS, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names).save_pretrained(folder / "words")
    return model


def on(folder, rows, data_format, **data):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": {"hf": str(folder / "base")},
        "data": {"format": data_format, "train": str(path), "tokenizer": str(folder / "words"), **data},
        "batch": {"train_batch_size": len(rows)},
        "optimizer": {"lr": 0.01},
        "train": {"steps": 2},
    }


def on_text(folder):
    IDS[0].numpy().astype("uint16").tofile(path := folder / "ids.bin")
    return recipe(on(folder, [{}], "tokens", seq_len=8), data={"train": str(path)})


def loss_of(model):
    return model(IDS, labels=IDS).loss.item()


def altered(folder, change):
    tensors = load_file(path := folder / "base" / "model.safetensors")
    change(tensors)
    save_file(tensors, path, {"format": "pt"})
    return tensors


def scored(world, folder, content, weights):
    content = recipe(content, data={"eval": content["data"]["train"]})
    plan = plan_recipe(write_recipe(folder, content, "scored"), [], detect_ranks(1))
    return evaluate_saved(plan, world, weights)["eval_loss"]


def newest(run):
    return max((run.folder / "checkpoints").glob("step-*"))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_model_trains_on_text_and_keeps_its_towers(model_type, train_here, world, tmp_path):
    model = saved(tmp_path, WHOLE, model_type, **MULTIMODAL[model_type])
    run = train_here(content := on_text(tmp_path))
    assert run.column("loss")[0] == pytest.approx(loss_of(model), rel=1e-5)
    assert not [name for name in Checkpoint(newest(run)).manifest.model.shapes if "vis" in name]
    exported, report = type(model).from_pretrained(run.folder / "final", output_loading_info=True)
    assert not any(report.values())
    for name, weight in model.named_parameters():
        is_text = "language_model" in name or "lm_head" in name
        assert is_text or torch.equal(exported.get_parameter(name), weight), name
    assert loss_of(exported) < loss_of(model)
    assert scored(world, tmp_path, content, run.folder / "final") == pytest.approx(
        loss_of(exported), rel=1e-5
    )


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_default_lora_adapts_the_language_model_alone(model_type, train_here, world, tmp_path):
    model = saved(tmp_path, WHOLE, model_type, **MULTIMODAL[model_type])
    content = recipe(on_text(tmp_path), model={"lora": {"r": 2}, "freeze": ["model.vis*"]})
    train_here(content, stop_after=1)
    run = train_here(content)
    checkpoint = Checkpoint(newest(run))
    assert all(".language_model." in layer for layer in checkpoint.manifest.model.adapters)
    assert checkpoint.carried()
    assert not list(checkpoint.path.rglob("carried.*"))  # they are in the base's files
    adapted = peft.PeftModel.from_pretrained(model, run.folder / "final")
    assert {name.removeprefix("base_model.model.") for name in adapted.targeted_module_names} == set(
        checkpoint.manifest.model.adapters
    )
    assert scored(world, tmp_path, content, run.folder / "final") == pytest.approx(loss_of(adapted), rel=1e-5)


@pytest.mark.parametrize(("model_type", "lora"), [("gemma3", {"r": 2}), ("qwen3_5", None)])
def test_a_run_that_held_the_auto_class_goes_on(model_type, lora, train_here, world, tmp_path, monkeypatch):
    saved(tmp_path, WHOLE, model_type, **MULTIMODAL[model_type])
    content = recipe(on_text(tmp_path), model={"lora": lora})
    with monkeypatch.context() as earlier:
        earlier.setattr(build, "hf_blueprint", lambda *given, **_: hf_blueprint(*given[:4], as_recorded=True))
        losses = train_here(content, "unbroken").column("loss")
        stopped = newest(train_here(content, stop_after=1))
    assert scored(world, tmp_path, content, stopped) == pytest.approx(losses[1], rel=1e-5)
    assert train_here(content).column("loss") == losses


@pytest.mark.slow
def test_towers_outlast_a_resume_on_other_ranks_and_the_loss_of_their_files(train_here, tmp_path):
    model = saved(tmp_path, WHOLE, "llava", **MULTIMODAL["llava"])
    content = recipe(
        on_text(tmp_path), data={"seq_len": 4}, batch={"train_batch_size": 2}, train={"steps": 3}
    )
    expected = train_here(content, "unbroken").weights
    train_here(content, stop_after=1)
    (tmp_path / "base" / "model.safetensors").unlink()
    legs = {
        name: recipe(
            content, backend=BACKENDS[name], output_dir=str(tmp_path / "run"), options={"stop_after": stop}
        )
        for name, stop in (("fsdp", 2), ("zero3", None))
    }
    torch.testing.assert_close(train_all(tmp_path, 2, legs)["zero3"].weights, expected, atol=1e-4, rtol=0)
    assert len(expected) == len(model.state_dict())


def quantize(tensors):
    weight = tensors[name := "model.layers.0.mlp.up_proj.weight"]
    tensors[name], tensors[f"{name}_scale"] = (weight * 64).to(torch.float8_e4m3fn), torch.tensor(1 / 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (quantize, "would ignore, such as model.layers.0.mlp.up_proj.weight_scale"),
        (
            lambda tensors: tensors.update({"lm_head.bias": torch.ones(16)}),
            "would ignore, such as lm_head.bias",
        ),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks 1 weight .* lm_head.weight"),
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks 1 weight .* model.norm.weight"),
    ],
)
def test_files_with_a_tensor_too_many_or_too_few_are_refused(change, message, train_here, tmp_path):
    saved(tmp_path, transformers.AutoModelForCausalLM, "llama", **DECODER)
    altered(tmp_path, change)
    with pytest.raises(UserError, match=message):
        train_here(recipe(on_text(tmp_path), model={"args": {"attention_dropout": 0.1}}))


def test_other_tensors_reach_the_export_unless_the_recipe_removes_their_layer(train_here, world, tmp_path):
    saved(tmp_path, transformers.AutoModelForCausalLM, "llama", **DECODER)
    stored = altered(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.rand(3, 2).bfloat16()}))
    run = train_here(content := recipe(on_text(tmp_path), model={"args": {"num_hidden_layers": 1}}))
    assert run.weights.keys() == {key for key in stored if ".layers.1." not in key}
    torch.testing.assert_close(run.weights["mtp.fc.weight"], stored["mtp.fc.weight"].float(), rtol=0, atol=0)
    (writer := open_language_model(run.folder, None)).load()
    assert scored(world, tmp_path, content, run.folder / "final") == pytest.approx(loss_of(writer.module))


def test_an_encoder_decoder_is_not_cut_down_to_a_causal_model(train_here, tmp_path):
    saved(tmp_path, transformers.AutoModelForSeq2SeqLM, "bart", **BART)
    with pytest.raises(UserError, match=r"would lose its encoder.*data.format: pairs"):
        train_here(on_text(tmp_path))


def test_a_decoder_that_sees_later_tokens_is_refused(train_here, tmp_path):
    sizes = {
        "vocab_size": 16,
        "hidden_size": 16,
        "num_decoder_layers": 1,
        "decoder_ffn_dim": 8,
        "init_std": 0.3,
    }
    model = saved(tmp_path, transformers.AutoModelForCausalLM, "prophetnet", **sizes)
    whole, start = (model(ids, use_cache=False).logits[:, :4] for ids in (IDS, IDS[:, :4]))
    assert not torch.allclose(whole, start, atol=1e-3)
    with pytest.raises(UserError, match="each token sees those after it"):
        train_here(on_text(tmp_path))


def logits_of(model, texts):
    return model(torch.tensor([[WORDS.index(word) for word in text.split()] for text in texts])).logits


def test_a_reranker_keeps_its_head_under_a_binary_cross_entropy(train_here, tmp_path):
    model = saved(tmp_path, transformers.AutoModelForSequenceClassification, "bert", **BERT, num_labels=1)
    labels = {"a b": 1, "c d": 0, "e f": 1}
    run = train_here(on(tmp_path, [{"text": text, "label": x} for text, x in labels.items()], "labelled"))
    expected = F.binary_cross_entropy_with_logits(logits_of(model, labels)[:, 0], torch.tensor([1.0, 0, 1]))
    assert run.column("loss")[0] == pytest.approx(expected.item(), rel=1e-5)
    assert run.weights["classifier.weight"].shape == (1, 16)


@pytest.mark.parametrize("through", ["hf", "init_from", "eval"])
def test_a_classifiers_rows_are_mapped_by_their_names(through, train_here, world, tmp_path):
    classes = {"a b": "up", "c d": "down", "e f": "level"}
    names = dict(enumerate(classes.values()))
    model = saved(tmp_path, transformers.AutoModelForSequenceClassification, "bert", **BERT, id2label=names)
    content = on(tmp_path, [{"text": text, "label": x} for text, x in classes.items()], "labelled")
    if through != "hf":
        content["model"] = {"architecture": "bert", "args": BERT}
    if through == "init_from":
        content["model"]["init_from"] = str(tmp_path / "base")
    is_scored = through == "eval"
    loss = (
        scored(world, tmp_path, content, tmp_path / "base")
        if is_scored
        else train_here(content).column("loss")[0]
    )
    assert loss == pytest.approx(F.cross_entropy(logits_of(model, classes), torch.arange(3)).item(), rel=1e-5)


CHAT = [{"messages": [{"role": "user", "content": "a <new> b"}, {"role": "assistant", "content": "c"}]}]
GROWING = {
    "bart": (transformers.AutoModelForSeq2SeqLM, BART, "pairs", [{"source": "a <new>", "target": "b <new>"}]),
    "marian": (
        transformers.AutoModelForSeq2SeqLM,
        BART
        | {"decoder_start_token_id": 0, "decoder_vocab_size": 16, "share_encoder_decoder_embeddings": False},
        "pairs",
        [{"source": "a <new>", "target": "b <new>"}],
    ),
    "roberta": (transformers.AutoModelForMaskedLM, BERT, "text", [{"text": f"{TEXT} <new> " * 9}]),
    "llava": (WHOLE, MULTIMODAL["llava"], "text", [{"text": f"{TEXT} " * 9}]),  # which never uses the token
}


@pytest.mark.parametrize("model_type", GROWING)
def test_any_kind_of_model_gets_a_row_for_a_special_token(model_type, train_here, tmp_path):
    auto_class, settings, data_format, rows = GROWING[model_type]
    model = saved(tmp_path, auto_class, model_type, **settings)
    content = on(tmp_path, rows, data_format, special_tokens=["<new>"], seq_len=32)
    task = {"name": "masked_lm"} if model_type == "roberta" else {}
    final = train_here(recipe(content, task=task, optimizer={"lr": 1e-9})).folder / "final"
    before, after = (x.get_input_embeddings().weight for x in (model, auto_class.from_pretrained(final)))
    torch.testing.assert_close(after, torch.cat([before, before.mean(0, keepdim=True)]))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(final)
    assert tokenizer.encode("a<new>", add_special_tokens=False) == [7, 16]


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("chatml", "<|im_start|>user\na <new> b<|im_end|>\n<|im_start|>assistant\n"),
        (
            "llama3",
            "<s><|start_header_id|>user<|end_header_id|>\n\na <new> b<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_a_standard_chat_template_brings_its_tokens(name, prompt, train_here, tmp_path):
    saved(tmp_path, transformers.AutoModelForCausalLM, "llama", **DECODER | {"vocab_size": 24})  # spare rows
    content = on(tmp_path, CHAT, "chat", chat_template=name, special_tokens=["<new>"])
    run = train_here(recipe(content, model={"lora": {"r": 2}}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder / "final")
    assert (
        tokenizer.apply_chat_template(CHAT[0]["messages"][:1], add_generation_prompt=True, tokenize=False)
        == prompt
    )
    end = tokenizer.convert_tokens_to_ids("<|im_end|>" if name == "chatml" else "<|eot_id|>")
    assert end >= len(WORDS)
    assert end in transformers.GenerationConfig.from_pretrained(newest(run) / "assets").eos_token_id
    assert {"lm_head.weight", "model.embed_tokens.weight"} <= set(Checkpoint(newest(run)).manifest.trained)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"hf": "org/model", "args": {"revision": "v1"}}, r"revision is for loading \(use model.revision\)"),
        ({"hf": "org/model", "args": {"subfolder": "small"}}, "subfolder is for loading"),
        ({"hf": ".", "revision": "v1"}, "model.revision: expected only with a hub id"),
    ],
)
def test_a_loading_argument_that_would_not_apply_is_refused(model, message, tmp_path):
    with pytest.raises(UserError, match=message):
        plan_recipe(write_recipe(tmp_path, on_text(tmp_path) | {"model": model}), [], detect_ranks(1))
