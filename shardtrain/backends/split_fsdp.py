"""FSDP over a model whose layers and experts are split."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardtrain.backends.fsdp import FSDPBackend
from shardtrain.backends.guards import SameGradients
from shardtrain.backends.objective import Objective
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Group
from shardtrain.parallel.expert_parallel import Dispatcher, ExpertLoad
from shardtrain.parallel.plan import SplitPlan, plan_split, plan_what_can_be_split
from shardtrain.parallel.redistribute import (
    ColumnExchange,
    Redistribution,
    Whole,
    trade_gradients,
    trade_weights,
)
from shardtrain.parallel.tensor_parallel import split_layers
from shardtrain.tasks.base import Loss, LossFunction
from shardtrain.weights.blueprint import Blueprint, assign


class SplitBackend(FSDPBackend):
    """FSDP takes this rank's parts for the parameters. Its shards of them become ranges of the real ones."""

    def __init__(self, objective: Objective, blueprint: Blueprint, mesh: Mesh, config: BackendConfig) -> None:
        plan = (plan_split if objective.task.is_trained else plan_what_can_be_split)(objective.model, config)
        self._plan, self._shapes, self._bucket_mb = plan, blueprint.shapes, config.exchange_bucket_mb
        split_layers(plan.layers.values(), mesh.tp)
        experts = list(plan.experts.values())
        self._load = ExpertLoad([Dispatcher(each, mesh) for each in experts], mesh) if experts else None
        among_experts = {parameter for module in experts for parameter in module.parameters()}
        names = {name for name, p in objective.model.named_parameters() if p in among_experts}
        super().__init__(objective, _own_parts(blueprint, plan, mesh), mesh, config, experts)

        self._held, self._trades = self.shards, dict[Group, list[Redistribution]]()
        self.shards = [self._expose(held, is_of_experts=held.name in names) for held in self._held]
        self._of_experts = [shard for shard in self.shards if shard.trainable and shard.name in names]
        for group, trades in self._trades.items():
            columns = [trade for trade in trades if isinstance(trade, ColumnExchange)]
            for shard in (trade.shard for trade in columns):
                values = blueprint.read_range(shard.name, shard.start, shard.stop)
                shard.weight = shard.weight.to(values.dtype).copy_(values)
            for dtype in dict.fromkeys(trade.held.weight.dtype for trade in columns):  # they share buffers
                trade_weights([x for x in columns if x.held.weight.dtype == dtype], group, self._bucket_mb)
            trades[:] = [trade for trade in trades if trade.held.trainable]
        alike = [trade.held for trade in self._trades.get(mesh.tp, ()) if not trade.sends_gradient]
        self._same_gradients = SameGradients(alike, mesh.tp)
        self._checks.append(self._same_gradients)

    def train_pass(
        self, batch: Any, samples: int, weight: float, last: bool, function: LossFunction | None = None
    ) -> tuple[Loss, set[str]]:
        if self._load is None:
            return super().train_pass(batch, samples, weight, last, function)
        with self._load.counting(bool(weight)):
            loss, unused = super().train_pass(batch, samples, weight, last, function)
        return loss._replace(metrics={**loss.metrics, **self._load.end_step()}) if last else loss, unused

    def gradients(self) -> list[Shard]:
        super().gradients()
        self._same_gradients.compare()
        for shard, held in zip(self.shards, self._held, strict=True):
            shard.grad = held.grad
        for group, trades in self._trades.items():
            trade_gradients(trades, group, self._bucket_mb)
        # FSDP took the mean over the ranks that have the same experts. Those saw the tokens of all `dp`.
        factor = self.mesh.dims.tp / self.mesh.dims.ep
        if factor != 1 and (grads := [shard.grad for shard in self._of_experts if shard.grad is not None]):
            torch._foreach_mul_(grads, factor)
        return [shard for shard in self.shards if shard.trainable]

    def _publish(self) -> None:
        for group, trades in self._trades.items():
            trade_weights(trades, group, self._bucket_mb)
        for held in self._held:
            held.grad = None
        super()._publish()

    def _expose(self, held: Shard, is_of_experts: bool) -> Shard:
        cut, shape = self._plan.cuts.get(held.name), self._shapes[held.name]
        group: Group = getattr(self.mesh, cut.along if cut else "tp")
        trade: Redistribution
        if cut and cut.columns:
            trade = ColumnExchange(held, shape, cut.columns, group)
        elif cut or is_of_experts or group.size == 1:  # no other rank of the replica has these elements
            return replace(
                held, shape=shape, start=held.start + (cut.start(shape, group.index) if cut else 0)
            )
        else:
            trade = Whole(held, group, is_partial=held.name in self._plan.partial)
        self._trades.setdefault(group, []).append(trade)
        return trade.shard


def _own_parts(whole: Blueprint, plan: SplitPlan, mesh: Mesh) -> Blueprint:
    """Shrinks the module's parameters to this rank's parts."""
    places = {"tp": mesh.tp.index, "ep": mesh.ep.index}
    for name, parameter in whole.module.named_parameters():
        if cut := plan.cuts.get(name):
            assign(parameter, parameter.new_empty(cut.shape(parameter.shape, places[cut.along])))

    def read_range(name: str, start: int, stop: int) -> Tensor:
        if (cut := plan.cuts.get(name)) and cut.columns:
            return torch.empty(stop - start)  # each rank reads whole rows, and trades them
        first = cut.start(whole.shapes[name], places[cut.along]) if cut else 0
        return whole.read_range(name, first + start, first + stop)

    return Blueprint(whole.module, read_range, dtypes=whole.dtypes)
