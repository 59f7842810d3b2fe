"""Remote paths, retries and the lock, against a real S3 server."""

import gc
import os
import pickle
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from filelock import Timeout

from scripts.benchmarks.s3_server import KEY, SECRET
from shardtrain.errors import RunError, UserError
from shardtrain.storage import StoreError, as_path, concurrently, lease, read_range, store, write_file
from shardtrain.storage.lease import Lease
from shardtrain.storage.mirror import Mirror


def fill(folder):
    for name in ("a.txt", "a/b.txt", "a/c/d.bin", "a-b/e f+%.txt", "ab.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name * 3)
    return folder


def test_a_remote_folder_answers_as_a_local_one(bucket, tmp_path):
    def answers(root):
        (root / "a/c").rename(root / "moved")
        (root / "ab.txt").replace(root / "a/ab.txt")
        places = [root / name for name in ("a", "a.txt", "a/b", "ab.txt", "moved", "a/c/d.bin", "a/../a-b")]
        with (root / "moved/d.bin").open("rb") as file:
            read = [file.seek(-4, 2), file.read(), file.seek(2), file.read(3)]
        return [
            [(path.exists(), path.is_file(), path.is_dir(), path.suffix) for path in places],
            [
                [str(p.relative_to(root)) for p in sorted(root.glob(each))]
                for each in ("*", "a*/*.txt", "**/*.bin")
            ],
            [read_range(root / "a-b/e f+%.txt", *span) for span in ((0, 3), (30, 99), (99, 120), (5, 5))],
            read,
        ]

    remote = fill(as_path(bucket.url))
    assert answers(pickle.loads(pickle.dumps(remote))) == answers(fill(tmp_path / "local"))
    with pytest.raises(TypeError):
        os.fspath(remote)


def test_a_folder_whose_move_is_cut_short_is_whole_in_one_place(bucket):
    root = fill(as_path(bucket.url))
    store.set_patience(0.2)
    for failing, whole, absent in (("PUT .*/new/c/d.bin", "a", "new"), ("DELETE .*/a/c/d.bin", "new", "a")):
        bucket.relay.fail_for(99, once_asked=failing)
        with pytest.raises(StoreError):
            (root / "a").rename(root / "new")
        bucket.relay.fail_for(0)
        assert len((root / whole).files()) == 2 and not (root / absent).exists()
        root.remove_incomplete()
        assert not bucket.names(absent)


def test_a_failing_store_is_tried_again_and_a_lost_one_is_not_taken_for_an_empty_one(bucket):
    file = as_path(bucket.url) / "file"
    cut = bucket.relay.fail_for(0.4)
    file.write_bytes(b"content")
    assert cut and file.read_bytes() == b"content"
    store.set_patience(0.2)
    for verdict in ("cut", "hold"):
        bucket.relay.rule = lambda line, verdict=verdict: verdict
        for question in (file.exists, file.parent.is_dir)[: 1 + (verdict == "cut")]:
            with pytest.raises(StoreError, match=f"{bucket.url}.*the store keeps failing"):
                question()


def test_an_upload_in_parts_starts_again_and_never_leaves_half_a_file(bucket):
    file, chunk = as_path(bucket.url) / "large", os.urandom(2**20)
    cut = bucket.relay.fail_for(0.2, once_asked="partNumber=2")
    write_file(file, lambda: [chunk] * 52)
    assert cut and sum("?uploads" in request.line for request in bucket.relay.requests) > 1
    assert bucket.fs.cat_file(str(file), start=-(2**20)) == chunk and file.stat().st_size == 52 * 2**20

    def failing():
        yield b"half"
        raise KeyError

    with pytest.raises(KeyError):
        write_file(file.with_name("half"), failing)
    gc.collect()
    assert bucket.names() == ["large"]


def test_keys_in_a_url_are_used_and_not_shown_and_wrong_ones_are_not_tried_again(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match="credentials"):
        (as_path(bucket.url) / "file").write_bytes(b"x")
    assert len(bucket.relay.requests) == 1
    folder = as_path(bucket.url.replace("://", f"://{KEY}:{SECRET}@"))
    assert str(folder) == bucket.url and SECRET.encode() not in pickle.dumps(folder)
    as_path(f"{folder}/file").write_bytes(b"x")
    assert bucket.names() == ["file"]


def test_a_signed_link_is_read_and_not_shown(bucket):
    bucket.fs.pipe(f"{bucket.url}/file.txt", b"0123456789")
    signer = type(bucket.fs)(**bucket.fs.storage_options, config_kwargs={"signature_version": "s3v4"})
    link = as_path(signer.sign(f"{bucket.url}/file.txt"))
    assert "?" not in str(link) and link.suffix == ".txt" and read_range(link, 2, 5) == b"234"


def test_a_web_server_that_ignores_ranges_or_is_down_is_not_misread(bucket, tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        file = as_path(f"http://127.0.0.1:{web.server_port}/file")
        assert file.open("rb").read() == b"0123456789" and not file.with_name("other").exists()
        with pytest.raises(RunError, match="cannot send a part"):
            read_range(file, 2, 5)
        web.shutdown()
    store.set_patience(0.2)
    bucket.relay.fail_for(99)
    with pytest.raises(StoreError):
        as_path(f"http://127.0.0.1:{bucket.relay.port}/file").exists()


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.1)


def test_of_runs_that_start_together_one_gets_the_lock(bucket, quick_leases):
    def claim(each):
        try:
            each.acquire()
        except Timeout:
            return None
        return each

    folder = as_path(bucket.url) / ".lock"
    [holder] = filter(None, concurrently(claim, [Lease(folder, timeout=0) for _ in range(4)]))
    holder.release()
    claim(Lease(folder, timeout=0)).release()


def test_a_run_that_was_cut_off_and_overtaken_writes_no_more(bucket, quick_leases, monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "EXPIRES_AFTER_S", 0.5)
    run = as_path(bucket.url)
    (first := Lease(run / ".lock", timeout=0)).acquire()
    bucket.relay.rule = lambda line: f"PUT /{run}/.lock/1-".replace("s3://", "") in line and "cut"
    (second := Lease(run / ".lock", timeout=0.2)).acquire()
    second.release()
    bucket.relay.fail_for(0)
    with run.guarded(partial(first.require, first.claim)), pytest.raises(RunError, match="has taken over"):
        (run / "checkpoints/step-00000001/manifest.json").touch()
    first.release()
    assert not bucket.names("checkpoints")


def test_local_paths_import_no_client():
    assert as_path("file:///runs/a") == Path("/runs/a") and as_path("a:b/c") == Path("a:b/c")
    code = "import sys, shardtrain.cli, shardtrain.config.plan; assert 'fsspec' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_file_that_was_too_large_to_fetch_is_not_written_over(bucket, tmp_path):
    folder = as_path(bucket.url)
    (folder / "notes.txt").write_text("Of the first run.")
    for run in ("second", "third"):
        (mirror := Mirror(folder, tmp_path / run)).local.mkdir()
        mirror.download(lambda _: True, most_bytes=10)
        for text in ("begun...", run):
            (mirror.local / "notes.txt").write_text(text + ".")
            mirror.upload()
    assert {file.name: file.read_text() for file in folder.files()} == {
        "notes.txt": "Of the first run.",
        "notes.2.txt": "second.",
        "notes.3.txt": "third.",
    }
