"""FSDP2: each rank along `dp_shard` holds some rows of every parameter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from shardtrain.backends.base import Engine, whole_shard
from shardtrain.backends.guards import Lockstep
from shardtrain.backends.objective import Objective, is_lookup
from shardtrain.backends.pinned import CAN_PIN_IN_PLACE, pin_in_place
from shardtrain.backends.precision import DTYPES, keep_norms_in_fp32
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard, even_range
from shardtrain.errors import UserError
from shardtrain.weights.blueprint import Blueprint


class FSDPBackend(Engine):
    def __init__(
        self,
        objective: Objective,
        blueprint: Blueprint,
        mesh: Mesh,
        config: BackendConfig,
        experts: Sequence[nn.Module] = (),
    ) -> None:
        """`experts` are units inside the blocks, which are sharded along `expert_shard`."""
        super().__init__(objective, mesh, sharded=True)
        device, offload = mesh.world.device, config.offload == "all"
        self._reshards = config.reshard_after_forward
        self._shard_device = torch.device("cpu") if offload else device
        # FSDP cannot shard a scalar. Every rank keeps these, and the first of each replica updates them.
        self._scalars = {name: p for name, p in objective.model.named_parameters() if p.ndim == 0}
        replicas = ["dp_replicate"] if mesh.dp_replicate.size > 1 else []
        kept: set[nn.Parameter] = set()
        if mesh.expert_shard.size == 1 and not replicas and not offload and objective.dtype == torch.float32:
            # With nothing to gather, sum, move or cast, FSDP would only copy these four times in a pass.
            kept, experts = {parameter for module in experts for parameter in module.parameters()}, ()
        options: dict[str, Any] = {
            "mesh": mesh.devices[*replicas, "dp_shard"],
            "mp_policy": MixedPrecisionPolicy(
                objective.dtype, DTYPES[config.reduce_dtype], cast_forward_inputs=False
            ),
            "ignored_params": {*self._scalars.values(), *kept},
        }
        pins = offload and device.type == "cuda"
        if offload:  # FSDP would pin each shard, and each gradient, rounded up to a power of two
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=pins and not CAN_PIN_IN_PLACE)
        if objective.dtype != torch.float32:
            keep_norms_in_fp32(objective.model, device)
        self._leaves.clear()  # FSDP replaces the parameters, and these references would keep them whole
        self._gradient_hooks = {
            name: _retire(name, parameter)
            for name, parameter in objective.model.named_parameters()
            if parameter.requires_grad and parameter.ndim and not parameter.is_meta and parameter not in kept
        }
        blueprint.fill(self._scalars.values(), device)
        ends = objective.untied_ends() if config.blocks is None else []
        lookups: list[Any] = [end for end in ends if is_lookup(end)]
        self._units: list[Any] = list(dict.fromkeys([*experts, *objective.blocks, *ends, objective]))
        self._guard_against_writes(self._units[:-1])
        for unit in self._units:  # one at a time, so that no rank has room for the whole model
            blueprint.allocate(unit.parameters(), device)
            if unit in objective.blocks or unit in experts:
                unit.register_forward_hook(_copy_outputs)
            # The backward pass starts with the head and the root, so these would only be gathered again.
            is_last = unit is objective or unit in ends[1:]
            own = dict(options)
            if unit in experts:
                own["mesh"] = mesh.expert_devices[*replicas, "expert_shard"]
            fully_shard(unit, reshard_after_forward=self._reshards and not is_last, **own)
            if pins and CAN_PIN_IN_PLACE:
                shards = [_local(p) for p in unit.parameters() if isinstance(p, DTensor)]
                pin_in_place([shard for shard in shards if not shard.is_pinned()], device)
        for lookup in lookups:
            lookup.set_unshard_in_backward(False)
        self._engine = objective
        self._root = cast(FSDPModule, objective)
        self._parameters = dict(objective.model.named_parameters())
        self._leaves = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._gathered = set(self._scalars)
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        for unit in self._units:
            self._find_gathered_parameters(unit, names)
        advice = "FSDP would mix their weights up. Leave these modules out of backend.blocks, or use ddp."
        self._checks.append(lockstep := Lockstep(mesh.dp_shard, advice))
        note, blocks = lockstep.events.append, set(objective.blocks)
        for name, module in objective.model.named_modules():
            if module in blocks:
                module.register_forward_pre_hook(lambda *_, event=f"calls {name}": note(event))
        self.shards = [self._shard(name, parameter) for name, parameter in self._parameters.items()]
        for shard in self.shards:
            shard.weight.copy_(blueprint.read_range(shard.name, shard.start, shard.stop))
        self._trainable = [shard for shard in self.shards if shard.trainable]

    def gradients(self) -> list[Shard]:
        for shard in self._trainable:
            grad = self._parameters[shard.name].grad
            if shard.name in self._scalars:
                assert grad is not None
                average = self.mesh.sum_over_dp_(grad) / self.mesh.dims.dp
                shard.grad = average.view(-1)[shard.start : shard.stop].to(self._shard_device)
            else:
                shard.grad = None if grad is None else _local(grad).view(-1)
        return self._trainable

    def call(self, function: Callable[[Any, int], Any], batch: Any, samples: int) -> Any:
        result = super().call(function, batch, samples)
        for unit in self._units:  # some would stay gathered for a backward pass that never comes
            unit.reshard()
        return result

    @contextmanager
    def _all_weights(self) -> Iterator[None]:
        for unit in self._units:
            unit.unshard()
        yield
        for unit in self._units:
            unit.reshard()

    def _pass_context(self, last: bool) -> AbstractContextManager[Any]:
        self._root.set_requires_all_reduce(last)  # between replicas, once a step is enough
        if not self._reshards:
            self._root.set_reshard_after_backward(last)
        return nullcontext()

    def _backward(self, weighted: Tensor, unused: set[str], last: bool) -> None:
        # FSDP reduces only the gradients that exist, so every rank must have the same ones.
        for leaf in map(self._leaves.__getitem__, unused & self._gathered):
            if leaf.grad is None:
                leaf.grad = torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
        weighted.backward()

    def _publish(self) -> None:
        for shard in self._trainable:
            self._parameters[shard.name].grad = None
            if shard.name in self._scalars:
                value = self._scalars[shard.name].data.view(-1)
                value[shard.start : shard.stop] = shard.weight
                self.mesh.dp_shard.broadcast_(value)

    def _shard(self, name: str, parameter: nn.Parameter) -> Shard:
        dp_shard, shape = self.mesh.dp_shard, parameter.shape
        if name in self._scalars:
            start, stop = even_range(1, dp_shard.index, dp_shard.size)
            weight = parameter.data.view(-1)[start:stop].to(self._shard_device)
            return Shard(name, shape, start, weight, parameter.requires_grad)
        if not isinstance(parameter, DTensor):
            return whole_shard(name, parameter)
        devices = parameter.device_mesh
        first_row, _ = even_range(shape[0], devices.get_local_rank(devices.ndim - 1), devices.shape[-1])
        weight = _local(parameter).detach().view(-1)
        return Shard(name, shape, first_row * shape[1:].numel(), weight, parameter.requires_grad)

    def _find_gathered_parameters(self, unit: nn.Module, names: dict[int, str]) -> None:
        """Autograd sees other tensors than the sharded ones. FSDP makes them at a unit's first call."""
        members = {key: names[id(parameter)] for key, parameter in unit.named_parameters()}

        def note(*_: Any) -> None:
            for key, name in members.items():
                if name in self._leaves and not isinstance(leaf := unit.get_parameter(key), DTensor):
                    self._leaves[name] = leaf
                    self._gathered.add(name)
                    for users_hook in self._gradient_hooks.pop(name, ()):
                        leaf.register_hook(users_hook)
            hook.remove()

        hook = unit.register_forward_pre_hook(note)


def _retire(name: str, parameter: nn.Parameter) -> list[Callable[[Tensor], Any]]:
    """Makes it an error to train a parameter that FSDP is about to replace. Returns its gradient hooks."""

    def refuse(_: Tensor) -> None:
        raise UserError(
            f"model: {name} is used through a reference that was taken when the model was built, and FSDP "
            "replaces parameters. Read it from its module in each pass, or use another backend."
        )

    hooks = list((parameter._backward_hooks or {}).values())
    parameter.register_hook(refuse)
    return hooks


def _copy_outputs(_block: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """FSDP gathers a block for the backward pass when a gradient reaches one of its outputs.

    That never happens to a view that the caller overwrites, and comes too late for a loss that the block
    computed after them. A copy is no view, and is the first of the block's nodes that autograd runs.
    """
    return tree_map_only(Tensor, lambda output: output.clone() if output.requires_grad else output, outputs)


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)  # `to_local` costs an autograd node for each tensor
