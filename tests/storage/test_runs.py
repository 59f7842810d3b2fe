"""Runs whose data, start and results are in a bucket, beside the same runs on a disk."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from scripts.benchmarks.s3_server import KEY, SECRET
from shardtrain.api import _result
from shardtrain.cli.export import export
from shardtrain.cli.generate import generate
from shardtrain.cli.report import report
from shardtrain.config.loading.environment import overrides_with_placeholders
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.opening import open_data
from shardtrain.errors import RunError, UserError
from shardtrain.storage import as_path, lease
from shardtrain.training.resuming import output_dir
from tests.support.oracle import largest_gap
from tests.support.ranks import Run, recipe
from tests.support.steering import STEERING

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
GPT = {
    "model": {"name": "gpt", "args": {"dim": 16, "layers": 1, "heads": 2}},
    "data": {"format": "text", "train": __file__, "seq_len": 16, "eval_fraction": 0.01},
    "batch": {"train_batch_size": 4, "micro_batch_size": 4},
    "train": {"steps": 4, "checkpoint_every": 1, "keep_checkpoints": 1, "eval_every": 2},
}


def files_in(folder):
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(re.sub(r"/\d{8}-\d{6}/.*", "", name) for name in names if not name.startswith(".lock"))


def test_a_run_in_a_bucket_leaves_what_one_on_a_disk_does_and_no_key(bucket, train_here, tmp_path, capsys):
    content = recipe(
        GPT,
        train={"best": {}, "ema": 0.5},
        logging={"trackers": ["tensorboard"]},
        callbacks=[{"factory": f"{STEERING}:Diary"}],
    )
    url = f"{bucket.url}/run".replace("://", f"://{KEY}:{SECRET}@")
    logs = ""
    for name, place in {"local": {}, "remote": {"output_dir": url}}.items():
        logs += train_here(content | place, name, stop_after=3).log
        logs += train_here(content | place, name).log
    local, remote = Run(tmp_path / "local"), Run(bucket.get("run", tmp_path / "fetched"))
    assert f"from {bucket.url}/run/checkpoints/step-00000003" in logs and not (tmp_path / "remote").exists()
    assert set(files_in(remote.folder)) == set(files_in(local.folder))
    assert remote.column("step") == [1, 2, 3, 4] and remote.column("eval_loss") == local.column("eval_loss")
    for name in ("final", "best", "ema"):
        assert (
            largest_gap(*(load_file(run.folder / name / "model.safetensors") for run in (local, remote))) == 0
        )
    diaries = [(run.folder / "diary-0").read_text().splitlines() for run in (local, remote)]
    assert diaries[0][:-1] == diaries[1][:-1]
    stored = b"".join(path.read_bytes() for path in remote.folder.rglob("*") if path.is_file())
    assert SECRET.encode() not in stored + logs.encode() and not [*tmp_path.glob("shardtrain-1-*")]
    assert SECRET not in overrides_with_placeholders([f"output_dir={url}"], {})[0]

    # The commands get their arguments as a `Path`, which leaves a URL one slash.
    export(Path(url), Path(f"{bucket.url}/exported"))
    assert bucket.fs.cat(f"{bucket.url}/exported/model.safetensors") == bucket.fs.cat(
        f"{bucket.url}/run/final/model.safetensors"
    )
    report([Path(url)], Path(f"{bucket.url}/report.html"))
    assert f"{bucket.url}/run".encode() in bucket.fs.cat(f"{bucket.url}/report.html")
    capsys.readouterr()
    written = [generate(place, "def", 5) or capsys.readouterr().out for place in (Path(url), local.folder)]
    assert written[0] == written[1]
    result = _result(as_path(url))
    assert (str(result.best), result.checkpoint.name) == (f"{bucket.url}/run/best", "step-00000004")


def test_going_back_or_starting_again_sets_the_earlier_results_aside(bucket, train_here, tmp_path):
    content = recipe(GPT, train={"steps": 2, "keep_checkpoints": 2})
    for name, folder in {"local": tmp_path / "local", "remote": f"{bucket.url}/run"}.items():
        train_here(here := content | {"output_dir": str(folder)}, name)
        train_here(here, name, resume=f"{folder}/checkpoints/step-00000001")
        train_here(here, name, resume="never", stop_after=1)
    remote = Run(bucket.get("run", tmp_path / "fetched"))
    assert files_in(remote.folder) == files_in(tmp_path / "local") and remote.column("step") == [1]


def test_a_lost_store_ends_the_run_and_a_damaged_checkpoint_is_skipped(bucket, train_here, tmp_path):
    content = recipe(GPT, train={"keep_checkpoints": 3}, backend={"timeout_s": 600})
    expected = train_here(content, "local").weights
    content["output_dir"] = f"{bucket.url}/run"
    bucket.relay.fail_for(99, once_asked="PUT .*step-00000003/manifest")
    with pytest.raises(RunError, match=r"step 3 .*the store keeps failing"):
        train_here(recipe(content, backend={"timeout_s": 4}))
    bucket.relay.fail_for(0)
    damaged = f"{bucket.url}/run/checkpoints/step-00000002/rank-00000.safetensors"
    bucket.fs.pipe(damaged, bucket.fs.cat(damaged)[:-4] + b"oops")
    log = train_here(content).log
    assert "does not match its checksum" in log and "Resuming after step 1" in log
    assert largest_gap(Run(bucket.get("run", tmp_path / "fetched")).weights, expected) == 0


def test_a_place_that_is_in_use_or_missing_is_refused(bucket, train_here, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.1)
    monkeypatch.setattr(output_dir, "LOCK_PATIENCE_S", 0)
    (other := lease.Lease(as_path(bucket.url) / ".lock", timeout=0)).acquire()
    with pytest.raises(UserError, match="another run is using"):
        train_here(GPT | {"output_dir": bucket.url})
    other.release()
    with pytest.raises(UserError, match=r"data\.train: .*absent\.txt does not exist"):
        train_here(recipe(GPT, data={"train": f"{bucket.url}/absent.txt"}))


@pytest.mark.slow
def test_an_adapter_starts_from_weights_in_a_bucket_and_finds_them_again(bucket, train_here, tmp_path):
    full = {
        "model": {"hf": str(FIXTURES / "llama")},
        "data": {"format": "tokens", "train": str(FIXTURES / "tokens.npy"), "seq_len": 8},
        "batch": {"train_batch_size": 2, "micro_batch_size": 2},
        "train": {"steps": 2},
    }
    for name, root in {"local": tmp_path / "local", "remote": bucket.url}.items():
        train_here(full | {"output_dir": f"{root}/base"})
        adapted = recipe(
            full, model={"init_from": f"{root}/base", "lora": {"r": 2}}, output_dir=f"{root}/lora"
        )
        train_here(adapted, stop_after=1)
        train_here(adapted)
        export(Path(f"{root}/lora"), tmp_path / f"merged-{name}", merge=True)
        train_here(recipe(full, model={"init_from": f"{root}/lora/final"}, output_dir=f"{root}/last"))
    merged = (load_file(tmp_path / f"merged-{name}/model.safetensors") for name in ("local", "remote"))
    last = Run(bucket.get("last", tmp_path / "fetched"))
    assert largest_gap(*merged) == 0 and largest_gap(last.weights, Run(tmp_path / "local/last").weights) == 0
    assert "loss" in (last.folder / "final/README.md").read_text()


def test_files_of_every_kind_give_the_same_samples_from_a_bucket(bucket, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pillow, openpyxl = pytest.importorskip("PIL.Image"), pytest.importorskip("openpyxl")
    rows = [{"text": f"Row {number} of the café."} for number in range(9)]
    (text := tmp_path / "data/text").mkdir(parents=True)
    (text / "a.txt").write_text("Plain text. " * 9, encoding="utf-16")
    (text / "train.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    shutil.copy(text / "train.jsonl.gz", text / "test.jsonl.gz")
    (text / ".hidden.txt").write_text("Left out.")
    (text / "c.csv").write_text("text\nA cell.\n")
    parquet.write_table(arrow.Table.from_pylist(rows), text / "d.PARQUET")
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["In a sheet."])
    book.save(text / "e.xlsx")
    for number in range(4):
        (folder := tmp_path / f"data/images/class-{number % 2}").mkdir(parents=True, exist_ok=True)
        pillow.new("RGB", (4, 4), (number, 0, 9)).save(folder / f"{number}.png")
    url = bucket.put(tmp_path / "data", "data")

    def samples(root, name, **keys):
        config = DataConfig(train=f"{root}/{name}", cache_dir=str(tmp_path / "cache"), **keys)
        data = open_data(config, ModelConfig(), TaskConfig(), seed=0)
        return data.fingerprint, [repr(np.asarray(data.train[i][0]).tolist()) for i in range(len(data.train))]

    for name in ("text", "text/a.txt", "**/*.parquet"):
        keys = {"format": "text", "seq_len": 8}
        assert samples(url, name, **keys) == (before := samples(tmp_path / "data", name, **keys))
    assert samples(url, "images", format="images") == samples(tmp_path / "data", "images", format="images")
    parquet.write_table(arrow.Table.from_pylist(rows[::-1]), text / "d.PARQUET")
    bucket.put(text / "d.PARQUET", "data/text/d.PARQUET")
    assert samples(url, name, **keys) != before
