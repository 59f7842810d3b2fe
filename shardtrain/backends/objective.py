"""The module that an engine wraps: a model together with its task."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.backends.activation_checkpoint import recomputed
from shardtrain.backends.activation_offload import HostLink, InputOffload
from shardtrain.backends.casts import (
    WeightCopies,
    cast_experts,
    cast_stream,
    is_known_code,
    keep_stream_in_fp32,
    merge_images_in_the_models_type,
)
from shardtrain.backends.compilation import compiler_for
from shardtrain.backends.precision import compute_dtype
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.hf.internals import collecting_outputs, leave_inputs_to_autocast
from shardtrain.hf.key_value_cache import train_without_cache, unless_cached
from shardtrain.hf.quantization import weight_keepers
from shardtrain.hf.traits import parameter_adapters
from shardtrain.models.blocks import find_blocks
from shardtrain.tasks.base import Loss, LossFunction, Task
from shardtrain.transforms import Compiler, Transform, replace_forward


class Objective(nn.Module):
    """The loss runs inside this module's forward, where an engine has gathered all but the blocks."""

    def __init__(self, task: Task, config: BackendConfig, device: torch.device):
        super().__init__()
        model = self.model = task.model
        self.task = task
        self.blocks = find_blocks(model, config.blocks)
        self.dtype = compute_dtype(config.precision, device)
        self.guard: Callable[[], Any] = nullcontext  # around the loss, while the weights are gathered
        self._autocast: Callable[[], Any] = nullcontext
        if self.dtype != torch.float32:
            self._autocast = partial(torch.autocast, device.type, self.dtype)
        torch.backends.mha.set_fastpath_enabled(False)  # it reads weights behind the engines' backs
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # on a GPU it would move its weights away from the shards
                module.flatten_parameters = lambda: None  # type: ignore[method-assign]
        is_known = is_known_code(model)
        compiler = compiler_for(config.compile, len(self.blocks))
        self.assumed = task.tune(device, compiler)
        self._loss: Callable[[Any, int], Loss] = task.loss
        self.copies = self._cast(config, is_known and not self.assumed.leaves_model_as_is)
        offloads = config.activation_checkpointing == "offload" and device.type == "cuda"
        self.input_offload = InputOffload(HostLink(device) if offloads else None)
        self._recompute_and_compile(config, compiler)

    def _cast(self, config: BackendConfig, is_known: bool) -> WeightCopies:
        """Has an engine with fp32 weights compute as the sharded ones do, whose weights are 16-bit."""
        keeps_copies = False
        if self.dtype != torch.float32 and not config.is_sharded:
            cast_experts(self.model)
            if is_known and self.dtype == torch.bfloat16:  # a stream in fp16 could overflow
                cast_stream(self.model)
                merge_images_in_the_models_type(self.model, self.dtype, stream=self.dtype)
                # Otherwise the recipe is short of memory, and the copies take 2 bytes for each weight.
                keeps_copies = not config.recomputes_all and config.offload == "none"
                leave_inputs_to_autocast(self.model)
            else:
                keep_stream_in_fp32(self.model, self.dtype)
                merge_images_in_the_models_type(self.model, self.dtype, stream=torch.float32)
        self.casts_twice = config.activation_checkpointing == "selective"  # in a pass, without the copies
        rebuilt = {adapter.get_base_layer() for adapter in parameter_adapters(self.model)}
        return WeightCopies(set(self.model.modules()) - rebuilt if keeps_copies else (), self.dtype)

    def _recompute_and_compile(self, config: BackendConfig, compiler: Compiler) -> None:
        recomputes = bool(config.activation_checkpointing)
        recompute = partial(recomputed, selective=config.activation_checkpointing == "selective")
        if recomputes:
            train_without_cache(self.model)
        if recomputes and not self.blocks and not self.assumed.leaves_model_as_is:
            # The model is altered for the time of the loss's call, so it cannot be recomputed outside of one.
            self._loss, recomputes = recompute(self._loss, self.model), False
        for layer in () if config.activation_checkpointing else weight_keepers(self.model):
            replace_forward(layer, Transform.RECOMPUTE_AND_COMPILE, recomputed(layer.forward, layer))
        adapters = parameter_adapters(self.model) if config.compile else []
        for adapter in adapters:  # each call makes a new class, and would be compiled anew
            replace_forward(adapter, Transform.RECOMPUTE_AND_COMPILE, torch.compiler.disable(adapter.forward))
        # These and sending tokens to experts break the graph, and then nothing in a `checkpoint` is compiled.
        is_broken = config.splits_weights or bool(adapters)
        for block in self.blocks or [self.model]:
            forward = plain = block.forward
            if config.compile and is_broken:
                forward = compiler(forward)
            if recomputes:
                forward = recompute(forward, block)
            if config.compile and not is_broken:
                forward = collecting_outputs(compiler(forward)) if self.blocks else compiler(forward)
            if config.activation_checkpointing == "offload":
                forward = self.input_offload.around(forward)
            forward = unless_cached(forward, plain) if recomputes else forward
            replace_forward(block, Transform.RECOMPUTE_AND_COMPILE, forward)

    def forward(
        self, batch: Any, samples: int, weight: float, function: LossFunction | None = None
    ) -> tuple[Tensor, Loss]:
        """What to differentiate, and the loss as it is to be reported. `function` replaces the task's."""
        with self.guard(), self._autocast():
            loss = (function or self._loss)(batch, samples)
        return loss.total * weight, loss._replace(total=loss.total.detach())

    def outside_blocks(self) -> dict[str, nn.Parameter]:
        inside = {id(parameter) for block in self.blocks for parameter in block.parameters()}
        return {name: p for name, p in self.model.named_parameters() if id(p) not in inside}

    def untied_ends(self) -> list[nn.Module]:
        """A language model's embedding and head, if each can be gathered alone."""
        ends, outside = self.assumed.self_contained, set(self.outside_blocks().values())
        owned = {parameter for module in ends for parameter in module.parameters()}
        uses = sum(p in owned for _, p in self.model.named_parameters(remove_duplicate=False))
        return list(ends) if uses == len(owned) and outside.issuperset(owned) else []

    def gathered_elements(self) -> int:
        """What a sharded engine must hold whole at once: all outside the blocks, a block, and the next."""
        largest = max((self.elements_of(block.parameters()) for block in self.blocks), default=0)
        return self.elements_of(self.outside_blocks().values()) + 2 * largest

    def elements_of(self, parameters: Iterable[nn.Parameter]) -> int:
        """In the type of the passes. Packed weights count as the elements that would take their bytes."""
        return sum(p.numel() // (1 if p.is_floating_point() else self.dtype.itemsize) for p in parameters)


def is_lookup(module: nn.Module) -> bool:
    """Whether it only picks rows, so that its backward pass never reads its weight."""
    return type(module) is nn.Embedding and not module._forward_hooks
