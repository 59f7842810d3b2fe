"""A rank's peak memory for a 310M-parameter Llama with AdamW in fp32, from loading to the saved weights."""

import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.benchmarks.common import Figures, Ratio, Settings, finish, run_command, scratch, start

# What a DDP rank holds does not depend on the rank count, and four of them need 22 GB.
LAYOUTS = {
    "ddp": ({"name": "ddp"}, 2),
    "fsdp": ({"name": "fsdp"}, 4),
    "zero3": ({"name": "deepspeed", "stage": 3}, 4),
}
RATIOS = [
    Ratio(f"{label} on 4 ranks / ddp", f"{label}, MB", "ddp, MB", at_most=0.45) for label in ("fsdp", "zero3")
]


def measure(settings: Settings) -> Figures:
    import transformers

    width, layers = (16, 1) if settings.toy else (1024, 24)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=8, **sizes)
    figures = {}
    with scratch() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
        for label, (backend, ranks) in LAYOUTS.items():
            recipe = {
                "model": {"hf": str(folder / "model")},
                "data": {
                    "format": "text",
                    "train": "builtin:python-stdlib",
                    "tokenizer": "bytes",
                    "seq_len": 32,
                },
                "batch": {"train_batch_size": 4, "micro_batch_size": 1},
                "backend": backend,
                "train": {"steps": 2},
            }
            launcher = start(run_command(recipe, folder / label, f"--nproc={2 if settings.toy else ranks}"))
            figures[f"{label}, MB"] = [_largest_peak(launcher) / 1e6]
            finish(launcher)
            shutil.rmtree(folder / label)
    return figures


def _largest_peak(launcher: subprocess.Popen[str]) -> int:
    """The kernel's own high-water mark of resident memory, mapped files included."""
    peak = 0
    while launcher.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # a rank may have just ended
            for rank in psutil.Process(launcher.pid).children():
                status = Path(f"/proc/{rank.pid}/status").read_text()
                peak = max(peak, int(status.split("VmHWM:")[1].split()[0]) * 1024)
        time.sleep(0.1)
    return peak
