"""Speed and memory of the 1B recipe, beside the targets for one H100."""

import gc
import json
import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch
import yaml

from scripts.benchmarks.common import ROOT, Recipe, column
from scripts.benchmarks.gpu.bench import Bench
from scripts.benchmarks.gpu.results import Check, Status
from scripts.benchmarks.stepping import OurLoop
from shardtrain.training.inputs import open_task

LEAST_MFU = 0.5
LEAST_SPEED_OVER_TRAINER, MOST_MEMORY_OVER_TRAINER = 1.3, 0.6
LARGEST_SHARES = {"shampoo": 0.10, "soap": 0.10, "muon": 0.03, "demo": 0.03}
MOST_MEMORY_OVER_LOGITS = 0.6
MOST_TIME_WITH_SAMPLE_DROPOUT = 1.1

VOCABULARY = 49_152  # that of the recipe's tokenizer
WARMUP_STEPS = 2  # the first compiles, and the second is the first with the optimizer's state in memory
TIMED_STEPS = 3
REFRESH_STEPS = 10  # any ten hold one refresh of Shampoo's roots or SOAP's basis, at the default frequency
TINY_BERT = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TINY_LLAMA = TINY_BERT | {"num_key_value_heads": 1}


def large_recipe(bench: Bench, optimizer: str = "adamw") -> Recipe:
    recipe = yaml.safe_load((ROOT / "recipes" / "dense-1b.yaml").read_text())
    steps = WARMUP_STEPS + 1 + (REFRESH_STEPS if optimizer in ("shampoo", "soap") else TIMED_STEPS)
    seq_len, vocabulary = recipe["data"]["seq_len"], VOCABULARY
    if bench.toy:
        steps, seq_len, vocabulary = WARMUP_STEPS + 2, 16, 256
        recipe["model"]["args"] |= TINY_LLAMA
        recipe["batch"] = {"train_batch_size": 2 * bench.world.size, "micro_batch_size": 2}
        recipe["backend"]["compile"] = False
        recipe["logging"] = {"peak_tflops": 1.0}
    if optimizer != "adamw":
        at_once = {"start_preconditioning_step": 1} if optimizer == "shampoo" else {}
        recipe["optimizer"] = {"name": optimizer, "lr": recipe["optimizer"]["lr"]} | at_once
    recipe["data"] = bench.tokens(steps * recipe["batch"]["train_batch_size"], seq_len, vocabulary)
    recipe["train"] = {"steps": steps, "max_grad_norm": recipe["train"]["max_grad_norm"]}
    recipe["schedule"] = {"warmup_steps": steps}
    return recipe


def timed_run(
    bench: Bench, recipe: Recipe, warmup: int = WARMUP_STEPS, tokens_a_step: float | None = None
) -> dict[str, Any]:
    """By the wall clock, as Trainer is timed. It saves no checkpoint, which would outlast the steps."""
    steps, output_dir = recipe["train"]["steps"] - warmup, bench.new_folder() / "run"
    start_afresh(bench)
    train = OurLoop(recipe, bench.world, output_dir)
    train(warmup)
    started = when_idle(bench)
    train(steps)
    step_time_s = (when_idle(bench) - started) / steps

    def timed(key: str) -> list[float]:
        # On a GPU a line holds the time of the update before it, so the first after a pause has none.
        return column(output_dir, key)[warmup + 1 :]

    updating_s = fmean(timed("optimizer_time_s")) + fmean(timed("exchange_time_s"))
    seconds_at_peak = [
        mfu * seconds for mfu, seconds in zip(timed("mfu"), timed("step_time_s"), strict=False)
    ]
    return {
        "step_time_s": step_time_s,
        "tokens_per_s": (tokens_a_step or tokens_in_a_step(recipe)) / step_time_s,
        "mfu": fmean(seconds_at_peak) / step_time_s if seconds_at_peak else None,
        "optimizer_share": updating_s / fmean(timed("step_time_s")),
        "peak_memory_mb": peak_memory_mb(bench),
        "micro_batch_size": train.job.plan.micro_batch_size,
        "per_sample": train.job.plan.recipe.batch.dropout_per == "sample",
        "skipped_steps": len(column(output_dir, "skipped")),
    }


def utilisation(bench: Bench) -> Iterator[Check]:
    figures = timed_run(bench, large_recipe(bench))
    if bench.world.is_first:
        (bench.scratch / "ours.json").write_text(json.dumps(figures))
    yield against_target(bench, "model FLOPs utilisation", figures["mfu"], figures, at_least=LEAST_MFU)


def optimizer_share(optimizer: str, bench: Bench) -> Iterator[Check]:
    figures = timed_run(bench, large_recipe(bench, optimizer))
    share = figures["optimizer_share"]
    yield against_target(bench, "share of a step", share, figures, at_most=LARGEST_SHARES[optimizer])


def fsdp_beside_ddp(bench: Bench) -> Iterator[Check]:
    recipe = large_recipe(bench)
    runs = {
        x: timed_run(bench, recipe | {"backend": recipe["backend"] | {"name": x}}) for x in ("ddp", "fsdp")
    }
    yield against_target(bench, "its step time over ddp's", *_time_over(runs, "fsdp", "ddp"))


def dropout_for_each_sample(bench: Bench) -> Iterator[Check]:
    """BERT-base with the micro-batch left out, beside the same one stated, which keeps the fused kernels."""
    micro, warmup, steps = (2, WARMUP_STEPS, WARMUP_STEPS + 2) if bench.toy else (32, 10, 60)
    size = micro * bench.world.size
    for seq_len in (16,) if bench.toy else (128, 512):  # over 256 tokens, attention is recomputed
        recipe = {
            "model": {"architecture": "bert", "args": TINY_BERT if bench.toy else {}},
            "data": bench.labelled_texts(steps * size, seq_len),
            "backend": {"precision": "bf16"},
            "optimizer": {"name": "adamw", "lr": 2e-5},
            "train": {"steps": steps},
        }
        runs = {
            name: timed_run(bench, recipe | {"batch": {"train_batch_size": size} | stated}, warmup)
            for name, stated in (("left_out", {}), ("stated", {"micro_batch_size": micro}))
        }
        name, (ratio, figures) = (
            f"time over torch's, {seq_len} tokens",
            _time_over(runs, "left_out", "stated"),
        )
        if {run["micro_batch_size"] for run in runs.values()} != {micro} or not runs["left_out"][
            "per_sample"
        ]:
            yield Check(
                name, Status.UNPROVEN, "the run did not draw for each sample in that micro-batch", figures
            )
        else:
            yield against_target(bench, name, ratio, figures, at_most=MOST_TIME_WITH_SAMPLE_DROPOUT)


def _time_over(runs: dict[str, dict[str, Any]], one: str, other: str) -> tuple[float, dict[str, Any]]:
    skipped = sum(run["skipped_steps"] for run in runs.values())
    return runs[one]["step_time_s"] / runs[other]["step_time_s"], runs | {"skipped_steps": skipped}


def beside_trainer(bench: Bench) -> Iterator[Check]:
    theirs = trainer_run(bench, large_recipe(bench))
    if not (path := bench.scratch / "ours.json").exists():
        yield Check("Trainer alone", Status.UNPROVEN, "the mfu part left nothing to compare with", theirs)
        return
    ours = json.loads(path.read_text())
    figures = ours | {f"trainer_{key}": value for key, value in theirs.items()}
    speed = ours["tokens_per_s"] / theirs["tokens_per_s"]
    memory = theirs["peak_memory_mb"] and ours["peak_memory_mb"] / theirs["peak_memory_mb"]
    yield against_target(bench, "our tokens/s over its", speed, figures, at_least=LEAST_SPEED_OVER_TRAINER)
    yield against_target(bench, "our memory over its", memory, figures, at_most=MOST_MEMORY_OVER_TRAINER)


def trainer_run(bench: Bench, recipe: Recipe) -> dict[str, Any]:
    """The same model, data, batch and precision, with fused AdamW, and compiled if the recipe is."""
    import transformers

    from scripts.benchmarks.trainer_peer import time_trainer

    plan, seq_len = bench.plan(recipe), recipe["data"]["seq_len"]
    config = open_task(plan.recipe)[1].module.config
    config.use_cache = False
    windows = torch.from_numpy(np.load(recipe["data"]["train"]).astype(np.int64))[:-1].view(-1, seq_len)
    start_afresh(bench)
    with bench.world.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    times = time_trainer(
        model,
        [{"input_ids": window, "labels": window} for window in windows],
        None,
        **trainer_arguments(bench, recipe),
        torch_compile=bool(plan.recipe.backend.compile),
    )
    ends = times[1::2]
    step_time_s = (ends[-1] - ends[WARMUP_STEPS - 1]) / (len(ends) - WARMUP_STEPS)
    return {
        "step_time_s": step_time_s,
        "tokens_per_s": tokens_in_a_step(recipe) / step_time_s,
        "peak_memory_mb": peak_memory_mb(bench),
    }


def trainer_arguments(bench: Bench, recipe: Recipe) -> dict[str, Any]:
    """The recipe's batch, steps and clipping, and what transformers' guide advises for speed on any data."""
    plan = bench.plan(recipe)
    return {
        "output_dir": plan.recipe.output_dir,
        "max_steps": plan.recipe.train.steps,
        "per_device_train_batch_size": plan.micro_batch_size,
        "gradient_accumulation_steps": plan.grad_accum_steps,
        "max_grad_norm": plan.recipe.train.max_grad_norm,
        "bf16": True,
        "use_cpu": not bench.on_gpu,
        "ddp_find_unused_parameters": False,
    } | ({} if bench.toy else {"tf32": True, "dataloader_num_workers": 4})


def logits_memory(bench: Bench) -> Iterator[Check]:
    """The model is so narrow that a step's peak is nearly all the loss's."""
    tokens, vocabulary = (64, 256) if bench.toy else (4096, 131_072)
    recipe = {
        "model": {"architecture": "llama", "args": TINY_LLAMA},
        "data": bench.tokens(bench.world.size, tokens, vocabulary),
        "batch": {"micro_batch_size": 1},
        "backend": {"precision": "bf16"},
        "train": {"steps": 1},
    }
    start_afresh(bench)
    OurLoop(recipe, bench.world, bench.new_folder() / "run")(1)
    figures = {"peak_memory_mb": peak_memory_mb(bench), "fp32_logits_mb": 4 * tokens * vocabulary / 1e6}
    ratio = figures["peak_memory_mb"] and figures["peak_memory_mb"] / figures["fp32_logits_mb"]
    yield against_target(bench, "memory over fp32 logits", ratio, figures, at_most=MOST_MEMORY_OVER_LOGITS)


def against_target(
    bench: Bench,
    name: str,
    value: float | None,
    figures: dict[str, Any],
    at_least: float = -math.inf,
    at_most: float = math.inf,
) -> Check:
    figures = {"value": value} | figures
    if figures.get("skipped_steps"):
        return Check(name, Status.UNPROVEN, "a step overflowed, and so skipped its update", figures)
    if (at_least, at_most) == (-math.inf, math.inf):
        return Check(name, Status.MEASURED, f"{value:.3g}", figures)
    target = f"at least {at_least}" if at_most == math.inf else f"at most {at_most}"
    if bench.toy or bench.world.size > 1 or "H100" not in bench.machine["device"]:
        shown = "unknown for this device" if value is None else f"{value:.3g}"
        return Check(name, Status.MEASURED, f"{shown}; the target, {target}, is for one H100", figures)
    if not value:
        return Check(name, Status.UNPROVEN, "the run did not report it", figures)
    status = Status.MET if at_least <= value <= at_most else Status.MISSED
    return Check(name, status, f"{value:.3g}; the target is {target}", figures)


def tokens_in_a_step(recipe: Recipe) -> int:
    return recipe["batch"]["train_batch_size"] * recipe["data"]["seq_len"]


def when_idle(bench: Bench) -> float:
    if bench.on_gpu:
        torch.cuda.synchronize()
    bench.world.everyone.barrier()
    return time.perf_counter()


def start_afresh(bench: Bench) -> None:
    torch.compiler.reset()
    gc.collect()  # an earlier run's model lives in reference cycles
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats()


def peak_memory_mb(bench: Bench) -> float | None:
    """Of the fullest rank."""
    return max(bench.world.everyone.gather(torch.cuda.max_memory_allocated())) / 1e6 if bench.on_gpu else None
