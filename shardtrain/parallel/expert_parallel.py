"""Sending each token to the ranks that hold its experts, and back. No token is dropped."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.distributed.collectives import Parts, exchanged
from shardtrain.distributed.mesh import Mesh
from shardtrain.hf.internals import adapts_a_parameter, swaps_features
from shardtrain.hf.traits import without_adapters
from shardtrain.transforms import Transform, replace_forward


class Dispatcher:
    """Takes the place of one layer's experts' `forward`, and calls that for the experts of this rank."""

    def __init__(self, module: Any, mesh: Mesh) -> None:
        experts = without_adapters(module)
        self.experts: int = experts.num_experts
        self.counts_E: Tensor | None = None  # of this rank's tokens in the last call
        self._tp, self._ep, self._forward = mesh.tp, mesh.ep, experts.forward
        for layer in module.modules():
            if without_adapters(layer) is experts:
                layer.num_experts = self.experts // mesh.ep.size
            if adapts_a_parameter(layer) and layer.num_experts == 1:  # peft takes one for a matrix
                layer.fan_in_fan_out = not swaps_features(layer)
        # The sizes depend on the tokens.
        replace_forward(experts, Transform.SPLIT, torch.compiler.disable(self.forward))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._tp.size == 1:
            return self._mix(hidden_states, top_k_index, top_k_weights)
        tokens = Parts.of(len(hidden_states), self._tp, 0)  # those ranks have the same ones
        return tokens.whole(self._mix(*map(tokens.own, (hidden_states, top_k_index, top_k_weights))))

    def _mix(self, hidden_ND: Tensor, choices_NK: Tensor, weights_NK: Tensor) -> Tensor:
        ep, choices = self._ep, choices_NK.flatten()
        counts_E = choices.new_zeros(self.experts).index_add_(0, choices, torch.ones_like(choices))
        self.counts_E = counts_E
        if ep.size == 1:
            return self._run_here(hidden_ND, choices_NK, weights_NK)

        arriving_E = ep.all_to_all(counts_E)  # for each rank, for each of the experts here
        order = choices.argsort(stable=True)
        rows = hidden_ND.index_select(0, order // choices_NK.shape[1])
        sent, received = torch.stack([counts_E, arriving_E]).view(2, ep.size, -1).sum(2).tolist()
        rows = exchanged(rows, ep, sent, received)
        here = torch.repeat_interleave(arriving_E, output_size=len(rows)) % (self.experts // ep.size)
        rows = self._run_here(rows, here[:, None], rows.new_ones(len(rows), 1))
        rows = exchanged(rows, ep, received, sent)
        rows_NKD = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, choices_NK.shape)
        return (rows_NKD * weights_NK[..., None]).sum(1).to(hidden_ND.dtype)

    def _run_here(self, *columns: Tensor) -> Tensor:
        """By the model's own code, which has the grouped matrix products."""
        if len(columns[0]):
            return self._forward(*columns)
        # Experts with no token must stay in the graph: other ranks wait in the backward pass's collectives.
        return self._forward(*(F.pad(column, (0, 0, 0, 1)) for column in columns))[:0].clone()


class ExpertLoad:
    """How evenly a step's tokens are spread over the experts."""

    def __init__(self, dispatchers: Sequence[Dispatcher], mesh: Mesh) -> None:
        self._dispatchers, self._mesh = dispatchers, mesh
        sizes = torch.tensor([each.experts for each in dispatchers])
        self._sizes_L = sizes.to(mesh.world.device)
        self._counts_LE = self._sizes_L.new_zeros(len(sizes), int(sizes.max()))

    @contextmanager
    def counting(self, has_samples: bool) -> Iterator[None]:
        """Around a pass. A layer that is recomputed counts once."""
        for dispatcher in self._dispatchers:
            dispatcher.counts_E = None
        yield
        for counts_E, dispatcher in zip(self._counts_LE, self._dispatchers, strict=True):
            if has_samples and dispatcher.counts_E is not None:
                counts_E[: dispatcher.experts] += dispatcher.counts_E

    def end_step(self) -> dict[str, tuple[Tensor, float]]:
        """The busiest expert's tokens over its layer's mean, and the share of experts that got none."""
        counts_LE = self._mesh.dp_replicate.sum_(self._mesh.replica.sum_(self._counts_LE))
        imbalance = (counts_LE.amax(1) * self._sizes_L / counts_LE.sum(1).clamp(min=1)).max()
        idle = 1 - counts_LE.count_nonzero() / self._sizes_L.sum()
        counts_LE.zero_()
        return {"expert_imbalance": (imbalance, 1.0), "idle_experts": (idle, 1.0)}
