"""Speed and memory, as metrics."""

import resource
import sys

import torch

from shardtrain.metric_names import PHASES
from shardtrain.reporting.flops import TokenFlops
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
