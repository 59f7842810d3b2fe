"""Tensors, sequences and experts split four ways: what a rank holds, and a step beside one by hand."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from scripts.benchmarks.common import Figures, Ratio, Recipe, Settings, on_ranks
from scripts.benchmarks.head_loss import peak_bytes
from scripts.benchmarks.split_by_hand import hand_written_loop
from scripts.benchmarks.stepping import OurLoop, interleave
from shardtrain.distributed.world import World
from shardtrain.training.job import Job

RANKS = 4
KEYS = {"tensors": "tensor_parallel", "sequences": "context_parallel", "experts": "expert_parallel"}
HELD = {"tensors": "weights", "sequences": "activations", "experts": "weights"}
RATIOS = [
    ratio
    for kind, held in HELD.items()
    for ratio in (
        Ratio(f"{kind}: a rank's {held} / all", f"{kind}: a rank's, MB", f"{kind}: all, MB", at_most=0.35),
        Ratio(f"{kind}: our step / by hand", f"{kind}: ours, ms", f"{kind}: by hand, ms", at_most=1.05),
    )
]


def measure(settings: Settings) -> Figures:
    return on_ranks(__name__, RANKS, settings)


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    figures: Figures = {}
    tokens = folder / "tokens.npy"
    if world.is_first:
        np.save(tokens, np.random.default_rng(0).integers(256, size=2**17))
    for kind in KEYS:
        recipe = _recipe(kind, toy, tokens)
        ours = OurLoop(recipe, world, folder / kind)
        contenders = {f"{kind}: ours, ms": ours, f"{kind}: by hand, ms": hand_written_loop(recipe, kind)}
        figures |= interleave(contenders, world, steps=1, rounds=1 if toy else 21)
        if kind == "sequences":  # under ddp, where a pass gathers no weights and makes no new gradients
            held, whole = (
                _peak_of_a_pass(OurLoop(recipe | {"backend": {KEYS[kind]: n}}, world, folder / f"ddp-{n}"))
                for n in (RANKS, 1)
            )
        else:
            held, whole = _split_weights(ours.job)
        fullest = max(world.everyone.gather(held))
        figures |= {f"{kind}: a rank's, MB": [fullest / 1e6], f"{kind}: all, MB": [whole / 1e6]}
    return figures


def _recipe(kind: str, toy: bool, tokens: Path) -> Recipe:
    width, length = (32, 128) if toy else (256, 1024 if kind == "sequences" else 256)
    sizes = {
        "vocab_size": 256 if toy else 4096,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": 2 if toy else 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": width // 8,
        "tie_word_embeddings": False,
    }
    if kind == "experts":
        sizes |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    return {
        "model": {"architecture": "qwen3_moe" if kind == "experts" else "llama", "args": sizes},
        "data": {"format": "tokens", "train": str(tokens), "seq_len": length, "shuffle": False},
        "batch": {"micro_batch_size": 4 if kind == "tensors" else 1},
        "backend": {"name": "fsdp", KEYS[kind]: RANKS},
        "optimizer": {"name": "adamw", "lr": 1e-4, "betas": [0.9, 0.999], "weight_decay": 0.0},
        "train": {"steps": 10**6},
    }


def _peak_of_a_pass(loop: OurLoop) -> int:
    loop(1)
    backend, micro = loop.job.backend, next(loop.job.feed.train()).micro_batches[0]
    batch = backend.objective.task.to_device(micro.data, loop.job.world.device)
    with torch.profiler.profile(profile_memory=True) as profiler:
        backend.train_pass(batch, micro.samples, 1.0, last=True)
    return peak_bytes(profiler)


def _split_weights(job: Job) -> tuple[int, int]:
    """Bytes of the parameters that are cut: in every allocation that this rank keeps of them, and whole."""
    parameters: dict[str, Any] = dict(job.backend.objective.model.named_parameters())
    cut = [shard for shard in job.backend.shards if parameters[shard.name].shape != shard.shape]
    parts = [parameters[shard.name] for shard in cut]
    kept = [shard.weight for shard in cut] + [p.to_local() if isinstance(p, DTensor) else p for p in parts]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in kept}
    return sum(storages.values()), sum(4 * shard.shape.numel() for shard in cut)
