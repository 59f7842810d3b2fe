"""AdamW, DeMo and DiLoCo, on two nodes that are network namespaces joined by a 100 Mbit link."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from statistics import fmean, median

from scripts.benchmarks.common import (
    Figures,
    Ratio,
    Recipe,
    Settings,
    Skipped,
    column,
    finish,
    gpt_recipe,
    run_command,
    scratch,
    start,
)

STEPS, SHORT_STEPS, LINK = 2000, 320, "link0"
ADAMW = {"name": "adamw", "betas": [0.9, 0.99]}
SITES = {"replicas": 2}
DILOCO = {"name": "diloco", "momentum": 0.5}
# These are the settings that docs/slow-links.md lists.
METHODS: dict[str, Recipe] = {
    "AdamW": {"optimizer": ADAMW | {"lr": 5e-3}},
    "DeMo": {"optimizer": {"name": "demo", "lr": 8e-3, "compression_decay": 0.99}, "backend": SITES},
    "DiLoCo, AdamW": {
        "optimizer": ADAMW | {"lr": 5e-3},
        "sync": DILOCO | {"every": 20, "compression_bits": 1, "lr": 1.0},
        "backend": SITES,
    },
    "DiLoCo, Muon": {
        "optimizer": {"name": "muon", "lr": 0.015},
        "sync": DILOCO | {"every": 40, "compression_bits": 2, "lr": 0.8},
        "backend": SITES,
    },
}
SYNCING = [name for name, method in METHODS.items() if "sync" in method]
RATIOS = [
    Ratio("3M step: AdamW / DeMo", "AdamW: 3M step, ms", "DeMo: 3M step, ms", at_least=5),
    Ratio("bytes: AdamW / DeMo", "AdamW: kB a step", "DeMo: kB a step"),
    Ratio("held-out loss: DeMo / AdamW", "DeMo: held-out loss", "AdamW: held-out loss"),
]
for name in SYNCING:
    RATIOS += [
        Ratio(f"bytes: AdamW / {name}", "AdamW: kB a step", f"{name}: kB a step", at_least=500),
        Ratio(f"step: slow / fast link, {name}", f"{name}: slow link, ms", f"{name}: fast link, ms", 1.1),
        Ratio(f"held-out loss: {name} / AdamW", f"{name}: held-out loss", "AdamW: held-out loss", 1.03),
    ]


def measure(settings: Settings) -> Figures:
    steps, figures = 2 if settings.toy else STEPS, {}
    with scratch() as folder, two_nodes("100mbit") as slow, two_nodes(None) as fast:
        runs = {name: folder / f"method-{index}" for index, name in enumerate(METHODS)}
        for name, run in runs.items():
            recipe = small_model(settings, steps) | METHODS[name]
            figures[f"{name}: kB a step"] = [train(slow, recipe, run) / steps / 1e3]
            figures[f"{name}: step, ms"] = [mean_step_ms(run)]
            figures[f"{name}: held-out loss"] = column(run, "eval_loss")[-1:]
        plot(runs, settings.out / "slow-links.png")
        for name in SYNCING:
            figures |= on_both_links(name, {"slow": slow, "fast": fast}, settings)

        # A small model's step is mostly Python, which hides what DeMo saves.
        larger = gpt_recipe(*((16, 1) if settings.toy else (256, 4)), 64, 4)
        larger["train"]["steps"] = min(steps, 15)
        for name in ("AdamW", "DeMo"):
            train(slow, larger | METHODS[name], run := folder / f"larger-{name}")
            figures[f"{name}: 3M step, ms"] = [median(column(run, "step_time_s")) * 1e3]
    return figures


def on_both_links(name: str, links: dict[str, list[str]], settings: Settings) -> Figures:
    """Short runs in turn: two long ones would differ by more than the link does."""
    figures: Figures = {}
    recipe = small_model(settings, 2 if settings.toy else SHORT_STEPS) | METHODS[name]
    for index in range(1 if settings.toy else 7):
        for link in list(links)[:: -1 if index % 2 else 1]:
            with scratch() as folder:
                train(links[link], recipe, folder / "run")
                figures.setdefault(f"{name}: {link} link, ms", []).append(mean_step_ms(folder / "run"))
    return figures


def small_model(settings: Settings, steps: int) -> Recipe:
    """Small enough for AdamW to take many syncs' worth of steps over the slow link."""
    held_out = 0.001 if settings.toy else 0.05
    return {
        "model": {"name": "gpt", "args": {"dim": 64, "layers": 2, "heads": 2}},
        "data": {"format": "text", "train": settings.text, "seq_len": 64, "eval_fraction": held_out},
        "batch": {"micro_batch_size": 4},
        "schedule": {"name": "wsd", "warmup_steps": steps // 20},
        "train": {"steps": steps, "max_grad_norm": 1.0, "eval_every": STEPS // 10},
    }


def mean_step_ms(run: Path) -> float:
    """A median would leave out the steps that sync. The first step warms up."""
    return fmean(column(run, "step_time_s")[1:]) * 1e3


def plot(runs: dict[str, Path], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_time, by_step = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        steps, losses = [line["step"] for line in lines if "eval_loss" in line], column(run, "eval_loss")
        seconds = list(accumulate(column(run, "step_time_s")))
        by_time.plot([seconds[step - 1] for step in steps], losses, marker=".", label=name)
        by_step.plot(steps, losses, marker=".")
    by_time.set(xlabel="seconds over a 100 Mbit link", ylabel="held-out loss, nats a byte")
    by_step.set(xlabel="steps")
    by_time.legend(frameon=False)
    figure.savefig(path, dpi=100)


def train(nodes: list[str], recipe: Recipe, output_dir: Path) -> int:
    """Returns the bytes that left the first node, by its interface's own counter."""

    def counter() -> int:
        return int(ip("netns", "exec", nodes[0], "cat", f"/sys/class/net/{LINK}/statistics/tx_bytes"))

    before = counter()
    command = run_command(recipe, output_dir, "--nnodes=2", "--rendezvous=10.0.0.1:29500")
    inside = ("env", f"GLOO_SOCKET_IFNAME={LINK}", *command)
    for process in [
        start(["ip", "netns", "exec", node, *inside, f"--node-rank={n}"]) for n, node in enumerate(nodes)
    ]:
        finish(process)
    return counter() - before


@contextmanager
def two_nodes(rate: str | None) -> Iterator[list[str]]:
    """The link is made inside the namespaces, so the host's own network is never touched."""
    nodes = [f"shardtrain-{os.getpid()}-{rate}-{index}" for index in range(2)]
    with ExitStack() as cleanup:
        try:
            for node in nodes:
                ip("netns", "add", node)
                cleanup.callback(ip, "netns", "delete", node)
            ip("-n", nodes[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", nodes[1])
            for index, node in enumerate(nodes, 1):
                ip("-n", node, "address", "add", f"10.0.0.{index}/24", "dev", LINK)
                ip("-n", node, "link", "set", LINK, "up")
                ip("-n", node, "link", "set", "lo", "up")
                if rate is not None:
                    limit = f"tc qdisc add dev {LINK} root tbf rate {rate} burst 64kb latency 100ms"
                    ip("netns", "exec", node, *limit.split())
        except (OSError, subprocess.CalledProcessError) as error:
            raise Skipped(f"it needs iproute2 and the right to make network namespaces ({error})") from error
        yield nodes


def ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=30).stdout
