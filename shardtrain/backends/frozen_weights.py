"""Frozen weights are held once: in the type of the passes, in 4 bits, or for an embedding, on the host."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.backends.casts import has_grouped_products, is_known_code
from shardtrain.backends.precision import compute_dtype
from shardtrain.config.schema.backend import FOUR_BIT_LAYOUTS, BackendConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard, even_range
from shardtrain.errors import UserError
from shardtrain.hf.quantization import PACKED, is_conv1d, pack_layers
from shardtrain.hf.traits import stacked_weights, without_peft
from shardtrain.models.build import matches
from shardtrain.tasks.base import Task
from shardtrain.terminal import warn_once
from shardtrain.weights.blueprint import Blueprint, assign
from shardtrain.weights.four_bit import packed
from shardtrain.weights.lazy import LazyTensor

_PRODUCTS = (nn.Linear, nn.modules.conv._ConvNd)  # autocast rounds their weights in every pass anyway


class CannotHoldFourBits(UserError):
    pass


def as_held(
    blueprint: Blueprint, task: Task, recipe: ModelConfig, config: BackendConfig, device: torch.device
) -> Blueprint:
    """Changes the module's frozen parameters into those that an engine is to hold. No weight is read yet."""
    model, dtype = blueprint.module, compute_dtype(config.precision, device)
    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    if (chosen := blueprint.quantized) and not config.holds_four_bits:
        raise CannotHoldFourBits(f"model: its frozen weights are in 4 bits. {FOUR_BIT_LAYOUTS}")
    narrow = set(frozen.values())
    if not config.is_sharded:
        narrow = _autocast_weights(model, dtype, getattr(task.frozen or task, "role", None) == "reference")
        if task.is_trained and not (recipe.lora or is_known_code(without_peft(model))):
            # What a factory itself has frozen may be state that its code writes to, such as an average.
            narrow &= {p for name, p in frozen.items() if any(matches(name, x) for x in recipe.freeze)}

    tensors: dict[str, LazyTensor] = {}
    for name, parameter in frozen.items():
        if name in chosen:
            tensors[name + PACKED] = packed(blueprint.stored(name), chosen[name], dtype, device)
        elif parameter in narrow and parameter.ndim and dtype != torch.float32:
            tensors[name] = blueprint.computed_with(name, dtype)
            assign(parameter, parameter.to(dtype))
    pack_layers(model, chosen, {name: tensors[name + PACKED].shape for name in chosen}, dtype)
    if config.offload_embedding and config.holds_four_bits and (lookup := offloadable_embedding(model)):
        _move_to_host(model, lookup, tensors.get(lookup) or blueprint.computed_with(lookup))
    elif config.offload_embedding and task.is_trained:
        warn_once(
            "backend.offload_embedding has no effect. It takes a frozen embedding that is not tied to the "
            "head, and neither ZeRO-3 nor split tensors or experts."
        )

    def read(name: str, start: int, stop: int) -> Tensor:
        return tensors[name].read(start, stop) if name in tensors else blueprint.weights(name, start, stop)

    return Blueprint(model, read, dtypes={name: tensor.dtype for name, tensor in tensors.items()})


def _autocast_weights(model: nn.Module, dtype: torch.dtype, has_reference: bool) -> set[Any]:
    """What an engine with fp32 weights can hold in 16 bits, whatever the model's code does around them.

    A model and its reference must start with the very same outputs, whichever of them has a frozen embedding.
    """
    rounds_lookups = dtype == torch.bfloat16 and is_known_code(model)
    found: set[Any] = set()
    others: set[Any] = set()
    for module in model.modules():
        own = set[Any]()
        if has_grouped_products(module):
            own = set(stacked_weights(module).values())
        elif isinstance(module, _PRODUCTS) or is_conv1d(type(module)):
            own = {module._parameters.get("weight")}
        elif isinstance(module, nn.Embedding):
            is_alike = rounds_lookups and type(module) is nn.Embedding
            own = {module._parameters.get("weight")} if is_alike or not has_reference else own
        found, others = found | own, others | (set(module.parameters(recurse=False)) - own)
    return found - others


def offloadable_embedding(model: Any) -> str | None:
    """The name of its weight, if that is frozen and serves nothing but the lookup."""
    if not hasattr(model, "get_input_embeddings") or getattr(model, "main_input_name", "") != "input_ids":
        return None
    if type(layer := model.get_input_embeddings()) is not nn.Embedding or layer.weight.requires_grad:
        return None
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p is layer.weight]
    return names[0] if len(names) == 1 and layer.max_norm is None else None


class HostEmbedding(nn.Embedding):
    """Its weight is no parameter, so engines leave it where it is. Only the rows of a pass travel."""

    stored: LazyTensor | None

    def load(self) -> None:
        assert self.stored is not None
        self.weight, self.stored = self.stored.whole(), None

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input.cpu(), self.weight).to(input.device, non_blocking=True)


def _move_to_host(model: nn.Module, name: str, stored: LazyTensor) -> None:
    layer: Any = model.get_submodule(name.rpartition(".")[0])
    del layer.weight
    layer.__class__, layer.stored = HostEmbedding, stored
    layer.weight = torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def load_host_embedding(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, HostEmbedding):
            layer.load()


def with_exact_weights(shards: list[Shard], blueprint: Blueprint, mesh: Mesh) -> list[Shard]:
    """An engine's shards as checkpoints need them: one for each of the blueprint's parameters, and unrounded.

    Most frozen weights are in their base's files, or lose nothing in the passes' type. Of any other, the
    host keeps this rank's range.
    """
    held: dict[str, Shard] = {shard.name: shard for shard in shards}
    borrowed: Collection[str] = blueprint.base.borrowed if blueprint.base else ()

    def exact(name: str, shape: torch.Size) -> Shard:
        shard, read = held.get(name), partial(blueprint.weights, name)
        if shard is not None and shard.trainable:
            return shard
        if name in borrowed:
            return Shard(name, shape, 0, torch.empty(0, device=mesh.world.device), trainable=False)
        if shard is None:
            start, stop = even_range(shape.numel(), mesh.replica.index, mesh.replica.size)
            return Shard(name, shape, start, read(start, stop), trainable=False)
        if shard.weight.dtype in (torch.float32, read(0, 1).dtype):
            return shard
        values = read(shard.start, shard.stop)
        is_exact = values.to(shard.weight.dtype).to(values.dtype).equal(values)
        return shard if is_exact else replace(shard, weight=values)

    return [exact(name, shape) for name, shape in blueprint.shapes.items()]
