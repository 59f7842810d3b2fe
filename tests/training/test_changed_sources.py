"""What a recipe names, and does not hold, is part of the run too."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from shardtrain.checkpoint.format import LEFT_OUT
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.errors import UserError
from shardtrain.training.resuming.fingerprints import files
from shardtrain.training.resuming.fingerprints.code import users_code
from tests.support.ranks import recipe
from tests.training.test_lost_work import BASE, FAULTS

LLAMA = Path(__file__).parents[1] / "fixtures" / "format-1" / "llama"
TASK = """
import os
from pathlib import Path

import torch

def loss(model, x):
    from NAME_helper import SCALE
    return SCALE * (model(x) - x).square().mean()

def rows(split, root=None, go_to=None):
    if go_to:
        os.chdir(go_to)
    return list(torch.randn(32, 4))

class Caches:
    def __init__(self, folder):
        self.folder = Path(folder)
    def on_step(self, run):
        (self.folder / f"features-{run.step}.pt").write_text("made on the way")
"""


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "code").mkdir()
    (folder / f"{tmp_path.name}_helper.py").write_text("SCALE = 1\n")
    (file := folder / "task.py").write_text(TASK.replace("NAME", tmp_path.name))
    return file


@pytest.fixture
def labels(tmp_path):
    (root := tmp_path / "data" / "deep").mkdir(parents=True)
    (file := root / "labels.csv").write_text("0\n" * 1000)
    return file


def edit(file, old, new, count=1):
    file.write_text(file.read_text().replace(old, new, count))


def test_changed_code_refuses_a_finished_run_and_both_ways_on_work(train_here, task):
    content = recipe(BASE, model={"loss": f"{task}:loss"})
    train_here(content)
    edit(task, "import os", "import os  # only a comment")
    assert "Done" in train_here(content).log
    edit(task, "square", "abs")
    with pytest.raises(UserError, match=r"(?s)the code in task\.py: .*--allow-changes.*--resume never"):
        train_here(content)
    assert "Resuming with changes" in train_here(content, allow_changes=True).log
    assert "step 1/4" in train_here(content, resume="never").log


def test_code_that_is_imported_late_counts_and_a_callbacks_does_not(train_here, task):
    (watcher := task.with_name("watcher.py")).write_text("class Quiet:\n    def on_step(self, run): pass\n")
    content = recipe(BASE, model={"loss": f"{task}:loss"}, callbacks=[{"factory": f"{watcher}:Quiet"}])
    train_here(content, stop_after=1)
    edit(watcher, "pass", "return")
    train_here(content, stop_after=2)
    edit(next(task.parent.glob("*_helper.py")), "1", "2")
    with pytest.raises(UserError, match=r"the code in \w+_helper\.py"):
        train_here(content)


def test_a_packages_other_modules_count_and_installed_ones_do_not(tmp_path, monkeypatch):
    sources = {
        "__init__": "",
        "layers": "import torch, my_package",
        "nets/__init__": "",
        "nets/big": "from .. import layers",
    }
    for name, source in sources.items():
        (file := tmp_path / "my_package" / f"{name}.py").parent.mkdir(exist_ok=True)
        file.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    found = users_code(["my_package.nets.big:build", "torch.optim:Adam"], [])
    assert "my_package" not in sys.modules
    assert {name.removeprefix("the code in ") for name in found} == {
        "big.py",
        "my_package",
        "my_package/layers.py",
    }


@pytest.mark.parametrize("argument", ["{}/data", ["{}/data/deep/labels.csv"], "{}/data/*/*.csv"])
def test_corrected_labels_refuse_a_resume_and_a_fresh_copy_does_not(
    train_here, task, labels, tmp_path, argument
):
    root = json.loads(json.dumps(argument).replace("{}", str(tmp_path)))
    content = recipe(BASE, data={"factory": f"{task}:rows", "args": {"root": root}})
    train_here(content, stop_after=1)
    edit(labels, "0", "0")
    train_here(content, stop_after=2)
    edit(labels, "0", "1", count=20)
    with pytest.raises(UserError, match=r"what data\.args\.root(\.0)? names: is not the same"):
        train_here(content)


def test_files_that_the_run_itself_adds_are_no_change_and_the_users_are(
    train_here, task, labels, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # which has the recipe and the run too
    callbacks = [{"factory": f"{task}:Caches", "args": {"folder": str(labels.parent)}}]
    content = recipe(BASE, data={"factory": f"{task}:rows", "args": {"root": "."}}, callbacks=callbacks)
    for step in (1, 2, 3):
        train_here(recipe(content, train={"steps": step}))
    (added := labels.with_name("more.csv")).write_text("1\n")
    os.utime(added, (time.time() + 1,) * 2)
    with pytest.raises(UserError, match=r"what data\.args\.root names"):
        train_here(content)


def test_past_the_limits_one_kind_of_file_does_not_hide_another(labels, monkeypatch):
    monkeypatch.setattr(files, "MOST_FILES_READ", 5)
    monkeypatch.setattr(files, "MOST_BYTES_READ", 4000)
    for number in range(50):
        labels.with_name(f"{number}.jpg").write_bytes(bytes(10_000))
    every = {path.name: path for path in labels.parent.iterdir()}
    digests = [files.files_digest(every)]
    labels.write_text("0\n" * 500 + "1\n" + "0\n" * 499)
    digests.append(files.files_digest(every))
    every["33.jpg"].write_bytes(bytes(10_001))
    assert len({*digests, files.files_digest(every)}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model.hf", "task.teacher"])
def test_a_changed_config_refuses_a_resume(train_here, tmp_path, key):
    folders = {name: shutil.copytree(LLAMA, tmp_path / name) for name in ("model.hf", "task.teacher")}
    content = {
        "model": {"hf": str(folders["model.hf"])},
        "task": {"name": "distill", "teacher": str(folders["task.teacher"])},
        "data": {"format": "tokens", "train": str(LLAMA.with_name("tokens.npy")), "seq_len": 8},
        "batch": {"train_batch_size": 2, "micro_batch_size": 2},
        "train": {"steps": 3},
    }
    train_here(content, stop_after=1)
    edit(folders[key] / "config.json", '"transformers_version": "', '"transformers_version": "1')
    train_here(content, stop_after=2)
    edit(folders[key] / "config.json", "silu", "gelu")
    with pytest.raises(UserError, match=f"the config of {key}: hidden_act 'silu' -> 'gelu'"):
        train_here(content)


def test_a_checkpoint_that_knew_a_folder_by_its_place_still_resumes(train_here, task, labels):
    content = recipe(BASE, data={"factory": f"{task}:rows", "args": {"root": str(labels.parent)}})
    manifest = Manifest.read(
        folder := train_here(content, stop_after=1).folder / "checkpoints" / "step-00000001"
    )
    sources = {
        key: manifest.identity.pop(key)
        for key in list(manifest.identity)
        if key.startswith(("the ", "what "))
    }
    del manifest.values[LEFT_OUT]
    manifest.values["sources"] = sources | {"what data.args.root names": str(labels.parent)}
    manifest.write(folder)
    assert "Resuming after step 1" in train_here(content).log


def test_code_that_changes_the_working_folder_does_not_move_the_run(
    train_here, task, labels, tmp_path, monkeypatch
):
    data = {"factory": f"{task}:rows", "args": {"go_to": str(labels.parent)}}
    content = recipe(BASE, data=data, model={"factory": f"{FAULTS}:Model"}) | {"output_dir": "run"}
    for options in ({"stop_after": 1}, {"stop_after": 2, "resume": "run"}, {}):
        monkeypatch.chdir(tmp_path)
        run = train_here(content, **options)
    assert "Resuming after step 2" in run.log and run.column("step") == [1, 2, 3, 4]
    assert list(labels.parent.iterdir()) == [labels]


def test_a_package_installed_outside_site_packages_is_not_the_users_code(tmp_path, monkeypatch):
    for name in ("vendored/library/__init__.py", "vendored/own_helper.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (record := tmp_path / "vendored" / "library-1.0.dist-info" / "RECORD").parent.mkdir()
    record.write_text("library/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path / "vendored")
    (task := tmp_path / "project" / "task.py").parent.mkdir()
    task.write_text("import library, own_helper\n")
    assert list(users_code([f"{task}:model"], [])) == ["the code in own_helper", "the code in task.py"]
