"""A user's script for TRL's SFTTrainer on images. It prints its last step's time and loss, and its peak."""

import json
import sys
from pathlib import Path

import datasets
import transformers
import trl

from scripts.benchmarks.trainer_peer import TRL_IN_FP32, Clock
from shardtrain.reporting.throughput import peak_memory


def main(model_id: str, chats: str, image_args: str, arguments: str) -> None:
    rows = list(map(json.loads, Path(chats).read_text(encoding="utf-8").splitlines()))
    settings = trl.SFTConfig(
        max_length=None,
        **TRL_IN_FP32,
        **json.loads(arguments),
    )
    trainer = trl.SFTTrainer(
        model_id,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image())),
        processing_class=transformers.AutoProcessor.from_pretrained(model_id, **json.loads(image_args)),
        callbacks=[clock := Clock()],
    )
    trainer.train()
    loss = trainer.state.log_history[settings.max_steps - 1]["loss"]
    print(
        "figures", json.dumps([clock.times[-1] - clock.times[-3], peak_memory(settings.device) / 1e6, loss])
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
