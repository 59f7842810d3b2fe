"""One rank of `train_all`, which takes even a tiny model's logits in chunks, and weighs the frozen model."""

import sys
from pathlib import Path

from shardtrain.losses import head_loss, token_scores
from shardtrain.terminal import log
from shardtrain.training import lifecycle as run
from tests.support.live_bytes import storage_bytes
from tests.support.rank_main import main


def weighing(train):
    def train_and_weigh(job, *arguments):
        result, frozen = train(job, *arguments), job.backend.objective.task.frozen
        log.info(f"frozen bytes: {storage_bytes(frozen.model.parameters()) if frozen else 0}.")
        return result

    return train_and_weigh


if __name__ == "__main__":
    head_loss.FEW_LOGITS = token_scores.FEW_LOGITS = 1000
    run._train = weighing(run._train)
    main(Path(sys.argv[1]))
