"""A user's script for TRL's DPOTrainer. It prints its second step's time and loss, and its peak memory."""

import json
import sys
from pathlib import Path

import datasets
import transformers
import trl

from scripts.benchmarks.trainer_peer import TRL_IN_FP32, Clock
from shardtrain.reporting.throughput import peak_memory


def main(model_id: str, template: str, pairs: str, arguments: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    tokenizer.chat_template = template or tokenizer.chat_template
    rows = list(map(json.loads, Path(pairs).read_text(encoding="utf-8").splitlines()))
    settings = trl.DPOConfig(
        max_steps=2,
        per_device_train_batch_size=1,
        **TRL_IN_FP32,
        **json.loads(arguments),
    )
    trainer = trl.DPOTrainer(
        model_id,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[clock := Clock()],
    )
    trainer.train()
    figures = (
        clock.times[3] - clock.times[2],
        peak_memory(settings.device) / 1e6,
        trainer.state.log_history[1]["loss"],
    )
    print("figures", json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
