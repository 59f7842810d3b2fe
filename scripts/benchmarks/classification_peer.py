"""A user's script that classifies with Trainer. It prints its second step's time, and its peak memory."""

import json
import sys
from pathlib import Path

import torch
import transformers

from scripts.benchmarks.trainer_peer import time_trainer
from shardtrain.reporting.throughput import peak_memory


def main(model_id: str, texts: str, seq_len: str, arguments: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    samples = [
        {**tokenizer(row["text"], truncation=True, max_length=int(seq_len)), "labels": row["label"]}
        for row in map(json.loads, Path(texts).read_text(encoding="utf-8").splitlines())
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_id, dtype=torch.float32, pad_token_id=tokenizer.pad_token_id
    )
    times = time_trainer(
        model, samples, transformers.DataCollatorWithPadding(tokenizer), **json.loads(arguments)
    )
    print("figures", json.dumps([times[3] - times[2], peak_memory(model.device) / 1e6]))


if __name__ == "__main__":
    main(*sys.argv[1:])
