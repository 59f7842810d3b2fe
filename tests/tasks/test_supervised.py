"""classification, masked_lm and seq2seq, against transformers' own losses on whole batches."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch

pytest.importorskip("transformers")

import peft
import transformers
from sklearn import metrics

from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import BatchLayout, Feed
from shardtrain.errors import UserError
from shardtrain.tasks.classification import Classification
from shardtrain.training.inputs import open_recipe_data
from tests.support import supervised as tiny
from tests.support.oracle import assert_matches
from tests.support.ranks import BACKENDS, recipe, shardtrain, train_all, write_recipe
from tests.support.supervised import BATCH, CLASSES, HELD_OUT, ROWS, class_ids, recipe_for, saved, write_rows

TRAIN, EVAL = tiny.rows(ROWS, 0), tiny.rows(HELD_OUT, 1)
FACTORIES = tiny.__file__
TEXT, IMAGES = transformers.AutoModelForSequenceClassification, transformers.AutoModelForImageClassification
LORA = {"r": 2, "alpha": 4}


@dataclass
class Case:
    recipe: dict
    auto: Any
    model: Any
    batches: list
    held_out: dict

    def expected(self):
        return tiny.trained(self.model(), self.batches, self.held_out)


def case(folder, auto, model, preprocessing, data, encode, train=TRAIN, held_out=EVAL):
    content = recipe_for({"hf": saved(folder / "model", model(), preprocessing)}, data)
    batches = [encode(some) for some in (train[:BATCH], train[BATCH:], train[:BATCH])]
    return Case(content, auto, model, batches, encode(held_out))


def tables(folder, data_format, suffix, **columns):
    files = {
        name: write_rows(folder / f"{name}{suffix}", table, **columns)
        for name, table in (("train", TRAIN), ("eval", EVAL))
    }
    return {"format": data_format} | files


def encoded(tokenizer, some, *fields, **options):
    texts = ([row[field] for row in some] for field in fields)
    return dict(tokenizer(*texts, padding=True, return_tensors="pt", **options))


def texts(folder):
    data, words = tables(folder, "labelled", ".csv", text="text", label="label"), tiny.tokenizer()
    return case(
        folder,
        TEXT,
        lambda: tiny.bert(num_labels=3),
        words,
        data,
        lambda some: encoded(words, some, "text") | {"labels": class_ids(some)},
    )


def regression_on_pairs(folder):
    data = tables(folder, "labelled", ".parquet", a="text", b="second", score="score")
    data |= {"text_field": "a", "text_pair_field": "b", "label_field": "score", "seq_len": 12}

    def encode(some):
        inputs = encoded(tiny.tokenizer(), some, "text", "second", truncation=True, max_length=12)
        return inputs | {"labels": torch.tensor([row["score"] for row in some])}

    return case(
        folder, TEXT, lambda: tiny.bert(num_labels=1, initializer_range=0.05), tiny.tokenizer(), data, encode
    )


def decoder_without_padding(folder):
    data, words = tables(folder, "labelled", ".jsonl", text="text", label="label"), tiny.tokenizer(False)
    words.pad_token = words.eos_token
    made = case(
        folder,
        TEXT,
        tiny.llama,
        tiny.tokenizer(False),
        data,
        lambda some: encoded(words, some, "text") | {"labels": class_ids(some)},
    )
    made.model = lambda: TEXT.from_pretrained(folder / "model", pad_token_id=words.pad_token_id)
    return made


def images(folder):
    train, held_out = tiny.write_images(folder / "a", ROWS, 0), tiny.write_images(folder / "b", HELD_OUT, 1)
    data = {"format": "images", "train": str(folder / "a"), "eval": str(folder / "b")}

    def encode(some):
        return {
            **tiny.processor()([row["image"] for row in some], return_tensors="pt"),
            "labels": class_ids(some),
        }

    return case(folder, IMAGES, tiny.vit, tiny.processor(), data, encode, train, held_out)


def seq2seq(folder):
    data, words = tables(folder, "pairs", ".jsonl", source="text", target="second"), tiny.tokenizer()

    def encode(some):
        labels = encoded(words, some, "second")["input_ids"]
        inputs = encoded(words, some, "text", return_token_type_ids=False)
        return inputs | {"labels": labels.masked_fill(labels == 0, -100)}

    return case(folder, transformers.AutoModelForSeq2SeqLM, tiny.t5, words, data, encode)


def masked_lm(folder):
    """The masks are those that one rank draws for whole batches. The data's tests check them."""
    data = tables(folder, "text", ".jsonl", text="text") | {"seq_len": 7}
    model = {"hf": saved(folder / "model", tiny.bert("MaskedLM"), tiny.tokenizer())}
    content = recipe_for(model, data, task={"name": "masked_lm", "mask_probability": 0.4})
    parsed = Recipe.model_validate(content | {"output_dir": "unused"})
    samples = open_recipe_data(parsed)
    feed = Feed(samples, parsed.data, BatchLayout(BATCH, 99, 0, 1), seed=0, device="cpu", epochs=2)
    batches = [step.micro_batches[0].data for step in feed.train()][: tiny.STEPS]
    auto = transformers.AutoModelForMaskedLM
    return Case(content, auto, lambda: tiny.bert("MaskedLM"), batches, next(feed.evaluation()).data)


KINDS = (texts, regression_on_pairs, decoder_without_padding, images, seq2seq, masked_lm)
TASKS = ("texts", "images", "seq2seq", "masked_lm")
FULL = [f"{name}-{how}" for name in TASKS for how in ("ddp", "fsdp", "zero3", "resumed")]
FULL += ["regression_on_pairs-zero3", "decoder_without_padding-fsdp"]
EXPORTS = [f"{name}-{how}" for name in TASKS for how in ("ddp", "lora")] + FULL[-2:]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {kind.__name__: kind(tmp_path_factory.mktemp(kind.__name__)) for kind in KINDS}


@pytest.fixture(scope="module")
def runs(cases, tmp_path_factory):
    folder, recipes = tmp_path_factory.mktemp("runs"), {}
    for run in dict.fromkeys(FULL + EXPORTS):
        name, how = run.split("-")
        content = recipe(cases[name].recipe, backend=BACKENDS.get(how, BACKENDS["fsdp"]))
        if how == "resumed":  # and by another engine
            pause = {"output_dir": str(folder / run), "options": {"stop_after": 2}}
            recipes[f"{name}-paused"], content = content | pause, content | {"backend": BACKENDS["zero2"]}
        recipes[run] = recipe(content, model={"lora": LORA}) if how == "lora" else content
    return train_all(folder, 2, recipes)


def loss_of(model, batch):
    with torch.no_grad():
        return model.eval()(**batch).loss.item()


@pytest.mark.slow
@pytest.mark.parametrize("which", FULL)
def test_two_ranks_match_transformers_own_loss(cases, runs, which):
    assert_matches(runs[which], cases[which.partition("-")[0]].expected()[0])


@pytest.mark.slow
@pytest.mark.parametrize("which", EXPORTS)
def test_the_export_loads_with_its_auto_class_and_is_the_trained_model(cases, runs, which):
    name = which.partition("-")[0]
    made, run = cases[name], runs[which]
    assert run.error is None
    model = made.auto.from_pretrained(run.folder / "final")
    assert loss_of(model, made.held_out) == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)
    assert loss_of(model, made.held_out) != pytest.approx(loss_of(made.model(), made.held_out), abs=1e-4)
    if name in ("texts", "decoder_without_padding", "images"):
        assert list(model.config.id2label.values()) == CLASSES
    if name == "images":
        assert list(transformers.AutoImageProcessor.from_pretrained(run.folder / "final").image_std) == [
            0.2,
            0.3,
            0.4,
        ]
    else:
        assert (
            transformers.AutoTokenizer.from_pretrained(run.folder / "final").pad_token_id
            == model.config.pad_token_id
        )


@pytest.mark.slow
def test_figures_are_those_of_all_held_out_samples(cases, runs):
    guessed, labels = cases["texts"].expected()[1].argmax(1), class_ids(EVAL)
    assert runs["texts-fsdp"].column("eval_accuracy") == [
        pytest.approx(metrics.accuracy_score(labels, guessed))
    ]
    assert runs["texts-fsdp"].column("eval_f1") == [
        pytest.approx(metrics.f1_score(labels, guessed, average="macro"))
    ]
    made, run = cases["regression_on_pairs"], runs["regression_on_pairs-zero3"]
    errors = made.expected()[1].flatten() - made.held_out["labels"]
    assert run.column("eval_mae") == [pytest.approx(errors.abs().mean().item(), abs=1e-5)]
    assert run.column("eval_rmse") == [pytest.approx(errors.square().mean().sqrt().item(), abs=1e-5)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [("texts", 2), ("masked_lm", 1), ("seq2seq", 1)])
def test_verify_holds_the_quicker_passes_to_the_plain_ones_with_dropout(cases, tmp_path, warm, name, ranks):
    dropout = {"dropout_rate" if name == "seq2seq" else "hidden_dropout_prob": 0.2}
    path = write_recipe(tmp_path, recipe(cases[name].recipe, model={"args": dropout}))
    status, output = shardtrain("verify", path, f"--nproc={ranks}", "--backend=fsdp", env=warm)
    assert status == 0 and "  ok\n" in output, output


def test_a_new_encoder_decoder_classifies_bytes(cases, train_here):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    run = train_here(recipe(cases["texts"].recipe, model={"hf": None, "architecture": "t5", "args": sizes}))
    words, model = (auto.from_pretrained(run.folder / "final") for auto in (transformers.AutoTokenizer, TEXT))
    batch = encoded(words, EVAL, "text") | {"labels": class_ids(EVAL)}
    assert loss_of(model, batch) == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


def test_lora_trains_a_new_head_and_pooler_as_peft_does(cases, train_here):
    made, encoder = cases["texts"], cases["masked_lm"].recipe["model"]["hf"]
    content = recipe(made.recipe, model={"hf": encoder, "lora": LORA})
    first = train_here(recipe(content, train={"steps": 1}, optimizer={"name": "sgd", "lr": 1e-30}), "first")
    run = train_here(content)
    assert "a new head starts from the seed: classifier" in run.log

    def with_adapter(folder):
        base = TEXT.from_pretrained(encoder, num_labels=3)
        return peft.PeftModel.from_pretrained(base, folder / "final" / "adapter", is_trainable=True)

    expected, _ = tiny.trained(with_adapter(first.folder), made.batches, made.held_out)
    assert run.column("loss") == pytest.approx(expected.losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(expected.grad_norms, abs=1e-5)
    for model in (with_adapter(run.folder), TEXT.from_pretrained(run.folder / "final")):
        assert loss_of(model, made.held_out) == pytest.approx(expected.eval_loss, abs=1e-5)


@pytest.mark.parametrize("lora", [None, LORA])
def test_a_factorys_transformers_model_is_exported_with_its_config(cases, train_here, lora):
    made = cases["texts"]
    model = {"hf": None, "factory": f"{FACTORIES}:bert", "args": {"num_labels": 3}, "lora": lora}
    run = train_here(recipe(made.recipe, model=model, data={"tokenizer": made.recipe["model"]["hf"]}))
    exported = TEXT.from_pretrained(run.folder / "final")
    assert list(exported.config.id2label.values()) == CLASSES
    assert loss_of(exported, made.held_out) == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_users_loss_reads_a_factorys_outputs_in_its_own_way(cases, train_here, outputs):
    model = {"hf": None, "factory": f"{FACTORIES}:vit", "args": {"labels": outputs}}
    model["loss"] = f"{FACTORIES}:one_hot_loss"
    run = train_here(recipe(cases["images"].recipe, model=model, data={"image_size": 8}))
    exported = transformers.AutoConfig.from_pretrained(run.folder / "final")
    assert exported.num_labels == outputs and exported.problem_type != "single_label_classification"


def test_lora_on_a_plain_module_changes_only_what_it_names(cases, train_here):
    made, lora = cases["texts"], LORA | {"modules_to_save": ["head"]}
    model = {"hf": None, "factory": f"{FACTORIES}:BagOfWords", "lora": lora}
    run = train_here(recipe(made.recipe, model=model, data={"tokenizer": made.recipe["model"]["hf"]}))
    torch.manual_seed(0)
    first = tiny.BagOfWords()
    changed = {
        name for name, value in first.state_dict().items() if not torch.equal(value, run.weights[name])
    }
    assert changed == {"mix.weight", "head.weight", "head.bias"}
    merged = peft.PeftModel.from_pretrained(first, run.folder / "final" / "adapter").merge_and_unload()
    torch.testing.assert_close(dict(merged.state_dict()), run.weights)


def test_a_head_of_other_classes_is_replaced_from_the_seed(cases, train_here, tmp_path):
    model = {"hf": saved(tmp_path / "ten", tiny.vit(labels=10), tiny.processor())}
    content = recipe(cases["images"].recipe, model=model, optimizer={"name": "sgd", "lr": 1e-30})
    one, same, other = (
        train_here(content | {"seed": seed}, name) for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert "in place of the 10 outputs" in one.log
    head, body = "classifier.weight", "vit.embeddings.cls_token"
    assert torch.equal(one.weights[head], same.weights[head]) and len(one.weights[head]) == 3
    assert not torch.equal(one.weights[head], other.weights[head])
    assert torch.equal(one.weights[body], tiny.vit(labels=10).state_dict()[body])


def test_a_head_that_knows_the_classes_in_another_order_keeps_their_meaning(cases, train_here, tmp_path):
    made, stored = cases["texts"], tiny.bert(id2label=dict(enumerate(["MIXED", "BAD", "GOOD"])))
    run = train_here(recipe(made.recipe, model={"hf": saved(tmp_path / "model", stored, tiny.tokenizer())}))
    batch = made.batches[0] | {"labels": (made.batches[0]["labels"] + 1) % 3}
    assert run.column("loss")[0] == pytest.approx(loss_of(stored, batch), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("seq2seq", "texts", "is not an encoder-decoder.*suits masked_lm"),
        ("masked_lm", "seq2seq", "is not a masked language model.*suits seq2seq"),
        ("images", "texts", "is not a model that can classify images"),
    ],
)
def test_a_task_that_does_not_fit_the_model_is_refused(cases, train_here, name, other, message):
    with pytest.raises(UserError, match=message):
        train_here(recipe(cases[name].recipe, model=cases[other].recipe["model"]))


def test_a_factorys_model_of_another_task_is_refused(cases, train_here):
    made = cases["masked_lm"]
    model = {"hf": None, "factory": f"{FACTORIES}:bert"}
    with pytest.raises(UserError, match="BertForSequenceClassification is not a masked language model"):
        train_here(recipe(made.recipe, model=model, data={"tokenizer": made.recipe["model"]["hf"]}))


def test_xlnet_classifies_at_each_texts_last_token(cases, train_here, tmp_path):
    sizes = {"d_model": 8, "d_inner": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    config = transformers.XLNetConfig(**sizes, vocab_size=18, num_labels=3)
    stored = saved(tmp_path / "model", TEXT.from_config(config), tiny.tokenizer())
    run = train_here(recipe(cases["texts"].recipe, model={"hf": stored}))
    batch = encoded(tiny.tokenizer(), EVAL, "text", padding_side="left") | {"labels": class_ids(EVAL)}
    exported = TEXT.from_pretrained(run.folder / "final")
    assert loss_of(exported, batch) == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


def test_a_model_without_a_table_of_tokens_classifies(cases, train_here, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CanineConfig(**sizes, num_hash_buckets=128, max_position_embeddings=128)
    config.downsampling_rate = 1
    stored = saved(tmp_path / "model", transformers.CanineModel(config), tiny.tokenizer())
    run = train_here(recipe(cases["texts"].recipe, model={"hf": stored}))
    assert list(TEXT.from_pretrained(run.folder / "final").config.id2label.values()) == CLASSES


def test_the_positions_that_roberta_skips_do_not_count_as_context(cases, train_here):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = {"hf": None, "architecture": "roberta", "args": sizes | {"max_position_embeddings": 14}}
    data = {"seq_len": 14, "tokenizer": cases["texts"].recipe["model"]["hf"]}
    with pytest.raises(UserError, match="at most 13 tokens, not 14"):  # the tokenizer pads with 0
        train_here(recipe(cases["texts"].recipe, model=model, data=data))


def test_both_heads_of_a_distilled_model_are_replaced(cases, train_here, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.DeiTConfig(**sizes, image_size=8, patch_size=4, num_labels=10)
    stored = saved(
        tmp_path / "model", transformers.DeiTForImageClassificationWithTeacher(config), tiny.processor()
    )
    weights = train_here(recipe(cases["images"].recipe, model={"hf": stored, "lora": LORA})).weights
    assert len(weights["cls_classifier.weight"]) == len(weights["distillation_classifier.weight"]) == 3


@pytest.mark.parametrize(("left_out", "warns"), [("bert.pooler.*", True), ("classifier.*", False)])
def test_a_start_from_a_head_for_other_classes_is_pointed_out(cases, train_here, tmp_path, left_out, warns):
    start = saved(tmp_path / "start", tiny.bert(id2label=dict(enumerate(["odd", "good", "bad"]))))
    run = train_here(recipe(cases["texts"].recipe, model={"init_from": start, "init_except": [left_out]}))
    assert ("is for odd, good, bad, not bad, good, mixed" in run.log) == warns


def test_marians_positions_are_neither_missed_nor_trained_beside_lora(cases, train_here, tmp_path):
    sizes = {
        f"{half}_{key}": 2
        for half in ("encoder", "decoder")
        for key in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.MarianConfig(
        **sizes, d_model=8, vocab_size=18, pad_token_id=0, decoder_start_token_id=0
    )
    stored = saved(tmp_path / "model", transformers.MarianMTModel(config), tiny.tokenizer())
    run = train_here(recipe(cases["seq2seq"].recipe, model={"hf": stored, "lora": LORA}))
    assert "random values" not in run.log
    assert peft.PeftConfig.from_pretrained(run.folder / "final").modules_to_save is None


@pytest.mark.parametrize(
    "args", [{"problem_type": "multi_label_classification"}, {"id2label": dict(enumerate(CLASSES[::-1]))}]
)
def test_arguments_that_the_data_would_overrule_are_refused(cases, train_here, args):
    with pytest.raises(UserError, match=f"model.args.{min(args)}: the data makes it"):
        train_here(recipe(cases["texts"].recipe, model={"args": args}))


def test_id2label_names_labels_that_are_ids(cases, train_here, tmp_path):
    numbered = [{"text": row["text"], "label": CLASSES.index(row["label"])} for row in TRAIN]
    data = {"train": write_rows(tmp_path / "ids.csv", numbered), "eval": None}
    names = dict(enumerate("zyx"))
    run = train_here(recipe(cases["texts"].recipe, model={"args": {"id2label": names}}, data=data))
    assert transformers.AutoConfig.from_pretrained(run.folder / "final").id2label == names


def test_one_output_means_regression_also_for_whole_numbers():
    model = tiny.bert(num_labels=1)
    batch = encoded(tiny.tokenizer(), TRAIN, "text") | {"labels": class_ids(TRAIN)}
    loss = Classification(model, None).loss(batch, ROWS)
    assert (loss.total / loss.units).item() == pytest.approx(loss_of(model, batch), abs=1e-5)
