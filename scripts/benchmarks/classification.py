"""distilbert classifying texts beside transformers' Trainer: samples a second, and peak memory.

A step is all the texts, in two passes, so every side does the same work. Trainer pads each pass to its
longest text, and is also tried with the texts grouped by length, as ours are. The second step is timed.
"""

import json
import sys
from pathlib import Path

from scripts.benchmarks.common import Figures, Ratio, Settings, column, finish, run_command, scratch, start
from scripts.benchmarks.trainer import download, toy_model

RATIOS = [
    Ratio("samples a second: ours / Trainer", "Trainer step, s", "ours step, s", at_least=1.2),
    Ratio("the same, Trainer grouping by length", "Trainer by length step, s", "ours step, s"),
    Ratio("peak memory: ours / Trainer", "ours peak, MB", "Trainer peak, MB", at_most=1.0),
]
TEXTS, MICRO, SEQ_LEN = 16, 8, 128
THEIRS = {"Trainer": "random", "Trainer by length": "group_by_length"}


def measure(settings: Settings) -> Figures:
    figures: Figures = {}
    with scratch() as folder:
        model = toy_model(folder) if settings.toy else download("distilbert/distilbert-base-uncased")
        texts = _write_texts(folder, settings)
        for index in range(1 if settings.toy else 2):
            results = {"ours": _ours(model, texts, folder / f"ours-{index}")}
            results |= {side: _theirs(model, texts, folder / order, order) for side, order in THEIRS.items()}
            for side, (seconds, peak) in results.items():
                figures.setdefault(f"{side} step, s", []).append(seconds)
                figures.setdefault(f"{side} peak, MB", []).append(peak)
    return figures


def _ours(model: str, texts: Path, output_dir: Path) -> list[float]:
    data = {"format": "labelled", "train": str(texts), "seq_len": SEQ_LEN}
    recipe = {
        "model": {"hf": model},
        "data": data | {"cache_dir": str(texts.with_name("cache"))},
        "batch": {"train_batch_size": TEXTS, "micro_batch_size": MICRO},
        "optimizer": {"name": "adamw", "lr": 5e-5},
        "train": {"steps": 2, "max_grad_norm": 1.0},
    }
    finish(start(run_command(recipe, output_dir)))
    return [column(output_dir, key)[1] for key in ("step_time_s", "peak_memory_mb")]


def _theirs(model: str, texts: Path, output_dir: Path, order: str) -> list[float]:
    arguments = {
        "output_dir": str(output_dir),
        "max_steps": 2,
        "per_device_train_batch_size": MICRO,
        "gradient_accumulation_steps": TEXTS // MICRO,
        "train_sampling_strategy": order,
    }
    command = [
        sys.executable,
        "-m",
        "scripts.benchmarks.classification_peer",
        model,
        str(texts),
        str(SEQ_LEN),
    ]
    output = finish(start([*command, json.dumps(arguments)]))
    return json.loads(output.rpartition("figures ")[2].splitlines()[0])


def _write_texts(folder: Path, settings: Settings) -> Path:
    """Each is labelled with its speaker."""
    if settings.data:
        lines = (settings.data / "self_instruct.jsonl").read_text(encoding="utf-8").splitlines()[: TEXTS // 2]
        turns = [(turn["content"], turn["role"]) for line in lines for turn in json.loads(line)["messages"]]
    else:
        turns = [("word " * (10 + 7 * n), ("user", "assistant")[n % 2]) for n in range(TEXTS)]
    rows = [json.dumps({"text": text, "label": int(role == "user")}) for text, role in turns]
    (path := folder / "texts.jsonl").write_text("\n".join(rows), encoding="utf-8")
    return path
