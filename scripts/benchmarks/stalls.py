"""What would stall a GPU in a fine-tune on chats of many lengths, counted on the pretend device.

A small Qwen3-MoE trains for 200 steps on two ranks: bf16, compiled, unpacked, with selective recomputation.
The counts are the first rank's.
"""

import json
import sys
from pathlib import Path
from typing import Any

from scripts.benchmarks.common import (
    Figures,
    Ratio,
    Recipe,
    Settings,
    Skipped,
    finish,
    run_command,
    scratch,
    start,
)
from tests.pretend_cuda import Event, Unavailable, mark, pretend_environment, read_events

RATIOS = [
    Ratio("host syncs / step", "host syncs", "steps", at_most=1.01),  # the first step has one more
    Ratio("cuDNN plans / attention shapes", "cuDNN plans", "attention shapes"),
]
# A block is larger than DDP's first bucket, at which dynamo would cut it.
MODEL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 32,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "output_router_logits": True,
}


def chat_recipe(chats: Path, steps: int) -> Recipe:
    return {
        "model": {"architecture": "qwen3_moe", "args": MODEL},
        "data": {"format": "chat", "train": str(chats), "seq_len": 768, "pack": False, "workers": 0},
        "batch": {"train_batch_size": 4, "micro_batch_size": 2},
        "backend": {"precision": "bf16", "compile": "aot_eager", "activation_checkpointing": "selective"},
        "optimizer": {"name": "adamw", "lr": 1e-3},
        "train": {"steps": steps, "max_grad_norm": 1.0},
    }


def measure(settings: Settings) -> Figures:
    try:
        pretend_environment()
    except Unavailable as reason:
        raise Skipped(str(reason)) from None
    with scratch() as folder:
        chats = settings.data / "self_instruct.jsonl" if settings.data else write_chats(folder)
        counts = count_stalls(chat_recipe(chats, 4 if settings.toy else 200), folder)
    return {name: [count] for name, count in counts.items()}


def count_stalls(recipe: Recipe, folder: Path) -> dict[str, int]:
    """The run goes to `folder/run`."""
    counter = {"factory": f"{__file__}:Counter", "args": {"path": str(folder / "compiled.json")}}
    device = [sys.executable, "-m", "tests.pretend_cuda", "--log", str(folder / "events")]
    finish(start(device + run_command(recipe | {"callbacks": [counter]}, folder / "run", "--nproc", "2")))
    events = [event for event in read_events(folder / "events") if event.mark == "training"]
    shapes = {event.what for event in events if event.kind == "attention"}
    return json.loads((folder / "compiled.json").read_text()) | {
        "attention shapes": len({shape.partition(" ")[2] for shape in shapes}),
        "cuDNN plans": sum(shape.startswith("cudnn") for shape in shapes),
        "host syncs": sum(event.kind == "sync" and not _is_of_a_save(event) for event in events),
    }


def _is_of_a_save(event: Event) -> bool:
    """Those come by the clock."""
    return any(caller.startswith(("checkpoint/", "resuming/")) for caller in event.callers)


class Counter:
    """A callback that marks the steps in the device's log, and writes down what dynamo did in them."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def on_start(self, run: Any) -> None:
        mark("training")

    def on_step(self, run: Any) -> None:
        if run.step < run.steps or run.rank:
            return
        from torch._dynamo.utils import counters, guard_failures

        mark("done")
        counts = {
            "steps": run.step,
            "graphs": counters["aot_autograd"]["total"],
            "graph breaks": counters["graph_break"].total(),
            "recompilations": sum(map(len, guard_failures.values())),
            "functions left uncompiled": counters["frames"]["total"] - counters["frames"]["ok"],
        }
        self._path.write_text(json.dumps(counts))


def write_chats(folder: Path) -> Path:
    turns = [{"user": "why " * (1 + n % 7), "assistant": "because " * (1 + n * 11 % 60)} for n in range(400)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn.items()]} for turn in turns]
    (path := folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path
