"""A pass of a Llama with a vocabulary of 131,072 over 4,096 tokens, with the head in chunks and whole."""

import copy
import time

import torch
import transformers

from scripts.benchmarks.common import Figures, Ratio, Settings
from shardtrain.tasks.causal_lm import CausalLM

RATIOS = [
    Ratio("peak in chunks / the logits", "in chunks, MB", "the logits, MB", at_most=0.6),
    Ratio("peak when whole / the logits", "whole, MB", "the logits, MB"),
    Ratio("time: in chunks / whole", "in chunks, s", "whole, s", at_most=1.0),
]


def measure(settings: Settings) -> Figures:
    vocabulary, width, rows, length = (2**14, 16, 2, 128) if settings.toy else (131_072, 128, 4, 1024)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes)
    )
    tasks = {"in chunks": CausalLM(copy.deepcopy(model)), "whole": CausalLM(model)}
    tasks["in chunks"].tune(torch.device("cpu"), lambda function: function)
    tokens = torch.randint(vocabulary, (rows, length + 1))
    batch = {"input_ids": tokens[:, :-1], "targets": tokens[:, 1:]}

    figures: Figures = {}
    for _ in range(1 if settings.toy else 3):
        figures.setdefault("the logits, MB", []).append(4 * vocabulary * rows * length / 1e6)
        for name, task in tasks.items():
            task.model.zero_grad()
            with torch.profiler.profile(profile_memory=True) as profiler:
                started = time.perf_counter()
                task.loss(batch, rows).total.backward()
                figures.setdefault(f"{name}, s", []).append(time.perf_counter() - started)
            figures.setdefault(f"{name}, MB", []).append(peak_bytes(profiler) / 1e6)
    return figures


def peak_bytes(profiler: torch.profiler.profile) -> int:
    """Of what was allocated during the pass, gradients included."""
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())
