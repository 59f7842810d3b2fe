"""Nodes that share only a bucket share the tokenizing too."""

import shutil

import pytest

from shardtrain.data.formats import text
from shardtrain.data.preparing import parts, pieces
from tests.data.support import data_of, write_jsonl
from tests.support.oracle import largest_gap


@pytest.mark.slow
def test_one_node_goes_on_from_anothers_pieces_and_trains_as_from_a_disk(
    bucket, tmp_path, monkeypatch, train_here
):
    monkeypatch.setattr(parts, "_LEAST_BYTES", 2000)
    monkeypatch.setattr(pieces, "cores", lambda: 1)
    rows = write_jsonl(tmp_path / "a.jsonl", [{"text": f"Document {n} " * (n % 7 + 1)} for n in range(200)])
    keys = {"format": "text", "seq_len": 32, "mask_documents": True, "eval_fraction": 0.02}
    remote = keys | {"train": bucket.put(rows, "a.jsonl"), "cache_dir": f"{bucket.url}/cache"}
    built, build = [], text.TextFormat._build

    def counting(self, sources, part, *others):
        built.append(part.number)
        if len(built) == 4:
            raise KeyboardInterrupt
        return build(self, sources, part, *others)

    monkeypatch.setattr(text.TextFormat, "_build", counting)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    with pytest.raises(KeyboardInterrupt):
        data_of(**remote)
    shutil.rmtree(tmp_path / "first", ignore_errors=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    content = {
        "model": {"name": "gpt", "args": {"dim": 8, "layers": 1, "heads": 1}},
        "batch": {"train_batch_size": 4},
        "train": {"steps": 3},
    }
    run = train_here(content | {"data": remote}, "remote")
    assert built == [0, 1, 2, 3, 4, 5, 3] and not list((tmp_path / "second").rglob("tokens.bin"))
    local = train_here(content | {"data": keys | {"train": str(rows)}}, "local")
    assert largest_gap(run.weights, local.weights) == 0 and run.column("eval_loss") == local.column(
        "eval_loss"
    )
