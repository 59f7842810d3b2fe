"""Tagging and multi-label classification, against transformers' own losses on whole batches."""

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from sklearn import metrics

from shardtrain.tasks.token_classification import TokenClassification
from tests.support import supervised as tiny
from tests.support.oracle import assert_matches
from tests.support.ranks import BACKENDS, recipe, train_all
from tests.support.supervised import CLASSES, write_rows
from tests.tasks.test_supervised import EVAL, TEXT, TRAIN, case, encoded, loss_of

TAGGER = transformers.AutoModelForTokenClassification
TAGS = ["B-PET", "I-PET", "O"]
RUNS = [f"{name}-{how}" for name in ("tagging", "multi_label") for how in ("fsdp", "zero3", "resumed")]


def with_files(folder, data_format, row_of):
    splits = {"train": TRAIN, "eval": EVAL}
    files = {name: write_rows(folder / f"{name}.jsonl", list(map(row_of, splits[name]))) for name in splits}
    return {"format": data_format} | files


def tagging(folder):
    def row_of(row):
        words = [word.replace("big", "big,cat") for word in row["text"].split()]  # which makes three tokens
        return {"tokens": words, "tags": [TAGS[len(word) % 3] for word in words]}

    def encode(some):
        rows = list(map(row_of, some))
        options = {"is_split_into_words": True, "padding": True, "return_tensors": "pt"}
        batch = tiny.tokenizer()([row["tokens"] for row in rows], **options)
        labels = torch.full_like(batch["input_ids"], -100)
        for index, row in enumerate(rows):
            for word, tag in enumerate(row["tags"]):
                labels[index, batch.word_to_tokens(index, word).start] = TAGS.index(tag)
        return {**batch, "labels": labels}

    data = with_files(folder, "tagged", row_of)
    return case(
        folder, TAGGER, lambda: tiny.bert("TokenClassification", num_labels=3), tiny.tokenizer(), data, encode
    )


def multi_label(folder):
    def row_of(row):
        return {"text": row["text"], "label": CLASSES[len(row["second"]) % 4 :]}

    def encode(some):
        flags = [[name in row_of(row)["label"] for name in CLASSES] for row in some]
        return encoded(tiny.tokenizer(), some, "text") | {"labels": torch.tensor(flags).float()}

    data = with_files(folder, "labelled", row_of)
    return case(folder, TEXT, lambda: tiny.bert(num_labels=3), tiny.tokenizer(), data, encode)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {kind.__name__: kind(tmp_path_factory.mktemp(kind.__name__)) for kind in (tagging, multi_label)}


@pytest.fixture(scope="module")
def runs(cases, tmp_path_factory):
    folder, recipes = tmp_path_factory.mktemp("runs"), {}
    for run in RUNS:
        name, how = run.split("-")
        content = recipe(cases[name].recipe, backend=BACKENDS.get(how, BACKENDS["ddp"]))
        if how == "resumed":
            pause = {"output_dir": str(folder / run), "options": {"stop_after": 2}}
            recipes[f"{name}-paused"], content = content | pause, content | {"backend": BACKENDS["zero2"]}
        recipes[run] = content
    return train_all(folder, 3, recipes)


@pytest.mark.slow
@pytest.mark.parametrize("which", RUNS)
def test_three_ranks_match_transformers_own_loss(cases, runs, which):
    assert_matches(runs[which], cases[which.partition("-")[0]].expected()[0])


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize(("name", "classes"), [("tagging", TAGS), ("multi_label", CLASSES)])
def test_the_export_is_the_trained_model_and_names_its_classes(cases, train_here, name, classes, lora):
    made = cases[name]
    run = train_here(recipe(made.recipe, model={"lora": lora}))
    model = made.auto.from_pretrained(run.folder / "final")
    assert list(model.config.id2label.values()) == classes
    assert loss_of(model, made.held_out) == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


@pytest.mark.slow
def test_the_f1_of_several_labels_is_that_of_all_held_out_samples(cases, runs):
    made, run = cases["multi_label"], runs["multi_label-fsdp"]
    pair = made.held_out["labels"].bool(), made.expected()[1] > 0
    assert run.column("eval_f1") == [pytest.approx(metrics.f1_score(*pair, average="micro"))]
    assert run.column("eval_macro_f1") == [pytest.approx(metrics.f1_score(*pair, average="macro"))]
    assert run.column("eval_accuracy") == [pytest.approx(metrics.accuracy_score(*pair))]


@pytest.mark.slow
def test_the_f1_of_entities_is_that_of_all_held_out_samples(cases, runs):
    pytest.importorskip("seqscore")
    made = cases["tagging"]
    labels, predicted = made.held_out["labels"], made.expected()[1].argmax(-1)
    whole = TokenClassification(tiny.bert("TokenClassification", id2label=dict(enumerate(TAGS))))
    for name, value in whole.score(predicted, labels, labels != -100).items():
        assert runs["tagging-zero3"].column(f"eval_{name}") == [pytest.approx(value)] and 0 < value < 1


@pytest.mark.parametrize(
    ("right", "found", "f1"),
    [
        ("B-X I-X O B-Y", "B-X O O B-Y", 1 / 2),  # a part of an entity is wrong
        ("B-X I-X O B-Y", "I-X I-X O I-Y", 1),  # conlleval takes a stray I for a B
        ("B-X B-X O O", "B-X I-X O O", 0),
        ("B-X E-X S-X S-Y", "B-X E-X I-X O", 4 / 5),
        ("B-X L-X U-X U-X", "B-X L-X B-X L-X", 2 / 5),
        ("PER PER O LOC", "PER PER LOC LOC", 1 / 2),
        ("NOUN VERB NOUN X", "NOUN NOUN NOUN X", (4 / 5 + 0 + 1) / 3),  # no entities: the mean over the tags
    ],
)
def test_an_entity_counts_only_when_whole_in_any_scheme(right, found, f1):
    pytest.importorskip("seqscore")
    tags = sorted({*right.split(), *found.split()})
    task = TokenClassification(tiny.bert("TokenClassification", id2label=dict(enumerate(tags))))
    predicted, labels = (torch.tensor([list(map(tags.index, side.split()))]) for side in (found, right))
    assert task.score(predicted, labels, labels >= 0)["f1"] == pytest.approx(f1)
