"""QLoRA of the 1B model on unpacked chats, beside TRL's SFTTrainer on bitsandbytes."""

import json
from collections.abc import Iterator
from importlib.util import find_spec

import torch

from scripts.benchmarks.gpu import fine_tuning, speed
from scripts.benchmarks.gpu.bench import Bench
from scripts.benchmarks.gpu.results import Check, Status
from scripts.benchmarks.qlora import in_trl
from shardtrain.training.inputs import open_task

LEAST_SPEED_OVER_TRL, MOST_MEMORY_OVER_TRL = 1.2, 1.0


def beside_trl(bench: Bench) -> Iterator[Check]:
    """Both read one folder of random bf16 weights, and recompute each block."""
    import transformers

    recipe, folder = fine_tuning.chat_recipe(bench, "lora"), bench.new_folder()
    data, blueprint = open_task(bench.plan(recipe).recipe)
    samples = [fine_tuning.for_trainer(data.train[index]) for index in range(len(data.train))]
    if bench.world.is_first:
        with bench.world.device:
            model = transformers.AutoModelForCausalLM.from_config(
                blueprint.module.config, dtype=torch.bfloat16
            )
        model.save_pretrained(folder / "base")
        del model
        (folder / "samples.json").write_text(json.dumps(samples))
    bench.world.everyone.barrier()
    recipe["model"] = {"hf": str(folder / "base"), "quantize": "nf4", "lora": recipe["model"]["lora"]}
    recipe["data"]["tokenizer"], recipe["backend"]["activation_checkpointing"] = "bytes", True

    warmup = speed.WARMUP_STEPS if bench.toy else fine_tuning.WARMUP_STEPS
    ours = speed.timed_run(bench, recipe, warmup, fine_tuning.tokens_a_step(recipe, samples, warmup))
    yield fine_tuning.pace("ours", ours)
    if bench.world.size > 1 or not all(map(find_spec, ("trl", "bitsandbytes"))):
        if not bench.toy:
            yield Check("beside TRL", Status.UNPROVEN, "it takes one GPU, and: pip install trl bitsandbytes")
        return
    speed.start_afresh(bench)
    torch.cuda.empty_cache()  # TRL has a process of its own
    theirs = in_trl(recipe, folder / "samples.json", warmup)
    yield fine_tuning.pace("TRL", theirs)
    pace = ours["tokens_per_s"] / theirs["tokens_per_s"]
    memory = ours["peak_memory_mb"] and ours["peak_memory_mb"] / theirs["peak_memory_mb"]
    yield speed.against_target(bench, "our tokens/s over its", pace, ours, at_least=LEAST_SPEED_OVER_TRL)
    yield speed.against_target(bench, "our memory over its", memory, ours, at_most=MOST_MEMORY_OVER_TRL)
