"""Fine-tuning SmolVLM-256M-Instruct on chats with images, beside TRL's SFTTrainer: a step's time and memory.

Both train every weight in fp32, on the replies alone, and recompute nothing. An image is one tile. Each has
its default number of workers. A step is timed from the end of the one before, so that loading counts.
"""

import json
import sys
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from scripts.benchmarks.common import Figures, Ratio, Settings, column, finish, run_command, scratch, start

RATIOS = [
    Ratio("step time: ours / TRL", "ours step, s", "TRL step, s", at_most=1.0),
    Ratio("peak memory: ours / TRL", "ours peak, MB", "TRL peak, MB"),
]
CHATS, STEPS, RATE = 2, 2, 1e-5
ONE_TILE = {"do_image_splitting": False}


def measure(settings: Settings) -> Figures:
    figures: Figures = {}
    with scratch() as folder:
        model = _toy_model(folder) if settings.toy else "HuggingFaceTB/SmolVLM-256M-Instruct"
        chats, image_args = _write_chats(folder), {} if settings.toy else ONE_TILE
        for side, run in (("ours", _ours), ("TRL", _theirs)):
            found = run(model, chats, image_args, folder / side)
            for name, value in zip(("step, s", "peak, MB", "loss"), found, strict=True):
                figures[f"{side} {name}"] = [value]
    return figures


def _ours(model: str, chats: Path, image_args: dict[str, bool], output_dir: Path) -> list[float]:
    data = {"format": "chat", "train": str(chats), "image_args": image_args}
    recipe = {
        "model": {"hf": model},
        "data": data | {"cache_dir": str(chats.with_name("cache"))},
        "batch": {"train_batch_size": CHATS, "micro_batch_size": CHATS},
        "optimizer": {"name": "adamw", "lr": RATE},
        "train": {"steps": STEPS, "max_grad_norm": 1.0},
    }
    finish(start(run_command(recipe, output_dir)))
    return [column(output_dir, key)[-1] for key in ("step_time_s", "peak_memory_mb", "loss")]


def _theirs(model: str, chats: Path, image_args: dict[str, bool], output_dir: Path) -> list[float]:
    arguments = {
        "output_dir": str(output_dir),
        "per_device_train_batch_size": CHATS,
        "max_steps": STEPS,
        "learning_rate": RATE,
    }
    command = [sys.executable, "-m", "scripts.benchmarks.image_chats_peer", model, str(chats)]
    output = finish(start([*command, json.dumps(image_args), json.dumps(arguments)]))
    return json.loads(output.rpartition("figures ")[2].splitlines()[0])


def _write_chats(folder: Path) -> Path:
    """Each with a JPEG file of a camera's proportions."""
    rows = []
    for index in range(CHATS):
        patches = np.random.default_rng(index).integers(256, size=(12, 16, 3), dtype=np.uint8)
        Image.fromarray(patches).resize((1024, 768)).save(image := folder / f"{index}.jpg")
        question = [{"type": "image"}, {"type": "text", "text": "What does this picture show?"}]
        reply = [
            {"type": "text", "text": "Blurred patches of many colours. " * (3 + 2 * index) + "That is all."}
        ]
        turns = {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": reply}],
        }
        rows.append(turns | {"images": [str(image)]})
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return path


def _toy_model(folder: Path) -> str:
    """The starter's, after one step."""
    finish(
        start(
            [sys.executable, "-m", "shardtrain", "init", "image_chat", "-o", str(path := folder / "toy.yaml")]
        )
    )
    recipe = yaml.safe_load(path.read_text(encoding="utf-8"))
    recipe["data"] |= {"cache_dir": str(folder / "cache"), "workers": 0}
    changes = {"train": {"steps": 1}, "schedule": {}, "backend": {}, "batch": {"micro_batch_size": 1}}
    finish(start(run_command(recipe | changes, folder / "starter")))
    return str(folder / "starter" / "final")
