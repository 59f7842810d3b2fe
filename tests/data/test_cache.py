import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shardtrain.data.preparing import files, progress
from shardtrain.data.preparing.cache import cached
from shardtrain.errors import UserError
from tests.data.support import REPOSITORY, config_of, data_of, learnt, tokens_of

RELEASED = Path(__file__).parent / "cache-format-1"
FINGERPRINTS = json.loads((RELEASED / "fingerprints.json").read_text())


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "a.txt").write_text("Hello there")
    return tmp_path / "a.txt"


def opened(path, **keys):
    return data_of(format="text", train=path, **{"seq_len": 1} | keys)


def test_of_many_that_ask_at_once_one_builds_and_all_see_the_whole():
    builds = []

    def build(writer):
        builds.append(writer)
        for value in range(3):
            writer.append("values", np.array([value]))
            time.sleep(0.02)
        return {}

    def ask(_):
        return cached(config_of(), "test", "inputs", build).arrays["values"][:].tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(4))) == [[0, 1, 2]] * 4
    assert len(builds) == 1


def test_two_nodes_whose_locks_do_not_meet_both_fill_a_cold_cache(cache, monkeypatch):
    monkeypatch.setattr("shardtrain.data.preparing.cache.FileLock", nullcontext)
    both_are_building = threading.Barrier(2, timeout=30)

    def build(writer):
        writer.append("values", np.array([0]))
        both_are_building.wait()
        writer.append("values", np.array([1]))
        return {}

    with ThreadPoolExecutor(2) as threads:
        entries = list(threads.map(lambda _: cached(config_of(), "test", "inputs", build), range(2)))
    assert [entry.arrays["values"][:].tolist() for entry in entries] == [[0, 1]] * 2
    assert len([path for path in (cache / "v1").iterdir() if path.is_dir()]) == 1


@pytest.mark.parametrize(
    ("is_named", "mode", "is_shared"),
    [(False, None, False), (False, 0o755, False), (True, None, False), (True, 0o750, True)],
)
def test_the_cache_is_private_unless_the_recipe_names_a_shared_folder(
    corpus, cache, is_named, mode, is_shared
):
    if mode:
        cache.mkdir(parents=True)
        cache.chmod(mode)
    umask = os.umask(0o022)
    try:
        opened(corpus, **{"cache_dir": cache} if is_named else {})
    finally:
        os.umask(umask)
    (tokens,) = cache.rglob("tokens.bin")
    others = [path.stat().st_mode & 0o077 for path in (cache, cache / "v1", tokens.parent, tokens)]
    assert others == ([0o050, 0o050, 0o050, 0o040] if is_shared else [0] * 4)


def test_an_interrupted_build_leaves_no_data(cache):
    def build(writer):
        writer.append("values", np.arange(3))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(config_of(), "test", "inputs", build)
    assert not list(cache.rglob("*.bin"))


def test_a_truncated_entry_is_rebuilt(corpus, cache):
    opened(corpus)
    os.truncate(next(cache.rglob("tokens.bin")), 3)
    assert bytes(tokens_of(opened(corpus).train)) == b"Hello there"


def test_an_edit_is_noticed_even_at_the_same_size_and_mtime(corpus):
    before, status = opened(corpus), corpus.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    corpus.write_text("Hello where")
    os.utime(corpus, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert bytes(tokens_of(opened(corpus).train)) == b"Hello where"
    assert opened(corpus).fingerprint != before.fingerprint


def test_the_fingerprint_follows_the_samples_and_not_the_path(corpus, tmp_path):
    fingerprint = opened(corpus).fingerprint
    assert opened(shutil.copy(corpus, tmp_path / "moved.txt"), eval=corpus).fingerprint == fingerprint
    assert opened(corpus, seq_len=2).fingerprint != fingerprint
    assert opened(corpus, eval_fraction=0.2).fingerprint != fingerprint


def test_a_changed_tokenizer_is_noticed(corpus, tmp_path, tokenizer_folder):
    from transformers import AutoTokenizer

    folder = shutil.copytree(tokenizer_folder, tmp_path / "tokenizer")
    before = tokens_of(opened(corpus, tokenizer=folder).train)
    changed = AutoTokenizer.from_pretrained(folder)
    changed.add_tokens(["llo th"])
    changed.save_pretrained(folder)
    assert tokens_of(opened(corpus, tokenizer=folder).train) == changed.encode("Hello there") != before


def test_a_cache_that_cannot_be_written_is_one_message(corpus):
    with pytest.raises(UserError, match=r"data\.cache_dir: cannot write"):
        opened(corpus, cache_dir=corpus / "cache")


def test_without_a_terminal_progress_is_plain_lines(corpus, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr("shardtrain.terminal.log.handlers", [])  # a command in this process may have left one
    opened(corpus)
    assert capsys.readouterr() == ("", "Tokenizing data.train: 11 B of 11 B\n")


@pytest.mark.slow
def test_bytes_and_a_warm_cache_import_no_extra(corpus, tokenizer_folder):
    opened(corpus, tokenizer=tokenizer_folder)
    script = f"""
import sys
from tests.data.support import data_of
for tokenizer in ("bytes", {str(tokenizer_folder)!r}):
    data_of(format="text", train={str(corpus)!r}, seq_len=1, tokenizer=tokenizer)
print(sorted({{"transformers", "datasets", "pyarrow", "PIL"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, timeout=60) == b"[]\n"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Opens a recipe of the folder that release 0.1.0 prepared, with every file's times read as 0."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    monkeypatch.setattr(
        files,
        "_status",
        lambda path: SimpleNamespace(st_size=path.stat().st_size, st_mtime_ns=0, st_ctime_ns=0),
    )
    recipes = json.loads((RELEASED / "recipes.json").read_text())
    return lambda name, **keys: data_of(cache_dir="cache", **recipes[name], **keys)


@pytest.mark.parametrize("name", ["text", "tokens", "images"])
def test_a_released_entry_is_used_as_it_is(released, name):
    assert released(name, group_copies=False).fingerprint == FINGERPRINTS[name]
    assert not list(Path("cache").rglob("*.lock"))


@pytest.mark.parametrize("name", ["text", "tokens", "images", "chat"])
def test_the_same_samples_keep_their_released_fingerprint(released, name):
    shutil.rmtree("cache")
    assert released(name).fingerprint == FINGERPRINTS[name]


def test_a_released_entry_that_holds_the_wrong_thing_is_not_used(released):
    assert learnt(released("reasoning").train) == ["user: Hi\nassistant: «A greeting. Hello\nuser:»"]
    assert bytes(tokens_of(released("jsonlines").train)) == b"A third."
    assert bytes(tokens_of(released("utf-16", encoding="utf-16-le").train)) == b"Wide"
