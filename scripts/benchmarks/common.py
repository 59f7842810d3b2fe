"""What the parts share. Each has `measure(settings) -> Figures`, and `RATIOS` between those figures."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 3600

Figures = dict[str, list[float]]  # a value for each round
Recipe = dict[str, Any]


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    toy: bool = False
    data: Path | None = None
    out: Path = Path()

    @property
    def text(self) -> str:
        return str(self.data / "tinyshakespeare.txt") if self.data else "builtin:python-stdlib"


@dataclass(frozen=True)
class Ratio:
    label: str
    numerator: str
    denominator: str
    at_most: float | None = None
    at_least: float | None = None

    def verdict(self, value: float) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most}: {'met' if value <= self.at_most else 'MISSED'}"
        if self.at_least is not None:
            return f"at least {self.at_least}: {'met' if value >= self.at_least else 'MISSED'}"
        return ""


def gpt_recipe(dim: int, layers: int, seq_len: int, micro: int, **sections: Any) -> Recipe:
    return {
        "model": {"name": "gpt", "args": {"dim": dim, "layers": layers, "heads": max(1, dim // 64)}},
        "data": {"format": "text", "train": "builtin:python-stdlib", "seq_len": seq_len},
        "batch": {"micro_batch_size": micro},
        "train": {"steps": 10**6, "max_grad_norm": 1.0},
    } | sections


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shardtrain-benchmark-") as folder:
        yield Path(folder)


def write_recipe(recipe: Recipe, output_dir: Path) -> Path:
    path = output_dir.with_name(f"{output_dir.name}.yaml")
    path.write_text(yaml.safe_dump(recipe | {"output_dir": str(output_dir)}))
    return path


def run_command(recipe: Recipe, output_dir: Path, *flags: str) -> list[str]:
    return [sys.executable, "-m", "shardtrain", "run", str(write_recipe(recipe, output_dir)), *flags]


def start(command: list[str]) -> subprocess.Popen[str]:
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process: subprocess.Popen[str]) -> str:
    try:
        output, _ = process.communicate(timeout=TIMEOUT_S)
    finally:
        process.kill()
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed:\n{output}")
    return output


def column(output_dir: Path, key: str) -> list[float]:
    lines = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def on_ranks(module: str, ranks: int, settings: Settings) -> Figures:
    """What the module's `on_rank(world, folder, toy)` returns on the first of so many ranks."""
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    with scratch() as folder:
        arguments = ["scripts.benchmarks.stepping", module, str(folder), str(int(settings.toy))]
        finish(start([sys.executable, "-m", *launcher, "-m", *arguments]))
        return json.loads((folder / "figures.json").read_text())
