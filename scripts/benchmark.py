"""Measure shardtrain beside its peers, interleaved in one run, and print the ratios with their spread.

    python -m scripts.benchmark [PART]... [--data FOLDER] [--toy]

FOLDER holds tinyshakespeare.txt and self_instruct.jsonl. Without it, built-in and generated data stand in.
"""

import argparse
import importlib
import json
import os
from pathlib import Path
from statistics import median

from scripts.benchmarks.common import Figures, Ratio, Settings, Skipped

PARTS = (
    "engines",
    "overhead",
    "steering",
    "dropout",
    "head_loss",
    "stalls",
    "trainer",
    "classification",
    "dpo",
    "grpo",
    "qlora",
    "image_chats",
    "optimizer_steps",
    "optimizer_work",
    "checkpoint_pause",
    "tensor_growth",
    "scale",
    "splits",
    "owner_balance",
    "corpus_growth",
    "prepare",
    "object_storage",
    "peak_memory",
    "layout_memory",
    "layout_speed",
    "slow_network",
    "lr_sweep",
)


def spread(values: list[float]) -> str:
    return f"{median(values):.4g}" + (
        f"  ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
    )


def report(figures: Figures, ratios: list[Ratio]) -> None:
    for name, values in figures.items():
        print(f"  {name:<58}{spread(values)}")
    for ratio in ratios:
        values = [a / b for a, b in zip(figures[ratio.numerator], figures[ratio.denominator], strict=True)]
        print(f"= {ratio.label:<58}{spread(values):<32}{ratio.verdict(median(values))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="for the figures and plots")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, only to see that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    arguments.out.mkdir(parents=True, exist_ok=True)
    settings = Settings(arguments.toy, arguments.data and arguments.data.absolute(), arguments.out)
    for name in arguments.parts or PARTS:
        part = importlib.import_module(f"scripts.benchmarks.{name}")
        print(f"\n{name}: {(part.__doc__ or '').splitlines()[0]}", flush=True)
        try:
            figures = part.measure(settings)
        except Skipped as reason:
            print(f"  skipped: {reason}")
            continue
        report(figures, part.RATIOS)
        (arguments.out / f"{name}.json").write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
