"""Speed and memory, as metrics. `mfu` counts work as PaLM does: no recomputation, no discount for a mask."""

import resource
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardtrain.data.feed import MicroBatch
from shardtrain.hf.traits import attention_widths, chosen_share
from shardtrain.metric_names import PHASES
from shardtrain.models.gpt import Block
from shardtrain.reporting.metrics import Metrics
from shardtrain.weights.blueprint import Blueprint

# Dense 16-bit peaks from the makers' data sheets. The first name that a device's contains applies.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}
FORWARD, FROZEN, TRAINED = 2, 4, 6  # for each weight. A frozen one passes a gradient on, and gets none


@dataclass(frozen=True)
class TokenFlops:
    of_weights: int
    of_each_key: Mapping[int | None, int]  # by the layers' window

    @classmethod
    def of(cls, blueprint: Blueprint, is_own_reference: bool = False) -> "TokenFlops":
        """`is_own_reference`: the model also runs forward without its adapters."""
        model, weights, keys = blueprint.module, 0.0, Counter[int | None]()
        consulted = blueprint.frozen.module if blueprint.frozen else model if is_own_reference else None
        for weight, used in _used_weights(model):
            weights += used * (TRAINED if weight.requires_grad else FROZEN)
        for window, width in _attention_widths(model):
            keys[window] += TRAINED * width
        if consulted is not None:
            is_adapter = lambda weight: consulted is model and weight.requires_grad  # noqa: E731
            weights += FORWARD * sum(
                used for weight, used in _used_weights(consulted) if not is_adapter(weight)
            )
            for window, width in _attention_widths(consulted):
                keys[window] += FORWARD * width
        return cls(round(weights), keys)

    def at(self, length: float) -> float:
        """For a token in a sample of that length."""
        return self.of_weights + sum(
            n * min(length, window or length) for window, n in self.of_each_key.items()
        )


def attended_length(micro_batches: Iterable[MicroBatch]) -> float:
    """The mean, over the tokens, of the length of their row or, where it is packed, of their sample."""
    pairs = tokens = 0
    for batch in (micro.data for micro in micro_batches if micro.samples):
        if isinstance(batch, Mapping) and "input_ids" in batch:
            ids: Any = batch["input_ids"]
            positions: Any = batch.get("position_ids")
            is_packed = positions is not None and positions.shape == ids.shape and not positions.is_cuda
            pairs += 2 * int(positions.sum()) + ids.numel() if is_packed else ids.numel() * ids.shape[-1]
            tokens += ids.numel()
    return pairs / max(tokens, 1)


def _used_weights(module: nn.Module, share: float = 1.0) -> Iterator[tuple[nn.Parameter, float]]:
    """Each matrix, with how many of its elements a token is multiplied by."""
    if not isinstance(module, nn.Embedding):  # a lookup; a head that is tied to it counts as the head
        yield from ((p, share * p.numel()) for p in module.parameters(recurse=False) if p.ndim > 1)
    for name, child in module.named_children():
        yield from _used_weights(child, share * chosen_share(module, child) if name == "experts" else share)


def _attention_widths(model: Any) -> Iterator[tuple[int | None, int]]:
    yield from ((None, 2 * block.qkv.in_features) for block in model.modules() if isinstance(block, Block))
    yield from attention_widths(model)


class Throughput:
    def __init__(
        self, flops: TokenFlops, device: torch.device, ranks: int, peak_tflops: float | None
    ) -> None:
        self._flops, self._device = flops, device
        if peak_tflops is None and device.type == "cuda":
            name = torch.cuda.get_device_name(device)
            peak_tflops = next((peak for model, peak in PEAK_TFLOPS.items() if model in name), None)
        self._peak_flops = peak_tflops and peak_tflops * 1e12 * ranks

    def measure(self, seconds: dict[str, float], samples: int, tokens: int, length: float) -> Metrics:
        """`length`: of the samples that the tokens attend in."""
        step_time_s = sum(seconds.values())
        metrics = {"step_time_s": step_time_s, "samples_per_s": samples / step_time_s}
        if tokens:
            metrics["tokens_per_s"] = tokens / step_time_s
            if self._peak_flops:
                metrics["mfu"] = tokens * self._flops.at(length) / (self._peak_flops * step_time_s)
        for phase in PHASES:
            metrics[f"{phase}_time_s"] = round(seconds.get(phase, 0.0), 6)
        return metrics | {"peak_memory_mb": round(peak_memory(self._device) / 1e6, 1)}


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
