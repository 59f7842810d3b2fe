"""GRPO of the 1B model beside TRL's GRPOTrainer, at the quickest of its settings that need no vLLM."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

from scripts.benchmarks.gpu import speed
from scripts.benchmarks.gpu.bench import Bench
from scripts.benchmarks.gpu.results import Check, Status
from scripts.benchmarks.grpo import in_trl, random_recipe

LEAST_SPEED_OVER_TRL, MOST_MEMORY_OVER_TRL = 1.5, 1.0
WARMUP_STEPS, TIMED_STEPS = 1, 3
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "generate": {},
    "static cache": {"cache_implementation": "static"},
    "continuous batching": {"use_transformers_continuous_batching": True},
}


def beside_trl(bench: Bench) -> Iterator[Check]:
    sizes = speed.large_recipe(bench)["model"]["args"] | {"vocab_size": 64 if bench.toy else speed.VOCABULARY}
    prompts, tokens = (1, 8) if bench.toy else (8, 256)
    folder, world = bench.new_folder(), bench.world
    made = world.is_first and random_recipe(folder, sizes, prompts * world.size, tokens, tokens)
    recipe: Any = world.everyone.gather(made)[0]
    recipe["train"]["steps"] = WARMUP_STEPS + (2 if bench.toy else TIMED_STEPS)
    ours = speed.timed_run(bench, recipe, WARMUP_STEPS, tokens_a_step=1)
    del ours["tokens_per_s"]
    yield _pace("ours", ours)
    if world.size > 1 or find_spec("trl") is None:
        if not bench.toy:
            yield Check("beside TRL", Status.UNPROVEN, "it takes one GPU, and: pip install trl")
        return

    speed.start_afresh(bench)
    torch.cuda.empty_cache()  # TRL has a process of its own
    theirs = []
    for name, setting in ({"on the CPU": {"use_cpu": True}} if bench.toy else TRL_SETTINGS).items():
        try:
            theirs.append(in_trl(recipe, WARMUP_STEPS, **setting))
        except RuntimeError as error:
            yield Check(
                f"TRL, {name}", Status.MEASURED, f"it cannot run so: {str(error).splitlines()[-1]:.200}"
            )
        else:
            yield _pace(f"TRL, {name}", theirs[-1])
    if not theirs:
        yield Check("beside TRL", Status.UNPROVEN, "TRL ran with none of its settings")
        return
    best = min(theirs, key=lambda figures: figures["step_time_s"])
    pace = best["step_time_s"] / ours["step_time_s"]
    memory = ours["peak_memory_mb"] and ours["peak_memory_mb"] / best["peak_memory_mb"]
    yield speed.against_target(bench, "our steps/s over its best", pace, ours, at_least=LEAST_SPEED_OVER_TRL)
    if memory:
        yield speed.against_target(bench, "our memory over its", memory, ours, at_most=MOST_MEMORY_OVER_TRL)


def _pace(name: str, figures: dict[str, Any]) -> Check:
    seconds = figures["step_time_s"]
    return Check(name, Status.MEASURED, f"{seconds:.3g} s a step", {"value": seconds} | figures)
