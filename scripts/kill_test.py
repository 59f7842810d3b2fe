"""SIGKILL a two-rank run at random moments, and check that it ends exactly as an unbroken run does.

    python scripts/kill_test.py [--kills 50]

A checkpoint is written at every step, so most kills land in the middle of one.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

RECIPE = Path(__file__).parents[1] / "recipes" / "default.yaml"
STEPS_FOR_A_KILL = 12
TIMEOUT_S = 600


def start(folder: Path, steps: int) -> subprocess.Popen[bytes]:
    overrides = {
        "output_dir": folder,
        "model.args": "{dim: 64, layers: 2, heads: 2, dropout: 0.1}",
        "backend.name": "fsdp",
        "batch.train_batch_size": 8,
        "train.steps": steps,
        "train.checkpoint_every": 1,
        "train.keep_checkpoints": 2,
    }
    command = [sys.executable, "-m", "shardtrain", "run", str(RECIPE), "--nproc=2"]
    with folder.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(
            command + [f"{key}={value}" for key, value in overrides.items()],
            stdout=log,
            stderr=log,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )


def run_to_the_end(folder: Path, steps: int) -> None:
    if start(folder, steps).wait(TIMEOUT_S):
        sys.exit(folder.with_suffix(".log").read_text())


def kill_once(folder: Path, steps: int, chance: random.Random) -> bool:
    """Kills one rank, the launcher, or all of them. Returns whether a save was under way."""
    metrics, started = folder / "metrics.jsonl", time.time()
    launcher = start(folder, steps)
    if chance.random() < 0.1:
        time.sleep(chance.uniform(0, 5))  # during start-up
    else:
        while not (metrics.exists() and metrics.stat().st_mtime > started):
            if launcher.poll() is not None or time.time() > started + TIMEOUT_S:
                sys.exit(folder.with_suffix(".log").read_text())
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.5))
    everyone = [parent := psutil.Process(launcher.pid), *parent.children()]
    for victim in chance.choice([everyone, everyone, [chance.choice(everyone)]]):
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    launcher.wait(TIMEOUT_S)
    _, alive = psutil.wait_procs(everyone[1:], timeout=30)
    if any(process.status() != psutil.STATUS_ZOMBIE for process in alive):
        sys.exit("A rank outlived its job.")
    return any(folder.glob("checkpoints/.writing-*"))


def outcome(folder: Path) -> tuple[bytes, list[tuple[int, float]]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    losses = [(line["step"], line.get("loss", line.get("eval_loss"))) for line in lines]
    return (folder / "final" / "model.safetensors").read_bytes(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    steps, chance = (arguments.kills + 3) * STEPS_FOR_A_KILL, random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")
        run_to_the_end(unbroken, steps)
        in_saves = sum(kill_once(killed, steps, chance) for _ in range(arguments.kills))
        if (killed / "final").exists():
            sys.exit("The run ended before the last kill; raise STEPS_FOR_A_KILL.")
        run_to_the_end(killed, steps)
        if outcome(killed) != outcome(unbroken):
            sys.exit("The killed run's weights or losses differ from the unbroken run's.")
    print(f"The same weights and {steps} losses after {arguments.kills} kills, {in_saves} inside a save.")


if __name__ == "__main__":
    main()
