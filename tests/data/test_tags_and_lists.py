"""`tagged`, and lists of labels in `labelled`."""

# ruff: noqa: F811

import json

import pytest

pytest.importorskip("transformers")

from shardtrain.errors import UserError
from tests.data.support import data_of
from tests.data.test_supervised_formats import labels, opened, shown  # noqa: F401

SENTENCES = [(["#1", "it's", "Oslo"], ["O", "O", "B-LOC"]), (["New", "York", ","], ["B-LOC", "I-LOC", "O"])]
TAGS = ["B-LOC", "I-LOC", "O"]


def columns(line, before=""):
    return "\n".join(
        before
        + "".join(
            line.format(n=n, word=word, tag=tag) for n, (word, tag) in enumerate(zip(*each, strict=True), 1)
        )
        for each in SENTENCES
    )


def table(cell):
    return "tokens,tags\n" + "".join(
        ",".join('"' + cell(items).replace('"', '""') + '"' for items in each) + "\n" for each in SENTENCES
    )


ROWS = "".join(json.dumps({"tokens": words, "ner_tags": tags}) + "\n" for words, tags in SENTENCES)
FORMS = {
    "two columns": (".conll", columns("{word} {tag}\n"), {}),
    "CoNLL-2003": (".txt", "-DOCSTART- -X- -X- O\n\n" + columns("{word} NN B-NP {tag}\n") + "\n\n", {}),
    "another column": (
        ".conll",
        columns("{word}  {tag} NN\r\n").replace("\n\n", "\n \t\n"),
        {"tags_field": 2},
    ),
    "quoted": (".tsv", columns('"{word}"\t"{tag}"\n'), {}),
    "a header": (".tsv", "word\ttag\n" + columns("{word}\t{tag}\n"), {}),
    "a title": (".tsv", "Some report\t\n\t\n" + columns("{word}\t{tag}\n"), {}),
    "named columns": (".tsv", "A title\nTag\tWord\tRemark\n" + columns("{tag}\t{word}\tseen\n"), {}),
    "numbered": (".iob2", columns("{n}\t{word}\t{tag}\t-\t-\n", "# text = a b c\n"), {"tags_field": 3}),
    "CoNLL-U": (
        ".conllu",
        columns("{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n", "# newdoc\n1-2" + "\t_" * 9 + "\n"),
        {},
    ),
    "JSON cells": (".csv", table(json.dumps), {}),
    "pandas": (".csv", table(str), {}),
    "NumPy": (".csv", table(lambda items: f"[{' '.join(map(repr, items))}]"), {}),
    "spaces": (
        ".tsv",
        "tokens\ttags\n" + "".join(f"{' '.join(a)}\t{' '.join(b)}\n" for a, b in SENTENCES),
        {},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_samples(opened, form):
    suffix, content, keys = FORMS[form]
    data, clean = (
        opened("tagged", content, suffix=suffix, **keys)[0],
        opened("tagged", ROWS, suffix=".jsonl")[0],
    )
    assert (data.classes, data.fingerprint) == (TAGS, clean.fingerprint)


def test_a_words_first_token_has_its_tag_and_a_cut_loses_only_the_end(opened, warnings):
    pieces = shown(*opened("tagged", "ab X\nc Y\nde X\n", suffix=".conll", seq_len=7))
    assert pieces == " <s> «X» a b «Y» c </s>" and "1 of 1 text are cut" in "".join(warnings)


def test_an_exported_tokenizer_makes_the_trained_tokens_of_words_and_of_their_sentence(
    opened,
    tokenizer_folder,
    tmp_path,
):
    import transformers

    data, _ = opened("tagged", "Hello X\nthere Y\nfox X\n", suffix=".conll", tokenizer=tokenizer_folder)
    data.save_tokenizer(tmp_path / "export")
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    of_words = loaded(["Hello", "there", "fox"], is_split_into_words=True)["input_ids"]
    assert data.train[0].ids.tolist() == of_words == loaded("Hello there fox")["input_ids"]


@pytest.mark.parametrize(
    ("suffix", "train", "held_out", "message"),
    [
        (".conll", "a O\nb\n", None, r"conll:2: the line has 1 of the file's 2 columns"),
        (".iob2", "1\ta\tO\tme\n", None, r"iob2:1: give the tags' column in data.tags_field"),
        (".tsv", "tokens\ttags\n['a', 'b'\tX Y\n", None, r"tsv:2: 'tokens' looks like a list"),
        (".conll", "a\nb\n", None, r"conll:1: .* a word and its tag"),
        (".conll", "a O\nb B-X\n", "c O\n\nd B-XX\n", r"eval.conll:3: the label 'B-XX' is in no row"),
        (
            ".jsonl",
            '{"tokens": ["a", "b"], "tags": ["O"]}',
            None,
            r"jsonl:1: 'tokens' has 2 items and 'tags' has 1",
        ),
        (
            ".jsonl",
            '{"tokens": ["a"], "pos": ["O"]}',
            None,
            r"jsonl:1: the row has no 'tags'.*data.tags_field",
        ),
        (".jsonl", '{"tokens": ["a"], "tags": [null]}', None, r"jsonl:1: 'tags' is empty"),
    ],
)
def test_a_bad_sentence_is_named_with_its_line(opened, suffix, train, held_out, message):
    with pytest.raises(UserError, match=message):
        opened("tagged", train, held_out, suffix)


def test_lists_of_class_labels_keep_their_names_and_ids(tmp_path):
    import datasets

    names = ["O", "B-PER", "I-PER", "unused"]
    ids = datasets.List(datasets.ClassLabel(names=names))
    text = datasets.Value("string")
    features = datasets.Features(tokens=datasets.List(text), ner_tags=ids, text=text, label=ids)
    rows = {"tokens": [["a", "b"], []], "ner_tags": [[1, 0], []], "text": ["a", "b"], "label": [[0, 1], [2]]}
    datasets.Dataset.from_dict(rows, features).to_parquet(path := tmp_path / "rows.parquet")
    for source in (path, f"hf:{tmp_path}"):
        tagged, labelled = (data_of(format=name, train=source) for name in ("tagged", "labelled"))
        assert tagged.classes == labelled.classes == names and len(tagged.train) == 1
        assert [label for label in tagged.train[0].labels if label >= 0] == [1, 0]
        assert [row.tolist() for row in labels(labelled.train)] == [[1, 1, 0, 0], [0, 0, 1, 0]]


def with_lists(opened, cells, held_out=None):
    train, held_out = (
        some and "text\tlabel\n" + "".join(f"t\t{cell}\n" for cell in some.split("|"))
        for some in (cells, held_out)
    )
    return opened("labelled", train, held_out, ".tsv")[0]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ('["c", "a"]|[]|["b"]', "abc"),
        ("['a' 'c']|[]|['b', 'B']", "abc"),
        ("[0 2]|[]|[1]", "012"),
        ("[1, 0, 1]|[0, 0, 0]|[0, 1, 0]", "012"),
        ("[1. 0. 1.]|[0. 0. 0.]|[False, True, False]", "012"),
    ],
)
def test_a_list_is_the_rows_classes_or_a_flag_for_each(opened, cells, classes):
    data = with_lists(opened, cells, held_out=cells.split("|")[1])
    assert data.classes == list(classes) and labels(data.eval)[0].tolist() == [0, 0, 0]
    assert [row.tolist() for row in labels(data.train)] == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("cells", "held_out", "message"),
    [
        ("[1, 0, 1]|[0, 1]", None, r"tsv:2: the list has a label twice"),
        ("[1, 0, 1]|[0, 1, 0]", "[0, 1]", r"data.eval: .* each of 3 classes"),
        ("[0.5, 1]", None, r"tsv:2: .* a list with 0.5 in it"),
        ("[[0], [1]]", None, r"tsv:2: 'label' must be one class"),
        ("[]|[]", None, r"every row's list of labels is empty"),
        ("[0]|[1]", "0", r"the label is a list, and that of data.eval is not"),
        ("0|1", "[0]", r"eval.tsv:2: the label is a list"),
    ],
)
def test_lists_that_could_be_misread_are_refused(opened, cells, held_out, message):
    with pytest.raises(UserError, match=message):
        with_lists(opened, cells, held_out)
