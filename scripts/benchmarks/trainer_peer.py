"""A user's script for transformers' Trainer. It prints when each step began and ended, as JSON."""

import json
import sys
import time
from functools import partial
from typing import Any

import torch
import transformers

QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
# TRL's quickest on a CPU, and quiet.
TRL_IN_FP32 = {
    "optim": "adamw_torch_fused",
    "lr_scheduler_type": "constant",
    "bf16": False,
    "gradient_checkpointing": False,
    "model_init_kwargs": {"dtype": torch.float32},
    "logging_steps": 1,
    **QUIET,
    "use_cpu": not torch.cuda.is_available(),
}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.time())

    on_step_end = on_step_begin


class CountingTrainer(transformers.Trainer):
    """Notes each step's tokens without their padding, from a number that the collator has left."""

    tokens: list[int]

    def training_step(self, model: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        self.tokens += [0] * (self.state.global_step + 1 - len(self.tokens))
        self.tokens[-1] += inputs.pop("tokens")
        return super().training_step(model, inputs, *rest, **options)


def _counted(collate: Any, samples: list[dict[str, Any]]) -> dict[str, Any]:
    return {**collate(samples), "tokens": sum(len(sample["input_ids"]) for sample in samples)}


def time_trainer(
    model: Any, samples: list[dict[str, Any]], collate: Any, tokens: list[int] | None = None, **arguments: Any
) -> list[float]:
    """When each step began and ended. `tokens`, if given, is filled with each step's."""
    quiet = QUIET | {"dataloader_pin_memory": torch.cuda.is_available()}
    settings = transformers.TrainingArguments(optim="adamw_torch_fused", **quiet, **arguments)
    clock = Clock()
    if tokens is None:
        trainer = transformers.Trainer(model, settings, collate, samples, callbacks=[clock])
    else:
        trainer = CountingTrainer(model, settings, partial(_counted, collate), samples, callbacks=[clock])
        trainer.tokens = tokens
    trainer.train()
    return clock.times


def main(model_id: str, chats: str, seq_len: str, arguments: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    tokenizer.pad_token = tokenizer.eos_token
    samples = []
    with open(chats, encoding="utf-8") as file:  # noqa: PTH123
        for question, reply in (json.loads(line)["messages"] for line in file):
            prompt = tokenizer(f"user: {question['content']}\nassistant:").input_ids
            answer = tokenizer(f" {reply['content']}\n").input_ids
            ids, labels = prompt + answer, [-100] * len(prompt) + answer
            samples.append({"input_ids": ids[: int(seq_len)], "labels": labels[: int(seq_len)]})
    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    print(json.dumps(time_trainer(model, samples, collate, **json.loads(arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])
