"""Each optimizer's held-out loss over a sweep of learning rates; the others get 0.75 of AdamW's steps."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

from scripts.benchmarks.common import (
    Figures,
    Ratio,
    Settings,
    column,
    finish,
    gpt_recipe,
    run_command,
    scratch,
    start,
)

# Five rates for each, a factor of 2 apart, around these.
CENTRES = {"adamw": 6e-3, "shampoo": 6e-3, "soap": 6e-3, "muon": 0.02}
RATIOS = [
    Ratio(f"{name} in 0.75 of the steps / AdamW", f"{name}, best", "adamw, best", at_most=1.0)
    for name in CENTRES
    if name != "adamw"
]


def measure(settings: Settings) -> Figures:
    factors, full_steps = ((1,), 4) if settings.toy else ((1 / 4, 1 / 2, 1, 2, 4), 400)
    data = {
        "format": "text",
        "train": settings.text,
        "seq_len": 64,
        "eval_fraction": 0.001 if settings.toy else 0.05,
    }
    runs = [(name, centre * factor) for name, centre in CENTRES.items() for factor in factors]
    with scratch() as folder:

        def train(name: str, lr: float) -> Path:
            # Each run's schedule decays to its own end.
            steps = full_steps if name == "adamw" else full_steps * 3 // 4
            recipe = gpt_recipe(16 if settings.toy else 128, 2, 64, 24, data=data) | {
                "optimizer": {"name": name, "lr": lr} | ({"betas": [0.9, 0.99]} if name == "adamw" else {}),
                "schedule": {"name": "wsd", "warmup_steps": steps // 20},
                "train": {"steps": steps, "max_grad_norm": 1.0, "eval_every": max(1, full_steps // 8)},
            }
            finish(start(run_command(recipe, output_dir := folder / f"{name}-{lr:g}")))
            return output_dir

        with ThreadPoolExecutor(2) as pool:
            folders = dict(zip(runs, pool.map(lambda run: train(*run), runs), strict=True))
        losses = {run: column(path, "eval_loss")[-1] for run, path in folders.items()}
        best = {
            name: min((run for run in runs if run[0] == name), key=losses.__getitem__) for name in CENTRES
        }
        plot(
            {f"{name}, lr {lr:g}": folders[name, lr] for name, lr in best.values()},
            settings.out / "optimizers.png",
        )
        figures = {f"{name}, lr {lr:g}": [loss] for (name, lr), loss in losses.items()}
        for name, run in best.items():
            figures[f"{name}, best"] = [losses[run]]
            figures[f"{name}, best: seconds of steps"] = [sum(column(folders[run], "step_time_s"))]
    return figures


def plot(runs: dict[str, Path], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for label, folder in runs.items():
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        steps, losses = zip(
            *((line["step"], line["eval_loss"]) for line in lines if "eval_loss" in line), strict=True
        )
        seconds = list(accumulate(column(folder, "step_time_s")))
        by_step.plot(steps, losses, marker=".", label=label)
        by_time.plot([seconds[step - 1] for step in steps], losses, marker=".")
    by_step.set(xlabel="steps", ylabel="held-out loss, nats a byte")
    by_time.set(xlabel="seconds on one core")
    by_step.legend(frameon=False)
    figure.savefig(path, dpi=100)
