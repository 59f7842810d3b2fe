"""Run many recipes inside one launch of real gloo ranks: starting them costs more than training does."""

import copy
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml
from safetensors.torch import load_file

from tests.support.fork_server import ROOT
from tests.support.forked import module_on_ranks

SHARED_DATA = ROOT.parent / "shared" / "data"
TASKS = str(Path(__file__).with_name("tasks.py"))

BACKENDS = {"ddp": {"name": "ddp"}, "fsdp": {"name": "fsdp"}} | {
    f"zero{stage}": {"name": "deepspeed", "stage": stage} for stage in range(4)
}

# 29 samples in batches of 12: two full steps and a short one an epoch.
AWKWARD = {
    "model": {"factory": f"{TASKS}:Awkward", "loss": f"{TASKS}:token_loss"},
    "data": {"factory": f"{TASKS}:ragged", "shuffle": False},
    "batch": {"train_batch_size": 12, "micro_batch_size": 1},
    "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0.1},
    "train": {"steps": 4, "max_grad_norm": 0.5},
}


def recipe(base=AWKWARD, **sections):
    """`base` with these sections merged in. An optimizer replaces the base's, and None removes a key."""
    merged = copy.deepcopy(base)
    for name, keys in sections.items():
        if isinstance(keys, dict) and name != "optimizer":
            keys = {key: value for key, value in (merged.get(name, {}) | keys).items() if value is not None}
        merged[name] = keys
    return merged


def write_recipe(folder, content, name="run"):
    """Returns the recipe's path. Its run goes to `folder/name`, unless it says otherwise."""
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"output_dir": str(folder / name)} | content))
    return path


def weights_in(folder):
    """An export's, under the names that they have in memory: transformers' own, if it can load them."""
    stored = load_file(folder / "model.safetensors")
    if not (config := folder / "config.json").exists():
        return stored
    import transformers

    if (kind := getattr(transformers, json.loads(config.read_text())["architectures"][0], None)) is None:
        return stored
    model, report = kind.from_pretrained(folder, output_loading_info=True, ignore_mismatched_sizes=True)
    return stored if any(report.values()) else model.state_dict()


@dataclass(frozen=True)
class Run:
    folder: Path
    log: str = ""
    error: str | None = None

    @property
    def weights(self):
        assert self.error is None, self.error
        return weights_in(self.folder / "final")

    def column(self, key):
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line[key] for line in lines if key in line and (key != "step" or "loss" in line)]


def start(*command, env=None, cwd=None):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)} | (env or {})
    return subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        cwd=cwd,
    )


def finish(process, timeout=180):
    """Returns the exit status and the output. On a time-out, ends the process and all below it."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        raise AssertionError(f"timed out:\n{process.communicate(timeout=10)[0]}") from None
    return process.returncode, output


def shardtrain(*arguments, env=None, cwd=None, timeout=180):
    return finish(start(sys.executable, "-m", "shardtrain", *arguments, env=env, cwd=cwd), timeout)


def train_all(folder, ranks, recipes, env=None, main="tests.support.rank_main"):
    """Train each recipe in turn. A recipe's `options` are those of `RunOptions`."""
    cases = {}
    for name, content in recipes.items():
        content = dict(content)
        options = content.pop("options", {})
        cases[name] = {"recipe": str(write_recipe(folder, content, name)), "options": options}
    (orders := folder / "cases.json").write_text(json.dumps(cases))
    module_on_ranks(ranks, main, orders, env=env)
    results = json.loads(orders.with_name("results.json").read_text())
    return {name: Run(Path(result.pop("folder")), **result) for name, result in results.items()}
