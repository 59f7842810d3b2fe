"""A corpus is prepared in pieces, and its samples are the same however the work was shared."""

import json
import multiprocessing
import os
import random
import signal
from contextlib import nullcontext

import numpy as np
import pytest

from shardtrain.data.formats import digests, text
from shardtrain.data.preparing import parts, pieces, progress
from shardtrain.data.preparing.cache import Writer, finished_entries
from shardtrain.data.preparing.pieces import Piece, prepared
from shardtrain.errors import RunError, UserError
from tests.data.support import config_of, data_of, write_jsonl
from tests.support.ranks import write_recipe

WORDS = ["Hello", "there,", "the", "quick", "brown", "fox", "says", "héllo.\n", "Bye"]


def documents(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randrange(1, 30))) for _ in range(count)]


def rows_in(path, texts):
    return write_jsonl(path, [{"text": each} for each in texts])


def opened(train, **keys):
    return data_of(format="text", train=train, **{"seq_len": 1} | keys)


def entries(cache):
    return {name for name in finished_entries(cache) if name.startswith("text_piece-")}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_BYTES", 2000)
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", 300)
    monkeypatch.setattr(pieces, "_LEAST_BYTES_PER_WORKER", 1)
    monkeypatch.setattr(pieces, "cores", lambda: 1)


@pytest.mark.parametrize("workers", [1, 3])
def test_files_of_every_kind_give_the_tokens_of_their_documents(
    tmp_path, cache, monkeypatch, tokenizer, tokenizer_folder, workers
):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(pieces, "cores", lambda: workers)
    (folder := tmp_path / "corpus").mkdir()
    texts = documents(700)
    rows_in(folder / "a.jsonl", texts[:100])
    lines = [json.dumps({"text": each}, ensure_ascii=False) for each in texts]
    (folder / "b.jsonl").write_text("\n".join(lines[100:200]), encoding="utf-8-sig", newline="\r\n")
    (folder / "c.jsonl").write_text("\n".join(lines[200:300]), encoding="utf-16")
    parquet.write_table(arrow.table({"text": texts[300:600]}), folder / "d.parquet", row_group_size=70)
    (folder / "e.txt").write_text(long := " ".join(texts[600:]))

    expected = [tokenizer.encode(each) for each in [*texts[:600], long]]
    data = opened(folder, tokenizer=tokenizer_folder)
    assert (
        data.train.tokens[:].tolist() == [i for ids in expected for i in (tokenizer.eos_token_id, *ids)][1:]
    )
    assert data.counts["data.train"]["documents"] == 601 and len(entries(cache)) > 20


def test_a_dataset_is_prepared_shard_by_shard(tmp_path, cache, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(pieces, "cores", lambda: 2)
    texts = documents(30)
    for shard in range(3):
        rows = datasets.Dataset.from_dict({"text": texts[10 * shard : 10 * shard + 10]})
        rows.to_parquet(tmp_path / "corpus" / f"train-{shard}.parquet")
    assert opened(f"hf:{tmp_path / 'corpus'}").train.tokens[:].tobytes() == "\n".join(texts).encode()
    assert len(entries(cache)) == 3


def test_the_cut_changes_neither_the_fingerprints_nor_what_is_held_out(tmp_path, monkeypatch):
    texts = documents(1500)
    path, seen = rows_in(tmp_path / "a.jsonl", texts + texts[100:110]), []
    for least in (2000, 10**9):
        monkeypatch.setattr(parts, "_LEAST_BYTES", least)
        data = opened(path, eval_fraction=0.05, seq_len=16)
        prints = data.fingerprints
        seen.append(
            [
                data.train.tokens[:].tobytes(),
                data.fingerprint,
                prints.checksums,
                prints.former("0").of_training,
            ]
        )
    assert seen[0] == seen[1] and len(seen[0][0]) > digests.SMALL and seen[0][2]
    assert texts[105].encode() not in seen[0][0] and texts[115].encode() in seen[0][0]


def test_a_large_corpus_still_has_the_digest_that_the_last_release_gave_it(tmp_path, monkeypatch):
    path = rows_in(tmp_path / "a.jsonl", documents(1500))
    data = opened(path)
    monkeypatch.setattr(text, "SMALL", 10**9)  # test_cache.py has a released fingerprint of a small one
    released = opened(path).fingerprint
    assert data.fingerprint != released == data.known_by(released).fingerprint


def test_a_resume_notices_an_edit_between_the_probes(train_here, tmp_path):
    (path := tmp_path / "a.txt").write_text("a" * 100_000)
    content = {
        "model": {"name": "gpt", "args": {"dim": 4, "layers": 1, "heads": 1}},
        "data": {"format": "text", "train": "a.txt", "seq_len": 4},
        "batch": {"train_batch_size": 2},
        "train": {"steps": 2},
    }
    train_here(content, stop_after=1)
    path.write_text("a" * 1000 + "b" + "a" * 98_999)
    with pytest.raises(UserError, match=r"what data\.train holds: is not the same"):
        train_here(content)


def test_a_new_file_costs_only_itself_also_among_many_tiny_ones(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_BYTES", 10_000)
    (folder := tmp_path / "corpus").mkdir()
    for number, each in enumerate(documents(300)):
        (folder / f"{number:03}.txt").write_text(each)
    opened(folder)
    before = entries(cache)
    (folder / "150b.txt").write_text("New")
    assert b"\nNew\n" in opened(folder).train.tokens[:].tobytes()
    assert 10 < len(before) < 60 and len(entries(cache) - before) <= 2


@pytest.mark.parametrize("bad", [b'{"text": "b"\n', b'{"body": "b"}\n', b'{"text": "\xff"}\n'])
def test_a_bad_row_in_a_later_piece_is_reported_with_its_line_in_the_file(tmp_path, monkeypatch, bad):
    monkeypatch.setattr(pieces, "cores", lambda: 2)
    good = rows_in(tmp_path / "a.jsonl", documents(150)).read_bytes()
    (tmp_path / "a.jsonl").write_bytes(good + bad + good)
    with pytest.raises(UserError, match=r"a\.jsonl:151: "):
        opened(tmp_path / "a.jsonl", encoding="utf-8")


def counting(log, dies_at=None, meeting=None):
    to_meet = [meeting] if meeting else []  # once: without locks, a node may build the other's piece too

    def piece(number):
        def build(writer, advance):
            if number == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if to_meet:
                to_meet.pop().wait()
            with log.open("a") as file:
                file.write(f"{number} {os.getpid()}\n")
            writer.append("values", np.array([number]))
            return {"number": number}

        return Piece([number], 100, build)

    return [
        entry.arrays["values"][0]
        for entry in prepared(config_of(), "text", list(map(piece, range(12))), "Working")
    ]


def built(log):
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("is_written", [False, True])
def test_a_killed_worker_loses_only_the_pieces_in_hand(tmp_path, cache, monkeypatch, is_written):
    def finish_and_die(writer, facts, source, finish=Writer.finish):
        finish(writer, facts, source)
        if facts["number"] == 8:
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(pieces, "cores", lambda: 2)
    with monkeypatch.context() as first, pytest.raises(RunError, match="Finished pieces are kept"):
        if is_written:
            first.setattr(Writer, "finish", finish_and_die)
        counting(tmp_path / "first", dies_at=None if is_written else 8)
    kept = len(entries(cache))
    assert counting(tmp_path / "second") == list(range(12))
    assert kept >= 7 and len(built(tmp_path / "second")) == 12 - kept
    assert not list(cache.rglob("*unfinished*"))


@pytest.mark.parametrize("locks_meet", [True, False])
def test_two_nodes_share_the_pieces(tmp_path, monkeypatch, locks_meet):
    if not locks_meet:
        monkeypatch.setattr("shardtrain.data.preparing.cache.FileLock", lambda *_, **__: nullcontext())
    context, log = multiprocessing.get_context("fork"), tmp_path / "log"
    meeting = context.Barrier(2, timeout=30)  # so each takes one of the first two
    other = context.Process(target=counting, args=(log, None, meeting))
    other.start()
    assert counting(log, None, meeting) == list(range(12))
    other.join(30)
    assert other.exitcode == 0 and len({process for _, process in built(log)}) == 2
    assert len(built(log)) <= (12 if locks_meet else 13)


def test_prepare_shows_the_time_left_and_leaves_a_run_nothing_to_do(tmp_path, cache, capsys, monkeypatch):
    from shardtrain.cli.prepare import prepare

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    path = rows_in(tmp_path / "a.jsonl", documents(60))
    content = {
        "model": {"name": "gpt"},
        "data": {"format": "text", "train": "a.jsonl"},
        "train": {"steps": 1},
    }
    prepare(write_recipe(tmp_path, content))
    out, err = capsys.readouterr()
    assert "60 documents" in out and ", 0:00:00 left" in err
    before = entries(cache)
    opened(path)
    assert entries(cache) == before


def test_a_run_records_the_commit_that_its_dataset_was_read_at(train_here, tmp_path, monkeypatch):
    datasets, hub = pytest.importorskip("datasets"), pytest.importorskip("huggingface_hub")
    asked, head = [], ["a" * 40]

    def load_dataset(name, subset, revision, streaming):
        asked.append(revision)
        return {"train": datasets.Dataset.from_dict({"text": documents(5)}).to_iterable_dataset(2)}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(hub, "dataset_info", lambda name, **_: type("Info", (), {"sha": head[0]}))
    content = {
        "model": {"name": "gpt", "args": {"dim": 4, "layers": 1, "heads": 1}},
        "data": {"format": "text", "train": "hf:org/rows", "seq_len": 4},
        "batch": {"train_batch_size": 2},
        "train": {"steps": 2},
    }

    def recorded(run):
        manifest = max(run.folder.glob("checkpoints/*/manifest.json"))
        return json.loads(manifest.read_text())["content"]["identity"]["the commit of hf:org/rows"]

    assert recorded(train_here(content, stop_after=1)) == "a" * 40
    head[0] = "b" * 40
    assert recorded(train_here(content, "from-the-cache")) == "a" * 40
    content["data"]["cache_dir"] = "cold"
    assert "Resuming after step 1" in train_here(content).log  # the samples are the same
    assert asked == ["a" * 40] * 3 + ["b" * 40] * 3  # to count the shards, and for each of the two
