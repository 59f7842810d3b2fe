"""The loops that an engineer would write for each engine, with nothing of shardtrain's but the model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from scripts.benchmarks.common import Recipe
from shardtrain.backends.deepspeed.internals import import_deepspeed
from shardtrain.models.gpt import GPT

MUON = {"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}}


def hand_written_loop(recipe: Recipe) -> Callable[[int], None]:
    seq_len, micro = recipe["data"]["seq_len"], recipe["batch"]["micro_batch_size"]
    backend = recipe.get("backend", {"name": "ddp"})
    model = GPT(**recipe["model"]["args"], vocab_size=256, context=seq_len)
    tokens = torch.randint(256, (64, micro, seq_len + 1))

    def loss_of(module: nn.Module, step: int) -> torch.Tensor:
        batch = tokens[step % len(tokens)]
        return F.cross_entropy(module(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    if backend["name"] == "deepspeed":
        engine = _deepspeed_engine(model, backend["stage"], micro, "optimizer" in recipe)

        def deepspeed_steps(steps: int) -> None:
            for step in range(steps):
                engine.backward(loss := loss_of(engine, step))
                engine.step()
                loss.item()

        return deepspeed_steps

    module: nn.Module = model
    if backend["name"] == "fsdp":
        for unit in (*model.blocks, model):
            fully_shard(unit)
    elif dist.get_world_size() > 1:
        module = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0, fused=True)

    def torch_steps(steps: int) -> None:
        for step in range(steps):
            (loss := loss_of(module, step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

    return torch_steps


def _deepspeed_engine(model: nn.Module, stage: int, micro: int, muon: bool) -> Any:
    deepspeed = import_deepspeed(torch.device("cpu"))
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": micro,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 25_000_000},
    }
    if not muon:
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0, fused=True)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    # In fp32 and uncompiled, as ours is here: 16-bit products are far slower on most CPUs.
    deepspeed.runtime.zero.muon.original_muon.ns_compute_dtype = lambda *_: torch.float32
    torch.compiler.set_stance("force_eager")
    return deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config | {"optimizer": MUON}
    )[0]
