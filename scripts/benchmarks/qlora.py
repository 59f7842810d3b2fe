"""QLoRA of SmolLM2-135M-Instruct beside TRL's SFTTrainer: tokens a second, and peak memory.

Both take the same chats, one in a pass, with rank 16 on all linear layers, recomputation and bitsandbytes'
kernels, in fp32, which is quickest on most CPUs. Each has a process of its own and one thread, and is timed
by its CPU seconds after the first step. The first loss shows that the work is equal.
"""

import json
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from scripts.benchmarks.common import (
    Figures,
    Ratio,
    Recipe,
    Settings,
    Skipped,
    column,
    finish,
    scratch,
    start,
)
from scripts.benchmarks.trainer import TEMPLATE, toy_model

RATIOS = [
    Ratio("tokens a second: ours / TRL", "ours tokens/s", "TRL tokens/s", at_least=1.2),
    Ratio("peak memory: ours / TRL", "ours peak, MB", "TRL peak, MB", at_most=1.0),
]
CHATS, STEPS, SEQ_LEN = 3, 3, 1024
LORA = {"r": 16, "alpha": 32}


def measure(settings: Settings) -> Figures:
    with scratch() as folder, patch.dict(os.environ, _with_bitsandbytes(folder)):
        model = toy_model(folder) if settings.toy else "HuggingFaceTB/SmolLM2-135M-Instruct"
        data = {"format": "chat", "train": str(_write_chats(folder, settings)), "seq_len": SEQ_LEN}
        data |= {"chat_template": TEMPLATE if settings.toy else None, "cache_dir": str(folder / "cache")}
        recipe = {
            "model": {"hf": model, "quantize": "nf4", "lora": LORA},
            "data": data | {"shuffle": False, "workers": 0},
            "batch": {"train_batch_size": CHATS, "micro_batch_size": 1},
            "backend": {"precision": "fp32", "activation_checkpointing": True},
            "optimizer": {"name": "adamw", "lr": 2e-4},
            "train": {"steps": STEPS, "max_grad_norm": 1.0},
        }
        sides = {"ours": _figures_of(__name__, json.dumps(recipe), str(folder))}
        sides["TRL"] = in_trl(recipe, folder / "samples.json", warmup=1)
    return {
        f"{side} {name}": [found[key]]
        for side, found in sides.items()
        for name, key in (
            ("tokens/s", "tokens_per_s"),
            ("peak, MB", "peak_memory_mb"),
            ("first loss", "loss"),
        )
    }


def in_trl(recipe: Recipe, samples: Path, warmup: int) -> dict[str, float]:
    """The recipe, on a file of its tokenized chats."""
    return _figures_of("scripts.benchmarks.qlora_peer", json.dumps(recipe), str(samples), str(warmup))


def _figures_of(module: str, *arguments: str) -> dict[str, float]:
    output = finish(start([sys.executable, "-m", module, *arguments]))
    return json.loads(output.rpartition("figures ")[2].splitlines()[0])


def _with_bitsandbytes(folder: Path) -> dict[str, str]:
    """`scripts/setup dev` keeps it off the import path, beside packages that would slow both sides' start."""
    if find_spec("bitsandbytes"):
        return {}
    if not (parts := list(Path(sys.prefix, "optimizers").glob("bitsandbytes*"))):
        raise Skipped("it needs bitsandbytes")
    (site := folder / "site").mkdir()
    for part in parts:
        (site / part.name).symlink_to(part)
    return {"PYTHONPATH": os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(site))))}


def _write_chats(folder: Path, settings: Settings) -> Path:
    if settings.data:
        lines = (settings.data / "self_instruct.jsonl").read_text(encoding="utf-8").splitlines()
    else:
        turns = [{"user": "word " * (20 + 7 * n), "assistant": "word " * 90} for n in range(CHATS * STEPS)]
        chats = [[{"role": role, "content": text} for role, text in turn.items()] for turn in turns]
        lines = [json.dumps({"messages": chat}) for chat in chats]
    (path := folder / "chats.jsonl").write_text("\n".join(lines[: CHATS * STEPS]), encoding="utf-8")
    return path


def _ours(recipe: Recipe, folder: Path) -> dict[str, Any]:
    from scripts.benchmarks.gpu.fine_tuning import for_trainer
    from scripts.benchmarks.stepping import OurLoop
    from shardtrain.distributed.session import rank_session
    from shardtrain.reporting.throughput import peak_memory

    with rank_session(timeout_s=600) as world:
        train = OurLoop(recipe, world, folder / "run")
        samples = [for_trainer(train.job.data.train[index]) for index in range(CHATS * STEPS)]
        (folder / "samples.json").write_text(json.dumps(samples))
        train(1)
        clock = time.perf_counter if world.device.type == "cuda" else time.process_time
        started = clock()
        train(STEPS - 1)
        return {
            "tokens_per_s": sum(len(sample["input_ids"]) for sample in samples[CHATS:]) / (clock() - started),
            "peak_memory_mb": peak_memory(world.device) / 1e6,
            "loss": column(folder / "run", "loss")[0],
        }


if __name__ == "__main__":
    print("figures", json.dumps(_ours(json.loads(sys.argv[1]), Path(sys.argv[2]))))
