"""`shardtrain.run`, from this process, a script and a Jupyter kernel."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.torch import load_file

import shardtrain
from tests.support.oracle import largest_gap, plain_loop
from tests.support.ranks import AWKWARD, ROOT, TASKS, finish, recipe, start, write_recipe


@pytest.fixture
def here(tmp_path, monkeypatch, warm):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(warm["PYTHONPATH"].split(os.pathsep)[0])
    for name, value in warm.items():
        monkeypatch.setenv(name, value)


def test_importing_the_package_imports_nothing_heavy():
    script = (
        "import sys, shardtrain; shardtrain.run; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, timeout=60) == b"set()\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"recipe": "absent.yaml"}, "absent.yaml"),
        ({"recipe": AWKWARD, "overrides": {"optimizer.lrr": 1}}, "Did you mean lr"),
        ({"recipe": recipe(model={"loss": len})}, "model.loss: a recipe holds plain values"),
        ({"recipe": recipe(model={"loss": "__main__:loss"})}, "Put the code in a file"),
        ({"recipe": AWKWARD, "nproc": 0}, "nproc must be"),
    ],
)
def test_a_mistake_is_raised_before_a_rank_starts(arguments, words, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(shardtrain.UserError, match=words):
        shardtrain.run(**arguments)


@pytest.mark.slow
def test_a_run_stops_and_goes_on_with_more_ranks_in_one_process(here, tmp_path, capsys):
    write_recipe(tmp_path, recipe(optimizer={"name": "adamw", "weight_decay": 0.1}), "base")
    content, overrides = {"extends": "base.yaml", "output_dir": "1e3"}, {"optimizer.lr": np.float64(0.01)}
    part = shardtrain.run(content, overrides, stop_after=1)
    assert (part.final, part.metrics["step"], part.checkpoint.name) == (None, 1, "step-00000001")
    whole = shardtrain.run("base.yaml", overrides | {"output_dir": "1e3", "backend.name": "fsdp"}, nproc=2)
    expected = plain_loop(AWKWARD)
    assert whole.final == tmp_path / "1e3" / "final" and whole.best is None
    assert largest_gap(load_file(whole.final / "model.safetensors"), expected.weights) < 1e-5
    assert [line["loss"] for line in whole.history if "loss" in line] == pytest.approx(expected.losses, 1e-5)
    assert whole.metrics["eval_loss"] == pytest.approx(expected.eval_loss, 1e-5)
    assert "Resuming after step 1" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("nproc", [1, 2])
def test_a_failure_is_an_exception_with_its_reason(here, tmp_path, nproc):
    (tmp_path / "task.py").write_text("def loss(model, batch):\n    return 1 / 0\n")
    with pytest.raises(shardtrain.RunError, match=r"(?s)task\.py.*ZeroDivisionError"):
        shardtrain.run(recipe(model={"loss": "task.py:loss"}), nproc=nproc)
    with pytest.raises(shardtrain.UserError, match=r"^model\.factory: .* raised"):
        shardtrain.run(recipe(model={"factory": f"{TASKS}:raising"}), nproc=nproc)


@pytest.mark.slow
def test_the_time_limit_is_an_exception(here):
    with pytest.raises(shardtrain.Stopped, match="same call resumes"):
        shardtrain.run(AWKWARD, ["train.time_limit_s=0.001"])


ENDLESS = recipe(train={"steps": 10**6})


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_stepped(folder):
    return (path := folder / "runs" / "recipe" / "metrics.jsonl").exists() and path.stat().st_size


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_run_saves_when_it_is_killed(tmp_path):
    (script := tmp_path / "train.py").write_text(
        f"import shardtrain\nprint('began', flush=True)\nshardtrain.run({ENDLESS!r}, nproc=2)\n"
    )
    process = start(sys.executable, script, cwd=tmp_path)
    try:
        wait_for(lambda: has_stepped(tmp_path) or process.poll() is not None)
    finally:
        process.kill()
    assert finish(process)[1].count("began") == 1
    wait_for(lambda: list(tmp_path.glob("runs/recipe/checkpoints/step-*")))


@pytest.mark.slow
def test_a_jupyter_kernel_shows_the_run_and_outlives_an_interrupt(tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(cwd=str(tmp_path), env=os.environ | {"PYTHONPATH": str(ROOT)})
    client, shown = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        asked = client.execute(f"import shardtrain; shardtrain.run({ENDLESS!r}, nproc=2)")
        wait_for(lambda: has_stepped(tmp_path))
        manager.interrupt_kernel()
        while (reply := client.get_shell_msg(timeout=120))["parent_header"]["msg_id"] != asked:
            continue
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        (saved,) = tmp_path.glob("runs/recipe/checkpoints/step-*")
        steps = int(saved.name.removeprefix("step-")) + 1
        cell = f"print('reached', shardtrain.run({ENDLESS!r}, {{'train.steps': {steps}}}).metrics['step'])"
        client.execute_interactive(
            cell, timeout=120, output_hook=lambda message: shown.append(message["content"])
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "Resuming after step" in json.dumps(shown) and f"reached {steps}" in json.dumps(shown)
