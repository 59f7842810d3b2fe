"""DeepSpeed ZeRO. The engine gets an optimizer that does nothing; its `step` only publishes our update."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import OptimizedModule

from shardtrain.backends.base import Engine, keep_aliased, whole_shard
from shardtrain.backends.deepspeed import internals
from shardtrain.backends.deepspeed.config import engine_config
from shardtrain.backends.guards import Lockstep, SameParameters
from shardtrain.backends.objective import Objective
from shardtrain.backends.precision import keep_norms_in_fp32
from shardtrain.config.batch import BatchSizes
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard, even_range
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.weights.blueprint import Blueprint


class DeepSpeedBackend(Engine):
    def __init__(
        self,
        objective: Objective,
        blueprint: Blueprint,
        mesh: Mesh,
        backend: BackendConfig,
        batch: BatchSizes,
    ) -> None:
        super().__init__(objective, mesh, sharded=backend.is_sharded)
        assert backend.zero_stage is not None
        self._stage = backend.zero_stage
        device = mesh.world.device
        deepspeed = internals.import_deepspeed(device)
        deepspeed.init_distributed(verbose=False)
        # The engine reduces along one dimension. Where it shards, `gradients` averages the replicas.
        self._reducers = mesh.dp_shard if self._stage else mesh.dp_replicate
        alone = Mesh.of(mesh.world, ParallelDims(dp_replicate=mesh.world.size)).dp_shard
        groups = _GroupAsWorld(self._reducers, alone)
        # Stage 0 shards nothing, so like DDP it keeps one fp32 copy and leaves the casts to autocast.
        dtype = objective.dtype if self._stage else torch.float32
        config = engine_config(backend, batch, objective, dtype, device)
        if dtype != torch.float32:
            keep_norms_in_fp32(objective.model, device)

        if self._stage:  # stage 3 gathers a block layer by layer
            self._guard_against_writes(objective.blocks if self._stage == 3 else [], blind_to_units=True)
        self._parameters = dict(objective.model.named_parameters())
        self._read_range, self._shares = blueprint.read_range, dict[str, Tensor]()
        if self._stage == 3:
            self._partition(deepspeed, blueprint, config, dtype, groups)
        else:
            blueprint.fill(objective.parameters(), device, dtype, mesh.in_step)
        self._deepspeed, *_ = deepspeed.initialize(
            model=objective,
            optimizer=_Idle(list(self._leaves.values()), {"lr": 0.0}),
            config=config,
            mpu=groups,
        )
        self._engine = self._deepspeed
        if self._stage == 3 and backend.compile:
            for block in objective.blocks or [objective.model]:
                internals.gather_as_one(block)
        self._same_parameters: SameParameters | None = None
        if self._stage >= 2 or config["zero_optimization"].get("overlap_comm", False):
            self._require_one_path()
        # Stage 1 would add a step's passes up in 16 bits.
        self._adds_up_passes = dtype != torch.float32 and self._stage == 1
        self._earlier_passes: dict[str, Tensor] = {}
        self.shards = [self._shard(name, shape, dtype) for name, shape in blueprint.shapes.items()]
        self._trainable = [shard for shard in self.shards if shard.trainable]
        del self._read_range

    def gradients(self) -> list[Shard]:
        if self.mesh.world.device.type == "cuda":
            torch.cuda.synchronize()  # the engine reduces and offloads on streams of its own
        grads = [self._gradient(shard).float() for shard in self._trainable]
        if self._stage and (replicas := self.mesh.dp_replicate).size > 1:
            average = replicas.sum_(torch.cat(grads)).div_(replicas.size)
            grads = list(average.split([len(grad) for grad in grads]))
        for shard, grad in zip(self._trainable, grads, strict=True):
            shard.grad = grad
        return self._trainable

    def refresh(self) -> None:
        if self._stage:  # the engine's `step` needs gradients
            internals.publish_weights(self._deepspeed.optimizer, self._stage)

    def _all_weights(self) -> AbstractContextManager[Any] | None:
        if self._stage < 3:
            return None
        self._deepspeed.empty_partition_cache()  # some may be on their way, for a pass that never came
        deepspeed = internals.import_deepspeed(self.mesh.world.device)
        return deepspeed.zero.GatheredParameters(list(self._parameters.values()))

    def _backward(self, weighted: Tensor, unused: set[str], last: bool) -> None:
        if self._same_parameters is not None:
            self._same_parameters.require(unused)
        if last and self._stage <= 1:
            while self._earlier_passes:
                name, earlier = self._earlier_passes.popitem()
                self._leaves[name].grad = earlier.to(self._leaves[name].dtype)
            # Only what this pass reaches is reduced, so it must reach all, if only with zeros.
            weighted = sum((self._leaves[name].view(-1)[:0].sum() for name in sorted(unused)), weighted)
        self._deepspeed.set_gradient_accumulation_boundary(last)
        self._deepspeed.backward(weighted, scale_wrt_gas=False)
        if last:
            return
        self._deepspeed.step()
        for name, leaf in self._leaves.items() if self._adds_up_passes else ():
            if leaf.grad is not None:
                total = self._earlier_passes.get(name)
                self._earlier_passes[name] = leaf.grad.float() if total is None else total.add_(leaf.grad)
                leaf.grad = None

    def _publish(self) -> None:
        self._deepspeed.step()

    def _partition(
        self, deepspeed: Any, blueprint: Blueprint, config: dict[str, Any], dtype: torch.dtype, groups: Any
    ) -> None:
        objective, dp_shard = self.objective, self.mesh.dp_shard
        if any(isinstance(module, OptimizedModule) for module in objective.modules()):
            raise UserError(  # the wrapper would hand DeepSpeed's table of its parameters on to its module
                "model.factory: ZeRO-3 cannot shard what torch.compile has wrapped. Return the plain model, "
                "and set backend.compile: true."
            )
        for unit in (*objective.blocks, objective):  # one at a time, so that no rank has room for the model
            blueprint.allocate(unit.parameters(), self.mesh.world.device, dtype)
            deepspeed.zero.Init(
                unit, self._reducers.handle, config_dict_or_path=config, dtype=dtype, mpu=groups
            )
        for name, parameter in self._parameters.items():
            share = self._read_range(
                name, *even_range(blueprint.shapes[name].numel(), dp_shard.index, dp_shard.size)
            )
            internals.passes_partition(parameter).zero_()[: len(share)] = share
            if dtype != torch.float32 and parameter.requires_grad:
                self._shares[name] = share
        # Gathered for the whole pass, as FSDP's root is: a loss may read them, and ranks may differ in
        # which of them they call.
        for parameter in objective.outside_blocks().values():
            deepspeed.zero.register_external_parameter(objective, parameter)

    def _require_one_path(self) -> None:
        """For an engine that reduces each gradient as it arrives."""
        advice = f"ZeRO-{self._stage} cannot reduce that. Use ddp, or stage 1 without overlap_comm."
        self._same_parameters = SameParameters(list(self._leaves), self._reducers, advice)
        self._checks.append(lockstep := Lockstep(self._reducers, advice))
        note = lockstep.events.append
        for name, leaf in self._leaves.items():
            leaf.register_post_accumulate_grad_hook(lambda _, event=f"reaches {name}": note(event))

    def _exact_weights(self, name: str, start: int, stop: int) -> Tensor:
        return self._shares.pop(name) if self._stage == 3 else self._read_range(name, start, stop)

    def _shard(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Shard:
        parameter, dp_shard = self._parameters[name], self.mesh.dp_shard
        if self._stage == 0:
            return whole_shard(name, parameter)
        if not parameter.requires_grad:  # the engine has only what the passes read
            start, stop = even_range(shape.numel(), dp_shard.index, dp_shard.size)
            own = (
                internals.passes_partition(parameter) if self._stage == 3 else parameter.data.view(-1)[start:]
            )
            return Shard(name, shape, start, own[: stop - start], trainable=False)
        if self._stage == 3:
            start, held = internals.partition(
                self._deepspeed.optimizer, parameter, dp_shard.index, dp_shard.size
            )
        else:
            start, fragment = internals.flat_fragment(parameter)
            held = self._no_elements() if fragment is None else fragment
        shard = Shard(name, shape, start, held)
        if dtype != torch.float32 and len(held):  # the engine made its fp32 copy from the rounded weights
            held.copy_(self._exact_weights(name, start, shard.stop))
        return shard

    def _no_elements(self) -> Tensor:
        return torch.empty(0, device="cpu" if self._deepspeed.zero_cpu_offload() else self.mesh.world.device)

    def _gradient(self, shard: Shard) -> Tensor:
        parameter, length = self._parameters[shard.name], len(shard.weight)
        if length == 0:
            return shard.weight
        if self._stage == 0:
            assert parameter.grad is not None
            keep_aliased(shard, parameter)
            return parameter.grad.view(-1)
        if self._stage == 3:
            return internals.partition_grad(self._deepspeed.optimizer, parameter, length)
        return internals.flat_fragment_grad(parameter)


class _Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class _GroupAsWorld:
    """The `mpu` through which the engine takes one group for all the data-parallel ranks."""

    def __init__(self, group: Group, alone: Group) -> None:
        self.get_data_parallel_group = lambda: group.handle
        self.get_data_parallel_rank = lambda: group.index
        self.get_data_parallel_world_size = lambda: group.size
        self.get_model_parallel_group = lambda: alone.handle
        self.get_model_parallel_rank = lambda: 0
        self.get_model_parallel_world_size = lambda: 1
