"""A user's script for TRL's GRPOTrainer, set as a recipe is. It prints a step's time and peak memory."""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import torch
import trl

from scripts.benchmarks.common import Recipe
from scripts.benchmarks.grpo import scattered
from scripts.benchmarks.trainer_peer import Clock
from shardtrain.reporting.throughput import peak_memory


def main(recipe: Recipe, warmup: int, setting: dict[str, Any], output_dir: str) -> None:
    batch, on_gpu = recipe["batch"], torch.cuda.is_available() and not setting.get("use_cpu")
    rows = list(map(json.loads, Path(recipe["data"]["train"]).read_text().splitlines()))
    usual = {
        "per_device_train_batch_size": batch["micro_batch_size"],
        "gradient_accumulation_steps": batch["train_batch_size"] // batch["micro_batch_size"],
        "gradient_checkpointing": False,
        "use_cpu": not on_gpu,
        # On a GPU, weights in bf16 spare it every cast, and half of its optimizer's state.
        "model_init_kwargs": {"dtype": torch.bfloat16 if on_gpu else torch.float32},
    }
    settings = trl.GRPOConfig(
        output_dir,
        max_steps=recipe["train"]["steps"],
        max_completion_length=recipe["task"]["max_completion_length"],
        optim="adamw_torch_fused",
        lr_scheduler_type="constant",
        bf16=on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **usual | setting,
    )
    data, clock = datasets.Dataset.from_list(rows), Clock()
    trainer = trl.GRPOTrainer(recipe["model"]["hf"], scattered, settings, data, callbacks=[clock])
    trainer.train()
    lines = trainer.state.log_history[warmup : settings.max_steps]
    figures = {
        "step_time_s": (clock.times[-1] - clock.times[2 * warmup]) / len(lines),
        "peak_memory_mb": peak_memory(settings.device) / 1e6,
        "length": fmean(line["completions/mean_length"] for line in lines),
    }
    print("figures", json.dumps(figures))


if __name__ == "__main__":
    os.environ.pop("LOCAL_RANK", None)  # of the rank that started it
    with tempfile.TemporaryDirectory() as folder:
        main(*json.loads(sys.argv[1]), output_dir=folder)  # type: ignore[misc]
