"""Parity and speed on a GPU, in parts of under ten minutes each. Started by scripts/gpu-check."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F

from scripts.benchmarks.common import Recipe, column, gpt_recipe, scratch, write_recipe
from shardtrain.backends.variants import BACKENDS
from shardtrain.config.plan import Plan, plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.distributed.session import rank_session
from shardtrain.distributed.world import World
from shardtrain.models.gpt import GPT
from shardtrain.training.run import RunOptions, run_recipe
from shardtrain.verify.comparison import verify_backends

LARGEST_SHARES = {"shampoo": 0.10, "soap": 0.10, "muon": 0.03, "demo": 0.03}
WARMUP_STEPS = 2


def plan_for(recipe: Recipe, world: World, folder: Path) -> Plan:
    """Each rank writes its own copy of the recipe; the output folder is the first rank's."""
    path = write_recipe(recipe, folder / "run")
    return plan_recipe(
        path, [f"output_dir={world.everyone.gather(folder / 'run')[0]}"], Ranks(world.size, "gpu-check")
    )


def parity(world: World, toy: bool) -> dict[str, Any]:
    cases: dict[str, Recipe] = {name: {"optimizer": {"name": name}} for name in ("adamw", *LARGEST_SHARES)}
    settings = {"precision": ["bf16", "fp16"], "offload": ["optimizer"], "activation_checkpointing": [True]}
    cases |= {
        f"{key} {value}": {"backend": {key: value}} for key, values in settings.items() for value in values
    }
    results = {}
    for name, sections in cases.items():
        recipe = gpt_recipe(16 if toy else 128, 2, 32, 2, **sections)
        recipe["backend"] = {"precision": "fp32"} | recipe.get("backend", {})
        recipe["batch"]["grad_accum_steps"] = 2
        with scratch() as folder:
            backends = ["fsdp"] if toy else list(BACKENDS)
            results[name] = verify_backends(
                plan_for(recipe, world, folder), world, 2 if toy else None, backends
            )
    return results | {"met": all(results.values())}


def large_recipe(optimizer: str, toy: bool, ranks: int) -> Recipe:
    """1B parameters in bf16, compiled, at half a million tokens a step."""
    model = (
        {"dim": 16, "layers": 1, "heads": 1}
        if toy
        else {"dim": 2048, "layers": 16, "heads": 16, "vocab_size": 50304}
    )
    return gpt_recipe(0, 0, 8 if toy else 2048, 0, optimizer={"name": optimizer}) | {
        "model": {"name": "gpt", "args": model},
        "batch": {"train_batch_size": 2 * ranks if toy else 256, "micro_batch_size": 1 if toy else 8},
        "backend": {"precision": "bf16", "compile": "aot_eager" if toy else True},
        # Ten timed steps hold exactly one of Shampoo's and SOAP's decompositions.
        "train": {"steps": WARMUP_STEPS + (1 if toy else 10), "max_grad_norm": 1.0},
        "logging": {"peak_tflops": 1.0} if toy else {},
    }


def timed_run(optimizer: str, world: World, toy: bool) -> dict[str, float]:
    with scratch() as folder:
        plan = plan_for(large_recipe(optimizer, toy, world.size), world, folder)
        run_recipe(plan, world, RunOptions())
        keys = ("step_time_s", "optimizer_time_s", "exchange_time_s", "tokens_per_s", "mfu", "peak_memory_mb")
        columns = {key: column(Path(plan.recipe.output_dir), key)[WARMUP_STEPS:] for key in keys}
        world.everyone.barrier()
    return {key: fmean(values) for key, values in columns.items() if values}


def utilisation(world: World, toy: bool) -> dict[str, Any]:
    figures = timed_run("adamw", world, toy)
    return figures | {"met": figures["mfu"] >= 0.45 if "mfu" in figures else None}


def optimizer_share(optimizer: str, world: World, toy: bool) -> dict[str, Any]:
    figures = timed_run(optimizer, world, toy)
    share = (figures["optimizer_time_s"] + figures["exchange_time_s"]) / figures["step_time_s"]
    return figures | {"share": share, "met": share <= LARGEST_SHARES[optimizer]}


class WithLoss(GPT):
    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Any:  # type: ignore[override]
        return {"loss": F.cross_entropy(super().forward(input_ids).flatten(0, 1).float(), labels.flatten())}


def beside_trainer(world: World, toy: bool) -> dict[str, Any]:
    from scripts.benchmarks.trainer_peer import time_trainer

    ours, recipe = timed_run("adamw", world, toy), large_recipe("adamw", toy, world.size)
    seq_len, batch, steps = recipe["data"]["seq_len"], recipe["batch"], recipe["train"]["steps"]
    model = WithLoss(**{"vocab_size": 256} | recipe["model"]["args"], context=seq_len)
    windows = torch.randint(256, (steps * batch["train_batch_size"], seq_len + 1))
    with scratch() as folder:
        times = time_trainer(
            model,
            [{"input_ids": window[:-1], "labels": window[1:]} for window in windows],
            None,
            output_dir=str(folder),
            max_steps=steps,
            per_device_train_batch_size=batch["micro_batch_size"],
            gradient_accumulation_steps=batch["train_batch_size"] // batch["micro_batch_size"] // world.size,
            bf16=not toy,
            torch_compile=not toy,
        )
    theirs = (times[-1] - times[2 * WARMUP_STEPS - 1]) / (steps - WARMUP_STEPS)
    ratio = theirs / ours["step_time_s"]
    return {
        "step_time_s": ours["step_time_s"],
        "trainer_step_time_s": theirs,
        "ratio": ratio,
        "met": ratio >= 1.2,
    }


PARTS: dict[str, Callable[[World, bool], dict[str, Any]]] = {
    "parity": parity,
    "mfu": utilisation,
    **{name: partial(optimizer_share, name) for name in LARGEST_SHARES},
    "trainer": beside_trainer,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which a CPU can run")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("there is no GPU here; --toy runs on a CPU")
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {}
    with rank_session(timeout_s=600) as world:
        device = torch.cuda.get_device_name() if world.device.type == "cuda" else "cpu"
        machine = {"device": device, "ranks": world.size, "torch": torch.__version__, "toy": arguments.toy}
        for name in arguments.parts or PARTS:
            results[name] = machine | PARTS[name](world, arguments.toy)
            if world.is_first:
                print(name, text := json.dumps(results[name]), flush=True)
                (arguments.out / f"{name}.json").write_text(text)
    if "parity" in results and not results["parity"]["met"]:
        raise SystemExit("A backend does not match the plain loop.")


if __name__ == "__main__":
    main()
