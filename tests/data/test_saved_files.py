"""Rows as people, Windows and spreadsheets save them."""

import json
import time
import tracemalloc

import pytest

from shardtrain.data.preparing import row, spreadsheets
from shardtrain.data.preparing.rows import read_rows
from shardtrain.data.preparing.text_files import Reading
from shardtrain.errors import UserError
from tests.data.support import data_of, learnt, tokens_of

COLUMNS = ("text", "label")
CLEAN = [["Très bon, l\u2019été à 5 €", "1"], ['He said "no"', "0"]]
CSV = 'text,label\n"Très bon, l\u2019été à 5 €",1\n"He said ""no""",0\n'


@pytest.fixture
def read(tmp_path):
    """The cells of a file's rows, and what the user is told."""

    def of(name, content, encoding=None):
        path, reading = tmp_path / name, Reading(encoding)
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = [[r.string(key, r.fields[key]) for key in COLUMNS] for r in read_rows(path, COLUMNS, reading)]
        return rows, " ".join(f"{first}: {note}" for note, (_, first) in reading.notes.items())

    return of


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for cells in rows:
            sheet.append(cells)
    book.save(path)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", CSV.encode("utf-16"), ""),
        ("a.csv", CSV.encode("utf-8-sig"), ""),
        ("a.csv", CSV.encode("cp1252"), "a.csv: read as cp1252"),
        ("a.csv", f"Reviews of May,\n,\n{CSV}", "a.csv:1: skipped, since it stands above the header"),
        ("a.csv", f"Label,sentiment\n{CSV}", "a.csv:1: skipped, since it stands above the header"),
        ("a.csv", f"```csv\n{CSV}```\n", "a.csv:5: skipped, since it is the end of a code block"),
        (
            "a.csv",
            CSV.replace("1\n", "1\n\ufeffText,Label\n"),
            "a.csv:3: skipped, since it repeats the header",
        ),
        ("a.csv", CSV.replace('"He said ""no""",0', 'label,text\n0,"He said ""no"""'), "repeats the header"),
        ("a.csv", f"{CSV}Total,1\n,\n", "a.csv:4: skipped, since it is a row of totals"),
        ("a.csv", 'label,text\n1, "Très bon, l\u2019été à 5 €"\n"0", "He said ""no"""\n', ""),
        ("a.csv", CSV.replace(",label", ", label").replace(",1", ", 1"), ""),
        ("a.tsv", CSV.replace('",', '"\t').replace(",label", "\tlabel"), ""),
        ("a.jsonl", "\n".join(json.dumps({"Text": a, "LABEL ": int(b)}) for a, b in CLEAN), ""),
        ("a.json", json.dumps([{"text": a, "label": b} for a, b in CLEAN]).encode("utf-16"), ""),
    ],
    ids=range(14),
)
def test_a_file_reads_as_the_clean_one(read, name, content, said):
    rows, notes = read(name, content)
    assert rows == CLEAN
    assert said in notes and bool(said) == bool(notes)


@pytest.mark.parametrize(
    "texts",
    [
        ["one", '"two', "three", "four", 'a pipe of 12"', "six", "seven"],
        ['"Great" is what I said', '"Fine"', "third"],
        ['"never closed', "second"],
    ],
)
def test_quotes_between_tabs_are_text_where_a_script_wrote_them(read, texts):
    content = "text\tlabel\n" + "".join(f"{text}\tpos\n" for text in texts)
    assert read("a.tsv", content) == ([[text, "pos"] for text in texts], "")


def test_a_spreadsheets_quoted_cell_between_tabs_may_hold_lines_and_tabs(read):
    assert read("a.tsv", 'text\tlabel\n"a\n\tb"\t1\n')[0] == [["a\n\tb", "1"]]


def test_what_only_looks_like_clutter_is_kept(read):
    content = "text,label\nTotal,1\n leading space,0\nTotal,word\n"
    assert read("a.csv", content) == ([["Total", "1"], [" leading space", "0"], ["Total", "word"]], "")


def test_under_a_header_of_one_column_a_comma_is_text(tmp_path):
    (path := tmp_path / "a.csv").write_text('text\nwell, yes\n"no; never"\n')
    assert [row.fields["text"] for row in read_rows(path, ["text"])] == ["well, yes", "no; never"]


def test_a_long_stretch_of_ascii_does_not_decide_the_encoding(read):
    content = "text,label\n" + f"{'plain ' * 200},1\n" * 1000 + "café,0\n"
    assert read("a.csv", content)[0][-1] == ["café", "0"]
    with pytest.raises(UserError, match=r"a.csv:1002: this is not UTF-8 text.*data.encoding"):
        read("a.csv", content.encode("cp1252"))


def test_the_recipe_may_name_the_encoding(tmp_path, warnings):
    (path := tmp_path / "a.csv").write_bytes("text\nZażółć gęślą\n".encode("cp1250"))
    data = data_of(format="text", train=path, seq_len=1, encoding="Windows-1250")
    assert bytes(tokens_of(data.train)).decode() == "Zażółć gęślą" and not warnings
    with pytest.raises(ValueError, match="expected an encoding"):
        data_of(format="text", train=path, encoding="latin-99")


def test_a_workbook_is_read_from_the_sheet_that_has_the_header(read, tmp_path):
    table = [["Reviews"], [], [None, "Text", "Label"], *([None, a, float(b)] for a, b in CLEAN)]
    workbook(tmp_path / "a.xlsx", notes=[["Exported in May"]], data=[*table, [None, "Total", 1]])
    rows, notes = read("a.xlsx", None)
    assert rows == CLEAN and "a.xlsx, row 1: skipped" in notes and "row 6: skipped" in notes

    workbook(tmp_path / "a.xlsx", train=table, test=table)
    with pytest.raises(UserError, match="the sheets 'train' and 'test' both hold rows"):
        read("a.xlsx", None)
    with pytest.raises(UserError, match="cannot be read as an Excel workbook"):
        read("b.xlsx", CSV)


def test_a_workbook_beside_its_export_is_not_read_twice(tmp_path):
    workbook(tmp_path / "a.xlsx", data=[["text"], ["once"]])
    (tmp_path / "a.csv").write_text("text\nonce\n")
    assert bytes(tokens_of(data_of(format="text", train=tmp_path, seq_len=1).train)) == b"once"


def test_chats_come_from_a_workbook_and_what_is_skipped_is_said_from_the_cache_too(tmp_path, warnings):
    workbook(tmp_path / "a.xlsx", data=[["Sums"], ["Question", "Answer"], ["0.1+0.2?", 0.1 + 0.2]])
    for _ in ("cold", "warm"):
        data = data_of(format="chat", train=tmp_path)
        assert learnt(data.train) == ["user: 0.1+0.2?\n\nassistant: «0.3\n\n»"]
    assert ["above the header" in said for said in warnings] == [True, True]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "%s", "label": 1}'),
        ("a.json", '[\n{"text": "%s", "label": 1}]'),
        ("a.csv", "text,label\n%s,1"),
        ("a.csv", 'text,label\n"%s",1'),
    ],
)
def test_a_row_past_the_limit_is_refused_with_its_line(read, monkeypatch, name, content):
    for module in (row, spreadsheets):
        monkeypatch.setattr(module, "LONGEST_ROW", 100)
    with pytest.raises(UserError, match=f"{name}:2: the row has more than 100 characters"):
        read(name, content % ("word\n" * 30 if '\n"%s' in content else "word " * 30))


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ({"format": "chat"}, ("instruction", "output")),
        ({"format": "preferences"}, ("prompt", "chosen", "rejected")),
        ({"format": "labelled"}, ("label", "text")),
        ({"format": "pairs"}, ("source", "target")),
    ],
    ids=lambda value: value["format"] if isinstance(value, dict) else "",
)
def test_a_long_row_costs_what_is_kept_of_it(tmp_path, tokenizer_folder, keys, fields):
    def first_sample(name, words):
        rows = [{key: key[:size] for key in fields} | {fields[-1]: "quick fox " * words} for size in (1, 2)]
        (path := tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return repr(data_of(train=path, tokenizer=tokenizer_folder, seq_len=32, **keys).train[0])

    short = first_sample("short.jsonl", 100)
    tracemalloc.start()
    try:
        assert first_sample("long.jsonl", 200_000) == short
        assert tracemalloc.get_traced_memory()[1] < 12 * 2_000_000  # its ids and offsets would take far more
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("text", ["[1" + " " * 200_000 + "x", "1" * 200_000 + "x"])
def test_a_hostile_label_is_refused_at_once(tmp_path, text):
    pytest.importorskip("transformers")
    (path := tmp_path / "a.csv").write_text(f"text,label\na,{text}\n")
    data_of(format="labelled", train=_two_rows(tmp_path))  # the imports
    start = time.process_time()
    with pytest.raises(UserError, match=r"a.csv:2: 'label' has 200,00\d characters"):
        data_of(format="labelled", train=path)
    assert time.process_time() - start < 10  # a quadratic search takes minutes


def _two_rows(folder):
    (path := folder / "b.csv").write_text(CSV)
    return path
