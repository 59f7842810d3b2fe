"""Speed and memory, as metrics."""

import resource
import sys

import torch
from torch import nn

from shardtrain.models.blueprint import Blueprint
from shardtrain.reporting.metrics import Metrics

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
PHASES = ("data", "passes", "exchange", "optimizer")


def flops_per_token(blueprint: Blueprint, seq_len: int) -> int:
    """Forward and backward, as PaLM counts them: no recomputation, and no discount for the causal mask."""
    flops = 12 * blueprint.attention_width * seq_len
    for module in blueprint.module.modules():
        if not isinstance(module, nn.Embedding):  # a lookup; a head that is tied to it counts as the head
            flops += sum(
                (6 if p.requires_grad else 4) * p.numel() for p in module.parameters(False) if p.ndim > 1
            )
    return flops


class Throughput:
    def __init__(self, token_flops: int, device: torch.device, ranks: int, peak_tflops: float | None) -> None:
        self._device = device
        if peak_tflops is None and device.type == "cuda":
            name = torch.cuda.get_device_name(device)
            peak_tflops = next((peak for model, peak in PEAK_TFLOPS.items() if model in name), None)
        self._peak_seconds_per_token = peak_tflops and token_flops / (peak_tflops * 1e12 * ranks)

    def measure(self, seconds: dict[str, float], samples: int, tokens: int) -> Metrics:
        step_time_s = sum(seconds.values())
        metrics = {"step_time_s": step_time_s, "samples_per_s": samples / step_time_s}
        if tokens:
            metrics["tokens_per_s"] = tokens / step_time_s
            if self._peak_seconds_per_token:
                metrics["mfu"] = tokens * self._peak_seconds_per_token / step_time_s
        for phase in PHASES:
            metrics[f"{phase}_time_s"] = round(seconds.get(phase, 0.0), 6)
        return metrics | {"peak_memory_mb": round(peak_memory(self._device) / 1e6, 1)}


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
