"""DeMo beside AdamW under DDP, on two nodes that are network namespaces joined by a 100 Mbit link."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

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

RATIOS = [
    Ratio("step time: AdamW / DeMo", "adamw step, ms", "demo step, ms", at_least=5),
    Ratio("bytes on the link: AdamW / DeMo", "adamw kB a step", "demo kB a step"),
]
OPTIMIZERS = {
    "adamw": {"name": "adamw", "lr": 1e-3},
    "demo": {"name": "demo", "lr": 1e-3, "compression_decay": 0.99},
}
LINK = "link0"


def measure(settings: Settings) -> Figures:
    steps, figures = 2 if settings.toy else 100, {}
    data = {
        "format": "text",
        "train": settings.text,
        "seq_len": 64,
        "eval_fraction": 0.001 if settings.toy else 0.05,
    }
    base = gpt_recipe(
        *((16, 1) if settings.toy else (256, 4)), 64, 4, data=data, schedule={"warmup_steps": 10}
    )

    def recipe(name: str, steps: int) -> Recipe:
        return base | {"optimizer": OPTIMIZERS[name], "train": {"steps": steps, "max_grad_norm": 1.0}}

    with two_nodes() as nodes, scratch() as folder:
        for name in OPTIMIZERS:
            sent = train(nodes, recipe(name, steps), folder / name)
            figures[f"{name} step, ms"] = [median(column(folder / name, "step_time_s")) * 1e3]
            figures[f"{name} kB a step"] = [sent / steps / 1e3]
            figures[f"{name} held-out loss after {steps} steps"] = column(folder / name, "eval_loss")
        in_equal_time = max(steps, int(steps * figures["adamw step, ms"][0] / figures["demo step, ms"][0]))
        train(nodes, recipe("demo", in_equal_time), folder / "demo")
        label = f"demo held-out loss in AdamW's time, {in_equal_time} steps"
        return figures | {label: column(folder / "demo", "eval_loss")[-1:]}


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
def two_nodes() -> Iterator[list[str]]:
    """The link is made inside the namespaces, so the host's own network is never touched."""
    nodes = [f"shardtrain-{os.getpid()}-{index}" for index in range(2)]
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
                limit = f"tc qdisc add dev {LINK} root tbf rate 100mbit burst 64kb latency 100ms"
                ip("netns", "exec", node, *limit.split())
        except (OSError, subprocess.CalledProcessError) as error:
            raise Skipped(f"it needs iproute2 and the right to make network namespaces ({error})") from error
        yield nodes


def ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=30).stdout
