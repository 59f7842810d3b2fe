"""DPO of SmolLM2-135M-Instruct beside TRL's DPOTrainer: pairs a second, and peak memory.

A step is all the pairs, one in a pass, which spares TRL most padding. Both compute in fp32 and recompute
nothing, which is TRL's quickest on a CPU. The second step is timed; its loss shows that the work is equal.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path

from scripts.benchmarks.common import Figures, Ratio, Settings, column, finish, run_command, scratch, start
from scripts.benchmarks.trainer import TEMPLATE, toy_model

RATIOS = [
    Ratio("pairs a second: ours / TRL", "TRL step, s", "ours step, s", at_least=1.2),
    Ratio("peak memory: ours / TRL", "ours peak, MB", "TRL peak, MB", at_most=1.0),
]
PAIRS, SEQ_LEN, RATE = 4, 256, 1e-6


def measure(settings: Settings) -> Figures:
    figures: Figures = {}
    with scratch() as folder:
        model = toy_model(folder) if settings.toy else "HuggingFaceTB/SmolLM2-135M-Instruct"
        template = TEMPLATE if settings.toy else ""
        pairs = _write_pairs(folder, settings)
        for index in range(1 if settings.toy else 2):
            for side, run in (("ours", _ours), ("TRL", _theirs)):
                found = run(model, template, pairs, folder / f"{side}-{index}")
                for name, value in zip(("step, s", "peak, MB", "loss"), found, strict=True):
                    figures.setdefault(f"{side} {name}", []).append(value)
    return figures


def _ours(model: str, template: str, pairs: Path, output_dir: Path) -> list[float]:
    data = {
        "format": "preferences",
        "train": str(pairs),
        "seq_len": SEQ_LEN,
        "chat_template": template or None,
    }
    recipe = {
        "model": {"hf": model},
        "data": data | {"cache_dir": str(pairs.with_name("cache"))},
        "batch": {"train_batch_size": PAIRS, "micro_batch_size": 1},
        "optimizer": {"name": "adamw", "lr": RATE},
        "train": {"steps": 2, "max_grad_norm": 1.0},
    }
    finish(start(run_command(recipe, output_dir)))
    return [column(output_dir, key)[1] for key in ("step_time_s", "peak_memory_mb", "loss")]


def _theirs(model: str, template: str, pairs: Path, output_dir: Path) -> list[float]:
    arguments = {
        "output_dir": str(output_dir),
        "max_length": SEQ_LEN,
        "gradient_accumulation_steps": PAIRS,
        "learning_rate": RATE,
    }
    command = [sys.executable, "-m", "scripts.benchmarks.dpo_peer", model, template, str(pairs)]
    return json.loads(
        finish(start([*command, json.dumps(arguments)])).rpartition("figures ")[2].splitlines()[0]
    )


def _write_pairs(folder: Path, settings: Settings) -> Path:
    """A chat's own reply is chosen over the next chat's."""
    if settings.data:
        lines = (settings.data / "self_instruct.jsonl").read_text(encoding="utf-8").splitlines()[: PAIRS + 1]
        chats = [json.loads(line)["messages"] for line in lines]
    else:
        turns = [
            {"user": "word " * (20 + 15 * n), "assistant": "word " * (90 - 15 * n)} for n in range(PAIRS + 1)
        ]
        chats = [[{"role": role, "content": text} for role, text in turn.items()] for turn in turns]
    rows = [{"prompt": own[:1], "chosen": own[1:], "rejected": other[1:]} for own, other in pairwise(chats)]
    (path := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return path
