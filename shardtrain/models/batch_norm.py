"""BatchNorm's running statistics as one process would have them, which saw every rank's passes in turn.

A pass turns a statistic r into (1 - m) r + m s. So a rank's n passes turn it into a r + b, with
a = (1 - m)^n, and the ranks' maps can be chained in their order, which is the order of the samples.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardtrain.distributed.world import Group

_STATISTICS, _PASSES = ("running_mean", "running_var"), "num_batches_tracked"


def batch_norms(model: nn.Module) -> dict[str, Any]:
    """Those that keep statistics of their own rank's passes, by the prefix of their buffers' names."""
    return {
        f"{name}." if name else "": module
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and not isinstance(module, nn.SyncBatchNorm)
        and all(getattr(module, buffer) is not None for buffer in (*_STATISTICS, _PASSES))
    }


class RunningStatistics:
    def __init__(self, model: nn.Module, ranks: Group) -> None:
        self._ranks, self._layers = ranks, batch_norms(model) if ranks.size > 1 else {}
        if not self._layers:
            return
        layers = list(self._layers.values())
        widths = torch.tensor([2 * len(layer.running_mean) for layer in layers])
        layer_S = torch.arange(len(layers)).repeat_interleave(widths)
        # With no momentum, a layer keeps the plain mean of all its passes.
        decays = [torch.nan if layer.momentum is None else 1 - layer.momentum for layer in layers]
        device = layers[0].running_mean.device
        self._layer_S = layer_S.to(device)
        self._decay_S = torch.tensor(decays, dtype=torch.float64)[layer_S].to(device)
        self._is_plain_S = self._decay_S.isnan()

    def combine(self, before: Mapping[str, Any]) -> None:
        """`before`: the buffers as they were when the step began. S counts statistics, L layers, R ranks."""
        if not self._layers:
            return
        names = [prefix + name for prefix in self._layers for name in _STATISTICS]
        statistics = [getattr(layer, name) for layer in self._layers.values() for name in _STATISTICS]
        counters = [getattr(layer, _PASSES) for layer in self._layers.values()]
        old_S = torch.cat([before[name] for name in names]).double()
        old_passes_L = torch.stack([before[prefix + _PASSES] for prefix in self._layers])
        new_S, passes_L = torch.cat(statistics).double(), torch.stack(counters) - old_passes_L
        passes_S, seen_S = passes_L[self._layer_S], old_passes_L[self._layer_S]
        decay_S, is_plain_S = self._decay_S, self._is_plain_S
        # Each rank works out its own b: after a checkpoint of the first release, their r differ.
        added_S = torch.where(
            is_plain_S, (seen_S + passes_S) * new_S - seen_S * old_S, new_S - decay_S**passes_S * old_S
        )
        gathered = self._ranks.concatenate(torch.cat([added_S, passes_L.double()])).view(self._ranks.size, -1)
        added_RS, passes_RL = gathered.split([len(old_S), len(counters)], dim=1)

        passes_RS = passes_RL[:, self._layer_S]
        all_passes_S = passes_RS.sum(0)
        later_RS = all_passes_S - passes_RS.cumsum(0)
        moving_S = decay_S**all_passes_S * old_S + (decay_S**later_RS * added_RS).sum(0)
        plain_S = old_S + (added_RS.sum(0) - all_passes_S * old_S) / (seen_S + all_passes_S).clamp(min=1)
        combined_S = torch.where(is_plain_S, plain_S, moving_S)

        torch._foreach_copy_(statistics, combined_S.float().split([len(each) for each in statistics]))
        torch._foreach_copy_(counters, (old_passes_L + passes_RL.sum(0).long()).unbind())
