"""A secret reaches the user's code, and nothing else."""

import json
import shutil

import pytest

from shardtrain.checkpoint.format import LEFT_OUT
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.cli.report import report
from shardtrain.config.loading.from_python import as_arguments
from shardtrain.config.problems import InvalidConfig
from shardtrain.errors import UserError
from shardtrain.redaction import redact, with_placeholders, without_secrets
from tests.config.support import load_recipe
from tests.support.forked import Forked, command_line
from tests.support.oracle import largest_gap
from tests.support.ranks import recipe, write_recipe
from tests.training.test_lost_work import BASE

CODE = """
import torch

def rows(split, url, api_key, fail=False):
    assert "hunter" in url and api_key.startswith("k3y"), "the factory gets the real values"
    if fail:
        raise ValueError(f"{url} turned down {api_key}")
    return list(torch.randn(32, 4))

class Notify:
    def __init__(self, token): pass
    def on_step(self, run):
        if run.step == 4:
            run.stop()
"""


@pytest.fixture
def with_secrets(tmp_path):
    (code := tmp_path / "private.py").write_text(CODE)

    def content(password="hunter2", key="k3y-one", **more):
        args = {"url": f"postgres://me:{password}@db/rows", "api_key": key} | more
        callbacks = [{"factory": f"{code}:Notify", "args": {"token": key}}]
        return recipe(
            BASE, data={"factory": f"{code}:rows", "args": args}, callbacks=callbacks, train={"steps": 9}
        )

    return content


def leaks(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return [file for file in files if any(word in file.read_bytes() for word in (b"hunter", b"k3y"))]


@pytest.mark.parametrize(
    "args",
    [
        {"password": "HUSHED"},
        {"apiKey": "HUSHED"},
        {"hf_token": "HUSHED"},
        {"token": "HUSHED"},
        {"storage_options": {"aws_secret_access_key": "HUSHED", "key": "HUSHED0123456789ab"}},
        {"credentials": {"user": "HUSHED", "pin": "HUSHED"}},
        {"headers": {"X-API-Key": "HUSHED", "Other": "Bearer HUSHEDHUSHED"}},
        {"urls": ["mysql://me:p@ss@HUSHED@db:3306/x", "redis://:HUSHED@db", "ftp://me:a/HUSHED@db"]},
        {"url": "https://host/x?a=1&X-Amz-Signature=HUSHED0123456789ab&access_token=HUSHED"},
        {"repository": "https://HUSHED0123456789ab@host/x.git"},
        {"dsn": "host=db password='HUSHED too'", "odbc": "Server=db;Pwd=HUSHED;"},
        {"anything": "hf_HUSHED" + "a" * 30},
    ],
)
def test_secrets_are_known_by_their_names_and_forms(args):
    assert "HUSHED" not in json.dumps(with_placeholders({"data": {"args": args}}))
    rotated = json.loads(json.dumps(args).replace("HUSHED", "ANOTHER"))
    assert without_secrets({"args": args}) == without_secrets({"args": rotated})


def test_what_only_sounds_like_a_secret_still_decides_the_result():
    args = {"pad_token": "[PAD]", "token": "<sep>", "sort_key": "length", "key": "text", "max_api_tokens": 9}
    args |= {"url": "http://host:8080/a@b?split=train", "author": "me", "first_pass": "fast", "auth": True}
    assert without_secrets({"args": args}) == {"args": args}


def test_a_run_stores_none_and_resumes_with_new_ones(train_here, with_secrets, tmp_path, monkeypatch):
    unbroken = train_here(with_secrets(), "unbroken")
    train_here(with_secrets(), stop_after=1)
    train_here(with_secrets("hunter3", "k3y-two"), stop_after=2)
    monkeypatch.setenv("PASSWORD", "hunter4")
    monkeypatch.setenv("LICENCE", "k3y-three")
    run = train_here(with_secrets("${env:PASSWORD}", "${secret:LICENCE}"))
    assert largest_gap(run.weights, unbroken.weights) == 0
    assert "stopped early" in train_here(with_secrets()).log
    report([run.folder, unbroken.folder], tmp_path / "report.html")
    assert not leaks(run.folder, unbroken.folder, tmp_path / "report.html")


def test_the_resolved_recipe_runs_once_it_is_given_them(train_here, with_secrets, monkeypatch):
    resolved = train_here(with_secrets()).folder / "recipe.yaml"
    with pytest.raises(InvalidConfig, match="needs the environment variable SHARDTRAIN_API_KEY"):
        load_recipe(resolved)
    for name, value in {"API_KEY": "k3y-one", "TOKEN": "k3y-one", "PASSWORD": "hunter2"}.items():
        monkeypatch.setenv(f"SHARDTRAIN_{name}", value)
    assert load_recipe(resolved).data.args == with_secrets()["data"]["args"]


def test_a_plain_value_from_the_environment_decides_the_result(train_here, monkeypatch):
    content = recipe(BASE, model={"args": {"habit": "${env:HABIT}"}})
    monkeypatch.setenv("HABIT", "noise")
    train_here(content)
    monkeypatch.setenv("HABIT", "dropout")
    with pytest.raises(UserError, match=r"noise.* -> .*dropout"):
        train_here(content)


def test_those_that_an_earlier_release_stored_are_not_shown(train_here, with_secrets, tmp_path):
    checkpoint = train_here(with_secrets(), stop_after=1).folder / "checkpoints" / "step-00000001"
    manifest = Manifest.read(checkpoint)
    del manifest.values[LEFT_OUT]
    manifest.identity["data.args"] = with_secrets("hunter0", "k3y-old")["data"]["args"]
    manifest.write(checkpoint)
    shutil.copy(
        write_recipe(tmp_path, with_secrets("hunter0", "k3y-old"), "old"), tmp_path / "run" / "recipe.yaml"
    )
    report([tmp_path / "run"], tmp_path / "report.html")
    assert not leaks(tmp_path / "report.html")
    with pytest.raises(UserError, match=r"data\.args") as refusal:
        train_here(with_secrets(fail=False))
    assert "hunter" not in str(refusal.value) and "k3y" not in str(refusal.value)
    assert "Resuming after step 1" in train_here(with_secrets()).log


def test_no_message_shows_one(with_secrets, tmp_path):
    status, output = Forked(command_line, "run", write_recipe(tmp_path, with_secrets(fail=True))).finish()
    assert status == 2 and "postgres://me:***@db/rows turned down ***" in output
    assert redact("data.args.password=x") == "data.args.password=***"


def test_a_slurm_script_is_not_given_one(with_secrets, tmp_path):
    path = write_recipe(tmp_path, with_secrets())
    status, output = Forked(
        command_line, "slurm", path, "--gpus-per-node=1", "data.args.api_key=k3y-2"
    ).finish()
    assert status == 2 and "would store this secret" in output and "k3y" not in output


def test_a_call_from_python_passes_them_in_the_environment(with_secrets, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    for given in (with_secrets(), write_recipe(tmp_path, with_secrets())):
        arguments, variables, _ = as_arguments(given, {"data.args.api_key": "k3y-two"}, scratch)
        assert "k3y" not in " ".join(arguments) and not leaks(scratch) and "k3y-two" in variables.values()


@pytest.mark.slow
def test_no_tracker_is_sent_one(with_secrets, tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    path = write_recipe(
        tmp_path, with_secrets() | {"logging": {"trackers": ["tensorboard", "wandb", "mlflow"]}}
    )
    status, output = Forked(command_line, "run", path, "data.args.api_key=k3y-two").finish()
    assert status == 0 and "going on without" not in output, output
    assert list((tmp_path / "run").glob("wandb/*/*.wandb")) and not leaks(tmp_path / "run")
