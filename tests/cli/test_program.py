import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from shardtrain import __version__
from shardtrain.cli import COMMANDS
from tests.support.ranks import TASKS, write_recipe


def test_version_and_help(cli):
    assert cli("--version") == (0, f"shardtrain {__version__}\n", "")
    listing = cli("--help").out
    assert all(f"  {command} " in listing for command in COMMANDS)


@pytest.mark.parametrize("flag", ["--local_rank=0", "--local-rank=1", "--local_rank 2", "--local-rank 3"])
def test_a_launchers_local_rank_is_accepted_anywhere(cli, flag):
    plain = cli("check-config", "small.yaml")
    assert plain.status == 0
    assert cli(*flag.split(), "check-config", "small.yaml") == plain
    assert cli("check-config", "small.yaml", *flag.split()) == plain


def test_bad_input_is_one_message_that_cannot_drive_the_terminal(cli):
    Path("small.yaml").write_text(Path("small.yaml").read_text() + '"\\e[2J[bold]": 1\n')
    status, out, err = cli("check-config", "small.yaml")
    assert (status, out) == (2, "")
    assert err.startswith("small.yaml:5  \\x1b[2J[bold]: unknown key.") and err.count("\n") == 1


def test_check_config_imports_neither_torch_nor_numpy(cli):
    command = [sys.executable, "-X", "importtime", "-m", "shardtrain", "check-config", "small.yaml"]
    imports = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "pydantic" in modules and not modules & {"torch", "numpy"}


def test_json_holds_the_numbers(cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    status, out, _ = cli("check-config", "small.yaml", "batch.train_batch_size=64", "--json")
    numbers = {"world_size": 8, "train_batch_size": 64, "micro_batch_size": 2, "grad_accum_steps": 4}
    expected = {"ok": True, "errors": [], "warnings": [], "replicas": 8, "steps": 10, **numbers}
    assert status == 0 and json.loads(out).items() >= expected.items()


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ("small.yaml seed=x", "seed"),
        ("gone.yaml", ""),
        (".", ""),
        ("small.yaml --world-size 0", ""),
        ("small.yaml --world-size 3 --nodes 2", ""),
        ("small.yaml --gpu-memory 80", ""),
    ],
)
def test_json_is_printed_on_failure_too(cli, arguments, key):
    status, out, _ = cli("check-config", *arguments.split(), "--json")
    report = json.loads(out)
    assert (status, report["ok"], [error["key"] for error in report["errors"]]) == (2, False, [key])


def test_demo_needs_its_replicas_stated_and_one_for_each_node_is_suggested(cli):
    arguments = "check-config small.yaml optimizer.name=demo backend.name=fsdp --world-size 12 --nodes 3"
    assert cli(*arguments.split()).err.rstrip().endswith("  replicas: 3")
    assert json.loads(cli(*arguments.split(), "backend.replicas=3", "--json").out)["replicas"] == 3


def test_gpu_memory_sizes_the_job_and_keeps_stdout_for_the_json(cli, monkeypatch):
    def size_job(plan, gpu_memory):
        print("a user's factory, chatting")
        return SimpleNamespace(lines=list, as_json=lambda: {"memory": gpu_memory, "ranks": plan.world_size})

    monkeypatch.setitem(sys.modules, "shardtrain.sizing", SimpleNamespace(size_job=size_job))
    report = json.loads(cli("check-config", "small.yaml", "--gpu-memory", "80GB", "--json").out)
    assert (report["ok"], report["memory"], report["ranks"]) == (True, 80 * 10**9, 1)


def test_an_accelerate_config_states_its_own_ranks(cli):
    Path("acc.yaml").write_text("distributed_type: FSDP\nnum_machines: 2\nnum_processes: 16\n")
    assert "16 ranks on 2 nodes, from the file" in cli("check-config", "acc.yaml").out


def test_import_config_prints_yaml_and_notes_apart(cli):
    Path("ds.json").write_text('{"train_batch_size": 8, "gradient_clipping": 0, "prescale_gradients": false}')
    status, out, err = cli("import-config", "ds.json")
    assert status == 0 and yaml.safe_load(out)["batch"] == {"train_batch_size": 8}
    assert "left out: ds.json:1  prescale_gradients" in err
    assert cli("import-config", "small.yaml").status == 2


@pytest.mark.slow
def test_a_70b_model_is_sized_without_its_weights(cli):
    large = {
        "model": {"name": "gpt", "args": {"dim": 12288, "layers": 40, "heads": 96}},
        "data": {"format": "text", "train": TASKS, "seq_len": 8},
        "batch": {"micro_batch_size": 1},
        "train": {"steps": 2},
    }
    path = write_recipe(Path(), large)
    status, out, _ = cli("check-config", str(path), "--world-size=64", "--gpu-memory=80GB", "--json")
    found = json.loads(out)
    assert status == 0 and found["parameters"] > 70e9
    assert found["memory"]["fsdp"]["fits"] and not found["memory"]["ddp"]["fits"]
