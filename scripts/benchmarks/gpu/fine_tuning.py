"""Fine-tuning on unpacked chats of many lengths, beside Trainer at the fastest of its documented settings."""

import traceback
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from scripts.benchmarks.common import Recipe
from scripts.benchmarks.gpu import speed
from scripts.benchmarks.gpu.bench import Bench
from scripts.benchmarks.gpu.results import Check, Status, in_a_line
from shardtrain.data.samples import NO_LOSS
from shardtrain.training.inputs import open_task

LEAST_SPEED_OVER_TRAINER = {"chats": speed.LEAST_SPEED_OVER_TRAINER, "experts": 1.0, "lora": 1.0}
# The timed steps meet lengths that the warm-up has not, so whatever a new length costs is counted.
WARMUP_STEPS, TIMED_STEPS, CHATS_A_RANK = 8, 24, 64
EXPERTS = {"num_hidden_layers": 8, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LORA = {"r": 16, "alpha": 32}
PADDED_TO = 64  # so that Trainer meets few shapes

Sample = dict[str, list[int]]


def beside_trainer(part: str, bench: Bench) -> Iterator[Check]:
    recipe, warmup = chat_recipe(bench, part), speed.WARMUP_STEPS if bench.toy else WARMUP_STEPS
    data, blueprint = open_task(bench.plan(recipe).recipe)
    samples = [for_trainer(data.train[index]) for index in range(len(data.train))]
    ours = speed.timed_run(bench, recipe, warmup, tokens_a_step(recipe, samples, warmup))
    yield pace("ours", ours)

    theirs = {}
    for name, setting in trainer_settings(bench).items():
        try:
            theirs[name] = trainer_run(bench, recipe, blueprint.module.config, samples, warmup, **setting)
        except Exception as error:
            if bench.world.size > 1:
                raise  # the other ranks may be waiting in a collective
            traceback.print_exc()
            yield Check(f"Trainer, {name}", Status.MEASURED, f"it cannot run so: {in_a_line(error)}")
        else:
            yield pace(f"Trainer, {name}", theirs[name])
    if not theirs:
        yield Check("our tokens/s over its best", Status.UNPROVEN, "Trainer ran with none of its settings")
        return
    best = max(theirs, key=lambda name: theirs[name]["tokens_per_s"])
    ratio, figures = ours["tokens_per_s"] / theirs[best]["tokens_per_s"], ours | {"trainer_setting": best}
    least = LEAST_SPEED_OVER_TRAINER[part]
    yield speed.against_target(bench, "our tokens/s over its best", ratio, figures, at_least=least)


def tokens_a_step(recipe: Recipe, samples: list[Sample], warmup: int) -> float:
    timed = samples[warmup * recipe["batch"]["train_batch_size"] :]
    return sum(len(sample["input_ids"]) for sample in timed) / (recipe["train"]["steps"] - warmup)


def chat_recipe(bench: Bench, part: str) -> Recipe:
    """The 1B recipe's model, or a mixture of experts of its width with 1.4B parameters."""
    recipe = speed.large_recipe(bench)
    model, seq_len = recipe["model"], 32 if bench.toy else recipe["data"]["seq_len"]
    if not bench.toy:
        model["args"]["vocab_size"] = speed.VOCABULARY
        recipe["batch"]["train_batch_size"] = CHATS_A_RANK * bench.world.size
        recipe["train"]["steps"] = WARMUP_STEPS + TIMED_STEPS
    if part == "experts":
        model["architecture"] = "qwen3_moe"
        model["args"] |= TINY_EXPERTS if bench.toy else EXPERTS
    if part == "lora":
        model["lora"] = LORA
    chats = recipe["train"]["steps"] * recipe["batch"]["train_batch_size"]
    return recipe | {"data": bench.unpacked_chats(chats, seq_len) | {"shuffle": False}}


def trainer_settings(bench: Bench) -> dict[str, dict[str, Any]]:
    """The ways worth trying. Two need packages that are used if the machine has them."""
    if bench.toy:
        return {"by length": {}}
    liger = {"use_liger_kernel": find_spec("liger_kernel") is not None}
    padding_free = {"padding-free": liger | {"is_flat": True}} if find_spec("flash_attn") else {}
    return {"by length": liger, **padding_free, "by length, compiled": {"torch_compile": True}}


def trainer_run(
    bench: Bench,
    recipe: Recipe,
    config: Any,
    samples: list[Sample],
    warmup: int,
    is_flat: bool = False,
    **setting: Any,
) -> dict[str, Any]:
    """With weights in bf16, as transformers loads most models: that spares it every cast."""
    import transformers

    from scripts.benchmarks.trainer_peer import time_trainer

    speed.start_afresh(bench)
    config.use_cache, attention = False, "flash_attention_2" if is_flat else "sdpa"
    with bench.world.device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
    if lora := recipe["model"].get("lora"):
        import peft

        adapters = peft.LoraConfig(r=lora["r"], lora_alpha=lora["alpha"], target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    flat = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    tokens: list[int] = []
    times = time_trainer(
        model,
        samples,
        flat if is_flat else partial(_padded, multiple=8 if bench.toy else PADDED_TO),
        tokens,
        **speed.trainer_arguments(bench, recipe),
        train_sampling_strategy="random" if is_flat else "group_by_length",
        **setting,
    )
    seconds = times[-1] - times[2 * warmup - 1]
    return {
        "tokens_per_s": sum(bench.world.everyone.gather(sum(tokens[warmup:]))) / seconds,
        "peak_memory_mb": speed.peak_memory_mb(bench),
    }


def for_trainer(chat: Any) -> Sample:
    ids = chat.tokens.astype(np.int64)
    return {"input_ids": ids.tolist(), "labels": np.where(chat.in_reply, ids, NO_LOSS).tolist()}


def _padded(samples: list[Sample], multiple: int) -> dict[str, torch.Tensor]:
    """With no attention mask, which causal attention does not need and the quickest kernel does not take."""
    length = multiple * -(-max(len(sample["input_ids"]) for sample in samples) // multiple)
    return {
        key: torch.tensor([sample[key] + [filler] * (length - len(sample[key])) for sample in samples])
        for key, filler in (("input_ids", 0), ("labels", NO_LOSS))
    }


def pace(name: str, figures: dict[str, Any]) -> Check:
    rate = figures["tokens_per_s"]
    return Check(name, Status.MEASURED, f"{rate:,.0f} tokens/s", {"value": rate} | figures)
