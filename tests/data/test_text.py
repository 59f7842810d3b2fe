import json

import numpy as np
import pytest
import torch

from shardtrain.data.formats import text
from shardtrain.errors import UserError
from tests.data.support import SHARED, data_of, feed_of, tokens_of, write_jsonl

DOCUMENTS = ['Café, "au" lait', "two\n\nlines; more", "last"]
JOINED = "\n".join(DOCUMENTS).encode()
JSON_ROWS = [json.dumps({"id": 1, "text": document}) for document in DOCUMENTS]
CELLS = ['"' + document.replace('"', '""') + '"' for document in DOCUMENTS]
SAVED_AS = {
    "a.txt": JOINED.decode(),
    "a.md": JOINED.decode(),
    "a.jsonl": "\n\n".join(JSON_ROWS) + "\n \n",
    "array.json": "[\n" + ",\n".join(JSON_ROWS) + "\n]\n",
    "lines.json": "\n".join(JSON_ROWS),
    "commas.csv": "id,text\n" + "".join(f"1,{cell}\n\n,\n" for cell in CELLS),
    "semicolons.csv": "sep=;\n Text ;id\n" + "".join(f"{cell};1\n" for cell in CELLS),
    "a.tsv": "\ntext\tid\n" + "".join(f"{cell}\t1\n" for cell in CELLS),
}


def read(train, **keys):
    return tokens_of(data_of(format="text", train=train, seq_len=1, **keys).train)


def test_windows_overlap_by_one_token_and_targets_are_shifted(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghi")
    (step,) = feed_of(format="text", train=tmp_path / "a.txt", seq_len=3, shuffle=False).train()
    batch = step.micro_batches[0].data
    assert {name: list(map(bytes, rows.tolist())) for name, rows in batch.items()} == {
        "input_ids": [b"abc", b"def"],
        "targets": [b"bcd", b"efg"],
    }
    assert all(rows.dtype == torch.int64 and rows.is_contiguous() for rows in batch.values())


@pytest.mark.parametrize("on_windows", [False, True])
@pytest.mark.parametrize("name", SAVED_AS)
def test_files_read_the_same_however_they_were_saved(tmp_path, name, on_windows):
    path = tmp_path / (name.upper() if on_windows else name)
    path.write_text(SAVED_AS[name], **{"encoding": "utf-8-sig", "newline": "\r\n"} if on_windows else {})
    assert bytes(read(path)) == JOINED


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.txt"])
def test_a_folder_or_glob_reads_its_text_files_in_order_and_skips_strays(tmp_path, pattern):
    for name in ["b.TXT", "a.txt", "c/d.txt", ".DS_Store", "._a.txt", "Thumbs.db", "__MACOSX/a.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert bytes(read(tmp_path / pattern)) == b"a.txt\nb.TXT\nc/d.txt"


def test_parquet_files_and_datasets_ids_read_like_the_rest(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    folder = tmp_path / "corpus"
    datasets.Dataset.from_dict({"body": DOCUMENTS}).to_parquet(folder / "train.parquet")
    datasets.Dataset.from_dict({"body": ["held out"]}).to_parquet(folder / "test.parquet")

    assert bytes(read(folder / "train.parquet", text_field="body")) == JOINED
    assert bytes(read(f"hf:{folder}:test", text_field="body")) == b"held out"
    data = data_of(format="text", train=f"hf:{folder}", eval=f"hf:{folder}", text_field="body", seq_len=1)
    assert (bytes(tokens_of(data.train)), bytes(tokens_of(data.eval))) == (JOINED, b"held out")
    with pytest.raises(UserError, match=r"no split 'dev'.*train, test"):
        read(f"hf:{folder}:dev")
    with pytest.raises(UserError, match="no column is named 'text'; it has body"):
        read(folder / "train.parquet")


def test_the_standard_library_is_a_corpus_of_a_few_megabytes():
    data = data_of(format="text", train="builtin:python-stdlib", seq_len=1000)
    assert 2000 < len(data.train) < 10_000
    assert data.vocab_size == 256


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data")
def test_a_text_file_is_exactly_its_bytes():
    path = SHARED / "tinyshakespeare.txt"
    read_back = bytes(tokens_of(data_of(format="text", train=path).train))
    assert path.read_bytes().startswith(read_back)
    assert path.stat().st_size - len(read_back) < 128


def test_documents_are_joined_by_eos_and_a_long_one_is_tokenized_as_if_whole(
    tmp_path, monkeypatch, tokenizer, tokenizer_folder
):
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", 50)
    monkeypatch.setattr(text, "_BATCH_CHARACTERS", 200)
    long = "The quick brown fox says hello.\n\n  Bye for now! " * 30
    (tmp_path / "a.txt").write_text(long)
    sources = [tmp_path / "a.txt", write_jsonl(tmp_path / "b.jsonl", [{"text": ""}, {"text": "Hello"}])]
    expected = [*tokenizer.encode(long), tokenizer.eos_token_id, *tokenizer.encode("Hello")]

    data = data_of(format="text", train=sources, seq_len=1, tokenizer=tokenizer_folder)
    assert tokens_of(data.train) == expected
    assert (data.vocab_size, data.largest_token) == (len(tokenizer), max(expected))


def test_eval_fraction_holds_out_the_end_of_each_source_of_a_mixture(tmp_path):
    (tmp_path / "a.txt").write_text("abcde")
    (tmp_path / "b.txt").write_text("012345678")
    mixture = [{"train": tmp_path / "a.txt", "weight": 2.0}, {"train": tmp_path / "b.txt"}]
    feed = feed_of(9, 9, format="text", mixture=mixture, eval_fraction=0.25, seq_len=1)
    (step,), (held_out,) = feed.train(), feed.evaluation()
    assert bytes(held_out.data["input_ids"].flatten().tolist()) == b"d67"
    trained = bytes(sorted(step.micro_batches[0].data["input_ids"].flatten().tolist()))
    assert trained[:3].isdigit()
    assert trained[3:] == b"aabbcc"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', r"a.jsonl:3: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', r"a.jsonl:1: the row has no 'text', only: body"),
        ("a.jsonl", b'{"text": null}', r"a.jsonl:1: 'text' must be text, not null"),
        ("a.jsonl", b'{"text": "\\ud83d"}', r"a.jsonl:1: .* half of a character"),
        ("a.jsonl", b'"text"', r"a.jsonl:1: a row must be a JSON object"),
        ("a.json", b'[\n{"text": "a"},\n\n{"text": [3]}]', r"a.json:4: 'text' must be text"),
        ("a.json", b'[\n{"text": "a"},\n', r"a.json:2: not valid JSON"),
        ("a.csv", b"id,body\n1,a\n", r"a.csv:1: no column is named 'text'.*id,body"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', r"a.csv:4: 3 cells under a header of 2"),
        ("a.csv", b'text\na\n"b\nc\n', r"a.csv:3: not valid CSV"),
        ("a.txt", b"", r"holds 0 tokens, and one sample takes 2"),
    ],
)
def test_a_bad_file_is_reported_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"), [("a.txt", "does not exist"), ("*.txt", "nothing matches"), ("", "holds no file")]
)
def test_a_missing_file_is_named(tmp_path, name, message):
    with pytest.raises(UserError, match=f"data.train: .*{message}"):
        read(tmp_path / name)


def test_token_files_are_read_end_to_end(tmp_path):
    np.arange(5, dtype=np.uint32).tofile(tmp_path / "a.bin")
    (tmp_path / "b.bin").touch()
    np.save(tmp_path / "c.npy", np.array([70_000]))
    np.save(tmp_path / "d.npy", np.arange(6, 14, dtype=np.int16))
    data = data_of(format="tokens", train=tmp_path, token_dtype="uint32", seq_len=4)
    assert tokens_of(data.train) == [0, 1, 2, 3, 4, 70_000, *range(6, 13)]
    assert (data.vocab_size, data.largest_token) == (70_001, 70_000)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", b"abcde", "not a whole number of uint16 ids"),
        ("a.npy", b"abcde", "cannot be read as a .npy file"),
        ("a.npy", np.zeros(9), "holds float64"),
        ("a.npy", np.zeros((3, 3), int), r"shape \(3, 3\)"),
        ("a.npy", np.array([1, 2, -100]), "id -100 at index 2"),
        ("a.txt", b"abcd", "reads .bin and .npy files"),
    ],
)
def test_a_file_that_does_not_hold_ids_is_refused(tmp_path, name, content, message):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(UserError, match=message):
        data_of(format="tokens", train=path, seq_len=1)


def test_bos_is_added_as_the_tokenizer_does_unless_the_recipe_says(tmp_path, tokenizer_folder, warnings):
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, bos_token="<|start|>")
    (hello,), bos, eos = tokenizer.encode("Hello"), tokenizer.bos_token_id, tokenizer.eos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", bos)]
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = write_jsonl(tmp_path / "a.jsonl", [{"text": "Hello"}] * 2)

    assert read(rows, tokenizer=tmp_path / "tokenizer", add_bos=True) == [bos, hello, eos, bos, hello]
    assert read(rows, tokenizer=tmp_path / "tokenizer", add_bos=False) == [hello, eos, hello]
    assert read(rows, tokenizer=tokenizer_folder) == [hello, eos, hello]
    assert read(rows, tokenizer=tmp_path / "tokenizer") == [bos, hello, eos, bos, hello]
    with_its_own = write_jsonl(tmp_path / "c.jsonl", [{"text": "<|start|>Hello"}])
    assert read(with_its_own, tokenizer=tmp_path / "tokenizer") == [bos, hello]
    assert warnings == []
    with pytest.raises(UserError, match="has no BOS token"):
        read(rows, add_bos=True)

    completion = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "Hello", "completion": "."}])
    data = data_of(format="chat", train=completion, tokenizer=tmp_path / "tokenizer")
    assert (data.train[0].tokens.tolist(), data.stop_tokens) == ([*tokenizer.encode("Hello."), eos], (eos,))
