"""GRPO of SmolLM2-135M-Instruct beside TRL's GRPOTrainer: a step's time, and peak memory.

A step samples eight replies to each of two questions, and trains on them in fp32. Every reply has a reward of
its own, so none can be skipped. Each side draws its own, and their mean length shows that the work is alike.
The second step is timed. TRL recomputes nothing, and has the cache and micro-batch that are quickest for it.
"""

import json
import random
import sys
import zlib
from pathlib import Path
from typing import Any

from scripts.benchmarks.common import (
    Figures,
    Ratio,
    Recipe,
    Settings,
    column,
    finish,
    run_command,
    scratch,
    start,
)

RATIOS = [
    Ratio("steps a second: ours / TRL", "TRL step, s", "ours step, s", at_least=1.5),
    Ratio("peak memory: ours / TRL", "ours peak, MB", "TRL peak, MB", at_most=1.0),
]
QUESTIONS = (
    "Why is the sky blue? Answer in one sentence.",
    "A train covers 120 km in two hours. How fast does it go?",
)
TOY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def scattered(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing, and is the same for no two completions."""
    return [zlib.crc32(bytes(str((row, ids)), "ascii")) / 2**32 for row, ids in enumerate(completion_ids)]


def measure(settings: Settings) -> Figures:
    with scratch() as folder:
        if settings.toy:
            recipe = random_recipe(
                folder, TOY | {"vocab_size": 64}, prompts=2, prompt_tokens=4, most_tokens=8
            )
        else:
            rows = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
            recipe = _recipe("HuggingFaceTB/SmolLM2-135M-Instruct", folder, rows, most_tokens=64)
        recipe["batch"]["micro_batch_size"] = 4
        finish(start(run_command(recipe, folder / "ours")))
        ours = {key: column(folder / "ours", key)[-1] for key in ("step_time_s", "peak_memory_mb")}
        sides = {
            "ours": ours | {"length": column(folder / "ours", "completions/mean_length")[-1]},
            "TRL": in_trl(recipe, warmup=1, cache_implementation="static"),
        }
    names = {"step_time_s": "step, s", "peak_memory_mb": "peak, MB", "length": "tokens in a reply"}
    return {f"{side} {name}": [found[key]] for side, found in sides.items() for key, name in names.items()}


def in_trl(recipe: Recipe, warmup: int, **setting: Any) -> dict[str, float]:
    """In a process of its own. `setting` has further keys of `GRPOConfig`."""
    command = [sys.executable, "-m", "scripts.benchmarks.grpo_peer", json.dumps([recipe, warmup, setting])]
    return json.loads(finish(start(command)).rpartition("figures ")[2].splitlines()[0])


def random_recipe(
    folder: Path, sizes: dict[str, Any], prompts: int, prompt_tokens: int, most_tokens: int
) -> Recipe:
    """A Llama with random weights, and so many stop tokens that about one reply in seven is cut."""
    import tokenizers
    import torch
    import transformers

    words, draw = [f"w{index}" for index in range(sizes["vocab_size"])], random.Random(0)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0", pad_token="w0")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.LlamaConfig(**sizes | {"eos_token_id": 0, "bos_token_id": None})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = list(range(2 * len(words) // most_tokens))
    for part in (fast, model):
        part.save_pretrained(folder / "policy")
    lengths = (draw.randint(prompt_tokens // 2, prompt_tokens) for _ in range(prompts))
    rows = [{"prompt": " ".join(draw.choices(words[1:], k=length))} for length in lengths]
    return _recipe(str(folder / "policy"), folder, rows, most_tokens)


def _recipe(model: str, folder: Path, rows: list[dict[str, Any]], most_tokens: int) -> Recipe:
    """Each step takes all the rows."""
    (path := folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "model": {"hf": model},
        "task": {"rewards": [f"{__file__}:scattered"], "max_completion_length": most_tokens},
        "data": {"format": "prompts", "train": str(path), "cache_dir": str(folder / "cache"), "workers": 0},
        "batch": {"train_batch_size": 8 * len(rows), "micro_batch_size": 8},
        "optimizer": {"name": "adamw", "lr": 1e-6},
        "train": {"steps": 2, "max_grad_norm": 1.0},
    }
