"""The loops that an engineer would write to split a transformers model, on the APIs of torch."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from scripts.benchmarks.common import Recipe
from shardtrain.config.schema.model import ModelConfig
from shardtrain.hf.data_shape import DataShape
from shardtrain.models.build import build_blueprint


def hand_written_loop(recipe: Recipe, kind: str) -> Callable[[int], None]:
    """With our weights and tokens: the busiest rank sets the pace, so both loops must route alike."""
    rank, ranks, length = dist.get_rank(), dist.get_world_size(), recipe["data"]["seq_len"]
    config = transformers.AutoConfig.for_model(recipe["model"]["architecture"], **recipe["model"]["args"])
    model = transformers.AutoModelForCausalLM.from_config(config)
    blueprint = build_blueprint(ModelConfig(**recipe["model"]), DataShape(length), seed=0)
    model.load_state_dict({name: blueprint.read_weight(name) for name in blueprint.shapes})
    {"tensors": _split_tensors, "sequences": _split_sequences, "experts": _split_experts}[kind](model)
    groups = [
        {"params": same}
        for wanted in (True, False)
        if (same := [p for p in model.parameters() if isinstance(p, DTensor) == wanted])
    ]
    options = {key: value for key, value in recipe["optimizer"].items() if key != "name"}
    optimizer = torch.optim.AdamW(groups, fused=True, **options)

    windows = torch.from_numpy(np.load(recipe["data"]["train"])).unfold(0, length + 1, length)
    own = windows[rank::ranks] if kind == "experts" else windows
    batches = cycle(own.split(recipe["batch"]["micro_batch_size"])[:-1])
    positions = torch.arange(length).chunk(ranks)[rank] if kind == "sequences" else torch.arange(length)

    def steps(count: int) -> None:
        for batch in islice(batches, count):
            logits = model(batch[:, positions], position_ids=positions[None], use_cache=False).logits
            with loss_parallel() if kind == "tensors" else nullcontext():
                loss = F.cross_entropy(logits.flatten(0, 1), batch[:, positions + 1].flatten())
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

    return steps


def _split_tensors(model: Any) -> None:
    plan: dict[str, Any] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    for layer in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"model.layers.*.{layer}"] = ColwiseParallel()
    for layer in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{layer}"] = RowwiseParallel()
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)


def _split_sequences(model: Any) -> None:
    ranks = dist.get_world_size()

    def attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **_: Any) -> Any:
        whole = (
            _all_to_all(x.unflatten(1, (ranks, -1)).transpose(0, 1)).permute(1, 2, 0, 3, 4).flatten(2, 3)
            for x in (query, key, value)
        )
        mixed = F.scaled_dot_product_attention(*whole, is_causal=True, enable_gqa=True)
        own = _all_to_all(mixed.unflatten(2, (ranks, -1)).permute(2, 0, 3, 1, 4))
        return own.permute(1, 2, 0, 3, 4).flatten(2, 3), None

    transformers.AttentionInterface.register("by_hand", attend)
    model.config._attn_implementation = "by_hand"
    for unit in (*model.model.layers, model):
        fully_shard(unit)


def _split_experts(model: Any) -> None:
    own = set()
    for experts in (layer.mlp.experts for layer in model.model.layers):
        for name, whole in list(experts.named_parameters()):
            part = whole.detach().chunk(dist.get_world_size())[dist.get_rank()].clone()
            setattr(experts, name, torch.nn.Parameter(part))
        experts.forward = partial(_dispatch, experts)
        own.update(experts.parameters())
    for unit in (*model.model.layers, model):
        fully_shard(unit, ignored_params=own)


def _dispatch(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    ranks, here = dist.get_world_size(), len(experts.down_proj)
    order, counts = choices.flatten().argsort(), choices.flatten().bincount(minlength=ranks * here)
    dist.all_to_all_single(arriving := torch.empty_like(counts), counts)
    sent, received = (each.view(ranks, here).sum(1).tolist() for each in (counts, arriving))
    tokens = order // choices.shape[1]
    rows = _all_to_all(hidden[tokens], received, sent)

    by_expert = (torch.repeat_interleave(arriving) % here).argsort()
    ends = arriving.view(ranks, here).sum(0).cumsum(0).int()
    gate, up = F.grouped_mm(rows[by_expert], experts.gate_up_proj.mT, offs=ends).chunk(2, 1)
    rows = F.grouped_mm(F.silu(gate) * up, experts.down_proj.mT, offs=ends)[by_expert.argsort()]
    rows = _all_to_all(rows, sent, received) * weights.flatten()[order, None]
    return torch.zeros_like(hidden).index_add(0, tokens, rows)


def _all_to_all(rows: Tensor, received: list[int] | None = None, sent: list[int] | None = None) -> Tensor:
    world: Any = dist.group.WORLD
    return wait_tensor(all_to_all_single_autograd(rows.contiguous(), received, sent, world))
