"""A user's script for QLoRA in TRL. It prints its pace, its peak memory and its first loss."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers

from shardtrain.backends.precision import DTYPES
from shardtrain.extras import require
from shardtrain.reporting.throughput import peak_memory


class Clock(transformers.TrainerCallback):
    """By the wall clock on a GPU, and otherwise in CPU seconds."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter() if torch.cuda.is_available() else time.process_time())


def main(recipe: dict[str, Any], samples: list[dict[str, list[int]]], warmup: int, folder: Path) -> None:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # gpu-check's worker has set them for itself
        os.environ.pop(name, None)
    # The tests fork this process from one that had no bitsandbytes on its path.
    sys.path += os.environ.get("PYTHONPATH", "").split(os.pathsep)
    peft, trl = require("peft", "hf"), require("trl", "bench")  # which keeps bitsandbytes from the hub
    transformers.utils.is_bitsandbytes_available.cache_clear()
    peft.import_utils.is_bnb_available.cache_clear()
    lora, size, micro = (
        recipe["model"]["lora"],
        *map(recipe["batch"].get, ("train_batch_size", "micro_batch_size")),
    )
    dtype = DTYPES[recipe["backend"]["precision"]]
    settings = trl.SFTConfig(
        output_dir=str(folder / "trl"),
        max_steps=recipe["train"]["steps"],
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=size // micro,
        train_sampling_strategy="sequential",
        max_length=None,
        learning_rate=float(recipe["optimizer"]["lr"]),
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=dtype == torch.bfloat16,
        gradient_checkpointing=True,
        model_init_kwargs={
            "dtype": dtype,
            "device_map": "auto" if torch.cuda.is_available() else "cpu",
        },
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    padding = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"<pad>": 0})
    )  # the chats are tokenized already
    trainer = trl.SFTTrainer(
        recipe["model"]["hf"],
        args=settings,
        train_dataset=datasets.Dataset.from_list(samples),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=padding, eos_token="<pad>"),
        quantization_config=transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        ),
        peft_config=peft.LoraConfig(
            r=lora["r"], lora_alpha=lora["alpha"], target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[clock := Clock()],
    )
    trainer.train()
    tokens = sum(len(sample["input_ids"]) for sample in samples[warmup * size :])
    figures = {
        "tokens_per_s": tokens / (clock.ends[-1] - clock.ends[warmup - 1]),
        "peak_memory_mb": peak_memory(settings.device) / 1e6,
        "loss": trainer.state.log_history[0]["loss"],
    }
    print("figures", json.dumps(figures))


if __name__ == "__main__":
    path = Path(sys.argv[2])
    main(json.loads(sys.argv[1]), json.loads(path.read_bytes()), int(sys.argv[3]), path.parent)
