"""Which files are read, and what the user is told of it."""

import importlib
import json

import pytest

from shardtrain.data.preparing.files import COMPRESSIONS
from shardtrain.errors import UserError
from shardtrain.terminal import log
from tests.data.support import data_of, tokens_of


def save(folder, **documents):
    """`a_jsonl_gz="text"` writes a row to a.jsonl.gz."""
    for name, text in documents.items():
        path = folder / name.replace("_", ".")
        with importlib.import_module(COMPRESSIONS.get(path.suffix, "io")).open(path, "wt") as file:
            file.write(json.dumps({"text": text}) + "\n")


def opened(train, **keys):
    return data_of(format="text", train=train, seq_len=1, **keys)


def text_of(windows):
    return bytes(tokens_of(windows)).decode()


def test_compressed_files_are_read_and_the_run_says_what_it_read_and_skipped(tmp_path, monkeypatch, warnings):
    monkeypatch.setattr(log, "info", (said := []).append)
    save(
        tmp_path,
        a_jsonl="a",
        a_jsonl_gz="a",
        b_jsonl_gz="b",
        c_json_zst="c",
        d_jsonlines="d",
        e_ndjson_xz="e",
    )
    save(tmp_path, notes_md="", f_arrow="")
    assert text_of(opened(tmp_path).train) == "a\nb\nc\nd\ne"
    assert said == [
        f"data.train: reads 5 files: a.jsonl, b.jsonl.gz, c.json.zst, d.jsonlines, e.ndjson.xz in {tmp_path}"
    ]
    assert warnings == [
        f"data.train: skips 2 files of a kind that this format does not read: "
        f"f.arrow, notes.md in {tmp_path}.",
        f"data.train: skips 1 file with an uncompressed copy: {tmp_path / 'a.jsonl.gz'}.",
    ]


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_download_that_was_cut_short_is_refused(tmp_path, suffix):
    save(tmp_path, **{f"a.jsonl{suffix}": "some text " * 9})
    path = tmp_path / f"a.jsonl{suffix}"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"a.jsonl{suffix}: cannot be decompressed"):
        opened(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "a.txt:1: this is not UTF-8"),
        ("a.jsonl", '\n{"text": "é"}'.encode("cp1252"), "a.jsonl:2: this is not UTF-8.*data.encoding"),
        ("a.jsonl.1", b'{"id": 1, "text": "a"}\n', "a.jsonl.1:1: these are JSON rows"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": ' + b"[" * 5000 + b"]" * 5000 + b"}",
            "a.jsonl:2: .* nested too deeply",
        ),
        ("a.json", b'[\n{"text": ' + b"[" * 5000 + b"]" * 5000 + b"}]", "a.json:2: .* nested too deeply"),
        ("a.jsonl", b'{"text": "a", "id": ' + b"1" * 5000 + b"}", "a.jsonl:1: .* too long a number"),
    ],
    ids=range(6),
)
def test_what_is_not_text_is_not_trained_on(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / name)


@pytest.mark.parametrize(
    ("train", "held_out"), [("ds", "ds/test.jsonl"), ("ds/*", "link/te*"), ("ds/train.jsonl", "ds")]
)
def test_a_held_out_file_is_not_trained_on(tmp_path, warnings, train, held_out):
    (tmp_path / "ds").mkdir()
    (tmp_path / "link").symlink_to("ds")
    save(tmp_path / "ds", train_jsonl="seen", test_jsonl="unseen")
    data = opened(tmp_path / train, eval=tmp_path / held_out)
    assert (text_of(data.train), text_of(data.eval)) == ("seen", "unseen")
    assert ["skips 1 file that data." in warning for warning in warnings] == [True]


def test_one_folder_for_both_sides_is_divided_by_its_files_names(tmp_path):
    save(tmp_path, train_jsonl="seen", test_jsonl="unseen")
    data = opened(tmp_path, eval=tmp_path)
    assert (text_of(data.train), text_of(data.eval)) == ("seen", "unseen")


def test_evaluating_on_the_training_file_is_allowed_and_named(tmp_path, warnings):
    save(tmp_path, a_jsonl="seen")
    assert text_of(opened(tmp_path / "a.jsonl", eval=tmp_path / "a.jsonl").eval) == "seen"
    assert "data.eval: is not held out" in warnings[0]


@pytest.mark.parametrize(
    ("names", "trained"),
    [
        ("train.jsonl test.jsonl latest.jsonl", "latest.jsonl train.jsonl"),
        (
            "train-00000-of-00001-a0f.jsonl validation-00000-of-00001-9bc.jsonl",
            "train-00000-of-00001-a0f.jsonl",
        ),
        ("TrainSet.jsonl TestSet.jsonl", "TrainSet.jsonl"),
        ("train/a.jsonl dev/b.jsonl", "train/a.jsonl"),
        ("wiki.train.txt wiki.valid.txt", "wiki.train.txt"),
        ("blood_test.txt train_robbery.txt", "blood_test.txt train_robbery.txt"),
        ("a.jsonl test.jsonl", "a.jsonl test.jsonl"),
    ],
)
def test_another_split_in_the_training_folder_is_not_trained_on(tmp_path, warnings, names, trained):
    for name in names.split():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(name if name.endswith("txt") else json.dumps({"text": name}))
    assert text_of(opened(tmp_path).train).split() == trained.split()
    assert ["named as a held-out split" in said for said in warnings] == [True] * (len(names) > len(trained))
    assert text_of(opened([tmp_path / name for name in names.split()]).train).split() == names.split()


def test_a_stray_nul_in_real_text_is_kept(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"some\0text")
    assert text_of(opened(tmp_path).train) == "some\0text"
