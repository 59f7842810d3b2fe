"""DeepSpeed ZeRO. The engine gets an optimizer that does nothing; its `step` only publishes our update."""

from typing import Any

import torch
from torch import Tensor

from shardtrain.backends import zero_internals
from shardtrain.backends.base import Engine, keep_aliased, whole_shard
from shardtrain.backends.lockstep import require_lockstep
from shardtrain.backends.objective import Objective
from shardtrain.config.plan import Plan
from shardtrain.distributed.shard import Shard, even_range
from shardtrain.distributed.world import Group, Layout
from shardtrain.models.blueprint import Blueprint

# The engine allocates whole buckets, and its default of 500M elements outweighs most shards.
ZERO_BUCKET_ELEMENTS = 25_000_000


class DeepSpeedBackend(Engine):
    def __init__(self, objective: Objective, blueprint: Blueprint, layout: Layout, plan: Plan) -> None:
        super().__init__(objective, layout, sharded=bool(plan.stage))
        assert plan.stage is not None
        self._stage = plan.stage
        device = layout.world.device
        deepspeed = zero_internals.import_deepspeed(device)
        deepspeed.init_distributed(verbose=False)
        # The engine reduces inside a replica only. Between replicas that is DeMo's job, or `gradients`'.
        self._replica = layout.world.group(layout.world.size // plan.replicas)
        self._other_replicas = layout.world.group(layout.team.size, self._replica.size)
        groups = _ReplicaAsWorld(self._replica, layout.world.group(1))
        # Stage 0 shards nothing, so like DDP it keeps one fp32 copy and leaves the casts to autocast.
        dtype = objective.dtype if self._stage else torch.float32
        config = engine_config(plan, dtype, device, objective.gathered_elements())
        if dtype != torch.float32:
            objective.keep_norms_in_fp32(device)

        self._parameters = dict(objective.model.named_parameters())
        shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        for unit in (*objective.blocks, objective):  # one at a time, so that no rank holds the whole model
            blueprint.fill(unit.parameters(), device, dtype)
            if self._stage == 3:
                deepspeed.zero.Init(
                    unit, self._replica.handle, config_dict_or_path=config, dtype=dtype, mpu=groups
                )
        if self._stage == 3:
            # Gathered for the whole pass, as FSDP's root is: a loss may read them, and ranks may differ
            # in which of them they call.
            for parameter in objective.outside_blocks().values():
                deepspeed.zero.register_external_parameter(objective, parameter)
        self._deepspeed, *_ = deepspeed.initialize(
            model=objective,
            optimizer=_Idle(list(self._leaves.values()), {"lr": 0.0}),
            config=config,
            mpu=groups,
        )
        self._engine = self._deepspeed
        self._reduces_as_it_goes = self._stage >= 2 or config["zero_optimization"].get("overlap_comm", False)
        self._arrivals: list[str] = []
        for name, leaf in self._leaves.items() if self._reduces_as_it_goes else ():
            leaf.register_post_accumulate_grad_hook(
                lambda _, event=f"reaches {name}": self._arrivals.append(event)
            )
        self.shards = [self._shard(name, shape, blueprint, dtype) for name, shape in shapes.items()]
        self._trainable = [shard for shard in self.shards if shard.trainable]

    def gradients(self) -> list[Shard]:
        if self.layout.world.device.type == "cuda":
            torch.cuda.synchronize()  # the engine reduces and offloads on streams of its own
        if self._reduces_as_it_goes:
            self._require_lockstep(self._arrivals)
            self._arrivals.clear()
        grads = [self._gradient(shard).float() for shard in self._trainable]
        if self._other_replicas.size > 1:
            average = self._other_replicas.sum_(torch.cat(grads)).div_(self._other_replicas.size)
            grads = list(average.split([len(grad) for grad in grads]))
        for shard, grad in zip(self._trainable, grads, strict=True):
            shard.grad = grad
        return self._trainable

    def _backward(self, weighted: Tensor, unused: set[str], last: bool) -> None:
        if self._reduces_as_it_goes:
            self._require_lockstep(
                [f"{'skips' if name in unused else 'uses'} {name}" for name in self._leaves]
            )
        elif last:
            self._give_zero_gradients(unused)
        self._deepspeed.set_gradient_accumulation_boundary(last)
        self._deepspeed.backward(weighted, scale_wrt_gas=False)
        if not last:
            self._deepspeed.step()

    def _publish(self) -> None:
        self._deepspeed.step()

    def _shard(self, name: str, shape: torch.Size, blueprint: Blueprint, dtype: torch.dtype) -> Shard:
        parameter, copy = self._parameters[name], self.layout.copy
        if self._stage == 0:
            return whole_shard(name, parameter)
        if not parameter.requires_grad:  # the engine keeps no fp32 copy of these, and checkpoints need one
            start, stop = even_range(shape.numel(), copy.index, copy.size)
            weight = blueprint.read_weight(name).reshape(-1)[start:stop].clone()
            return Shard(name, shape, start, weight, trainable=False)
        if self._stage == 3:
            start, held = zero_internals.partition(
                self._deepspeed.optimizer, parameter, copy.index, copy.size
            )
        else:
            start, fragment = zero_internals.flat_fragment(parameter)
            held = self._no_elements() if fragment is None else fragment
        shard = Shard(name, shape, start, held)
        if dtype != torch.float32 and len(held):  # the engine made its fp32 copy from the rounded weights
            held.copy_(blueprint.read_weight(name).reshape(-1)[start : shard.stop])
        return shard

    def _no_elements(self) -> Tensor:
        return torch.empty(
            0, device="cpu" if self._deepspeed.zero_cpu_offload() else self.layout.world.device
        )

    def _gradient(self, shard: Shard) -> Tensor:
        parameter, length = self._parameters[shard.name], len(shard.weight)
        if length == 0:
            return shard.weight
        if self._stage == 0:
            assert parameter.grad is not None
            keep_aliased(shard, parameter)
            return parameter.grad.view(-1)
        if self._stage == 3:
            return zero_internals.partition_grad(self._deepspeed.optimizer, parameter, length)
        return zero_internals.flat_fragment_grad(parameter)

    def _require_lockstep(self, events: list[str]) -> None:
        advice = f"ZeRO-{self._stage} cannot reduce that. Use ddp, or stage 1 without overlap_comm."
        require_lockstep(events, self._replica, advice)


def engine_config(
    plan: Plan, dtype: torch.dtype, device: torch.device, gathered_elements: int
) -> dict[str, Any]:
    backend, stage = plan.recipe.backend, plan.stage or 0
    zero: dict[str, Any] = {"stage": stage}
    host = {"device": "cpu", "pin_memory": device.type == "cuda"}
    if backend.offload != "none" and stage > 0:
        zero["offload_optimizer"] = host
    if backend.offload == "all":
        zero["offload_param"] = host
    tuning: dict[str, Any] = {"reduce_bucket_size": ZERO_BUCKET_ELEMENTS}
    if stage in (1, 2) and backend.offload == "none":  # we have the norm already; offload insists on it
        tuning["compute_grad_norm"] = False
    if stage == 3:  # left alone, it gathers a billion parameters and copies a billion gradients at once
        tuning |= {
            "stage3_max_live_parameters": gathered_elements,
            "stage3_max_reuse_distance": 0,
            "sub_group_size": ZERO_BUCKET_ELEMENTS,
        }
    # At stage 1 this setting selects another optimizer class, which has other internals.
    accumulation = {"data_types": {"grad_accum_dtype": "fp32"}} if stage >= 2 else {}
    return (
        accumulation
        | backend.deepspeed
        | {
            "train_micro_batch_size_per_gpu": plan.micro_batch_size,
            "gradient_accumulation_steps": 1,  # it would divide by this; `_backward` marks the last pass
            "gradient_clipping": 0.0,  # left out, it means 1.0
            "bf16": {"enabled": dtype == torch.bfloat16},
            "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},  # the loss arrives scaled
            "zero_optimization": tuning | backend.deepspeed.get("zero_optimization", {}) | zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
    )


class _Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class _ReplicaAsWorld:
    """The `mpu` through which the engine takes one replica for all the data-parallel ranks."""

    def __init__(self, replica: Group, alone: Group) -> None:
        self.get_data_parallel_group = lambda: replica.handle
        self.get_data_parallel_rank = lambda: replica.index
        self.get_data_parallel_world_size = lambda: replica.size
        self.get_model_parallel_group = lambda: alone.handle
        self.get_model_parallel_rank = lambda: 0
        self.get_model_parallel_world_size = lambda: 1
