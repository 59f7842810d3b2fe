"""`labelled`, `pairs`, masks and augmentation."""

import json

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.feed import BatchLayout, Feed
from shardtrain.data.opening import open_data
from shardtrain.data.preview import previews
from shardtrain.errors import UserError
from shardtrain.tasks import TASK_CLASSES
from tests.data.support import config_of
from tests.support import supervised as tiny


@pytest.fixture
def opened(tmp_path):
    """Takes the content of each file."""

    def open_files(data_format, train, held_out=None, suffix=".csv", task=None, **keys):
        for split, content in (("train", train), ("eval", held_out)):
            if content is not None:
                keys[split] = tmp_path / f"{split}{suffix}"
                keys[split].write_text(content, encoding="utf-8")
        config = config_of(format=data_format, **keys)
        task = TaskConfig(**task or {})
        reader = TASK_CLASSES[task.name].readers.get(data_format)
        return open_data(config, ModelConfig(), task, seed=0, reader=reader), config

    return open_files


def labels(samples):
    return [samples[index].label for index in range(len(samples))]


def shown(data, config):
    (preview,) = previews(data, config, 0, held_out=False, count=1)
    return "".join(f"«{text}»" if trained else text for text, trained in preview.runs)


def batches(data, config, seed=0, micro=99, rank=0, ranks=1):
    """Two epochs of one step each."""
    layout = BatchLayout(len(data.train), micro, rank, ranks)
    feed = Feed(data, config, layout, seed=seed, device=torch.device("cpu"), epochs=2)
    return [[micro.data for micro in step.micro_batches if micro.samples] for step in feed.train()], feed


def test_whole_numbers_keep_their_order_and_held_out_rows_get_the_training_ids(opened):
    data, _ = opened("labelled", "text,label\na,10\nb,2\nc,2.0\nd, 10 \n", "label,text\n2,e\n")
    assert data.classes == ["2", "10"] and labels(data.train) == [1, 0, 0, 1] and labels(data.eval) == [0]


@pytest.mark.parametrize(
    ("column", "regression", "expected"),
    [("1 2.5", None, [1.0, 2.5]), ("1 3", True, [1.0, 3.0]), ("0.5 1.5", False, [0, 1])],
)
def test_fractions_mean_regression_unless_the_recipe_says(opened, column, regression, expected):
    rows = "".join(f"a,{label}\n" for label in column.split())
    data, _ = opened("labelled", f"text,label\n{rows}", task={"regression": regression})
    assert list(map(repr, labels(data.train))) == list(map(repr, expected))


@pytest.mark.parametrize(
    ("rows", "held_out", "message"),
    [
        ("a,good\nb,\n", None, r"train.csv:3: 'label' is empty"),
        ("a,good\n ,bad\n", None, r"train.csv:3: 'text' is empty"),
        ("a,good\nb\n", None, r"train.csv:3: the row has no 'label'.*data.label_field"),
        ("a,0.5\nb,1\nc,n/a\n", None, r"train.csv:4: the label is 'n/a', among numbers"),
        ('a,"0,5"\nb,1\n', None, r"train.csv:2: .*with a point"),
        ("a,0.5\nb,NaN\n", None, r"train.csv:3: 'label' is empty"),
        ("a,[0]\nb,1\n", None, r"train.csv:2: the label is a list, and that of .*:3 is not"),
        ("a,good\nb,good\n", None, r"every row has the label 'good'"),
        ("", None, r"data.train: holds no row"),
        ("a,good\nb,bad\n", "c,bad\nd,goood\n", r"eval.csv:3: the label 'goood' is in no row.*good\?"),
        ("a,0\nb,1\n", "c,0.5\n", r"eval.csv:2: the label '0.5' is in no row"),
    ],
)
def test_a_bad_labelled_row_is_named_with_its_line(opened, rows, held_out, message):
    with pytest.raises(UserError, match=message):
        opened("labelled", f"text,label\n{rows}", held_out and f"text,label\n{held_out}")


def test_what_is_cut_unread_or_likely_mistyped_is_told_also_from_the_cache(tmp_path, warnings):
    (path := tmp_path / "a.csv").write_text(
        "text,label,weight\nabcdefg,yes,1\nb,no,1\nc,yes,1\nd,no,1\ne,so,1\n"
    )
    for _ in range(2):
        warnings.clear()
        open_data(config_of(format="labelled", train=path, seq_len=6), ModelConfig(), TaskConfig(), seed=0)
        for part in ("a.csv:6: no other row", "1 of 5 texts are cut", "not trained on: 'weight'"):
            assert part in "\n".join(warnings)


def test_a_class_label_column_keeps_its_names_and_ids_and_needs_every_label(tmp_path):
    import datasets

    names = ["entailment", "neutral", "unused", "contradiction"]
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))

    def with_labels(*ids, **task):
        table = datasets.Dataset.from_dict({"text": ["a"] * len(ids), "label": ids}, features)
        table.to_parquet(path := tmp_path / f"{len(ids)}.parquet")
        return open_data(config_of(format="labelled", train=path), ModelConfig(), TaskConfig(**task), seed=0)

    data = with_labels(3, 0, 1)
    assert data.classes == names and labels(data.train) == [3, 0, 1]
    on_the_hub = config_of(format="labelled", train=f"hf:{tmp_path}")
    assert open_data(on_the_hub, ModelConfig(), TaskConfig(), seed=0).classes == names
    assert labels(with_labels(3, 0, regression=True).train) == [3.0, 0.0]
    with pytest.raises(UserError, match="row 4: 'label' is -1, which marks a row without a label"):
        with_labels(3, 0, 1, -1)


def test_minus_one_among_ids_is_pointed_out(opened, warnings):
    opened("labelled", "text,label\n" + "a,0\nb,1\nc,-1\n" * 2)
    assert "train.csv:4: -1 is trained as a class" in "\n".join(warnings)


def test_two_spellings_of_one_accent_are_one_class(opened):
    data, _ = opened("labelled", "text,label\na,th\u00e9\nb,the\u0301\nc,eau\nd,eau\n")
    assert data.classes == ["eau", "thé"]


def test_a_labelled_pair_is_shown_with_its_class(opened):
    assert shown(*opened("labelled", "text,text_pair,label\nab,c,yes\nd,e,no\n")) == "<s>ab</s>c</s>\n«yes»"


@pytest.mark.parametrize(
    ("header", "keys"),
    [("source,target", {}), ("question,answer", {}), ("en,de", {"source_field": "en", "target_field": "de"})],
)
def test_pairs_are_found_by_their_fields_and_a_cut_one_keeps_its_end_token(opened, header, keys):
    pairs = opened("pairs", f"{header}\nab,cdefgh\n", source_prefix=">", seq_len=6, **keys)
    assert shown(*pairs) == "<s>>ab</s>\n«<s>cdef</s>»"


def test_a_dotted_name_reaches_into_a_column(opened, warnings):
    keys = {"source_field": "translation.en", "target_field": "translation.de"}
    pairs = opened("pairs", '{"translation": {"de": "ja", "en": "yes"}}\n', suffix=".jsonl", **keys)
    assert shown(*pairs) == "<s>yes</s>\n«<s>ja</s>»" and not warnings


@pytest.mark.parametrize(
    ("header", "cells"), [("negative_1,negative_2", "c,d"), ("negatives", '"[""c"", ""d""]"')]
)
def test_negatives_are_numbered_columns_or_a_list_in_a_cell(opened, header, cells):
    pairs = opened("pairs", f"anchor,positive,{header}\na,b,{cells}\n", task={"name": "contrastive"})
    assert shown(*pairs).endswith("positive: <s>b</s>\nnegative: <s>c</s>\nnegative: <s>d</s>")


def test_a_printed_list_is_not_taken_for_one_negative(opened):
    with pytest.raises(UserError, match=r"train.csv:2: 'negatives' looks like a list"):
        opened("pairs", "anchor,positive,negatives\na,b,['c' 'd']\n", task={"name": "contrastive"})


def test_half_a_pair_is_named_with_its_line(opened):
    with pytest.raises(UserError, match=r"train.jsonl:2: the row has no 'target'.*data.target_field"):
        opened("pairs", '{"source": "a", "target": "b"}\n{"source": "a"}\n', suffix=".jsonl")


def test_masks_follow_the_seed_the_epoch_and_the_sample_alone(opened):
    text = "".join(np.random.RandomState(0).choice(list("abcdefgh"), 4001))
    data, config = opened("text", text, suffix=".txt", task={"name": "masked_lm"}, seq_len=102, shuffle=False)
    ([first], [second]), _ = batches(data, config)
    ids, wanted, tokenizer = first["input_ids"], first["labels"], data.tokenizer
    is_scored = wanted != -100
    assert [tokenizer.decode(row) for row in torch.where(is_scored, wanted, ids).tolist()] == [
        f"<s>{text[start : start + 100]}</s>" for start in range(0, 4000, 100)
    ]
    assert set(is_scored.sum(1).tolist()) == {15} and not is_scored[:, [0, -1]].any()
    assert 0.75 < (ids[is_scored] == tokenizer.mask_id).float().mean() < 0.85
    assert 0.06 < (ids == wanted)[is_scored].float().mean() < 0.14

    dealt = [micro for rank in range(3) for micro in batches(data, config, 0, 3, rank, 3)[0][0]]
    assert torch.equal(torch.cat([micro["input_ids"] for micro in dealt]), ids)
    assert not torch.equal(second["labels"], wanted)
    assert not torch.equal(batches(data, config, seed=1)[0][0][0]["labels"], wanted)


@pytest.mark.parametrize("with_processor", [False, True])
def test_augmentation_is_seeded_by_the_sample_and_spares_held_out_images(tmp_path, with_processor):
    tiny.write_images(tmp_path / "images", 12, 0)
    keys = {"format": "images", "train": tmp_path / "images", "eval_fraction": 0.25, "shuffle": False}
    if with_processor:
        keys["image_processor"] = tiny.saved(tmp_path / "processor", tiny.processor())

    def pixels(augment, **layout):
        config = config_of(**keys, augment=augment)
        epochs, feed = batches(open_data(config, ModelConfig(), TaskConfig(), seed=0), config, **layout)
        held_out = [micro.data for micro in feed.evaluation()]
        return [torch.cat([images for images, _ in passes]) for passes in (*epochs, held_out)]

    plain, (first, second, held_out) = pixels([]), pixels(["crop", "flip"])
    assert torch.equal(held_out, plain[2]) and first.shape == plain[0].shape
    assert not torch.equal(first, second) and not torch.equal(first, plain[0])
    assert torch.equal(pixels(["crop", "flip"], micro=2)[0], first)
    pairs = list(zip(pixels(["flip"])[0], plain[0], strict=True))
    mirrored = [torch.allclose(image, original.flip(-1), atol=0.03) for image, original in pairs]
    assert any(mirrored) and mirrored == [not torch.equal(*pair) for pair in pairs]


def with_labels(opened, column, delimiter=",", **task):
    rows = "".join(f"a{delimiter}{label}\n" for label in column.split())
    return opened("labelled", f"text{delimiter}label\n{rows}", task=task)[0]


@pytest.mark.parametrize(
    ("column", "classes", "ids"),
    [
        (
            "Positive positive negative positive NEGATIVE negative.",
            ["negative", "positive"],
            [1, 1, 0, 1, 0, 0],
        ),
        ("1 1.0 0e0 1.000e+00 +1 \uff11", ["0", "1"], [1, 1, 0, 1, 1, 1]),
        ("none some none", ["none", "some"], [0, 1, 0]),
    ],
)
def test_spellings_of_a_label_are_one_class(opened, column, classes, ids):
    data = with_labels(opened, column)
    assert (data.classes, labels(data.train)) == (classes, ids)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("1 0 N/A N/A", "csv:4: the label 'N/A' looks like a missing"),
        ("1 0 ? ?", r"csv:4: the label '\?' looks like a missing"),
        ("1 0 1 l", "csv:5: the label 'l' looks like a missing or mistyped"),
        ("yes no #VALUE!", "csv:4: the label '#VALUE!'"),
        ("0 1 2 -1", "csv:5: the label '-1'"),
        ("1.1 1.10 2.3", "csv:3: labels such as 1.10 and 1.1 may be codes or amounts"),
        (" ".join(map(str, range(100, 130))), "30 different whole numbers"),
    ],
    ids=range(7),
)
def test_labels_that_may_not_be_classes_are_refused_until_the_recipe_says(opened, column, message):
    with pytest.raises(UserError, match=f"{message}.*task.regression"):
        with_labels(opened, column)
    assert len(with_labels(opened, column, regression=False).classes) == len(set(column.split()))


def test_a_file_of_semicolons_has_decimal_commas(opened):
    assert labels(with_labels(opened, "3,5 \u22122 0,25 1.200,5", ";").train) == [3.5, -2, 0.25, 1200.5]
    assert labels(with_labels(opened, '3.5 "1,200.5"').train) == [3.5, 1200.5]
    with pytest.raises(UserError, match=r"csv:3: the label is 1.200, and others have a decimal comma"):
        with_labels(opened, "3,5 1.200", ";")


@pytest.mark.parametrize(
    ("row", "source"),
    [
        ({"instruction": "a", "input": "b", "output": 4}, "a\n\nb"),
        ({"instruction": "a", "input": "", "output": "4"}, "a"),
        ({"Question": "a", "Context": "b", "Answer": "4", "source": ""}, "a\n\nb"),
        ({"instruction": "a", "context": "b", "response": "4"}, "a\n\nb"),
        ({"source": "a", "target": 4}, "a"),
    ],
)
def test_the_parts_of_a_prompt_are_joined_as_for_a_chat(opened, warnings, row, source):
    assert shown(*opened("pairs", json.dumps(row), suffix=".jsonl")) == f"<s>{source}</s>\n«<s>4</s>»"
    assert not warnings


def test_each_positive_of_a_query_is_a_pair_with_all_its_negatives(opened):
    row = json.dumps({"query": "q", "pos": ["a", "b"], "neg": ["c", "d"]})
    data, _ = opened("pairs", row, suffix=".jsonl", task={"name": "contrastive"})
    texts = [[data.tokenizer.decode(ids[1:-1].tolist()) for ids in data.train[index]] for index in range(2)]
    assert texts == [list("qacd"), list("qbcd")] and len(data.train) == 2


@pytest.mark.parametrize(
    ("negatives", "message"),
    [("[" * 2000 + "]" * 2000, "nested too deeply"), ([7, 8], "must be a list of texts")],
    ids=range(2),
)
def test_negatives_that_are_no_texts_are_one_message(opened, negatives, message):
    row = json.dumps({"anchor": "a", "positive": "b", "negatives": negatives})
    with pytest.raises(UserError, match=f"train.jsonl:1: .*{message}"):
        opened("pairs", row, suffix=".jsonl", task={"name": "contrastive"})


def test_a_tokenizer_that_tags_languages_must_be_told_them(opened, tmp_path):
    from transformers import AutoTokenizer, NllbTokenizer

    tokens = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", "a", "b"]
    NllbTokenizer({token: index for index, token in enumerate(tokens)}, []).save_pretrained(tmp_path / "nllb")

    def tags(tokenizer="nllb", **keys):
        data, _ = opened("pairs", "source,target\na,b\n", tokenizer=tmp_path / tokenizer, **keys)
        data.save_tokenizer(tmp_path / "saved")
        return [data.tokenizer.decode(ids[:1].tolist()) for ids in data.train[0]]

    assert tags(src_lang="deu_Latn", tgt_lang="fra_Latn") == ["deu_Latn", "fra_Latn"]
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").tgt_lang == "fra_Latn"
    assert tags("saved") == ["deu_Latn", "fra_Latn"]
    for keys, message in [
        ({}, "data.tgt_lang: is missing.*data.src_lang and data.tgt_lang"),
        ({"tgt_lang": "fra_Latn"}, "data.src_lang: is missing"),
        ({"src_lang": "deu_Latn", "tgt_lang": "fra_latn"}, "no language fra_latn. Did you mean fra_Latn"),
    ]:
        with pytest.raises(UserError, match=message):
            tags(**keys)
